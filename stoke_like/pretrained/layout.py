"""What a model's folder holds: its small files, and which tensors go into which file of weights."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoke_like.errors import CheckpointError, StokeError
from stoke_like.pretrained import adapters, internals
from stoke_like.pretrained.pending import recording

WEIGHTS = "model.safetensors"


class Layout:
    """The folder that the model's own `save_pretrained` would write."""

    def __init__(self, module: nn.Module, *, sharded: bool) -> None:
        self._model: Any = getattr(module, "_orig_mod", module)
        self._base = adapters.base_of(self._model)
        self._is_unloaded = adapters.is_unloaded(self._model)
        if self._is_unloaded:
            self._model = self._base
        #: The adapters' configs by name. A model that has any is saved without its base.
        self.adapters = self._model.peft_config if adapters.has_adapters(self._model) else {}
        if not self.adapters and not internals.is_model(self._model):
            raise StokeError(
                f"save_pretrained writes models of transformers and PEFT, and "
                f"{internals.plain_class(self._model).__name__} is neither. Use "
                f"s.full_state_dict(), or s.save() and then `stoke-like checkpoint export`. For "
                f"such a model inside it, call that one's own save_pretrained on rank 0, inside "
                f"`with s.unsharded() as module:`."
            )
        computed = any(config.is_prompt_learning for config in self.adapters.values())
        if (computed and sharded) or (getattr(module, "hf_quantizer", None) and not self.adapters):
            raise StokeError(
                "Only its own save_pretrained can write a quantized model or a sharded prompt "
                "encoder. Call that on rank 0, inside `with s.unsharded() as module:`."
            )

    def check(self, folder: Path) -> None:
        """Refuse a folder in which the result would be read together with another model's files."""
        # transformers applies any adapter in a folder to any model in it.
        base = getattr(self._base, "name_or_path", "")
        if not self.adapters and (folder / adapters.CONFIG).exists():
            other = "an adapter, which from_pretrained would apply to this model"
        elif self.adapters and (folder / "config.json").exists() and not _is_same(base, folder):
            other = "a model, which from_pretrained would take for this adapter's base"
        else:
            return
        raise CheckpointError(f"it holds {other}. Choose another folder.")

    def weights(
        self, state: dict[str, Tensor], dtype: torch.dtype | None
    ) -> dict[str, dict[str, Tensor]]:
        """The tensors of each file, by its path in the folder, from a pending state dict."""
        state = {key.replace("_orig_mod.", ""): value for key, value in state.items()}
        if self._is_unloaded:
            state = {adapters.key_without_peft_model(key): value for key, value in state.items()}
        if dtype is not None:
            state = self._cast(state, dtype)
        if not self.adapters:
            return {WEIGHTS: internals.convert_for_saving(self._model, state)}
        return {
            str(_place(name) / adapters.WEIGHTS): adapters.saved_tensors(self._model, state, name)
            for name in self.adapters
        }

    def write_configs(self, folder: Path, dtype: torch.dtype) -> None:
        """Write the files that describe the model. `dtype` is what it is to be loaded in."""
        for name in self.adapters:
            adapters.write_config(self._model, name, folder / _place(name))
        if self.adapters:
            return
        model, config = self._model, copy.deepcopy(self._model.config)
        kind = internals.plain_class(model)
        config.architectures = [kind.__name__]
        for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
            if part is not None:
                part.dtype = dtype
        if model.is_remote_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(kind.__new__(kind), folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)

    def _cast(self, state: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """A tied weight stays one tensor."""
        kept = internals.is_model(self._base) and internals.kept_in_fp32(self._base, dtype)
        cast: dict[int, Tensor] = {}
        with recording():
            for key, value in state.items():
                stays = not value.is_floating_point() or (kept and kept(key))
                cast.setdefault(id(value), value if stays else value.to(dtype))
        return {key: cast[id(value)] for key, value in state.items()}


def _place(adapter: str) -> Path:
    return Path("" if adapter == "default" else adapter)


def _is_same(name: str, folder: Path) -> bool:
    return os.path.isdir(name) and folder.samefile(name)
