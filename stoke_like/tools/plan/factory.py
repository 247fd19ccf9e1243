"""The sizes of a user's model, which is built without memory for its weights."""

import contextlib
import functools
import importlib
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stoke_like.errors import StokeError
from stoke_like.memory.job import Model
from stoke_like.memory.sizes import sizes_of
from stoke_like.pretrained.loading import empty_model


def build(reference: str, tensor: int = 1, context: int = 1) -> Model:
    """Measure a model that is built on the meta device. Raises ValueError if that fails.

    `reference` is `package.module:function` or `file.py:function`, or else a pretrained model's
    folder or name on the Hub, of which only the config is read.
    """
    if os.path.isdir(reference) or not re.fullmatch(r".+:[\w.]+", reference):
        try:
            return sizes_of(empty_model(reference), tensor, context)
        except StokeError as error:
            raise ValueError(f"{error} A function is named as package.module:function.") from error
    where, _, name = reference.rpartition(":")
    # What the user's code prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        try:
            function = functools.reduce(getattr, name.split("."), _import(where))
        except Exception as error:
            raise ValueError(f"cannot import {reference}: {error!r}") from error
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
    return sizes_of(module, tensor, context)


def _import(where: str) -> Any:
    is_file = where.endswith(".py")
    sys.path.insert(0, str(Path(where).resolve().parent) if is_file else os.getcwd())
    return importlib.import_module(Path(where).stem if is_file else where)
