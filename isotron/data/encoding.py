"""From a record to tokens. An encoder drafts pieces of text; tokenizing, masking and truncating them is shared."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count
from typing import Any, NamedTuple, TypeVar

import numpy as np

from isotron.configs.data import Truncation
from isotron.data.context import DataContext
from isotron.data.readers.text import MAX_RECORD_CHARACTERS, TOO_LARGE
from isotron.data.records import BadRecordError, BadRecords, Record, as_numbers
from isotron.data.samples import IMAGE_TOKEN, LANGUAGE_MODELLING, Sample, next_token_sample

T = TypeVar("T")


class Piece(NamedTuple):
    """Text that is tokenized on its own, so that no token straddles its borders; or else ready `ids`."""

    text: str = ""
    ids: Sequence[int] = ()
    supervised: bool = False
    spans: Sequence[tuple[int, int]] = ()
    """Where only some of the text is supervised: the start and stop of those characters."""
    trimmable: bool = False
    continues: bool = False
    """Whether it goes on from the text before it, and so must not get the space that SentencePiece starts with."""


class Draft(NamedTuple):
    sequences: Sequence[Sequence[Piece]]
    fields: Mapping[str, Any] = {}
    """What else the sample needs of the record, as JSON values."""

    @property
    def characters(self) -> int:
        return sum(len(piece.text) for sequence in self.sequences for piece in sequence)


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


def in_batches(
    items: Iterable[T], size: int = 1024, weigh: Callable[[T], int] = lambda _: 0, most_weight: int = 2**22
) -> Iterator[list[T]]:
    """Tokenizers work in parallel on a list of texts. Heavy items close a list early, which bounds the memory."""
    batch, weight = [], 0
    for item in items:
        batch.append(item)
        weight += weigh(item)
        if len(batch) == size or weight >= most_weight:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch


class Encoder(ABC):
    shares_prompt = False
    """Whether a record's sequences start alike, and so must be trimmed alike."""
    field_names: Sequence[str] = ()
    """Those that it may ask a record for."""

    def __init__(
        self, context: DataContext, max_length: int, truncation: Truncation, bos: Sequence[int], *settings: Any
    ) -> None:
        """`settings` is whatever else decides a subclass's tokens, as JSON values."""
        self.tokenizer, self.max_length, self.truncation = context.tokenizer, max_length, truncation
        self._context, self._bos, self._settings = context, list(bos), settings

    @cached_property
    def settings(self) -> list[Any]:
        """Equal settings make equal tokens of a file."""
        context = self._context
        shared = [
            context.tokenizer.fingerprint(),
            self.max_length,
            self._bos,
            list(context.fields),
            list(context.flags),
        ]
        return [type(self).__name__, *shared, *self._settings]

    @abstractmethod
    def draft(self, record: Record) -> Draft:
        """Raises `BadRecordError` if the record does not have what it takes."""

    def sample(self, row: Encoded) -> Sample:
        return next_token_sample(row.origin, row.ids[0], row.supervised[0])

    def sample_with_fields(self, row: Encoded) -> Sample:
        sample = self.sample(row)
        targets = sample.supervised(LANGUAGE_MODELLING)  # One short if the very first token is supervised.
        numbers = row.fields.get("numbers", {}).items()
        fields = {name: np.array(x[len(x) - targets :]) if isinstance(x, list) else x for name, x in numbers}
        return replace(sample, fields=fields)

    def encode(self, records: Iterable[Record], bad: BadRecords) -> Iterator[Encoded]:
        for batch in in_batches(self._drafts(records, bad), weigh=lambda item: item[1].characters):
            pieces = [piece for _, draft in batch for sequence in draft.sequences for piece in sequence if piece.text]
            tokenized = self._tokenize(pieces)
            for origin, draft in batch:
                sequences = [
                    [next(tokenized) if piece.text else _Tokens.of(piece, piece.ids) for piece in sequence]
                    for sequence in draft.sequences
                ]
                try:
                    yield self._fit(origin, sequences, draft.fields)
                except BadRecordError as problem:
                    bad.add(origin, problem)

    def _drafts(self, records: Iterable[Record], bad: BadRecords) -> Iterator[tuple[str, Draft]]:
        for record in records:
            try:
                draft = self.draft(record)
                # Parquet has no lines to measure. A pair counts twice.
                if draft.characters > 2 * MAX_RECORD_CHARACTERS:
                    raise BadRecordError(f"it {TOO_LARGE}")
                if self._context.fields:
                    draft = draft._replace(fields={**draft.fields, "numbers": self._numbers(record)})
                yield record.origin, draft
            except BadRecordError as problem:
                bad.add(record.origin, problem)

    def _numbers(self, record: Record) -> dict[str, float | list[float]]:
        names = self._context.fields
        numbers = {name: as_numbers(record.require(name, "the objective"), f"the field {name!r}") for name in names}
        for name, number in numbers.items():
            if isinstance(number, float) and abs(number) > 2**24:
                raise BadRecordError(f"the field {name!r} is {record.get(name)}, but fp32 is exact only up to 2 ** 24.")
        for name in self._context.flags:
            if numbers[name] not in (0, 1):
                raise BadRecordError(f"the field {name!r} is {record.get(name)}, but should be true or false.")
        return numbers

    def _tokenize(self, pieces: Sequence[Piece]) -> Iterator["_Tokens"]:
        whole = self._ids([piece for piece in pieces if not piece.spans])
        located = iter(self.tokenizer.texts_to_ids_and_offsets([piece.text for piece in pieces if piece.spans]))
        for piece in pieces:
            if piece.spans:
                ids, offsets = next(located)
                yield _Tokens(ids, _overlapping(offsets, piece.spans), piece.trimmable)
            else:
                yield _Tokens.of(piece, next(whole))

    def _ids(self, pieces: Sequence[Piece]) -> Iterator[list[int]]:
        to_ids, lead = self.tokenizer.text_to_ids, self.tokenizer.text_to_ids("\n")
        adds_space = to_ids("\na") != lead + to_ids("a")  # Then a line break in front takes that space.
        texts = ["\n" * (adds_space and piece.continues) + piece.text for piece in pieces]
        for piece, ids in zip(pieces, self.tokenizer.texts_to_ids(texts), strict=True):
            if adds_space and piece.continues:
                ids = ids[len(lead) :] if ids[: len(lead)] == lead else to_ids(piece.text)
            yield ids

    def _fit(self, origin: str, sequences: list[list["_Tokens"]], fields: Mapping[str, Any]) -> Encoded:
        sequences = [self._with_one_bos(pieces) for pieces in sequences]
        per_token = {name: value for name, value in fields.get("numbers", {}).items() if isinstance(value, list)}
        if per_token:
            sequences[-1] = self._numbered(sequences[-1], per_token)
        excesses = [self._excess(pieces) for pieces in sequences]
        ids, marks = [], []
        for pieces in self._trimmed(sequences) if any(excesses) else sequences:
            tokens = np.fromiter(chain.from_iterable(piece.ids for piece in pieces), np.int32)
            length = self.max_length
            while 0 < length < len(tokens) and tokens[length - 1] == tokens[length] == IMAGE_TOKEN:
                length -= 1  # An image is never split.
            ids.append(tokens[:length])
            marks.append(np.fromiter(chain.from_iterable(piece.supervised for piece in pieces), np.int32)[:length])
        if per_token:
            kept = {name: [values[mark - 1] for mark in marks[-1] if mark] for name, values in per_token.items()}
            fields = {**fields, "numbers": fields["numbers"] | kept}
        return Encoded(origin, ids, [each > 0 for each in marks], max(excesses), fields)

    def _numbered(self, pieces: list["_Tokens"], per_token: Mapping[str, list[float]]) -> list["_Tokens"]:
        """Marks the supervised tokens 1, 2, 3 and on, so that their values can follow them through trimming."""
        total, marks = sum(sum(piece.supervised) for piece in pieces), count(1)
        for name, values in per_token.items():
            if self.shares_prompt:
                raise BadRecordError(f"the field {name!r} is a list, but a pair's fields must be single numbers.")
            if len(values) != total:
                raise BadRecordError(
                    f"the field {name!r} has {len(values)} values for {total} supervised tokens, EOS included."
                )
        return [piece._replace(supervised=[flag and next(marks) for flag in piece.supervised]) for piece in pieces]

    def _with_one_bos(self, pieces: list["_Tokens"]) -> list["_Tokens"]:
        """The text's own BOS gives way, so that it is neither doubled nor trimmed."""
        pieces = [piece for piece in pieces if piece.ids]
        if self._bos and pieces and pieces[0].ids[:1] == self._bos:
            pieces[0] = pieces[0].only(slice(1, None))
        return [_Tokens.of(Piece(), self._bos), *pieces]

    def _excess(self, pieces: list["_Tokens"]) -> int:
        return max(sum(len(piece.ids) for piece in pieces) - self.max_length, 0)

    def _trimmed(self, sequences: list[list["_Tokens"]]) -> list[list["_Tokens"]]:
        """A shared prompt is trimmed as the longest sequence needs, and each rest only as its own does."""
        differing = (i for i, pieces in enumerate(zip(*sequences, strict=False)) if pieces[0] != pieces[-1])
        shared = next(differing, 0) if self.shares_prompt else 0
        longest = max(sequences, key=self._excess)
        prompt = self._trim(longest, self._excess(longest))[:shared]
        return [prompt + self._trim(each[shared:], self._excess(prompt + each[shared:])) for each in sequences]

    def _trim(self, pieces: list["_Tokens"], excess: int) -> list["_Tokens"]:
        """Take `excess` tokens evenly from the trimmable pieces. Longer ones make up for shorter ones."""
        pieces = list(pieces)
        shortest_first = sorted((len(piece.ids), i) for i, piece in enumerate(pieces) if piece.trimmable)
        for done, (length, i) in enumerate(shortest_first):
            cut = min(length, excess // (len(shortest_first) - done))
            pieces[i] = pieces[i].only(
                slice(cut, None) if self.truncation.truncation_method == "left" else slice(length - cut)
            )
            excess -= cut
        return pieces


class _Tokens(NamedTuple):
    ids: list[int]
    supervised: Sequence[int]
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
