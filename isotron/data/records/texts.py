"""Tokenizes records for BERT-style models, which read bare texts between the tokenizer's special tokens."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from isotron.configs.architecture import BertArchitecture
from isotron.configs.bert_tasks import TextData
from isotron.configs.data import Columns, Split
from isotron.data.context import DataContext
from isotron.data.records import notes
from isotron.data.records.encoding import Formatter, Tokenized
from isotron.data.records.notes import Note
from isotron.data.records.reading import ReadOptions
from isotron.data.records.record import BadRecordError, EmptyTextError, Record, as_text
from isotron.data.text.frame import Frame, longest_first
from isotron.data.text.piece import Piece
from isotron.errors import IsotronError

PARTNER_FIELDS = {
    "sentence1": "sentence2",
    "premise": "hypothesis",
    "question1": "question2",
    "text1": "text2",
    "sentence_a": "sentence_b",
}
"""The usual names of the two fields in a text pair."""

TEXT_KEY = "model.data.text_key"
TEXT_PAIR_KEY = "model.data.text_pair_key"
LABEL_KEY = "model.data.{split}_ds.label_key"


class TextFormatter(Formatter):
    """The base class for BERT's tasks. A subclass defines `sequences`, `_fit` and `sample`.

    Each of its `needs` has one of the three keys above. One without synonyms is needed only if its key is set.
    """

    are_fields_chosen = True  # There are no chat fields here, so an unused field is at most a warning.

    def __init__(self, data: TextData, split: Split, context: DataContext, *settings: Any) -> None:
        architecture = context.architecture
        assert isinstance(architecture, BertArchitecture)
        assert architecture.head is not None
        self.head = architecture.head
        self._num_types = max(architecture.num_tokentypes, 1)
        self.data = data
        files = data.files(split)
        self.label_key = files.label_key
        key = f"model.data.{split}_ds.max_seq_length"
        own_limit = self.head.max_seq_length and min(self.head.max_seq_length, context.positions)
        max_length = context.length_limit(files.max_seq_length or own_limit, key)
        keys = [data.text_key, data.text_pair_key, self.label_key, files.truncation_method]
        super().__init__(context, max_length, files, [], *keys, astuple(self.head), *settings)
        self._split = split
        self.frames = {count: Frame(context.tokenizer, count) for count in (1, 2)}
        if max_length < self.frames[2].num_tokens + 2:
            raise IsotronError(f"{key} is {max_length}, which leaves no room beside the special tokens.")

    @classmethod
    def options_for(cls, data: TextData, split: Split) -> ReadOptions:
        """Say how to read a split's files. This needs no head, so it also serves to find the labels for one."""
        keys = {TEXT_KEY: data.text_key, TEXT_PAIR_KEY: data.text_pair_key, LABEL_KEY: data.files(split).label_key}
        needs = [
            replace(need, key=need.key.format(split=split), chosen=columns_of(keys[need.key]))
            for need in cls.needs
            if need.key and (keys[need.key] or need.synonyms)
        ]
        return ReadOptions.of(data, cls.field_names, needs)

    @property
    def read_options(self) -> ReadOptions:
        return self.options_for(self.data, self._split)

    def texts(self, row: Tokenized) -> dict[str, Any]:
        """Return the row's text and label, for prediction files and reports."""
        text = self.tokenizer.ids_to_text(np.concatenate(row.ids).tolist())
        return {"text": text, "label": self.label_text(row)}

    def kept_fields(self, record: Record) -> dict[str, Any]:
        kept = super().kept_fields(record)
        if any(isinstance(value, list) for values in kept.values() for value in values.values()):
            raise BadRecordError("it has a list among the objective's fields, which here must be single numbers.")
        return kept

    def _reviewed(self, record: Record, sequences: Sequence[Sequence[Piece]]) -> list[list[Piece]]:
        """Run the usual checks, and warn of unused fields that look like a second text, negatives or a score."""
        reviewed = super()._reviewed(record, sequences)
        record.notes.discard(notes.SPECIAL_TOKEN)  # An encoder's input has no turns to forge.
        for key, value in record.fields.items():
            first = value[0] if isinstance(value, list) and value else value
            is_sentence = isinstance(first, str) and len(first.split(maxsplit=3)) > 3
            if key not in record.used and (is_sentence or isinstance(first, Mapping) or key == "score"):
                record.notes.difference_update([notes.unused(key[:60]), notes.unused(key[:60], is_warning=True)])
                record.notes.add(self.unused_note(key, sum(map(len, sequences))))
        return reviewed

    def unused_note(self, key: str, num_texts: int) -> Note:
        """Return the warning for an unused field, in a record from which `num_texts` texts were read."""
        return notes.unused(key[:60], is_warning=True)

    def tokenized(self, texts: Sequence[Piece]) -> list[Piece]:
        """Tokenize bare texts that belong to no record."""
        guarded = [text._replace(text=self.special_tokens.guarded(text.text, set())) for text in texts]
        return list(self._pieces.tokenize(self._pieces.shortened(guarded)))

    def token_types(self, lengths: Sequence[int]) -> np.ndarray:
        """Return the token types for one or two texts of these lengths, including the special tokens."""
        return np.minimum(self.frames[len(lengths)].token_types(lengths), self._num_types - 1)

    def truncated(self, texts: Sequence[Piece]) -> tuple[list[Sequence[int]], int]:
        """Truncate one or two tokenized texts that share a frame. Return their ids and the number of tokens removed."""
        if not all(text.ids for text in texts):
            raise BadRecordError("one of its texts has no character that the tokenizer keeps.")
        lengths = [len(text.ids) for text in texts]
        room = self.max_length - self.frames[len(texts)].num_tokens
        kept = longest_first(lengths, room, self.tokenizer.backend.is_fast)
        keeps_end = self.truncation.truncation_method == "left"
        ids = [text.ids[-count:] if keeps_end else text.ids[:count] for text, count in zip(texts, kept, strict=True)]
        return ids, sum(lengths) - sum(kept)


