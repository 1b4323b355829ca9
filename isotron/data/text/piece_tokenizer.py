"""Tokenizes pieces of text with their masks, in memory that is bounded by the length limit and not the text."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from isotron.data.chunking import in_batches
from isotron.data.records.record import BadRecordError
from isotron.data.text.piece import Piece, Span
from isotron.data.text.special_tokens import SpecialTokens
from isotron.data.text.tokenizer import Tokenizer

TOKENIZED_AT_ONCE = 2**19
"""The number of characters to tokenize at once. A tokenizer needs about 200 bytes for each."""
_CHARACTERS_PER_TOKEN = 32
"""An upper bound for any ordinary text."""
_LONG_PIECES = 4


class PieceTokenizer:
    def __init__(self, tokenizer: Tokenizer, special: SpecialTokens, max_length: int, trimmed_side: str) -> None:
        self._tokenizer = tokenizer
        self._special = special
        self._max_length = max_length
        self._trimmed_side = trimmed_side
        self._max_characters = max(TOKENIZED_AT_ONCE, _CHARACTERS_PER_TOKEN * max_length)
        # SentencePiece prepends a space. A leading line break absorbs it, and is removed after tokenizing.
        self._line_break = tokenizer.text_to_ids("\n")
        self._adds_space = tokenizer.text_to_ids("\na") != self._line_break + tokenizer.text_to_ids("a")

    def shortened(self, pieces: list[Piece]) -> list[Piece]:
        """Drop text that is so far beyond the length limit that truncation is sure to remove it."""
        pieces = [self._cut(piece) if len(piece.text) > self._max_characters else piece for piece in pieces]
        if sum(len(piece.text) for piece in pieces) > _LONG_PIECES * self._max_characters:
            raise BadRecordError(
                f"its fields have more than {_LONG_PIECES * self._max_characters:,} characters together, "
                f"which is the limit at max_seq_length {self._max_length}."
            )
        return pieces

    def require_enough(self, texts: Sequence[Sequence[Piece]], tokens: Sequence[Sequence[Piece]]) -> None:
        """Check that each text that `shortened` cut still exceeds the limit. Otherwise the cut lost needed tokens."""
        for before, after in zip(texts, tokens, strict=True):
            if any(text.is_cut and len(each.ids) <= self._max_length for text, each in zip(before, after, strict=True)):
                raise BadRecordError(
                    f"it has a text of more than {self._max_characters:,} characters in at most "
                    f"{self._max_length} tokens. That is the limit."
                )

    def tokenize(self, pieces: Sequence[Piece]) -> Iterator[Piece]:
        before: _Located | None = None
        for batch in in_batches(pieces, 2**14, lambda piece: len(piece.text), TOKENIZED_AT_ONCE):
            texts = ["\n" + piece.text if self._adds_space and piece.continues else piece.text for piece in batch]
            after_branch = [before is not None, *(piece.is_branch and bool(piece.spans) for piece in batch[:-1])]
            escaped = [self._special.has_escapes(piece.text) for piece in batch]
            usual = [item for i, item in enumerate(zip(batch, texts, after_branch, strict=True)) if not escaped[i]]
            whole = iter(self._tokenizer.texts_to_ids([text for piece, text, _ in usual if not piece.spans]))
            fresh = [text for piece, text, is_continued in usual if piece.spans and not is_continued]
            located = iter(self._tokenizer.texts_to_ids_and_offsets(fresh))
            for piece, text, is_escaped in zip(batch, texts, escaped, strict=True):
                if not piece.spans:
                    before = None
                    to_ids = self._special.field_to_ids if piece.is_input else self._special.to_ids
                    ids = to_ids(text) if is_escaped else next(whole)
                    yield piece.tokenized(ids if len(text) == len(piece.text) else self._after_line_break(piece, ids))
                    continue
                if before is not None:
                    tokens = self._reusing_prefix(before, text)
                else:
                    tokens = self._located(text) if is_escaped else _Located.of(text, *next(located))
                before = tokens if piece.is_branch else None
                mask = _overlapping(tokens.offsets, piece.spans) & ~_overlapping(tokens.offsets, piece.excluded)
                yield piece.tokenized(tokens.ids, mask.tolist(), _token_weights(tokens.offsets, piece))

    def _located(self, text: str) -> "_Located":
        if self._special.has_escapes(text):
            return _Located.of(text, *self._special.to_ids_and_offsets(text))
        return _Located.of(text, *self._tokenizer.texts_to_ids_and_offsets([text])[0])

    def _reusing_prefix(self, before: "_Located", text: str) -> "_Located":
        """Tokenize a chat's next sequence, reusing the tokens of the prefix that it shares with the previous one.

        A tokenizer splits a text at its added tokens first, so no token before one depends on what follows it.
        """
        common = bisect_left(range(len(text)), True, key=lambda at: not text.startswith(before.text[: at + 1]))
        safe = min(common, len(before.text)) - max(map(len, self._boundary_tokens.values()), default=0)
        for index in range(np.searchsorted(before.offsets[:, 1], safe) - 1, 0, -1):
            start, stop = before.offsets[index]
            if text[start:stop].strip() == self._boundary_tokens.get(before.ids[index]):
                rest = self._located(text[start:])
                offsets = np.concatenate([before.offsets[:index], rest.offsets + start])
                return _Located(text, before.ids[:index] + rest.ids, offsets)
        return self._located(text)

    @cached_property
    def _boundary_tokens(self) -> dict[int, str]:
        """The added tokens that match raw text, whatever surrounds them."""
        tokens = self._tokenizer.backend.added_tokens_decoder.items()
        return {token_id: token.content for token_id, token in tokens if not token.normalized and not token.single_word}

    def _after_line_break(self, piece: Piece, ids: list[int]) -> list[int]:
        length = len(self._line_break)
        return ids[length:] if ids[:length] == self._line_break else self._special.to_ids(piece.text)

    def _cut(self, piece: Piece) -> Piece:
        start = len(piece.text) - self._max_characters if piece.trimmable and self._trimmed_side == "left" else 0
        return piece.excerpt(start, start + self._max_characters)._replace(is_cut=True)


class _Located(NamedTuple):
    """A text's tokens, with the start and stop offset of each."""

    text: str
    ids: list[int]
    offsets: np.ndarray

    @classmethod
    def of(cls, text: str, ids: list[int], offsets: Sequence[Span]) -> "_Located":
        return cls(text, ids, np.array(offsets, np.int64).reshape(-1, 2))


def _token_weights(offsets: np.ndarray, piece: Piece) -> tuple[float, ...]:
    """Give each token the weight of the first span that ends after its start. A supervised token overlaps that one."""
    if not piece.weights:
        return ()
    ends = [stop for _, stop in piece.spans]
    spans = np.searchsorted(ends, np.minimum(offsets[:, 0], offsets[:, 1] - 1), "right")
    return tuple(np.take(piece.weights, spans, mode="clip").tolist())


def _overlapping(offsets: np.ndarray, spans: Sequence[Span]) -> np.ndarray:
    """Return a mask of the tokens that overlap one of `spans`."""
    starts, stops = offsets[:, 0], offsets[:, 1]
    firsts, ends = np.array([span for span in spans if span[0] < span[1]], np.int64).reshape(-1, 2).T
    # Some tokenizers trim a token of spaces to an empty range at its end.
    starts = np.minimum(starts, stops - 1)
    return np.searchsorted(np.sort(firsts), stops, "left") > np.searchsorted(np.sort(ends), starts, "right")
