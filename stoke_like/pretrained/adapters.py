"""What PEFT does to a model: its names, its adapters' initial values, and its folders."""

import copy
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from stoke_like.errors import StokeError
from stoke_like.pretrained import internals
from stoke_like.pretrained.pending import recording
from stoke_like.runtime.patching import replace

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_PREFIX = "base_model.model."
_COPY = r"\.modules_to_save\.[^.]+"


def is_peft_model(module: object) -> bool:
    """Whether `module` is a `PeftModel`. This imports nothing."""
    library = sys.modules.get("peft")
    return library is not None and isinstance(module, library.PeftModel)


def has_adapters(module: nn.Module) -> bool:
    """Whether `module` is a `PeftModel`, or a model of transformers with adapters put into it."""
    return is_peft_model(module) or (internals.is_model(module) and hasattr(module, "peft_config"))


def is_unloaded(module: Any) -> bool:
    """Whether `module` is a `PeftModel` of which `merge_and_unload()` has left only the base."""
    if not is_peft_model(module):
        return False
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer

    has_layers = any(isinstance(layer, BaseTunerLayer) for layer in module.modules())
    # A prompt encoder has no such layers either, but nor has it a tuner.
    is_tuned = isinstance(module.base_model, BaseTuner)
    return is_tuned and not has_layers and not has_adapters(module.get_base_model())


def key_without_peft_model(key: str) -> str:
    """A key of an unloaded `PeftModel`, as its base has it."""
    return key.removeprefix(_PREFIX)


def base_of(module: Any) -> Any:
    """The model inside a `PeftModel`, and any other module itself."""
    return module.get_base_model() if is_peft_model(module) else module


def key_in_base(key: str) -> str:
    """A key without what PEFT's wrappers add to it. A trained copy gets its original's."""
    return re.sub(rf"\.(base_layer|original_module)(?=\.)|{_COPY}", "", f".{key}")[1:]


def original_of(name: str) -> str:
    """The name of the tensor that `modules_to_save` has copied as `name`, or else `name`."""
    return re.sub(_COPY, ".original_module", name)


def initializers(name: str, path: Sequence[Any]) -> list[Callable[[], object]] | None:
    """How PEFT initializes the layer `name`, or None if that is no part of an adapter.

    `path` has the modules from the layer outwards. Raises `StokeError` where PEFT computes the
    values from others, or in a constructor that cannot be run again.
    """
    if "peft" not in sys.modules:
        return None
    from peft.tuners.lora import LoraLayer
    from peft.tuners.tuners_utils import BaseTunerLayer

    layer, steps = path[0], name.split(".")[::-1]
    own = [layer.reset_parameters] if hasattr(layer, "reset_parameters") else []
    configs: Any = next((m.peft_config for m in path if hasattr(m, "peft_config")), {})
    for depth, module in enumerate(path[1:]):
        if is_peft_model(module) and steps[depth] == "prompt_encoder":
            if getattr(configs[steps[depth - 1]], "prompt_tuning_init", "RANDOM") == "RANDOM":
                return own
            raise _cannot_initialize(name)
        if isinstance(module, BaseTunerLayer) and steps[depth] != "base_layer":
            # A layer of LoRA is named after its adapter. A ParameterDict holds those of all.
            chosen = [steps[depth - 1]] if depth else list(layer)
            kinds = {a: getattr(configs.get(a), "init_lora_weights", None) for a in chosen}
            plain = isinstance(module, LoraLayer) and not module.lora_variant.keys() & kinds.keys()
            if not plain or not all(kind in (True, False, "gaussian") for kind in kinds.values()):
                raise _cannot_initialize(name)
            return own + [partial(module.reset_lora_parameters, *item) for item in kinds.items()]
    return None


def _cannot_initialize(name: str) -> StokeError:
    return StokeError(
        f"{name!r} belongs to an adapter whose initial values were lost on the meta device, where "
        f"only plain LoRA's can be made again. Get the base model from "
        f"stoke_like.from_pretrained(...), which takes no memory either, and add the adapter to "
        f"that, outside `with torch.device('meta')`."
    )


def saved_tensors(
    model: Any, state: dict[str, Tensor], adapter: str, embeddings: bool | str = "auto"
) -> dict[str, Tensor]:
    """What PEFT saves of the pending tensors `state` for one adapter, under its keys."""
    from peft import get_peft_model_state_dict

    with recording(), ExitStack() as undo:
        # PEFT asks each trained copy for its own state dict, which a sharded module cannot give.
        for name, layer in model.named_modules():
            if re.search(f"{_COPY}$", name):
                start = f"{name}.".replace("_orig_mod.", "")
                own = {k.removeprefix(start): v for k, v in state.items() if k.startswith(start)}
                replace(layer, "state_dict", own.copy, undo)
        saved = get_peft_model_state_dict(model, state, adapter, save_embedding_layers=embeddings)
    prefix = "" if is_peft_model(model) else _PREFIX
    return {prefix + key: value for key, value in saved.items()}


def write_config(model: Any, adapter: str, folder: Path) -> None:
    """Write an adapter's config, with the additions that PEFT makes when it saves one."""
    config, base = copy.copy(model.peft_config[adapter]), base_of(model)
    config.inference_mode = True
    config.base_model_name_or_path = (
        config.base_model_name_or_path or vars(base).get("name_or_path") or None
    )
    kind = internals.plain_class(base)
    mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else mapping)
