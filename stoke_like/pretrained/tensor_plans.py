"""What transformers and PEFT say about cutting a model's matrices. This imports neither."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from stoke_like.pretrained.internals import is_model

#: Styles of transformers for which we have no cut. The module around such a layer stays whole.
STYLES_LEFT_WHOLE = frozenset(
    {"all_reduce", "local_params", "mla_kv_a_proj", "moe_tp_experts", "grouped_gemm"}
    | {"unit_colwise", "unit_rowwise", "moe_identity_expert", "ep_router", "ep_dispatch_experts"}
)


def is_conv1d(layer: nn.Module) -> bool:
    """Whether this is GPT-2's linear layer, whose weight is transposed and whose width is `nf`."""
    return any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__) and hasattr(layer, "nf")


def is_wrapper(module: nn.Module) -> bool:
    """Whether this is one of the modules that PEFT puts around a whole model."""
    names = {kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("peft.")}
    return not names.isdisjoint({"PeftModel", "PeftMixedModel", "BaseTuner"})


def library_plan(module: nn.Module) -> dict[str, str] | None:
    """The plan of a model of transformers, which may be empty. None for any other module."""
    if not is_model(module):
        return None
    return dict(_plan_of_gpt2(module)) | dict(getattr(module, "tp_plan", None) or {})


def _plan_of_gpt2(model: nn.Module) -> Iterator[tuple[str, str]]:
    """GPT-2 and its relatives come without a plan, and are known by their layers."""
    for name, module in model.named_modules():
        inner = {key: adapted_layer(child) for key, child in module.named_children()}
        found = {key for key, layer in inner.items() if is_conv1d(layer)}
        if found == {"c_fc", "c_proj"}:
            styles = {"c_fc": "colwise"}
        elif found == {"c_attn", "c_proj"}:
            styles = {"c_attn": "packed_colwise:3"}
        elif found == {"q_attn", "c_attn", "c_proj"}:
            styles = {"q_attn": "colwise", "c_attn": "packed_colwise:2"}
        else:
            continue
        for key, style in (styles | {"c_proj": "rowwise"}).items():
            yield f"{name}.{key}", style


def adapted_layer(layer: nn.Module) -> nn.Module:
    """The layer that an adapter of PEFT stands around, or else `layer` itself."""
    inner = layer._modules.get("base_layer")
    return layer if inner is None else adapted_layer(inner)


def lora_factors(layer: nn.Module) -> tuple[list[nn.Module], list[nn.Module]] | None:
    """The A and B layers of a linear layer with plain LoRA, and None for any other module.

    A variant such as DoRA reads the base weight itself, and would compute with a piece of it.
    """
    is_lora = (type(layer).__module__, type(layer).__name__) == ("peft.tuners.lora.layer", "Linear")
    if not is_lora or getattr(layer, "lora_variant", None):
        return None
    first, second = (list(layer.get_submodule(name).children()) for name in ("lora_A", "lora_B"))
    return first, second


def describe_adapter(layer: nn.Module) -> str:
    """The kind of a layer, for a message. A variant of LoRA goes by its own name."""
    variants = [type(variant).__name__ for variant in getattr(layer, "lora_variant", {}).values()]
    kind = type(layer)
    return f"{kind.__module__}.{kind.__name__}" + (f" with {variants[0]}" if variants else "")


def attention_kernel(module: nn.Module) -> str | None:
    """The name of the function by which a layer of transformers attends. A script may change it."""
    return getattr(vars(module).get("config"), "_attn_implementation", None)


def discards_attention_weights(module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether this is a layer of transformers whose attention weights nobody has asked for.

    Its eager attention returns them at each call. `output_attentions` collects them by a hook.
    """
    # A script's own hook does not count, since the other ranks may not have it.
    if not _is_of_transformers(type(module)) or any(
        map(_is_of_transformers, module._forward_hooks.values())
    ):
        return False
    config = vars(module).get("config")
    asked = kwargs.get("output_attentions") or getattr(config, "output_attentions", False)
    return config is not None and not asked and not any(arg is True for arg in args)


def _is_of_transformers(definition: object) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("transformers.")
