"""One forward and backward of a twin, and how those of a cut twin differ from an uncut one's."""

import contextlib
from collections.abc import Iterator

import attrs
import torch
from torch import Tensor, nn

from stoke_like.cutting.randomness import seeded, state_of
from stoke_like.cutting.tensor.probes import Probe, per_head_places
from stoke_like.cutting.twins import TOLERANCE, WithoutDropout, differences
from stoke_like.parallel.regions import Piece
from stoke_like.runtime.nests import tensors_in
from stoke_like.runtime.patching import replaced


@attrs.frozen
class Conditions:
    """What the two twins of a comparison have in common."""

    probe: Probe
    device: torch.device
    dtype: torch.dtype
    #: Only for a block that cannot run without it, as with a kernel that takes only 16 bits.
    autocast: bool = False
    #: For a block that draws random numbers in some other way than by dropout.
    evaluates: bool = False
    dropout: bool = False

    @property
    def tolerance(self) -> float:
        """The relative difference that rounding explains."""
        return 10 * TOLERANCE if self.autocast else TOLERANCE


@attrs.frozen
class Trial:
    """What a twin has computed."""

    outputs: list[Tensor]
    #: What it has left in its buffers and attributes.
    kept: dict[str, Tensor]
    #: Of the inputs and the parameters, by name. One that the outputs do not depend on is zeros.
    gradients: dict[str, Tensor]
    has_drawn: bool
    #: The inputs that could be divided by heads.
    per_head: list[int]


def run_trial(twin: nn.Module, conditions: Conditions, ranks: int) -> Trial:
    """Run a twin, and leave it as it was. Each output's gradient is random, but always the same."""
    device = conditions.device
    (args, kwargs), leaves = conditions.probe.inputs(conditions.dtype)
    leaves |= {name: p for name, p in twin.named_parameters() if p.requires_grad}
    inputs = list(tensors_in((args, kwargs)))
    versions = [x._version for x in inputs]
    states = {place: seeded(place, 2) for place in (torch.device("cpu"), device)}
    with _restored(twin), contextlib.nullcontext() if conditions.dropout else WithoutDropout():
        twin.train(twin.training and not conditions.evaluates)
        with torch.autocast(device.type, torch.bfloat16, enabled=conditions.autocast):
            outputs = list(tensors_in(twin(*args, **kwargs)))
        kept = {name: x.detach() for name, x in _kept_tensors(twin)}
        generator = torch.Generator().manual_seed(3)
        if roots := [x for x in outputs if x.requires_grad]:
            seeds = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in roots]
            torch.autograd.backward(roots, seeds)
    gradients = {}
    for name, leaf in leaves.items():
        gradients[name] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()
        leaf.grad = None
    has_drawn = any(not torch.equal(state_of(place), state) for place, state in states.items())
    # A copy of a rank's heads would lose what the block writes to a cache.
    is_written = [x._version for x in inputs] != versions or any(
        isinstance(value, (list, dict)) for value in (*args, *kwargs.values())
    )
    per_head = [] if is_written else per_head_places((args, kwargs), ranks)
    return Trial([x.detach() for x in outputs], kept, gradients, has_drawn, per_head)


@contextlib.contextmanager
def _restored(twin: nn.Module) -> Iterator[None]:
    before = [(vars(layer), dict(vars(layer))) for layer in twin.modules()]
    try:
        with contextlib.ExitStack() as stack:
            for layer in twin.modules():
                copies = {k: b if b is None else b.clone() for k, b in layer._buffers.items()}
                stack.enter_context(replaced(layer, "_buffers", copies))
            yield
    finally:
        for attributes, old in before:
            attributes.clear()
            attributes.update(old)


def _kept_tensors(twin: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, layer in twin.named_modules():
        for key, value in (vars(layer) | layer._buffers).items():
            if isinstance(value, Tensor) and value.is_floating_point():
                yield f"{path}.{key}".lstrip("."), value


def find_faults(
    cut: Trial, whole: Trial, pieces: dict[str, Piece], tolerance: float
) -> list[tuple[str, str, float]]:
    """What differs, as (kind, name, relative difference), in the order in which it is computed."""
    faults = []
    for place, pair in enumerate(zip(cut.outputs, whole.outputs, strict=True)):
        got, expected = ({f"output {place}": x} for x in pair)
        faults += [("output", *item) for item in differences(got, expected).items()]
    for name, value in whole.kept.items():
        # One of another shape holds this rank's features, as a cache does.
        if name in cut.kept and cut.kept[name].shape == value.shape:
            faults += [("kept", *item) for item in differences(cut.kept, {name: value}).items()]
    expected = {n: pieces[n].read(g) if n in pieces else g for n, g in whole.gradients.items()}
    faults += [("gradient", *item) for item in differences(cut.gradients, expected).items()]
    return [fault for fault in faults if fault[2] > tolerance]
