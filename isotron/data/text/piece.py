"""A piece of text, which is the unit in which records are tokenized, masked and truncated."""

from collections.abc import Sequence
from typing import NamedTuple

Span = tuple[int, int]
"""The start and stop offsets of some characters."""


class Piece(NamedTuple):
    """Text that is tokenized separately, so that no token crosses its ends, or else `ids` that are given."""

    text: str = ""
    ids: Sequence[int] = ()
    supervised: bool = False
    spans: Sequence[Span] = ()
    """The supervised spans in order, if not all text is supervised. A token that overlaps one is supervised."""
    excluded: Sequence[Span] = ()
    """Exceptions within `spans`. A token that overlaps one is not supervised."""
    trimmable: bool = False
    continues: bool = False
    """True if it continues the text before it, and so must not get SentencePiece's leading space."""
    is_input: bool = False
    """True if a user wrote it, and not the template or the model."""
    is_cut: bool = False
    """True if it was cut from a huge text before tokenizing."""
    is_branch: bool = False
    """True if it opens a sequence that is an earlier part of the same chat as the next sequence."""
    mask: Sequence[int] = ()
    """The loss mask, set by tokenizing: non-zero for each supervised token of `ids`."""

    def tokenized(self, ids: Sequence[int], mask: Sequence[int] | None = None) -> "Piece":
        """Return the tokenized piece. Without a `mask`, `supervised` applies to all tokens."""
        mask = [self.supervised] * len(ids) if mask is None else mask
        return Piece(ids=list(ids), mask=mask, trimmable=self.trimmable, is_branch=self.is_branch)

    def only(self, kept: slice) -> "Piece":
        return self._replace(ids=self.ids[kept], mask=self.mask[kept])

    def after(self, text: str) -> "Piece":
        """Prepend unsupervised `text` to a piece that is not yet tokenized."""

        def moved(spans: Sequence[Span]) -> list[Span]:
            return [(start + len(text), stop + len(text)) for start, stop in spans]

        return self._replace(text=text + self.text, spans=moved(self.spans), excluded=moved(self.excluded))

    def excerpt(self, start: int, stop: int) -> "Piece":
        """Slice a piece that is not yet tokenized, and shift its spans to match."""

        def moved(spans: Sequence[Span]) -> list[Span]:
            return [(max(first, start) - start, end - start) for first, end in spans if first < stop and end > start]

        return self._replace(text=self.text[start:stop], spans=moved(self.spans), excluded=moved(self.excluded))
