"""The styles that a plan can give a layer."""

import enum
import re
from collections.abc import Sequence

import attrs

from stoke_like.parallel.regions import Span

#: For each rank, the spans of a dimension that it keeps.
Shares = tuple[tuple[Span, ...], ...]


class Kind(enum.Enum):
    """What happens to a layer."""

    #: Each rank computes some of the output's features. An embedding's are its columns.
    COLUMNS = enum.auto()
    #: Each rank reads some of the input's features, or some tokens, and the outputs are summed.
    ROWS = enum.auto()
    #: It stays whole, but sees only this rank's features, so its gradient is summed.
    SUMMED = enum.auto()
    UNCUT = enum.auto()


@attrs.frozen
class Style:
    """How one layer is cut."""

    kind: Kind
    #: Whether its input and output are both whole, so that it needs no partner.
    alone: bool = False
    #: The proportions of a fused layer's sections, each of which is divided among the ranks.
    sections: tuple[int, ...] = (1,)


_STYLES = {
    "colwise": Style(Kind.COLUMNS),
    "rowwise": Style(Kind.ROWS),
    "packed_colwise": Style(Kind.COLUMNS, sections=(1, 1)),
    "packed_rowwise": Style(Kind.ROWS, sections=(1, 1)),
    "colwise_gather_output": Style(Kind.COLUMNS, alone=True),
    "rowwise_split_input": Style(Kind.ROWS, alone=True),
    "embedding_colwise": Style(Kind.COLUMNS, alone=True),
    "embedding_rowwise": Style(Kind.ROWS, alone=True),
    "replicated_with_grad_allreduce": Style(Kind.SUMMED),
    "replicate": Style(Kind.UNCUT),
}
# transformers' other spellings. A norm on a part of the sequence gives what it gives on all of it.
_SYNONYMS = {
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
    "sequence_parallel": "replicate",
}
STYLE_NAMES = ", ".join(map(repr, _STYLES))


def parse_style(text: str) -> Style | None:
    """The style of this name, or None. "packed_colwise:3" and "packed_colwise:4,1,1" are fused."""
    name, colon, numbers = text.partition(":")
    style = _STYLES.get(_SYNONYMS.get(name, name))
    if style is None or not colon:
        return style
    if not name.startswith("packed_") or not re.fullmatch(r"[1-9]\d*(, ?[1-9]\d*)*", numbers):
        return None
    sections = tuple(map(int, numbers.split(",")))
    return attrs.evolve(style, sections=(1,) * sections[0] if len(sections) == 1 else sections)


def divide(sections: Sequence[int], ranks: int) -> Shares:
    """Give each rank a span of each section. The first ranks take what does not divide."""
    shares: list[list[Span]] = [[] for _ in range(ranks)]
    start = 0
    for section in sections:
        for rank, share in enumerate(shares):
            share.append(Span(start, section // ranks + (rank < section % ranks)))
            start += share[-1].size
    return tuple(map(tuple, shares))


def width_of(share: Sequence[Span]) -> int:
    """How many features one rank keeps."""
    return sum(span.size for span in share)
