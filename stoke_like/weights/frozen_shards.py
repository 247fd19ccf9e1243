"""Sharding a frozen model over the ranks, whatever backend trains the other one.

With no gradients to reduce, this needs only a gather before each *unit*: a repeated block, or a
layer outside those. Before each gather the ranks tell each other which one they need, and a rank
that has finished serves the others. So they may take different routes, or generate texts of
different lengths.
"""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stoke_like.errors import StokeError, StokeWarning
from stoke_like.model.blocks import repeated_blocks
from stoke_like.model.precompiled import suspend_compilation
from stoke_like.model.weights import InitialWeights
from stoke_like.parallel.communicator import Communicator, as_bytes
from stoke_like.runtime.heap import Trimmer
from stoke_like.runtime.patching import around_forward
from stoke_like.weights.frozen_parameters import ShardedParameter
from stoke_like.weights.replicas import ReplicaCheck

# Each parameter starts at a multiple of this many bytes, as kernels expect of an allocation.
_ALIGNMENT = 256
_ADVICE = (
    "All ranks must call a model from add_frozen(shard=True) together, and read its parameters "
    "together. For one that a rank may use alone, leave out shard=True."
)


def check_shardable(module: nn.Module) -> None:
    """Refuse a module whose parameters cannot be cut and gathered as plain bytes."""
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise StokeError(
                f"{repr(name) if name else 'The model'} is TorchScript, whose parameters cannot "
                f"be gathered. Pass the module that it was made from, or leave out shard=True."
            )
    for name, parameter in module.named_parameters():
        kind = type(parameter)
        has_own_class = kind is not nn.Parameter and issubclass(kind, nn.Parameter)
        wraps_others = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        if has_own_class or wraps_others or parameter.layout != torch.strided:
            raise StokeError(
                f"Parameter {name!r} is no plain, dense tensor, so it cannot be sharded. Leave out "
                f"shard=True."
            )


