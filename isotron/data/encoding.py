"""From a record to tokens. An encoder drafts pieces of text; tokenizing, masking and truncating them is shared."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from isotron.configs.data import Truncation
from isotron.data.records import BadRecordError, BadRecords, Record
from isotron.data.samples import IMAGE_TOKEN, Sample, next_token_sample
from isotron.data.tokenizer import Tokenizer

T = TypeVar("T")


class Piece(NamedTuple):
    """Text that is tokenized on its own, so that no token straddles its borders; or else ready `ids`."""

    text: str = ""
    ids: Sequence[int] = ()
    supervised: bool = False
    spans: Sequence[tuple[int, int]] = ()
    """Where only some of the text is supervised: the start and stop of those characters."""
    trimmable: bool = False


class Draft(NamedTuple):
    sequences: Sequence[Sequence[Piece]]
    fields: Mapping[str, Any] = {}
    """What else the sample needs of the record, as JSON values."""


@dataclass(frozen=True)
class Encoded:
    origin: str
    ids: Sequence[np.ndarray]
    """One array for each sequence: two for a source and its target, or for a preference pair."""
    supervised: Sequence[np.ndarray]
    """Which of those tokens are to be predicted."""
    excess: int = 0
    """By how many tokens the record was too long."""
    fields: Mapping[str, Any] = field(default_factory=dict)


def in_batches(items: Iterable[T], size: int = 1024) -> Iterator[list[T]]:
    """Tokenizers work in parallel on a list of texts."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


class Encoder(ABC):
    shares_prompt = False
    """Whether a record's sequences start alike, and so must be trimmed alike."""

    def __init__(self, tokenizer: Tokenizer, max_length: int, truncation: Truncation, bos: Sequence[int]) -> None:
        self.tokenizer, self.max_length, self._bos = tokenizer, max_length, list(bos)
        self._trim_left = truncation.truncation_method == "left"

    @abstractmethod
    def draft(self, record: Record) -> Draft:
        """Raises `BadRecordError` if the record does not have what it takes."""

    def sample(self, row: Encoded) -> Sample:
        return next_token_sample(row.origin, row.ids[0], row.supervised[0])

    def encode(self, records: Iterable[Record], bad: BadRecords) -> Iterator[Encoded]:
        for batch in in_batches(self._drafts(records, bad)):
            pieces = [piece for _, draft in batch for sequence in draft.sequences for piece in sequence if piece.text]
            tokenized = self._tokenize(pieces)
            for origin, draft in batch:
                sequences = [
                    [next(tokenized) if piece.text else _Tokens.of(piece, piece.ids) for piece in sequence]
                    for sequence in draft.sequences
                ]
                yield self._fit(origin, sequences, draft.fields)

    def _drafts(self, records: Iterable[Record], bad: BadRecords) -> Iterator[tuple[str, Draft]]:
        for record in records:
            try:
                yield record.origin, self.draft(record)
            except BadRecordError as problem:
                bad.add(record.origin, problem)

    def _tokenize(self, pieces: Sequence[Piece]) -> Iterator["_Tokens"]:
        whole = iter(self.tokenizer.texts_to_ids([piece.text for piece in pieces if not piece.spans]))
        located = iter(self.tokenizer.texts_to_ids_and_offsets([piece.text for piece in pieces if piece.spans]))
        for piece in pieces:
            if piece.spans:
                ids, offsets = next(located)
                yield _Tokens(ids, _overlapping(offsets, piece.spans), piece.trimmable)
            else:
                yield _Tokens.of(piece, next(whole))

    def _fit(self, origin: str, sequences: list[list["_Tokens"]], fields: Mapping[str, Any]) -> Encoded:
        sequences = [self._with_one_bos(pieces) for pieces in sequences]
        excesses = [max(sum(len(piece.ids) for piece in pieces) - self.max_length, 0) for pieces in sequences]
        ids, supervised = [], []
        for pieces, excess in zip(sequences, excesses, strict=True):
            self._trim(pieces, max(excesses) if self.shares_prompt else excess)
            tokens = np.array([token for piece in pieces for token in piece.ids], np.int32)
            length = self.max_length
            while 0 < length < len(tokens) and tokens[length - 1] == tokens[length] == IMAGE_TOKEN:
                length -= 1  # An image is never split.
            ids.append(tokens[:length])
            supervised.append(np.array([flag for piece in pieces for flag in piece.supervised], bool)[:length])
        return Encoded(origin, ids, supervised, max(excesses), fields)

    def _with_one_bos(self, pieces: list["_Tokens"]) -> list["_Tokens"]:
        """The text's own BOS gives way, so that it is neither doubled nor trimmed."""
        pieces = [piece for piece in pieces if piece.ids]
        if self._bos and pieces and pieces[0].ids[:1] == self._bos:
            pieces[0] = pieces[0].only(slice(1, None))
        return [_Tokens.of(Piece(), self._bos), *pieces]

    def _trim(self, pieces: list["_Tokens"], excess: int) -> None:
        """Take `excess` tokens evenly from the trimmable pieces. Longer ones make up for shorter ones."""
        if not excess:
            return
        shortest_first = sorted((len(piece.ids), i) for i, piece in enumerate(pieces) if piece.trimmable)
        for done, (length, i) in enumerate(shortest_first):
            cut = min(length, excess // (len(shortest_first) - done))
            pieces[i] = pieces[i].only(slice(cut, None) if self._trim_left else slice(length - cut))
            excess -= cut


class _Tokens(NamedTuple):
    ids: list[int]
    supervised: list[bool]
    trimmable: bool

    @classmethod
    def of(cls, piece: Piece, ids: Sequence[int]) -> "_Tokens":
        return cls(list(ids), [piece.supervised] * len(ids), piece.trimmable)

    def only(self, kept: slice) -> "_Tokens":
        return _Tokens(self.ids[kept], self.supervised[kept], self.trimmable)


def _overlapping(offsets: Sequence[tuple[int, int]], spans: Sequence[tuple[int, int]]) -> list[bool]:
    starts, stops = np.array(offsets).reshape(-1, 2).T[:, :, None]
    first, end = np.array(spans).T
    # Some tokenizers trim a token of spaces to an empty range at its end.
    return ((np.minimum(starts, stops - 1) < end) & (stops > first)).any(1).tolist()
