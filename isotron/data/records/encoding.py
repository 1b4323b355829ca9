"""Turns records into tokens. Each task formats the text, and tokenizing, masking and truncation are shared."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from dataclasses import fields as dataclass_fields
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import numpy as np

from isotron.configs.data import RecordReading, Truncation
from isotron.data.chunking import in_batches
from isotron.data.context import DataContext
from isotron.data.holdout import Subject
from isotron.data.records import notes
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.limits import MAX_RECORD_CHARACTERS, TOO_LARGE
from isotron.data.records.loss_marks import is_switched_off
from isotron.data.records.notes import Note
from isotron.data.records.objective_fields import as_objective_fields, kept_values, with_numbered_masks
from isotron.data.records.reading import Need, ReadOptions
from isotron.data.records.record import BadRecordError, Record
from isotron.data.records.unused import review_unused
from isotron.data.records.weights import TURN_WEIGHTS, record_weight, turn_weights, with_weights
from isotron.data.samples import IMAGE_TOKEN, Counts, Sample, next_token_sample
from isotron.data.text.piece import Piece
from isotron.data.text.piece_tokenizer import TOKENIZED_AT_ONCE, PieceTokenizer
from isotron.data.text.special_tokens import SpecialTokens

_OBJECTIVE_FIELDS = "numbers"
"""The key of the objective's fields among the kept ones. It is part of a run's identity, so it must not change."""
_SIDES = "sides"
"""The key of `Tokenized.sides`. Only a record with a chat of several sequences has it."""

_FormattedRecord = tuple[Record, Sequence[Sequence[Piece]], dict[str, Any]]


@dataclass(frozen=True)
class Tokenized:
    """A tokenized record, as the cache stores it."""

    origin: str
    ids: Sequence[np.ndarray]
    """One array for each sequence: two for a source and its target, or for a preference pair. A chat may have more."""
    supervised: Sequence[np.ndarray]
    """A mask of the tokens to predict, for each sequence."""
    excess: int = 0
    """The number of tokens by which the record exceeded the length limit."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    targets: int = 0
    """The number of positions in the sample that carry a loss."""
    notes: Sequence[Note] = ()
    counts: Counts | None = None
    """The sample's counts. They are set only until the row is written to the cache."""

    @property
    def sides(self) -> Sequence[int]:
        """The side of each sequence, numbered from 0. All sequences of one chat are on the same side."""
        return self.fields.get(_SIDES, range(len(self.ids)))


