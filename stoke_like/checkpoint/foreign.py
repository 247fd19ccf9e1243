"""Files in other formats: Stoke 0.2's, Fabric's, plain state dicts and safetensors."""

import contextlib
import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, cast

import safetensors
import torch
from torch import Tensor

from stoke_like.checkpoint.downloads import fetch
from stoke_like.checkpoint.limits import INDEX_BYTES, check_size, parse_json
from stoke_like.checkpoint.parts.optimizer_entries import describe_groups, describe_state
from stoke_like.checkpoint.reading import Read, Source
from stoke_like.checkpoint.snapshot import RankSnapshot
from stoke_like.checkpoint.special_tensors import is_special, packed, take_apart
from stoke_like.checkpoint.storage import Folder, in_parallel
from stoke_like.checkpoint.values import decode
from stoke_like.errors import CheckpointError
from stoke_like.model.precompiled import uncompiled_name
from stoke_like.model.state_keys import StateKeys
from stoke_like.parallel.parameters import ParameterTable
from stoke_like.parallel.shards import Shard
from stoke_like.pretrained.pending import elements_of
from stoke_like.pretrained.renaming import for_model
from stoke_like.runtime.nests import tensors_in

# What wrappers put before the names.
_PREFIXES = ("", "module.", "_forward_module.")


class _PickledClipConfig:
    """Stands in for the config that Stoke 0.2 pickles beside the weights, and is never read."""


class ForeignFile(Source):
    """A file of another format, presented as a checkpoint.

    The file is mapped into memory, so a rank reads little more than its shards.
    """

    def __init__(self, file: Folder, table: ParameterTable, keys: StateKeys) -> None:
        (content, partial), self._snapshot = _read(file), RankSnapshot()
        weights, optional = for_model(
            keys.module,
            keys.names,
            _weights_in(content, keys),
            lambda n: (file.parent / n).exists(),
        )
        self.state = self._describe(weights, keys)
        self.state |= {"trainable_only": partial, "optional": optional}
        if {"model_state_dict", "backward_step", "optimizer_step"} <= content.keys():
            self.state |= self._from_stoke_02(content, table)
        self.state["tensors"] = self._snapshot.tensors
        self._tensors = {key: tensor for key, _, tensor in self._snapshot.spans}

    def _describe(self, weights: Mapping[str, Any], keys: StateKeys) -> dict[str, Any]:
        """The keys of `state.json` for a state dict."""
        snapshot, own = self._snapshot, set(map(uncompiled_name, keys.names))
        model, others, special, spare = {}, {}, {}, []
        for key, value in weights.items():
            if isinstance(value, Tensor) and is_special(value):
                model[key] = f"model/{key}"
                special[model[key]] = snapshot.encode(take_apart(value, key), key)
            elif isinstance(value, Tensor):
                model[key] = snapshot.add_whole(f"model/{key}", value)
            elif key.endswith("_extra_state") or uncompiled_name(key) in own:
                others[key] = snapshot.encode(packed(value, key), key)
            elif not any(True for _ in tensors_in(value)):
                # Such as an epoch's number beside the weights. The load code may have a use for it.
                with contextlib.suppress(CheckpointError):
                    others[key] = snapshot.encode(value, key)
                    spare.append(keys.own_key(key))
        return {
            "model": model,
            "extra_state": others,
            "special_tensors": special,
            "spare": spare,
            "metadata": snapshot.encode(getattr(weights, "_metadata", None), "_metadata"),
        }

    def fill(self, requests: Sequence[Read]) -> None:
        for key, start, destination in requests:
            span = elements_of(self._tensors[key], slice(start, start + destination.numel()))
            destination.data.view(-1).copy_(span)

    def _from_stoke_02(self, content: Mapping[str, Any], table: ParameterTable) -> dict[str, Any]:
        unfinished, scaler = content.get("grad_accum_step", 0), content.get("scaler_state_dict")
        notes = ["A file of Stoke 0.2 has no data position and no random state."]
        if unfinished:
            notes.append(f"It lacks the gradients of its last {unfinished} micro-batches.")
        state = {
            "counters": {
                "backward_steps": content["backward_step"],
                "optimizer_steps": content["optimizer_step"],
            },
            "loss_scales": [scaler] if scaler else [],
            "extras": self._snapshot.encode(content.get("extras"), "extras"),
            "notes": notes,
        }
        # Stoke 0.2 gives the optimizer all parameters as one group, so an index is a position.
        names, saved = list(table), content["optimizer_state_dict"]
        if [len(group["params"]) for group in saved["param_groups"]] != [len(names)]:
            notes.append("Its optimizer state is flattened or of another model, and was left out.")
            return state
        entries = {}
        for index, entry in saved["state"].items():
            name, shape = names[index], table[names[index]].shape
            whole = Shard.of(torch.empty(shape, device="meta"))
            # Old versions of torch count steps in an int.
            entry |= {"step": torch.tensor(float(entry["step"]))} if "step" in entry else {}
            entries[name] = describe_state(self._snapshot, name, shape, whole, entry, {"step"})
        groups = describe_groups(self._snapshot, saved["param_groups"], [names])
        return state | {"optimizer": {"groups": groups, "state": entries}}


