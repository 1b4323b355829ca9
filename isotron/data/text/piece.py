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
    weights: tuple[float, ...] = ()
    """The loss weight of each span, or one for the whole piece if it has no spans. It is empty if all are 1."""
    token_weights: tuple[float, ...] = ()
    """The loss weight of each token of `ids`, set by tokenizing. It is empty if all are 1."""

    def weighted(self, weights: Sequence[float]) -> "Piece":
        return self._replace(weights=tuple(weights) if set(weights) - {1} else ())

    @property
    def span_weights(self) -> tuple[float, ...]:
        return self.weights or (1.0,) * len(self.spans)

    def tokenized(
        self, ids: Sequence[int], mask: Sequence[int] | None = None, weights: tuple[float, ...] = ()
    ) -> "Piece":
        """Return the tokenized piece. Without a `mask`, `supervised` and the piece's weight apply to all tokens."""
        if mask is None:
            mask = [self.supervised] * len(ids)
            weights = self.weights * len(ids)
        return Piece(
            ids=list(ids), mask=mask, token_weights=weights, trimmable=self.trimmable, is_branch=self.is_branch
        )

    def only(self, kept: slice) -> "Piece":
        return self._replace(ids=self.ids[kept], mask=self.mask[kept], token_weights=self.token_weights[kept])

    def after(self, text: str) -> "Piece":
        """Prepend unsupervised `text` to a piece that is not yet tokenized."""

        def moved(spans: Sequence[Span]) -> list[Span]:
            return [(start + len(text), stop + len(text)) for start, stop in spans]

        return self._replace(text=text + self.text, spans=moved(self.spans), excluded=moved(self.excluded))

    def excerpt(self, start: int, stop: int) -> "Piece":
        """Slice a piece that is not yet tokenized, and shift its spans to match."""

        def moved(spans: Sequence[Span]) -> list[Span]:
            return [(max(first, start) - start, end - start) for first, end in spans if first < stop and end > start]

        piece = self._replace(text=self.text[start:stop], spans=moved(self.spans), excluded=moved(self.excluded))
        if not (self.spans and self.weights):
            return piece
        return piece.weighted([weight for span, weight in zip(self.spans, self.weights, strict=True) if moved([span])])