class Formatter(ABC):
    """Turns records into samples. A subclass defines `sequences`, and may override `kept_fields` and `sample`."""

    shares_prompt = False
    """True if a record's sequences share a prompt, which must then be truncated identically in each."""
    weights_each_turn = True
    """False if a record is scored as a whole, so that its answers cannot have different weights."""
    field_names: Sequence[str] = ()
    """The names of the fields that this class may read from a record."""
    needs: Sequence[Need] = ()
    """The main fields, for which an error suggests columns."""
    are_fields_chosen = False
    """True if the user chose which fields to read, so that unused fields are not an error."""

    def __init__(
        self, context: DataContext, max_length: int, truncation: Truncation, bos: Sequence[int], *settings: Any
    ) -> None:
        """`settings` are any other JSON values that affect a subclass's tokens. They join the cache key."""
        self.tokenizer = context.tokenizer
        self.max_length = max_length
        self.truncation = truncation
        self.context = context
        self.special_tokens = SpecialTokens(context.tokenizer, context.reading.special_tokens_as_text)
        self._pieces = PieceTokenizer(context.tokenizer, self.special_tokens, max_length, truncation.truncation_method)
        self._bos = list(bos)
        self._settings = settings

    @abstractmethod
    def sequences(self, record: Record) -> Sequence[Sequence[Piece]]:
        """Format a record as sequences of text pieces, or raise `BadRecordError` if it is malformed."""

    def expanded(self, record: Record) -> Sequence[Record]:
        """Expand a record into one record for each of its samples. Most records make a single sample."""
        return [record]

    def subject(self, record: Record) -> Subject:
        """Say what a record is about. `validation_fraction` keeps all records with one subject on the same side."""
        sequences = self.sequences(self.expanded(record)[0])
        return Subject([" ".join(piece.text for pieces in sequences for piece in pieces)])

    def kept_fields(self, record: Record) -> dict[str, Any]:
        """Return the other values that the sample needs from the record, as JSON values."""
        names = self.context.fields
        values = {name: record.require(self.objective_field(record, name), "the objective") for name in names}
        return {_OBJECTIVE_FIELDS: as_objective_fields(values, self.context.binary_fields)} if names else {}

    def sample(self, row: Tokenized) -> Sample:
        return next_token_sample(row.origin, row.ids[0], row.supervised[0])

    def weighted_sample(self, row: Tokenized) -> Sample:
        return with_weights(self.sample(row), row.fields)

    def notes_on_tokens(self, row: Tokenized) -> Iterator[Note]:
        """Yield the notes on a record that can be found only after tokenizing it."""
        if _SIDES in row.fields:
            yield notes.SEVERAL_SEQUENCES
        if TURN_WEIGHTS in row.fields:
            yield notes.WEIGHTED_TURNS

    def label_text(self, row: Tokenized) -> str | None:
        """Describe the label for `isotron check-data`, if the tokens do not show it."""
        return None

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions.of(self.context.reading, self.field_names, self.needs)

    @cached_property
    def settings(self) -> list[Any]:
        """The cache key of this tokenization: equal settings give equal tokens for a file."""
        context = self.context
        return [
            type(self).__name__,
            context.tokenizer.fingerprint(),
            self.max_length,
            self._bos,
            list(context.fields),
            list(context.binary_fields),
            [getattr(context.reading, each.name) for each in dataclass_fields(RecordReading)],
            *self._settings,
        ]

    def sample_fields(self, kept: Mapping[str, Any], targets: int) -> dict[str, float | np.ndarray]:
        fields = {}
        for name, value in kept.get(_OBJECTIVE_FIELDS, {}).items():
            # A list has one value too many if the very first token is supervised, since nothing predicts that one.
            fields[name] = np.array(value[len(value) - targets :]) if isinstance(value, list) else value
        return fields

    def objective_field(self, record: Record, name: str) -> str:
        """Return the record's name for the objective's field `name`."""
        return name

    def encode(self, records: Iterable[Record], bad: BadRecords) -> Iterator[Tokenized]:
        formatted = self._formatted_records(records, bad)
        for batch in in_batches(formatted, size_of=_buffered_size, max_total_size=TOKENIZED_AT_ONCE):
            texts = [piece for _, sequences, _ in batch for pieces in sequences for piece in pieces if piece.text]
            tokenized = self._pieces.tokenize(texts)
            for record, sequences, fields in batch:
                tokens = [
                    [next(tokenized) if piece.text else piece.tokenized(piece.ids) for piece in pieces]
                    for pieces in sequences
                ]
                try:
                    self._pieces.require_enough(sequences, tokens)
                    row = self._fit(record.origin, tokens, fields)
                    record.notes.update(self.notes_on_tokens(row))
                    yield self._counted(replace(row, notes=sorted(record.notes)))
                except BadRecordError as problem:
                    bad.add(record.origin, problem)

    def _counted(self, row: Tokenized) -> Tokenized:
        counts = self.weighted_sample(row).counts()
        return replace(row, targets=counts.num_targets, counts=counts)

    def _formatted_records(self, records: Iterable[Record], bad: BadRecords) -> Iterator[_FormattedRecord]:
        ignored = self.context.reading.ignored_fields
        for whole in records:
            try:
                for record in self.expanded(whole.without(ignored) if ignored else whole):
                    sequences = self.sequences(record)
                    # The readers cannot check this by line in Parquet. A pair may be twice as large.
                    if _characters([each for each in sequences if not _is_branch(each)]) > 2 * MAX_RECORD_CHARACTERS:
                        raise BadRecordError(f"it {TOO_LARGE}")
                    fields = self.kept_fields(record) | (record_weight(record) if self.context.reads_weights else {})
                    reviewed = self._reviewed(record, sequences)
                    # Drop the fields, which may be far larger than the texts, since many records are queued.
                    yield Record(record.origin, {}, record.notes), reviewed, fields
            except BadRecordError as problem:
                bad.add(whole.origin, problem)

    def _reviewed(self, record: Record, sequences: Sequence[Sequence[Piece]]) -> list[list[Piece]]:
        """Apply the checks that all tasks share, after the task has read the fields that it needs."""
        for name in self.context.spare_fields:
            record.get(self.objective_field(record, name))
        if is_switched_off(record):
            record.notes.add(notes.MARKED_OFF)
            sequences = without_loss(sequences)
        text = "".join(piece.text for pieces in sequences for piece in pieces)
        review_unused(record, self.special_tokens.plain(text), self.are_fields_chosen)
        guarded = (self.special_tokens.guarded_pieces(pieces, record.notes, bool(self._bos)) for pieces in sequences)
        return list(map(self._pieces.shortened, guarded))

    def is_too_long(self, prompt: str) -> bool:
        """Tell whether `prompt` leaves no room for an answer. Return False if objective fields need every answer."""
        may_be_too_long = len(prompt) > self.max_length and not self.context.fields
        return may_be_too_long and len(self.special_tokens.to_ids(prompt[: 32 * self.max_length])) > self.max_length

    def _fit(self, origin: str, sequences: list[list[Piece]], fields: Mapping[str, Any]) -> Tokenized:
        sides = _sides(sequences)
        sequences = [self._with_one_bos(pieces) for pieces in sequences]
        per_token = {
            name: value for name, value in fields.get(_OBJECTIVE_FIELDS, {}).items() if isinstance(value, list)
        }
        last_side = sides.index(sides[-1])
        if per_token:
            sequences[last_side:] = with_numbered_masks(sequences[last_side:], per_token, self.shares_prompt)
        excess = max(map(self._excess, sequences))
        if excess:
            sequences = self._trimmed(sequences)
        ids = []
        masks = []
        for pieces in sequences:
            tokens = np.fromiter(chain.from_iterable(piece.ids for piece in pieces), np.int32)
            mask = np.fromiter(chain.from_iterable(piece.mask for piece in pieces), np.int32)
            length = self.max_length
            while 0 < length < len(tokens) and tokens[length - 1] == tokens[length] == IMAGE_TOKEN:
                length -= 1  # An image is never split.
            ids.append(tokens[:length])
            masks.append(mask[:length])
        if per_token:
            kept = kept_values(per_token, masks[last_side:])
            fields = {**fields, _OBJECTIVE_FIELDS: fields[_OBJECTIVE_FIELDS] | kept}
        needed = _needed_sequences(masks, sides)
        if len(needed) > len(set(sides)):
            fields = {**fields, _SIDES: [sides[index] for index in needed]}
        if self.context.reads_weights and (weights := turn_weights(sequences, masks, self.weights_each_turn)):
            fields = {**fields, TURN_WEIGHTS: weights}
        return Tokenized(
            origin, [ids[index] for index in needed], [masks[index] > 0 for index in needed], excess, fields
        )

    def _with_one_bos(self, pieces: list[Piece]) -> list[Piece]:
        """Prepend BOS in place of any that the text starts with, so that it is neither doubled nor truncated."""
        pieces = [piece for piece in pieces if piece.ids]
        if self._bos and pieces and pieces[0].ids[:1] == self._bos:
            pieces[0] = pieces[0].only(slice(1, None))
        return [Piece().tokenized(self._bos), *pieces]

    def _excess(self, pieces: list[Piece]) -> int:
        return max(sum(len(piece.ids) for piece in pieces) - self.max_length, 0)

    def _trimmed(self, sequences: list[list[Piece]]) -> list[list[Piece]]:
        """Truncate a shared prompt to suit the longest sequence, and the rest of each sequence separately."""
        differing = (i for i, pieces in enumerate(zip(*sequences, strict=False)) if pieces[0] != pieces[-1])
        shared = next(differing, 0) if self.shares_prompt else 0
        longest = max(sequences, key=self._excess)
        prompt = self._trim(longest, self._excess(longest))[:shared]
        return [prompt + self._trim(each[shared:], self._excess(prompt + each[shared:])) for each in sequences]

    def _trim(self, pieces: list[Piece], excess: int) -> list[Piece]:
        """Remove `excess` tokens evenly from the trimmable pieces. Longer pieces make up for shorter ones."""
        pieces = list(pieces)
        shortest_first = sorted((len(piece.ids), i) for i, piece in enumerate(pieces) if piece.trimmable)
        for done, (length, i) in enumerate(shortest_first):
            cut = min(length, excess // (len(shortest_first) - done))
            kept = slice(cut, None) if self.truncation.truncation_method == "left" else slice(length - cut)
            pieces[i] = pieces[i].only(kept)
            excess -= cut
        return pieces


def without_loss(sequences: Sequence[Sequence[Piece]]) -> list[list[Piece]]:
    return [[piece._replace(supervised=False, spans=(), weights=()) for piece in pieces] for pieces in sequences]


def _is_branch(pieces: Sequence[Piece]) -> bool:
    return bool(pieces) and pieces[0].is_branch


def _sides(sequences: Sequence[Sequence[Piece]]) -> list[int]:
    return list(accumulate((int(not _is_branch(pieces)) for pieces in sequences[:-1]), initial=0))


def _needed_sequences(masks: Sequence[np.ndarray], sides: Sequence[int]) -> list[int]:
    """Select the sequences that still have a supervised token, and at least one for each side."""
    supervised = [index for index, mask in enumerate(masks) if mask.any()]
    lasts = {side: index for index, side in enumerate(sides)}
    return sorted([*supervised, *(lasts[side] for side in set(sides) - {sides[index] for index in supervised})])


def _buffered_size(item: _FormattedRecord) -> int:
    record, sequences, fields = item
    listed = sum(len(value) for value in fields.values() if isinstance(value, list))
    return _characters(sequences) + len(record.notes) + listed


def _characters(sequences: Sequence[Sequence[Piece]]) -> int:
    return sum(len(piece.text) for pieces in sequences for piece in pieces)