def text_piece(value: Any, what: str) -> Piece:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise EmptyTextError(f"{what} is {json.dumps(value)}, but should be text.")
    text = as_text(value, what)
    if not text.strip():
        raise EmptyTextError(f"{what} is empty.")
    return Piece(text, supervised=True, trimmable=True, is_input=True)


def columns_of(key: Columns | None) -> Sequence[str]:
    return [key] if isinstance(key, str) else key or ()


def joined_text(record: Record, key: Columns, wanted_by: str) -> Piece:
    """Read the text in a field, or those in several fields with a line each. Empty ones are left out."""
    if isinstance(key, str):
        return text_piece(record.require(key, wanted_by), f"the field {key!r}")
    texts = [record.text(name, wanted_by) for name in key if record.require(name, wanted_by) is not None]
    return text_piece("\n".join(filter(str.strip, texts)), f"each of the fields {', '.join(map(repr, key))}")


def is_supervised(texts: Sequence[Piece]) -> bool:
    """Tell whether tokenized texts carry a loss. They do not if their record is marked as not to be trained on."""
    return any(any(text.mask) for text in texts)


def field_among(record: Record, configured: str | None, usual: Sequence[str]) -> str:
    """Choose a field: the configured one, else the first usual one with a value, else one that is there but null.

    If the record has none of them, return the first usual name, which the error will then ask for.
    """
    return configured or record.first_of(*usual) or next(filter(record.is_present, usual), usual[0])


def paired_fields(record: Record, data: TextData, usual: Sequence[tuple[str, str]]) -> tuple[Columns, Columns | None]:
    """Return the fields of the record's first text and its second, if any. A usual pair wins over a single text."""
    if isinstance(data.text_key, list):
        return data.text_key, data.text_pair_key
    seconds: Mapping[str, str] = {first: second for first, second in reversed(usual) if record.first_of(second)}
    firsts = [first for first, _ in usual]
    first = field_among(record, data.text_key, [*(name for name in firsts if name in seconds), *firsts])
    return first, data.text_pair_key or seconds.get(first) or PARTNER_FIELDS.get(first)
