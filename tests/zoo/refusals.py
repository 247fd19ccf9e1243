"""The cells that end in a `StokeError`, each with its words and its way out.

A refusal belongs here only if its message is true of the model. A cell that is listed and comes
out exact fails, so the table holds no more than what is refused.
"""

import attrs

from stoke_like import DeepspeedConfig, DeepspeedLeafModuleConfig, DeepspeedZeROConfig, FSDP2Config


@attrs.frozen
class Listed:
    """A refusal that the zoo accepts."""

    #: What the message must have, on every rank.
    words: tuple[str, ...]
    #: The config that the message advises. The cell runs again with it, and must then be exact.
    way_out: object


def _different_modules(chooser):
    """ZeRO-3, where the data decides which children of the class `chooser` a rank runs."""
    zero = DeepspeedZeROConfig(leaf_module=DeepspeedLeafModuleConfig(classes=[chooser]))
    words = ("must run the same modules", "DeepspeedZeROConfig.leaf_module")
    return Listed(words, DeepspeedConfig(zero_optimization=zero))


def _different_blocks(chooser):
    """The same under FSDP2, where those children are blocks."""
    return Listed(("must run the same blocks", "FSDP2Config(wrap="), FSDP2Config(wrap=[chooser]))


#: By backend and architecture.
REFUSALS = {
    ("fsdp2", "adaptive_softmax"): _different_blocks("AdaptiveLogSoftmaxWithLoss"),
    ("deepspeed-zero3", "adaptive_softmax"): _different_modules("AdaptiveLogSoftmaxWithLoss"),
    ("deepspeed-zero3", "switch"): _different_modules("SwitchTransformersSparseMLP"),
}


def _mixes(layer, operation):
    return f"{layer}' mixes positions outside attention, by {operation}", "context_parallel=1"


_CONTEXT = {
    # Its relative attention shifts each row of the scores against the one before.
    "xlnet": _mixes("rel_attn", "getitem"),
    # It lays its window of attention out as overlapping chunks of the sequence.
    "longformer": _mixes("attention.self", "pad"),
    "convbert": _mixes("depthwise", "conv1d"),
    "mamba": _mixes("mixer", "conv1d"),
    "mamba2": _mixes("mixer", "conv1d"),
    "rwkv": _mixes("time_shift", "pad"),
    "recurrent_gemma": _mixes("conv_1d", "conv1d"),
    "jamba": _mixes("mamba", "conv1d"),
    "qwen3_next": _mixes("linear_attn", "conv1d"),
}
_WITHOUT_A_PLAN = """
    opt bloom falcon xlnet reformer bert roberta albert deberta_v2 modernbert longformer mobilebert
    convbert t5 bart marian mamba mamba2 rwkv recurrent_gemma gpt_oss switch
"""
_TENSOR = dict.fromkeys(_WITHOUT_A_PLAN.split(), ("needs a plan", "TensorParallelConfig(plan="))
#: By the kind of parallelism and the language model: the words that the message must have.
CUT_REFUSALS = {
    (kind, name): words
    for kind, listed in {"tensor": _TENSOR, "context": _CONTEXT}.items()
    for name, words in listed.items()
}
