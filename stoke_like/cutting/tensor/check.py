"""The self-check: a block's cut must give the uncut block's outputs and gradients.

It runs on twins, at the first call of each form, because only a real call shows what a block takes.
The ranks of a group decide together. Other groups come to the same verdict from the same weights.
"""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from typing import Any

import attrs
import torch
from torch import nn

from stoke_like.cutting.base import Cut
from stoke_like.cutting.tensor.blocks import cut_block
from stoke_like.cutting.tensor.exchange import Exchange, Rehearsal
from stoke_like.cutting.tensor.fits import Fit, candidate_fits
from stoke_like.cutting.tensor.forwards import Region
from stoke_like.cutting.tensor.plan import Block
from stoke_like.cutting.tensor.probes import form_of, probes
from stoke_like.cutting.tensor.refusals import Failure, refusal, unchecked, warn_of_partial_values
from stoke_like.cutting.tensor.styles import Shares, divide, width_of
from stoke_like.cutting.tensor.trials import Conditions, Trial, find_faults, run_trial
from stoke_like.cutting.twins import Blueprint, apart_from_the_run, worst_difference
from stoke_like.parallel.regions import Piece
from stoke_like.pretrained.tensor_plans import attention_kernel
from stoke_like.runtime.nests import tensors_in

_SAMPLES = 4096
_SETTINGS = (bool, int, float, str, type(None))
_PLACES = ("layer_idx", "layer_id", "layer_number", "training")


def kind_of(block: Block) -> tuple[object, ...]:
    """What blocks have in common if one check holds for them all."""
    layers = [
        (
            name,
            type(layer),
            *[(k, v) for k, v in vars(layer).items() if type(v) in _SETTINGS and k not in _PLACES],
            *[(k, p.shape, p.requires_grad) for k, p in layer.named_parameters(recurse=False)],
        )
        for name, layer in block.module.named_modules()
    ]
    cuts = [(x.name.removeprefix(block.name), x.kind, x.alone, x.sections) for x in block.layers]
    return *layers, *cuts


class SelfCheck:
    """Finds the fit of a block for each form of call. Make it before the block is altered.

    `known` has the fits that were found so far, and is shared by the blocks of one kind.
    """

    def __init__(
        self, block: Block, exchange: Exchange, device: torch.device, known: dict[Hashable, Fit]
    ) -> None:
        self._block, self._exchange, self._device, self._known = block, exchange, device, known
        self._blueprint = Blueprint(block.module)
        self._pieces = [cut for layer in block.layers for cut in layer.pieces(exchange.rank)]

    def find_fit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Fit:
        """The fit for this call. If none is right, all ranks of the group raise `StokeError`."""
        module = self._block.module
        with torch._C.DisableTorchFunctionSubclass():
            form = form_of(args), form_of(kwargs), module.training, attention_kernel(module)
        if form not in self._known:
            with apart_from_the_run(self._device):
                self._known[form] = self._check((args, kwargs))
        return self._known[form]

    def _check(self, call: Any) -> Fit:
        is_double = any(x.dtype == torch.float64 for x in tensors_in(call))
        dtype = torch.float64 if is_double else torch.float32
        twins = self._blueprint.build(self._device, dtype)
        earlier = [fit for fit in self._known.values() if fit.opens_region][-1:]
        found = self._run_uncut(twins[self._block.module], call, dtype)
        if isinstance(found, Exception):
            # It may have been given a cache with this rank's heads, which only the cut can take.
            if earlier:
                return earlier[0]
            raise unchecked(self._block, found) from found
        twin = _CutTwin(self._block, twins, self._pieces, self._exchange, *found)
        if self._block.layers[0].alone:
            fits: list[Fit] = [Fit(opens_region=False)]
        else:
            fits = [attrs.evolve(fit, per_head_inputs=(), partial_outputs={}) for fit in earlier]
            fits += candidate_fits(self._block, found[1].per_head, self._exchange)
        failures = []
        for fit in fits:
            if isinstance(result := twin.compare(fit), Failure):
                failures.append(result)
            elif not result.opens_region or twin.keeps_replicas_equal(result):
                warn_of_partial_values(self._block, twin.keeps_in_part)
                return result
            else:
                return Fit(opens_region=False)
        raise refusal(self._block, failures, self._exchange.size)

    def _run_uncut(
        self, twin: nn.Module, call: Any, dtype: torch.dtype
    ) -> tuple[Conditions, Trial] | Exception:
        """The first conditions under which the uncut twin runs, or else the last error."""
        errors = []
        for conditions in self._conditions(call, dtype):
            try:
                trial = run_trial(twin, conditions, self._exchange.size)
                if trial.has_drawn:
                    conditions = attrs.evolve(conditions, evaluates=True)
                    trial = run_trial(twin, conditions, self._exchange.size)
                return conditions, trial
            except Exception as error:
                errors += [] if conditions.autocast else [error.with_traceback(None)]
        return errors[-1]

    def _conditions(self, call: Any, dtype: torch.dtype) -> Iterator[Conditions]:
        for probe in probes(call):
            for autocast in (False, True):
                yield Conditions(probe, self._device, dtype, autocast)


