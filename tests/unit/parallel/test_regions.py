"""`Region`: its three views of one set of elements agree with plain indexing."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stoke_like.parallel.regions import Piece, Region, Span


@st.composite
def layouts(draw):
    """A shape, cut section by section along one dimension, and then sharded as a flat vector."""
    shape = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    dim, parts = draw(st.integers(0, len(shape) - 1)), draw(st.integers(1, 3))
    widths = draw(st.lists(st.integers(1, 2), min_size=1, max_size=3))
    shape[dim] = parts * sum(widths)
    return tuple(shape), dim, parts, widths, draw(st.integers(1, 5))


def _check_every_window(region, local, flat):
    if len(local):
        assert region.bounds() == (local[0], local[-1] - local[0] + 1)
    for start in range(0, len(flat), 1 + len(flat) // 4):
        window = flat[start : start + 1 + len(flat) // 3]
        place, part = region.clip(Span(start, len(window)))
        inside = torch.isin(window, local)
        assert local[place].tolist() == window[inside].tolist()
        if part.size:
            assert part.read(window, start).tolist() == window[inside].tolist()
            part.write(written := torch.full_like(window, -1), local[place], start)
            assert torch.equal(written, window.where(inside, -1))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(layouts())
def test_the_regions_of_all_ranks_hold_each_element_once(layout):
    shape, dim, parts, widths, shards = layout
    whole, seen = torch.arange(math.prod(shape)).view(shape), []
    sections = whole.split([parts * width for width in widths], dim)
    starts = list(itertools.accumulate((parts * width for width in widths), initial=0))
    for part in range(parts):
        kept = tuple(Span(at + part * w, w) for at, w in zip(starts, widths, strict=False))
        flat = torch.cat([section.chunk(parts, dim)[part] for section in sections], dim).flatten()
        start = 0
        for local in flat.tensor_split(shards):
            region = Region(start, len(local), Piece(shape, dim, kept) if parts > 1 else None)
            start += len(local)
            assert region.read(whole).tolist() == local.tolist()
            spanned = [i for at, size in region.spans() for i in range(at, at + size)]
            assert spanned == local.tolist()
            assert region.positions(torch.arange(len(local))).tolist() == local.tolist()
            _check_every_window(region, local, whole.flatten())
            for at, values in region.split(local):
                assert values.tolist() == list(range(at, at + len(values)))
                seen += values.tolist()
    assert sorted(seen) == list(range(whole.numel()))


def test_a_piece_with_a_million_million_rows_takes_no_loop():
    piece = Piece((10**12, 8), 1, (Span(2, 2),))
    region = Region(1, 2 * 10**12 - 2, piece)
    assert region.bounds() == Span(3, 8 * 10**12 - 8)
    place, part = region.clip(Span(8 * 10**9, 16))
    assert place == slice(2 * 10**9 - 1, 2 * 10**9 + 3)
    assert part.read(torch.arange(16), 8 * 10**9).tolist() == [2, 3, 10, 11]


def test_a_piece_is_written_back_where_it_was_read():
    piece, whole = Piece((2, 6), 1, (Span(1, 1), Span(4, 2))), torch.arange(12).view(2, 6)
    piece.write(written := torch.zeros_like(whole), piece.read(whole))
    assert written.tolist() == [[0, 1, 0, 0, 4, 5], [0, 7, 0, 0, 10, 11]]
    with pytest.raises(ValueError, match="ascend"):
        Piece((2, 6), 1, (Span(4, 2), Span(1, 1)))
