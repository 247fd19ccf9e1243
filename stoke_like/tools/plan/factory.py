"""A user's model, which is built without memory for its weights, and its example batch."""

import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.errors import StokeError
from stoke_like.memory.batches import Batch
from stoke_like.pretrained.heads import language_models
from stoke_like.pretrained.loading import empty_model


def build(reference: str) -> nn.Module:
    """Build a model on the meta device. Raises ValueError if that fails.

    `reference` is `package.module:function` or `file.py:function`, or else a pretrained model's
    folder or name on the Hub, of which only the config is read.
    """
    if os.path.isdir(reference) or not re.fullmatch(r".+:[\w.]+", reference):
        try:
            return empty_model(reference)
        except StokeError as error:
            raise ValueError(f"{error} A function is named as package.module:function.") from error
    function = _function(reference)
    try:
        with torch.device("meta"):
            module = function()
    except Exception as error:
        raise ValueError(
            f"{reference} failed, called without arguments on the meta device: {error!r}. "
            f"Build the model from its config and not from its weights, or pass --parameters."
        ) from error
    if not isinstance(module, nn.Module):
        raise ValueError(f"{reference} returned {type(module).__name__}, not a torch.nn.Module.")
    return module


def example_batch(reference: str) -> Batch:
    """Call the user's function for the model's arguments. Raises ValueError if that fails."""
    function = _function(reference)
    try:
        batch = function()
    except Exception as error:
        raise ValueError(f"{reference} failed, called without arguments: {error!r}") from error
    batch = (batch,) if isinstance(batch, Tensor) else batch
    if not isinstance(batch, (tuple, Mapping)):
        raise ValueError(
            f"{reference} returned {type(batch).__name__}. Return the arguments of one call of the "
            f"model, as a tuple or a dict."
        )
    return batch


def token_batch(module: nn.Module, length: int) -> Batch:
    """One sequence of token ids, which is also the labels of a language model that takes them."""
    ids = torch.zeros(1, length, dtype=torch.long)
    names = inspect.signature(module.forward).parameters
    if "input_ids" not in names:
        return (ids,)
    has_labels = "labels" in names and any(language_models(module))
    return {"input_ids": ids} | ({"labels": ids} if has_labels else {})


def _function(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    try:
        return functools.reduce(getattr, name.split("."), _import(where))
    except Exception as error:
        raise ValueError(f"cannot import {reference}: {error!r}") from error


def _import(where: str) -> Any:
    is_file = where.endswith(".py")
    sys.path.insert(0, str(Path(where).resolve().parent) if is_file else os.getcwd())
    return importlib.import_module(Path(where).stem if is_file else where)