class _CutTwin:
    """Cuts a twin that has run uncut, and compares what it computes then."""

    def __init__(
        self,
        block: Block,
        twins: dict[nn.Module, nn.Module],
        pieces: list[tuple[nn.Module, str, Piece]],
        exchange: Exchange,
        conditions: Conditions,
        whole: Trial,
    ) -> None:
        self._block, self._twins, self._exchange = block, twins, exchange
        self._conditions, self._whole = conditions, whole
        self._twin = twins[block.module]
        #: The buffers and attributes in which the last fit has left only this rank's features.
        self.keeps_in_part: list[str] = []
        by_id = {}
        for leaf, key, piece in pieces:
            uncut = twins[leaf].get_parameter(key)
            own = nn.Parameter(piece.read(uncut.detach()), uncut.requires_grad)
            twins[leaf]._parameters[key], by_id[id(own)] = own, piece
        self._pieces = {n: by_id[id(p)] for n, p in self._twin.named_parameters() if id(p) in by_id}

    def compare(self, fit: Fit) -> Fit | Failure:
        """The fit, with the outputs that it must gather, if it is right on all ranks."""
        # First without sending, since a rank that fails alone would leave the others waiting.
        rehearsal, failure = Rehearsal(self._exchange), None
        try:
            outputs = self._run(fit, rehearsal, self._conditions).outputs
            fit = attrs.evolve(fit, partial_outputs=self._partial_outputs(outputs))
        except Exception as error:
            failure = Failure(error=f"{type(error).__name__}: {error}")
        reports = self._exchange.objects((failure, (rehearsal.messages, fit.partial_outputs)))
        if failures := [failure for failure, _ in reports if failure]:
            return failures[0]  # type: ignore[no-any-return]
        if any(sent != reports[0][1] for _, sent in reports):
            return Failure(error="the ranks would send tensors of different shapes")
        trial = self._run(fit, self._exchange, self._conditions)
        shapes = {name: value.shape for name, value in self._whole.kept.items()}
        self.keeps_in_part = [n for n, x in trial.kept.items() if shapes.get(n, x.shape) != x.shape]
        faults = find_faults(trial, self._whole, self._pieces, self._conditions.tolerance)
        faults = next(filter(None, self._exchange.objects(faults)), [])
        return Failure(faults=faults, cut=frozenset(self._pieces)) if faults else fit

    def keeps_replicas_equal(self, fit: Fit) -> bool:
        """Whether what is whole stays the same on all ranks when the block draws random numbers.

        It does not if a whole tensor gets dropout between a column-wise layer and a row-wise one.
        """
        conditions = attrs.evolve(self._conditions, evaluates=False, dropout=True)
        trial = self._run(fit, self._exchange, conditions)
        whole = [g for name, g in trial.gradients.items() if name not in self._pieces]
        samples = [x.flatten()[:: x.numel() // _SAMPLES + 1] for x in (*trial.outputs, *whole)]
        own = {str(n): x.to("cpu", copy=True) for n, x in enumerate(samples)}
        first, *others = self._exchange.objects(own)
        return all(worst_difference(x, first)[1] <= conditions.tolerance for x in others)

    def _run(self, fit: Fit, exchange: Exchange, conditions: Conditions) -> Trial:
        region = Region(Cut(), exchange)
        with ExitStack() as undo:
            cut_block(self._block, region, lambda *_: fit, undo, self._twins.__getitem__)
            return run_trial(self._twin, conditions, exchange.size)

    def _partial_outputs(self, outputs: list[torch.Tensor]) -> dict[int, tuple[int, Shares]]:
        """The outputs that have this rank's share of one dimension. Raises for any other misfit."""
        found, rank = {}, self._exchange.rank
        for place, (own, whole) in enumerate(zip(outputs, self._whole.outputs, strict=True)):
            if own.shape == whole.shape:
                continue
            for dim in range(1, whole.ndim):
                shares = divide([whole.shape[dim]], self._exchange.size)
                if own.shape == whole.narrow(dim, 0, width_of(shares[rank])).shape:
                    found[place] = dim, shares
            if place not in found:
                raise ValueError(f"its output has shape {[*own.shape]}, not {[*whole.shape]}")
        return found
