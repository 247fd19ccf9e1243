"""Collectives that behave alike in one process and on every backend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial, reduce
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from stoke_like.liveness.failures import FollowOnError
from stoke_like.liveness.lockstep import Lockstep
from stoke_like.parallel.gathering import Contribution
from stoke_like.parallel.joining import GatherOptions, join
from stoke_like.parallel.links import Links
from stoke_like.runtime.nests import map_tensors, tensors_in

T = TypeVar("T")

_OPS: dict[str, tuple[Any, Callable[..., Tensor]]] = {
    "mean": (dist.ReduceOp.SUM, torch.add),
    "sum": (dist.ReduceOp.SUM, torch.add),
    "min": (dist.ReduceOp.MIN, torch.minimum),
    "max": (dist.ReduceOp.MAX, torch.maximum),
}
_BROADCAST_BYTES = 2**26
# A larger tensor goes round Gloo's ring, which sends fewer bytes but takes two hops for each rank.
_SMALL_BYTES, _SMALL_BYTES_PER_RANK = 2**18, 2**13
_EXCHANGE = "an exchange of objects"
_ALONE = nullcontext()
_PLAIN = GatherOptions()


class Communicator:
    """A group of ranks, this process's place in it, and the collectives over it.

    Ranks are counted within the group, and "main" is its rank 0. `Mesh` has one for each axis.
    Tensors on the accelerator travel on `group`. Everything else travels on `host_group`, over
    Gloo, so that control messages never wait for the device. Objects and small tensors go by
    `links`, in few hops. Another transport keeps its own algorithms.
    """

    def __init__(
        self,
        device: torch.device,
        group: dist.ProcessGroup | None,
        host_group: dist.ProcessGroup | None,
        *,
        lockstep: Lockstep | None = None,
        timeout: float = 600.0,
        label: str = "",
    ) -> None:
        self._lockstep = lockstep
        self._label = label
        self.timeout = timeout
        self.device = device
        self.group = group
        self.host_group = host_group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()
        self._links = Links(host_group) if host_group and self.size > 1 else None
        #: The links, where they are to take the place of the transport's own collectives.
        self._tree = self._links if self._links and self._links.is_gloo else None

    @classmethod
    def alone(cls, device: torch.device) -> "Communicator":
        """A group of this process alone, which needs no process group."""
        return cls(device, None, None)

    def on_groups(self, group: dist.ProcessGroup, host_group: dist.ProcessGroup) -> "Communicator":
        """A communicator for some of these ranks, whose calls are checked together with ours."""
        return Communicator(
            self.device,
            group,
            host_group,
            lockstep=self._lockstep,
            timeout=self.timeout,
            label=self._label,
        )

    @property
    def links(self) -> Links:
        """The connections to the other ranks, of which there must be some."""
        assert self._links is not None
        return self._links

    @property
    def uses_nccl(self) -> bool:
        """Whether tensors on the device travel over NCCL."""
        on_gpus = self.group is not None and self.device.type == "cuda"
        return on_gpus and "nccl" in dist.get_backend_config(self.group)

    def call(self, name: str, *, ends_update: bool = False) -> AbstractContextManager[None]:
        """Open a call that every rank must make now. A rank that makes another gets an error."""
        if self._lockstep is None:
            return _ALONE
        return self._lockstep.call(name + self._label, self.timeout, ends_update=ends_update)

    @property
    def is_in_call(self) -> bool:
        """Whether a call is open, on any axis."""
        return self._lockstep is not None and self._lockstep.is_in_call

    def any_call(self, name: str) -> AbstractContextManager[None]:
        """Open `call(name)` unless one is open. It is for a collective inside the model's code.

        That costs nothing within `s.model()` or `s.backward()`, and covers a layer that the script
        calls directly.
        """
        return _ALONE if self.is_in_call else self.call(name)

    def note(self, name: str, advice: str = "") -> None:
        """Announce a collective that a library is about to make within the open call."""
        if self._lockstep is not None:
            self._lockstep.note(name + self._label, advice)

    def barrier(self) -> None:
        """Wait until all ranks have come here."""
        with self.call("barrier()"):
            self.sum_on_host(torch.zeros(1))

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Rank 0 runs the block, then the others do; if it fails there, they do not start."""
        if self.rank != 0:
            if not self.broadcast(None, name="main_first()"):
                raise FollowOnError(
                    "Rank 0 failed inside main_first(); its traceback has the cause."
                )
            yield
            return
        finished = False
        try:
            yield
            finished = True
        finally:
            self.broadcast(finished, name="main_first()")

    def send(self, vector: Tensor, to: int) -> None:
        """Send a contiguous CPU vector to one rank, which calls `receive`."""
        self.links.send(as_bytes(vector), to)

    def receive(self, vector: Tensor, source: int) -> None:
        """Fill a contiguous CPU vector with what rank `source` sends."""
        self.links.receive(as_bytes(vector), source)

    def sum_on_host(self, message: Tensor) -> None:
        """Sum a CPU tensor over the ranks, in place. The caller opens the `call`."""
        if self.size > 1:
            self._reduce_in_place(message, "sum")

    def _reduce_in_place(self, tensor: Tensor, op: str) -> None:
        theirs, ours = _OPS[op]
        small = max(_SMALL_BYTES, _SMALL_BYTES_PER_RANK * self.size)
        if self._tree and tensor.is_cpu and not tensor.is_sparse and tensor.nbytes <= small:
            self._tree.all_reduce(tensor, ours)
        else:
            dist.all_reduce(tensor, theirs, group=self.group_for(tensor))

    def sum_bytes(self, tensor: Tensor) -> None:
        """Sum a contiguous tensor's bytes over the ranks, in place. The caller opens the `call`."""
        if self.size > 1 and tensor.numel():
            dist.all_reduce(as_bytes(tensor), group=self.group_for(tensor))

    def all_reduce(self, value: Any, op: str = "mean") -> Any:
        """The reduction of a number, a tensor or a nest of them. `value` is left as it is."""
        if op not in _OPS:
            raise ValueError(f"op must be one of {', '.join(_OPS)}, not {op!r}.")
        if isinstance(value, Tensor):
            return self._reduce_tensor(value, op)
        if isinstance(value, (int, float)) or hasattr(value, "__array__"):
            return self._reduce_number(value, op)
        if isinstance(value, dict):
            # Sorted, so that ranks which filled the dict in different orders still pair up.
            reduced = {key: self.all_reduce(value[key], op) for key in sorted(value, key=str)}
            return {key: reduced[key] for key in value}
        if isinstance(value, (list, tuple)):
            items = [self.all_reduce(item, op) for item in value]
            return getattr(value, "_make", type(value))(items)
        raise TypeError(
            f"all_reduce takes numbers, tensors, or lists and dicts of them, not "
            f"{type(value).__name__}. Use broadcast() for other objects."
        )

    def _reduce_number(self, value: Any, op: str) -> Any:
        # One type on the wire: a count that starts at 0 stays an int only on a rank with no data.
        exact = torch.as_tensor(value).is_floating_point() is False
        parts = torch.cat(
            [torch.as_tensor(value, dtype=torch.float64).flatten(), torch.tensor([float(exact)])]
        )
        if op == "max":
            parts[-1] *= -1
        parts = self._reduce_tensor(parts, op, f"{len(parts) - 1} plain numbers")
        all_exact = op != "mean" and abs(parts[-1]) == (self.size if op == "sum" else 1)
        result = parts[:-1].reshape(getattr(value, "shape", ()))
        result = result.long() if all_exact else result
        return result.numpy() if result.ndim else result.item()

    def _reduce_tensor(self, tensor: Tensor, op: str, what: str = "") -> Tensor:
        dtype = tensor.dtype
        if not (tensor.is_floating_point() or tensor.is_complex()):
            wire = torch.int64
            dtype = {"mean": torch.get_default_dtype(), "sum": wire}.get(op, dtype)
        else:
            wire = torch.promote_types(dtype, torch.float32)
        result = tensor.detach().to(wire, memory_format=torch.contiguous_format, copy=True)
        if self.size > 1:
            # A number on one rank and a tensor on another would not pair up.
            what = what or f"{str(wire)[6:]} {tuple(result.shape)} on {result.device.type}"
            with self.call(f"all_reduce({op}) of {what}"):
                self._reduce_in_place(result, op)
        return (result / self.size if op == "mean" else result).to(dtype)

    def broadcast(self, value: Any, src: int = 0, *, name: str = "broadcast()") -> Any:
        """Rank `src`'s object. Tensors that were on its accelerator arrive on this rank's."""
        if not 0 <= src < self.size:
            raise ValueError(f"src must be a rank from 0 to {self.size - 1}, not {src}.")
        if self.size == 1:
            return value
        box: list[Any] = [None, None]
        if self.rank == src:
            on_device = [not tensor.is_cpu for tensor in tensors_in(value)]
            box = [map_tensors(lambda tensor: tensor.detach().cpu(), value), on_device]
        with self.call(name):
            if self._tree:
                box = self._tree.broadcast(box, src)
            else:
                dist.broadcast_object_list(
                    box, group=self.host_group, device=torch.device("cpu"), group_src=src
                )
        if self.rank == src:
            return value
        moves = iter(box[1])
        return map_tensors(lambda t: t.to(self.device) if next(moves) else t, box[0])

    def gather_objects(self, value: Any, *, name: str = _EXCHANGE) -> list[Any]:
        """Every rank's object, in rank order, on every rank. `merge_objects` sends less."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with self.call(name):
            if self._tree:
                return self._tree.all_gather(value)
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def merge_objects(
        self,
        value: T,
        merge: Callable[[T, T], T],
        share: Callable[[T], T] = lambda merged: merged,
        *,
        name: str = _EXCHANGE,
    ) -> T:
        """All ranks' objects merged into one, without any rank receiving them all.

        `merge` gets what two adjacent ranges of ranks have come to, the lower one first. It may
        change either, and must not raise. Rank 0 gets the result, and the others `share` of it.
        """
        if self._tree is None:
            merged = reduce(merge, self.gather_objects(value, name=name))
            return share(merged) if self.rank else merged
        with self.call(name):
            merged = self._tree.merge_on_main(value, merge)
            shared = self._tree.broadcast(merged if self.rank else share(merged))
        return shared if self.rank else merged

    def gather(
        self,
        nest: Any,
        options: GatherOptions = _PLAIN,
        *,
        leave_out: bool | Callable[[Any], bool] = False,
        rows: int | None = None,
    ) -> Any:
        """Each tensor joined on dimension 0, and each list of other objects joined end to end.

        A rank contributes nothing with `leave_out`, which may also be a test of each tensor or
        list. `rows` is the size of this rank's batch, if that is known.
        """
        mine = Contribution(nest, options, leave_out, rows, sent=self.size > 1)
        with self.call(options.call):
            return mine.joined(self.gather_objects(mine.outline), partial(join, self, options.pad))

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's contiguous tensor, all of one form. The caller opens the `call`."""
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(list(map(as_bytes, parts)), as_bytes(tensor), self.group_for(tensor))
        return parts

    @torch.no_grad()
    def copy_from_main(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite `tensors` with rank 0's values, in a few large messages."""
        if self.size == 1:
            return
        for batch in _batches(tensors):
            parts = [as_bytes(tensor.contiguous()) for tensor in batch]
            message = parts[0] if len(parts) == 1 else torch.cat(parts)
            dist.broadcast(message, group=self.group_for(message), group_src=0)
            if self.rank == 0:
                continue
            for tensor, part in zip(batch, message.split([len(p) for p in parts]), strict=True):
                # Through .data: a graph that is still alive may have saved a buffer.
                tensor.data.copy_(part.view(tensor.dtype).view(tensor.shape))

    def group_for(self, tensor: Tensor) -> dist.ProcessGroup | None:
        """The process group that carries this tensor."""
        return self.host_group if tensor.is_cpu else self.group


def transport_timeout(seconds: float) -> timedelta:
    """The time-out for Gloo and NCCL, given ours.

    It is a little longer, so that our message, which names the calls, comes first.
    """
    return timedelta(seconds=seconds + 10)


def as_bytes(tensor: Tensor) -> Tensor:
    """View a contiguous tensor as bytes, because Gloo and NCCL each lack some element types."""
    return tensor.detach().view(-1).view(torch.uint8)


def _batches(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    size = 0
    # Wide types first, so that each tensor is aligned within its message.
    for tensor in sorted(tensors, key=lambda t: (t.device.type, -t.element_size())):
        if batch and (size + tensor.nbytes > _BROADCAST_BYTES or tensor.device != batch[0].device):
            yield batch
            batch, size = [], 0
        if tensor.numel():
            batch.append(tensor)
            size += tensor.nbytes
    if batch:
        yield batch