def _read(file: Folder) -> tuple[Mapping[str, Any], bool]:
    """The content, and whether it is an export of the trainable parameters alone."""
    paths = [fetch(file)]
    if file.path.endswith((".safetensors.index.json", ".bin.index.json")):
        check_size(file, paths[0].stat().st_size, INDEX_BYTES)
        names = sorted(set(parse_json(file, paths[0].read_bytes())["weight_map"].values()))
        if any("/" in name for name in names):
            raise CheckpointError("it names a file outside its folder.")
        paths = in_parallel(lambda name: fetch(file.parent / name), names, file.transfers)
        if file.path.endswith(".bin.index.json"):
            return {key: t for path in paths for key, t in _unpickle(str(path)).items()}, False
    elif not _is_safetensors(str(paths[0])):
        return _unpickle(str(paths[0])), False
    tensors: Any = OrderedDict()
    partial = False
    for path in paths:
        try:
            with safetensors.safe_open(path, "pt") as opened:
                tensors |= {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
                header = opened.metadata() or {}
                partial |= "trainable_only" in header
                if "state_dict_metadata" in header:
                    encoded = json.loads(header["state_dict_metadata"])
                    tensors._metadata = decode(encoded, opened.get_tensor)
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{path.name} is damaged: {error}") from error
    return tensors, partial


def _is_safetensors(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(9)[8:] == b"{"


def _unpickle(path: str) -> Mapping[str, Any]:
    stand_ins: list[Any] = [
        (_PickledClipConfig, f"stoke.configs.{name}")
        for name in ("ClipGradConfig", "ClipGradNormConfig")
    ]
    try:
        with torch.serialization.safe_globals(stand_ins):
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            "it is no file of weights, or holds objects whose loading could run code. If you "
            "trust it, read it with torch.load(weights_only=False) and save its state dict alone."
        ) from error
    if not isinstance(content, Mapping):
        raise CheckpointError(f"it holds a {type(content).__name__}, and no state dict.")
    return content


def _weights_in(content: Mapping[str, Any], keys: StateKeys) -> dict[str, Any]:
    """The file itself, or that one of its entries which has the most of the model's keys."""
    entries = {key: value for key, value in content.items() if isinstance(value, Mapping)}
    readings = [
        (name, _without(prefix, entry))
        for name, entry in ({"": content} | entries).items()
        for prefix in _PREFIXES
    ]

    own = set(map(uncompiled_name, keys.names))

    def fit(reading: tuple[str, dict[str, Any]]) -> tuple[int, bool, int]:
        name, weights = reading
        tensors = sum(isinstance(value, Tensor) for value in weights.values())
        usual = name in ("model", "model_state_dict", "state_dict")
        return len(own.intersection(map(uncompiled_name, weights))), usual, tensors

    best = max(readings, key=fit)
    rivals = sorted({name for name, _ in filter(lambda r: fit(r) == fit(best), readings)})
    if len(rivals) > 1 and fit(best)[0]:
        raise CheckpointError(
            f"its entries {', '.join(rivals)} all fit this model. Save the one you mean by itself."
        )
    return best[1]


def _without(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict with `prefix` taken off its keys, and off those of its metadata."""
    short: Any = OrderedDict((str(key).removeprefix(prefix), value) for key, value in state.items())
    if isinstance(metadata := getattr(state, "_metadata", None), Mapping):
        short._metadata = {f"{p}.".removeprefix(prefix)[:-1]: v for p, v in metadata.items()}
    return cast(dict[str, Any], short)
