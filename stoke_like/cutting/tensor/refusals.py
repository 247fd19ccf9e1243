"""What the self-check says when a cut is wrong."""

import attrs

from stoke_like.cutting.tensor.plan import Block
from stoke_like.cutting.tensor.styles import Kind
from stoke_like.errors import StokeError
from stoke_like.runtime.warning import warn_the_script

_WAY_OUT = (
    "Otherwise, in the plan of a TensorParallelConfig, give these layers 'colwise_gather_output' "
    "and 'rowwise_split_input', which keep their activations whole, or leave them out."
)
_WHOLE_HEADS = (
    "Between a 'colwise' and a 'rowwise' layer each rank has only its own features. So heads must "
    "divide among the ranks, nothing may mix features there as a norm or a softmax does, and a "
    "fused layer needs its sections, as in 'packed_colwise:3' for q, k and v."
)


@attrs.frozen
class Failure:
    """Why one fit is wrong: it raised `error`, or it has `faults` as `find_faults` lists them."""

    error: str = ""
    faults: list[tuple[str, str, float]] = attrs.Factory(list)
    #: The names of the block's parameters that are cut.
    cut: frozenset[str] = frozenset()


def refusal(block: Block, failures: list[Failure], ranks: int) -> StokeError:
    """The error for a block for which every fit has failed. It tells of the closest."""
    failure = min(failures, key=lambda failure: (bool(failure.error), len(failure.faults)))
    names = [repr(layer.name) for layer in block.layers if layer.kind is not Kind.SUMMED]
    return StokeError(
        f"The tensor-parallel plan is wrong for {block.label}. With {', '.join(names)} cut among "
        f"{ranks} ranks, {_finding(block, failure)} {_WAY_OUT}"
    )


def _finding(block: Block, failure: Failure) -> str:
    if failure.error:
        return f"the block fails ({failure.error}). {_WHOLE_HEADS}"
    kind, name, size = failure.faults[0]
    prefix, by = f"{block.name}." if block.name else "", f"differs by {size:.1%} from the uncut one"
    if kind == "output":
        return f"its {name} {by}. {_WHOLE_HEADS}"
    if kind == "kept":
        return f"the value that it keeps in {prefix + name!r} {by}. {_WHOLE_HEADS}"
    parameters = [fault for fault in failure.faults if not fault[1].startswith("input ")]
    whole = [repr(prefix + name) for _, name, _ in parameters if name not in failure.cut]
    if len(whole) == len(failure.faults):
        return (
            f"its output is right, but the gradient of {', '.join(whole)} {by}. A layer that stays "
            f"whole needs the style 'replicated_with_grad_allreduce' if, and only if, it sees just "
            f"one rank's features."
        )
    what = f"its {name}" if name.startswith("input ") else repr(prefix + name)
    return (
        f"its output is right, but the gradient of {what} {by}. A whole tensor, such as a gate, "
        f"may meet one rank's features only through a 'colwise' layer."
    )


def warn_of_partial_values(block: Block, names: list[str]) -> None:
    """Warn if the block leaves one rank's features in these buffers or attributes."""
    if names:
        warn_the_script(
            f"Under tensor_parallel, {block.label} keeps only this rank's heads or features in "
            f"{', '.join(map(repr, names))}. That suits a cache. If a loss or a log reads it, "
            f"return it from the block's forward, which makes it whole. {_WAY_OUT}"
        )


def unchecked(block: Block, error: Exception) -> StokeError:
    """The error for a block whose uncut twin does not run."""
    return StokeError(
        f"The cut of {block.label} cannot be checked, because an uncut copy with random weights "
        f"fails on the inputs of this call ({type(error).__name__}: {error}). If the inputs are "
        f"right, leave its layers out of the plan of a TensorParallelConfig."
    )
