"""The private parts of transformers that we use. They are known for transformers 5.27.

Its public interface loads and saves only whole models. Its rules for renamed, fused, tied and
ignorable keys are in these functions, which we run on pending tensors and do not imitate.
"""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from stoke_like.errors import StokeError
from stoke_like.pretrained.pending import is_pending, recording
from stoke_like.runtime.patching import replace

_WAY_OUT = "Install the extra: pip install 'stoke_like[transformers]'."


def is_model(module: object) -> bool:
    """Whether `module` is a model of transformers. This imports nothing."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def plain_class(model: nn.Module) -> Any:
    """The class that the model had before FSDP2 derived one from it."""
    return next(c for c in type(model).__mro__ if not c.__module__.startswith("torch.distributed"))


def require_transformers() -> None:
    """Raise `StokeError` unless a transformers is installed that has the parts used here."""
    try:
        import transformers
    except ImportError as error:
        raise StokeError(f"This needs transformers. {_WAY_OUT}") from error
    try:
        from transformers.modeling_utils import LoadStateDictConfig  # noqa: F401
    except ImportError as error:
        raise StokeError(
            f"This does not work with transformers {transformers.__version__}. {_WAY_OUT}"
        ) from error


def read_file(path: str, device: str, weights_only: bool) -> dict[str, Tensor]:
    """The tensors in a file of weights. On "meta", only its header is read and checked."""
    from transformers.modeling_utils import load_state_dict

    return dict(load_state_dict(path, device, weights_only, disable_mmap=False))


@contextlib.contextmanager
def reading_late(
    open_file: Callable[..., dict[str, Tensor]], check_config: Callable[[Any], None]
) -> Iterator[None]:
    """A context in which `from_pretrained` takes a file's tensors from `open_file`.

    `check_config` sees the model's config before any weights are downloaded.
    """
    from transformers import modeling_utils

    base = modeling_utils.PreTrainedModel
    load, get_quantizer = base._load_pretrained_model, modeling_utils.get_hf_quantizer

    def load_late(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **options: Any
    ) -> Any:
        if state_dict is None:
            state_dict = {}
            for path in checkpoint_files:
                state_dict |= open_file(path, weights_only=load_config.weights_only)
        with _converting():
            return load(model, state_dict, checkpoint_files, load_config, **options)

    def checked(config: Any, *args: Any, **kwargs: Any) -> Any:
        check_config(config)
        return get_quantizer(config, *args, **kwargs)

    with contextlib.ExitStack() as undo:
        replace(base, "_load_pretrained_model", staticmethod(load_late), undo)
        replace(modeling_utils, "get_hf_quantizer", checked, undo)
        yield


@contextlib.contextmanager
def _converting() -> Iterator[None]:
    """Record the conversions, without the bar that would claim that weights are being loaded."""
    from transformers.utils.logging import set_tqdm_hook

    earlier = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        with recording():
            yield
    finally:
        set_tqdm_hook(earlier)


@attrs.frozen
class Converted:
    """A file's tensors as a model would load them."""

    tensors: dict[str, Tensor]
    #: Keys that the model lacks, without those that it declares ignorable.
    unexpected: set[str]
    #: The shapes in the file that differ from the model's.
    misfits: dict[str, torch.Size]
    #: Keys that the file lacks, and that the model declares ignorable.
    optional: set[str]


def empty_twin(model: Any) -> Any:
    """A model of the same class and config, on the meta device."""
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return plain_class(model)(copy.deepcopy(model.config))


def convert_for_loading(twin: Any, tensors: dict[str, Tensor]) -> Converted:
    """Load a file's pending `tensors` into a model on the meta device, in the file's types."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    rules = get_model_conversion_mapping(twin)
    settings = LoadStateDictConfig(weight_mapping=rules, dtype_plan={"*": None})
    with _converting():
        report, _ = convert_and_load_state_dict_in_model(twin, tensors, settings)
    missing = set(report.missing_keys)
    twin._adjust_missing_and_unexpected_keys(report)
    return Converted(
        {key: value for key, value in twin.state_dict().items() if is_pending(value)},
        set(report.unexpected_keys),
        {key: shape for key, shape, _ in report.mismatched_keys},
        missing - report.missing_keys,
    )


def convert_for_saving(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict as `save_pretrained` writes it: tied weights once, and in the files' layout."""
    from transformers.core_model_loading import revert_weight_conversion

    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    left_out = {key for key, source in ties.items() if state.get(key) is state.get(source)}
    left_out.update(model._keys_to_ignore_on_save or ())
    with recording():
        kept = {key: value for key, value in state.items() if key not in left_out}
        return dict(revert_weight_conversion(model, kept))


def kept_in_fp32(model: Any, dtype: torch.dtype) -> Callable[[str], bool]:
    """A test for the keys that the model keeps in fp32 when it is loaded in `dtype`."""
    from transformers.core_model_loading import build_glob_alternation

    patterns = list(model._get_dtype_plan(dtype))
    kept = build_glob_alternation(patterns)[0] if patterns else None
    return lambda key: bool(kept and kept.search(key))
