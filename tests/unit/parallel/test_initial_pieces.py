"""`InitialWeights` leaves each cut parameter with its piece, a few parameters at a time."""

import pytest
import torch
from torch import nn

from stoke_like.model import weights
from stoke_like.parallel.communicator import Communicator
from stoke_like.parallel.regions import Piece, Span
from stoke_like.pretrained.pending import Pending, Recipe

PIECE = Piece((4, 6), 1, (Span(1, 1), Span(4, 2)))


def initial_weights(model):
    alone = Communicator.alone(torch.device("cpu"))
    initial = weights.InitialWeights(model, alone, widen=(), contiguous=True)
    initial.cut({name: PIECE for name, _ in model.named_parameters()})
    return initial, alone


def test_only_a_few_whole_parameters_are_sent_at_once(monkeypatch):
    model = nn.ParameterList(torch.randn(4, 6) for _ in range(5))
    wholes, (initial, alone), seen = [p.detach().clone() for p in model], initial_weights(model), []
    assert all(parameter.shape == (4, 6) for parameter in model)

    def count(sent):
        seen.append((len(sent), sum(parameter.shape == PIECE.own_shape for parameter in model)))

    monkeypatch.setattr(weights, "_UNCUT_BYTES", 2 * wholes[0].nbytes)
    monkeypatch.setattr(alone, "copy_from_main", count)
    initial.place_all()
    assert seen == [(2, 0), (2, 2), (1, 4), (0, 5)]
    for parameter, whole in zip(model, wholes, strict=True):
        assert torch.equal(parameter, whole[:, [1, 4, 5]])
        assert parameter.untyped_storage().nbytes() == parameter.nbytes


@pytest.mark.parametrize("share", [Span(0, 5), Span(5, 5), Span(10, 5), Span(15, 5)])
def test_a_share_is_a_span_of_the_piece_and_may_reach_past_it(share):
    whole, model, asked = torch.randn(4, 6), nn.Module(), []
    model.weight = nn.Parameter(Pending.of(Recipe("weight", lambda: whole), whole))
    initial_weights(model)[0].place([model.weight], lambda like: asked.append(like.shape) or share)
    part = slice(share.start, share.start + share.size)
    assert asked == [model.weight.shape] == [PIECE.own_shape]
    assert torch.equal(model.weight.flatten()[part], whole[:, [1, 4, 5]].flatten()[part])
