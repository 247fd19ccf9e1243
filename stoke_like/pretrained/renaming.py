"""A file that transformers or PEFT wrote, under the keys that a model has in memory."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.errors import CheckpointError
from stoke_like.pretrained import adapters, internals
from stoke_like.pretrained.pending import Pending, Recipe, recipe_of


def for_model(
    module: nn.Module,
    keys: Collection[str],
    weights: dict[str, Any],
    is_beside: Callable[[str], bool],
) -> tuple[dict[str, Any], set[str]]:
    """Rename and fuse a file's `weights` as their library would for `module`, which has `keys`.

    Returns the weights, of which some are pending, and the keys that the file need not have.
    `is_beside` says whether the file's folder has a file of some name. Any other kind of model
    gets the weights as they are, and so does a plain state dict whose keys all fit.
    """
    module = getattr(module, "_orig_mod", module)
    base = adapters.base_of(module)
    if adapters.has_adapters(module) and is_beside(adapters.CONFIG):
        found = _adapter_keys(module, keys, embeddings=True)
        if weights.keys() & found.keys():
            needed = _adapter_keys(module, keys, embeddings=False).values()
            return {found.get(k, k): value for k, value in weights.items()}, set(keys) - set(needed)
    if not internals.is_model(base) or (
        weights.keys() <= set(keys) and not is_beside("config.json")
    ):
        return weights, set()
    try:
        twin = internals.empty_twin(base)
    except Exception:
        # A subclass with arguments of its own. Keys that do not fit are reported as they are.
        return weights, set()
    tensors = {key: _pending(key, t) for key, t in weights.items() if isinstance(t, Tensor)}
    built = set(twin.state_dict())
    converted = internals.convert_for_loading(twin, tensors)
    prefix = next(f"{name}." for name, part in module.named_modules() if part is base).lstrip(".")
    in_base = {
        key: adapters.key_in_base(key.replace("_orig_mod.", "").removeprefix(prefix))
        for key in keys
    }
    # What the script has changed since the model was built, the twin does not know of.
    misfits = {key: _misfit(key, shape) for key, shape in converted.misfits.items()}
    others = {key: weights.get(key, torch.empty(0)) for key in converted.unexpected}
    given = others | {key: weights.get(key, misfits[key]) for key in misfits} | converted.tensors
    result = {key: given[name] for key, name in in_base.items() if name in given}
    result |= {key: given[key] for key in given.keys() - in_base.values()}
    result |= {key: value for key, value in weights.items() if key not in tensors}
    optional = {key for key, name in in_base.items() if name in converted.optional}
    if adapters.has_adapters(module):
        optional |= {key for key, name in in_base.items() if name not in built}
    return result, optional


def _pending(key: str, tensor: Tensor) -> Tensor:
    return Pending.of(Recipe(key, lambda: tensor), tensor)


def _misfit(key: str, shape: torch.Size) -> Tensor:
    """An entry of which only the shape is known, since transformers has refused to convert it."""

    def refuse() -> Tensor:
        raise CheckpointError(
            f"{key} has another shape than the model's config gives it. Bring the config up to "
            f"date with the model."
        )

    return Pending.of(Recipe(key, refuse), torch.empty(shape, device="meta"))


def _adapter_keys(module: Any, keys: Collection[str], *, embeddings: bool) -> dict[str, str]:
    """The model's key for each key of the active adapter's file, found by a save of no values."""
    state = {key.replace("_orig_mod.", ""): _pending(key, torch.empty(0)) for key in keys}
    active = module.active_adapters
    with warnings.catch_warnings(action="ignore"):
        adapter = (active() if callable(active) else active)[0]
        saved = adapters.saved_tensors(module, state, adapter, embeddings)
    recipes = {key: recipe_of(value) for key, value in saved.items()}
    return {key: recipe.origin for key, recipe in recipes.items() if recipe and not recipe.inputs}
