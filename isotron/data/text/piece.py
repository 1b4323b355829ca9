"""The unit in which a record's text is tokenized, masked and trimmed."""

from collections.abc import Sequence
from typing import NamedTuple

Span = tuple[int, int]
"""Where some characters start and stop."""


class Piece(NamedTuple):
    """Text that is tokenized on its own, so that no token straddles its borders; or else ready `ids`."""

    text: str = ""
    ids: Sequence[int] = ()
    supervised: bool = False
    spans: Sequence[Span] = ()
    """Where only some of the text is supervised: the tokens that touch these are. They are in order."""
    excluded: Sequence[Span] = ()
    """Within `spans`, no token that touches these is."""
    trimmable: bool = False
    continues: bool = False
    """Whether it goes on from the text before it, and so must not get the space that SentencePiece starts with."""
    is_input: bool = False
    """Whether a user wrote it, and not the trainer's template or the model."""
    is_cut: bool = False
    """Whether it is only as much of a huge text as could be kept."""
    is_branch: bool = False
    """Whether it opens a sequence that belongs with the next one, as an earlier part of the same chat."""
    mask: Sequence[int] = ()
    """Once it is tokenized: for each of `ids`, non-zero if that token is supervised."""

    def tokenized(self, ids: Sequence[int], mask: Sequence[int] | None = None) -> "Piece":
        """Without a `mask`, all of the tokens are supervised or none is."""
        mask = [self.supervised] * len(ids) if mask is None else mask
        return Piece(ids=list(ids), mask=mask, trimmable=self.trimmable, is_branch=self.is_branch)

    def only(self, kept: slice) -> "Piece":
        return self._replace(ids=self.ids[kept], mask=self.mask[kept])

    def after(self, text: str) -> "Piece":
        """Put unsupervised `text` in front of it, before it is tokenized."""

        def moved(spans: Sequence[Span]) -> list[Span]:
            return [(start + len(text), stop + len(text)) for start, stop in spans]

        return self._replace(text=text + self.text, spans=moved(self.spans), excluded=moved(self.excluded))

    def excerpt(self, start: int, stop: int) -> "Piece":
        """Of those characters, before it is tokenized."""

        def moved(spans: Sequence[Span]) -> list[Span]:
            return [(max(first, start) - start, end - start) for first, end in spans if first < stop and end > start]

        return self._replace(text=self.text[start:stop], spans=moved(self.spans), excluded=moved(self.excluded))