class _Bucket:
    """The parameters that the same units use, as one vector of bytes of which a rank has a part."""

    def __init__(self, index: int, parameters: dict[str, nn.Parameter], ranks: Communicator):
        self.index = index
        self.parameters = parameters
        #: Each layer and attribute that holds one of the parameters, with that one's name.
        self.places: list[tuple[nn.Module, str, str]] = []
        sizes = (-(-p.nbytes // _ALIGNMENT) * _ALIGNMENT for p in parameters.values())
        *starts, total = itertools.accumulate(sizes, initial=0)
        self._starts = dict(zip(parameters, starts, strict=True))
        self._forms = {name: (p.shape, p.dtype) for name, p in parameters.items()}
        self._ranks = ranks
        self.shard = torch.zeros(-(-total // ranks.size), dtype=torch.uint8, device=ranks.device)
        #: The whole parameters, while they are gathered.
        self.whole: dict[str, nn.Parameter] = {}

    def keep(self, name: str, values: Tensor) -> None:
        """Copy this rank's part of a parameter's whole `values` into the shard."""
        if (values.shape, values.dtype) != self._forms[name] or values.device != self.shard.device:
            raise StokeError(
                f"Parameter {name!r} of a sharded frozen model was given another shape, type or "
                f"device. Do that before add_frozen()."
            )
        offset = self._starts[name] - self._ranks.rank * len(self.shard)
        first, last = max(offset, 0), min(offset + values.nbytes, len(self.shard))
        if first < last:
            self.shard[first:last] = as_bytes(values.contiguous())[first - offset : last - offset]

    def gather(self) -> dict[str, nn.Parameter]:
        """The whole parameters, as views of one new vector. All ranks call it together."""
        vector, whole = _all_gather(self.shard, self._ranks), {}
        for name, (shape, dtype) in self._forms.items():
            part = vector.narrow(0, self._starts[name], shape.numel() * dtype.itemsize)
            # `.data` has a version of its own, so a write to one does not invalidate the others.
            whole[name] = nn.Parameter(part.view(dtype).view(shape).data, requires_grad=False)
            vars(whole[name]).update(vars(self.parameters[name]))
        return whole

    def show(self, before: dict[str, nn.Parameter], after: dict[str, nn.Parameter]) -> None:
        """Give the layers `after` for `before`, unless the script has replaced a parameter."""
        for layer, key, name in self.places:
            if layer._parameters.get(key) is before[name]:
                layer._parameters[key] = after[name]
                if isinstance(layer, nn.RNNBase):
                    # It keeps a second list of its weights, which only this way brings up to date.
                    setattr(layer, key, after[name])


class FrozenShards:
    """Shards a module for good, and gathers its parameters whenever they are used.

    All ranks construct it together. `label` tells the module's calls from those of another.
    """

    def __init__(
        self, module: nn.Module, weights: InitialWeights, ranks: Communicator, label: str
    ) -> None:
        self._ranks, self._label = ranks, label
        self._is_in_call = self._is_closed = False
        self._trimmer = Trimmer()
        self._replicas = ReplicaCheck(ranks, rounded=False)
        #: The parameters that this rank has written to in this call, and whether any rank has.
        self._written: set[str] = set()
        self._any_wrote = False
        # `max_norm` cuts the rows that a rank looks up, and does so again if the cut is lost.
        self._renormed = {
            id(layer.weight)
            for layer in module.modules()
            if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.max_norm is not None
        }
        if suspend_compilation(module, ExitStack()):
            warnings.warn(
                "A compiled model runs uncompiled under add_frozen(shard=True), with the same "
                "result.",
                StokeWarning,
                stacklevel=4,
            )
        units = _units(module)
        users: dict[nn.Parameter, list[nn.Module]] = {p: [] for p in module.parameters()}
        for unit, parameters in units.items():
            for parameter in parameters:
                users[parameter].append(unit)
        groups: dict[tuple[nn.Module, ...], dict[str, nn.Parameter]] = {}
        for name, parameter in module.named_parameters():
            if parameter.numel():
                groups.setdefault(tuple(users[parameter]), {})[name] = parameter
        self._buckets = [_Bucket(*numbered, ranks) for numbered in enumerate(groups.values())]
        self._fill(module, weights)
        needs: dict[nn.Module, list[int]] = {unit: [] for unit in units}
        for sharing, bucket in zip(groups, self._buckets, strict=True):
            for unit in sharing:
                needs[unit].append(bucket.index)
        for name, layer in module.named_modules():
            if layer in needs:
                what = f"{name}()" if name else "a call"
                around_forward(layer, partial(self._gathered, what, needs[layer]), ExitStack())
        if callable(generate := getattr(module, "generate", None)):
            # One call around all its forwards, of which each rank may make another number.
            vars(module)["generate"] = self._gathered("generate()", [])(generate)

    def close(self) -> None:
        """Free the shards. The module cannot be used afterwards."""
        self._is_closed = True
        self._buckets.clear()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise StokeError(
            "A model from add_frozen(shard=True) cannot be copied or pickled. Take its "
            "state_dict() on all ranks, and load that into a new one."
        )

    def _fill(self, module: nn.Module, weights: InitialWeights) -> None:
        """Make one parameter whole at a time, and keep this rank's part of it."""
        homes = {p: (b, name) for b in self._buckets for name, p in b.parameters.items()}
        for parameter in module.parameters():
            weights.place([parameter])
            if parameter in homes:
                bucket, name = homes[parameter]
                bucket.keep(name, parameter)
                ShardedParameter.replace(parameter, partial(self._read, bucket.index, name))
                self._trimmer.freed(parameter.nbytes)
        for layer in module.modules():
            for key, held in layer._parameters.items():
                if held is not None and held in homes:
                    homes[held][0].places.append((layer, key, homes[held][1]))

    @contextlib.contextmanager
    def _read(self, index: int, name: str) -> Iterator[Tensor]:
        with self._gathered(f"a read of {name!r}", [index]):
            yield self._buckets[index].whole[name]

    @contextlib.contextmanager
    def _gathered(self, what: str, indices: list[int]) -> Iterator[None]:
        """A context in which these buckets are whole. All ranks open the outermost together."""
        if self._is_closed:
            raise StokeError(
                "This frozen model was sharded by a Stoke that is closed, so its values are gone. "
                "Use it before s.close(), or leave out shard=True."
            )
        with ExitStack() as stack:
            if not self._is_in_call:
                stack.enter_context(self._call(what))
            for bucket in map(self._buckets.__getitem__, indices):
                if not bucket.whole:
                    self._exchange(bucket)
                    bucket.show(bucket.parameters, bucket.whole)
                    stack.callback(self._release, bucket)
            yield

    @contextlib.contextmanager
    def _call(self, what: str) -> Iterator[None]:
        with self._ranks.call(f"{what} of {self._label}"):
            self._is_in_call = True
            try:
                yield
            finally:
                self._is_in_call = False
            while self._exchange(None):
                pass
            if self._any_wrote:
                self._compare_writes()

    def _compare_writes(self) -> None:
        """Each rank keeps a part of its own write, so writes that differ would be mixed."""
        written, self._written = self._written, set()
        self._replicas.count(sorted(set().union(*self._ranks.gather_objects(written))))
        self._replicas.compare_records()

    def _exchange(self, needed: _Bucket | None) -> bool:
        """Gather the bucket that each rank needs, and keep ours. Returns whether any needed one."""
        self._ranks.note(f"a gather for {self._label}", _ADVICE)
        message = torch.zeros(self._ranks.size + 1, dtype=torch.int64, device="cpu")
        message[self._ranks.rank] = 0 if needed is None else needed.index + 1
        message[-1] = len(self._written)
        self._ranks.sum_on_host(message)
        *wishes, writes = message.tolist()
        self._any_wrote = writes > 0
        wanted = [self._buckets[number - 1] for number in sorted(set(wishes) - {0})]
        # A graph may save these, and it cannot save what was made in inference mode.
        with torch.inference_mode(False):
            for bucket in wanted:
                if bucket.shard.is_cpu:
                    # Earlier gathers have left holes in the heap, which this one may not fit into.
                    self._trimmer.freed(self._ranks.size * len(bucket.shard))
                whole = bucket.gather()
                if needed is not None and bucket is needed:
                    bucket.whole = whole
        return bool(wanted)

    def _release(self, bucket: _Bucket) -> None:
        whole, bucket.whole = bucket.whole, {}
        bucket.show(whole, bucket.parameters)
        # A write through `.data` leaves no trace, so this rank's part is always taken back.
        for name, values in whole.items():
            bucket.keep(name, values)
            if values._version and id(bucket.parameters[name]) not in self._renormed:
                self._written.add(name)
                self._replicas.record(name, values)


def _all_gather(shard: Tensor, ranks: Communicator) -> Tensor:
    """The shards of all ranks end to end, without the second copy that Gloo's all-gather makes."""
    parts, group = shard.new_empty(ranks.size, len(shard)), ranks.group_for(shard)
    if shard.is_cpu:
        parts[ranks.rank] = shard
        for source, part in enumerate(parts):
            dist.broadcast(part, group=group, group_src=source)
    else:
        # Recent releases of torch have renamed it, and warn of the old name.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(parts.view(-1), shard, group)
    return parts.view(-1)


def _units(module: nn.Module) -> dict[nn.Module, list[nn.Parameter]]:
    """The modules that gather before their forward, each with its parameters."""
    units = {block: list(block.parameters()) for block in repeated_blocks(module).values()}
    in_blocks = {layer for block in units for layer in block.modules()}
    for layer in module.modules():
        own = list(layer.parameters(recurse=False))
        if isinstance(layer, nn.TransformerEncoder):
            # It chooses its fast path, which pads with zeros, by the class of these.
            own += layer.layers[:1].parameters()
        if layer not in in_blocks and (own or layer is module):
            units[layer] = own
    return units
