"""What an optimizer keeps, and what its step takes for a while, from a step on fake tensors."""

from typing import Any

import attrs
import torch
from torch import Tensor
from torch.optim import Optimizer

from stoke_like.memory.fakes import Fakes
from stoke_like.memory.job import OPTIMIZERS, WHOLE_STATE
from stoke_like.memory.recorder import Recorder
from stoke_like.model.widening import SIXTEEN_BITS
from stoke_like.runtime.nests import tensors_in
from stoke_like.training.optimizer_binding import Place
from stoke_like.training.optimizer_parts import groups_in, optimizers_in
from stoke_like.training.optimizer_twin import twin_of


@attrs.frozen
class Step:
    """An optimizer's memory for the whole model."""

    #: The closest of the optimizers that the formula knows.
    name: str
    #: The bytes of its state. None leaves them to the formula.
    state: int | None = None
    #: The most bytes that its step takes beside that.
    temporaries: int = 0
    #: The bytes of the largest tensor that it steps, and of all.
    largest: int = 0
    total: int = 0

    def temporaries_of(self, share: float, *, whole_tensors: bool) -> float:
        """The same for a rank with a `share` of the elements, in whole tensors or of each."""
        if not whole_tensors:
            return share * self.temporaries
        # A step that takes one tensor at a time needs a few copies of the largest.
        one_by_one = min(self.temporaries, 3 * min(self.largest, share * self.total))
        return max(share * self.temporaries, one_by_one)


def step_of(optimizer: Optimizer | str | None, device: torch.device) -> Step:
    """Measure a copy of `optimizer`. One that cannot step on fakes is counted by its name."""
    if optimizer is None or isinstance(optimizer, str):
        return Step(optimizer or "none")
    names = [type(each).__name__.lower() for each in optimizers_in(optimizer)]
    name = next((n for n in (*WHOLE_STATE, *OPTIMIZERS) if n in names), "adam")
    stepped = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    if not stepped:
        return Step("none")
    sizes = [4 * p.numel() for p in stepped]
    try:
        state, temporaries = _traced(optimizer, stepped, device)
    except Exception:
        state, temporaries = None, sum(sizes)
    return Step(name, state, temporaries, max(sizes), sum(sizes))


def _traced(
    optimizer: Optimizer, stepped: list[Tensor], device: torch.device
) -> tuple[int | None, int]:
    recorder = Recorder(fakes := Fakes(), device)

    def like(tensor: Tensor) -> Tensor:
        dtype = torch.float32 if tensor.dtype in SIXTEEN_BITS else tensor.dtype
        return fakes.empty(tensor.shape, dtype, device)

    masters = {id(p): like(p).requires_grad_() for p in stepped}
    for master in masters.values():
        master.grad = like(master)
    with recorder.recording():
        places = {key: Place(master.shape, master, like) for key, master in masters.items()}
        twin, _ = twin_of(optimizer, places)
        for group in groups_in(twin) if device.type == "cuda" else ():
            # torch's default on CUDA, which it does not take for fake tensors.
            if group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True
        recorder.peak = recorder.live
        twin.step()
    states: list[Any] = [list(each.state.values()) for each in optimizers_in(twin)]
    temporaries = recorder.peak - recorder.live
    for tensor in tensors_in(states):
        recorder.count(tensor)
    return recorder.live, temporaries
