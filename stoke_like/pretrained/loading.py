"""`from_pretrained`: a pretrained model whose weights are still on the disk."""

import os
import threading
from typing import Any

import torch
from torch import nn

from stoke_like.errors import CheckpointError, StokeError
from stoke_like.pretrained import internals
from stoke_like.pretrained.files import is_full_disk, pending_tensors
from stoke_like.pretrained.pending import fill, is_pending
from stoke_like.pretrained.progress import progress_class

# Keywords by which transformers would place or shard the weights itself.
_PLACING = ("device_map", "tp_plan", "tp_size", "distributed_config", "device_mesh")
_QUANTIZING = ("quantization_config", "gguf_file", "load_in_4bit", "load_in_8bit")
_QUANTIZED = (
    "Only plain tensors can be read late and sharded. Use the model's unquantized release, or "
    "load it with transformers' own from_pretrained, whole on every rank."
)
_MARK = "_stoke_like_pretrained"
# transformers is patched for the length of a call.
_ONE_AT_A_TIME = threading.RLock()


def from_pretrained(cls: Any, name: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Like `cls.from_pretrained(name, **kwargs)`, but read no weights yet.

    `cls` is a model class of transformers, such as `AutoModelForCausalLM`, and `name` is a folder
    or a name on the Hub. `Stoke(...)` or `add_frozen` reads the weights, a few at a time, so that
    no rank needs room for a model that is going to be sharded. A weight that is used before then is
    read at that moment.

    Raises:
        CheckpointError: The model cannot be found, downloaded or read.
        StokeError: The model is quantized, or transformers cannot build it.
    """
    if not isinstance(cls, type) or not hasattr(cls, "from_pretrained"):
        raise TypeError(
            f"from_pretrained takes a model class and then a name, as in "
            f'from_pretrained(AutoModelForCausalLM, "my/model"), not {cls!r:.60}.'
        )
    for key in (key for key in (*_PLACING, *_QUANTIZING) if kwargs.get(key) not in (None, False)):
        way_out = "The backend places the weights: leave it out." if key in _PLACING else _QUANTIZED
        raise StokeError(f"from_pretrained does not take {key}. {way_out}")
    internals.require_transformers()
    name = os.fspath(name)
    if not os.path.isdir(name):
        kwargs.setdefault("tqdm_class", progress_class(name))
    try:
        with _ONE_AT_A_TIME, internals.reading_late(pending_tensors, _refuse_quantized):
            result = cls.from_pretrained(name, **kwargs)
    except Exception as error:
        raise explained(error, name) from error
    model = result[0] if kwargs.get("output_loading_info") else result
    if not isinstance(model, nn.Module):
        raise TypeError(f"{cls.__name__} is no model. Call its own from_pretrained.")
    for buffer in model.buffers():
        fill(buffer)
    for part in filter(internals.is_model, model.modules()):
        setattr(part, _MARK, True)
    return result


def is_pretrained(module: nn.Module) -> bool:
    """Whether a part of `module` comes from `from_pretrained`.

    The ranks agree on this even if one of them has already read all the weights.
    """
    marked = any(_MARK in vars(part) for part in module.modules())
    return marked or any(map(is_pending, module.parameters()))


def empty_model(name: str) -> nn.Module:
    """The model that a folder's or a Hub name's config describes, on the meta device."""
    internals.require_transformers()
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        _refuse_quantized(config)
        named = getattr(transformers, next(iter(config.architectures or []), ""), None)
        with torch.device("meta"):
            model: nn.Module = (named or transformers.AutoModel.from_config)(config)
    except Exception as error:
        raise explained(error, name) from error
    return model.to(config.dtype) if config.dtype else model


def explained(error: Exception, name: str) -> StokeError:
    """The error to raise for one that came while the model `name` was being opened."""
    from huggingface_hub import errors

    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)

    def caused_by(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    text = str(error)
    if is_full := any(map(is_full_disk, causes)):
        text = "the disk is full. Free some space, or set HF_HOME to a folder on a larger disk."
    elif caused_by(errors.GatedRepoError):
        text = (
            "it is gated. Accept its terms on its page on the Hub, and then run `hf auth login` or "
            "set HF_TOKEN on every host."
        )
    elif caused_by(errors.RepositoryNotFoundError, errors.HFValidationError):
        text = (
            "it is neither a folder nor a model that the Hub shows you. Check the spelling. For a "
            "private model, run `hf auth login` or set HF_TOKEN on every host."
        )
    elif caused_by(errors.HfHubHTTPError) and not caused_by(errors.RevisionNotFoundError):
        text = f"its download failed. {text.strip()} Files that have arrived whole are kept."
    elif not isinstance(error, (OSError, StokeError)):
        text = f"{type(error).__name__}: {text}"
    kind = CheckpointError if is_full or caused_by(OSError) else StokeError
    return kind(f"Cannot load {name}: {text}")


def _refuse_quantized(config: Any) -> None:
    for part in (config, config.get_text_config(decoder=True)):
        if getattr(part, "quantization_config", None):
            raise StokeError(f"it is quantized. {_QUANTIZED}")
