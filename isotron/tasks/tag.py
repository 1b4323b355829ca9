"""Trains a BERT to give each word a tag. Only a word's first piece is supervised."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotron.configs.architecture import BertHead
from isotron.configs.bert_tasks import TagOptions, TextData
from isotron.configs.data import Columns, Split
from isotron.data import builtin
from isotron.data.context import DataContext
from isotron.data.holdout import Subject
from isotron.data.records.annotations import (
    ONLY_SPANS,
    SPAN_FIELDS,
    TAG_FIELDS,
    TEXT_FIELDS,
    WORD_FIELDS,
    span_field,
    tagged_words,
)
from isotron.data.records.encoding import Tokenized
from isotron.data.records.labels import USUAL_MARKS, Label, as_label, folded, is_whole_number
from isotron.data.records.limits import MAX_WORDS
from isotron.data.records.reading import Need
from isotron.data.records.record import BadRecordError, Record, as_list, as_text, require_few
from isotron.data.records.spans import OUTSIDE
from isotron.data.records.texts import LABEL_KEY, TEXT_KEY, field_among, is_supervised
from isotron.data.samples import NO_LABEL, Sample, segmented_sample
from isotron.data.text.piece import Piece
from isotron.errors import IsotronError
from isotron.tasks.label_metrics import entity_scores, entity_tags, one_label_scores
from isotron.tasks.labelled_task import LabelFormatter, LabelledTask

TAG = "tag"


class TagFormatter(LabelFormatter):
    """Formats tagged words. A row above the length limit becomes one sample of several independent segments."""

    field_names = (*WORD_FIELDS, *TAG_FIELDS, *TEXT_FIELDS, *SPAN_FIELDS)
    needs = (
        Need("tokens", "words", (*WORD_FIELDS, *TEXT_FIELDS), TEXT_KEY),
        Need("tags", "tags", (*TAG_FIELDS, *ONLY_SPANS), LABEL_KEY),
    )

    def __init__(self, data: TextData, split: Split, context: DataContext, task: LabelledTask) -> None:
        super().__init__(data, split, context, task)
        self._keys = _one_column(data.text_key, TEXT_KEY), _one_column(self.label_key, LABEL_KEY.format(split=split))

    @cached_property
    def _room(self) -> int:
        return self.max_length - self.frames[1].num_tokens

    def sequences(self, record: Record) -> list[list[Piece]]:
        text_key = self._keys[0]
        if spans := span_field(record, *self._keys):
            return [word_pieces(tagged_words(record, spans, text_key)[0], "its text")]
        name = field_among(record, text_key, WORD_FIELDS)
        what = f"the field {name!r}"
        return [word_pieces(as_list(record.require(name, "bert_tag"), what), what)]

    def subject(self, record: Record) -> Subject:
        _, tags = _read_tags(record, *self._keys)
        classes = {folded(tag) for tag in tags if tag is not None} if isinstance(tags, list) else ()
        return super().subject(record)._replace(classes=classes)

    def kept_fields(self, record: Record) -> dict[str, Any]:
        return super().kept_fields(record) | {"tags": self._tags(record)}

    def _tags(self, record: Record) -> list[int | None] | None:
        """Return the output for each word, with None for a word that has no tag, or None for a row without tags."""
        name, tags = _read_tags(record, *self._keys)
        if isinstance(tags, list) and tags:
            given = [self._index.given(tag, record) for tag in tags]
            return [None if tag is None else self._index.output_of(tag, record) for tag in given]
        if self._index.given(None if isinstance(tags, list) else tags, record) is not None:
            raise BadRecordError(f"the field {name!r} should be a list, with a tag for each word.")
        return None

    def _fit(self, origin: str, sequences: list[list[Piece]], fields: Mapping[str, Any]) -> Tokenized:
        (words,) = sequences
        tags = fields["tags"] or [None] * len(words)
        if len(words) != len(tags):
            raise BadRecordError(f"it has {len(words)} tokens and {len(tags)} tags.")
        tags = tags if is_supervised(words) else [None] * len(words)
        has_tag = (tag is not None for tag in tags)
        ids = []
        supervised = []
        for tokens, starts in self.parts(words):
            ids.append(np.array(tokens, np.int32))
            supervised.append(np.zeros(len(tokens), bool))
            supervised[-1][starts] = list(islice(has_tag, len(starts)))
        # Nothing is lost, so a long row counts as too long only where the user wants such rows dropped or refused.
        length = 0 if self.truncation.on_overlong == "truncate" else sum(len(self.word_ids(word)) for word in words)
        kept = {**fields, "tags": [tag for tag in tags if tag is not None]}
        return Tokenized(origin, ids, supervised, max(length - self._room, 0), kept)

    def parts(self, words: Sequence[Piece]) -> Iterator[tuple[list[int], list[int]]]:
        """Split tokenized words into parts that fit the model. Yield each one's tokens, and where its words start."""
        frame = self.frames[1]
        tokens: list[int] = []
        starts: list[int] = []
        for word in words:
            ids = self.word_ids(word)[: self._room]
            if len(tokens) + len(ids) > self._room:
                yield frame.around([tokens]), starts
                tokens, starts = [], []
            starts.append(frame.start + len(tokens))
            tokens += ids
        yield frame.around([tokens]), starts

    def word_ids(self, word: Piece) -> Sequence[int]:
        """Return a word's tokens, or the unknown token if it has none, because its tag needs a position."""
        return word.ids or [self.tokenizer.backend.unk_token_id or 0]

    def sample(self, row: Tokenized) -> Sample:
        labels = np.full(sum(map(len, row.ids)), NO_LABEL)
        labels[np.concatenate(row.supervised)] = row.fields["tags"]
        return segmented_sample(row.origin, row.ids, {TAG: labels})

    def label_text(self, row: Tokenized) -> str:
        return " ".join(self.head.labels[tag] for tag in row.fields["tags"])


def _one_column(columns: Columns | None, key: str) -> str | None:
    if isinstance(columns, list):
        raise IsotronError(f"{key} is a list, but bert_tag reads one column of words and one of tags.")
    return columns


def _read_tags(record: Record, text_key: str | None, label_key: str | None) -> tuple[str, Label]:
    if spans := span_field(record, text_key, label_key):
        return spans, tagged_words(record, spans, text_key)[1]
    name = field_among(record, label_key, TAG_FIELDS)
    return name, as_label(record.require(name, "bert_tag"), f"the field {name!r}")


def word_pieces(words: Any, what: str) -> list[Piece]:
    """Make a piece of each word. The leading space tells a byte-level tokenizer that a word starts."""
    if not isinstance(words, list):
        raise BadRecordError(f"{what} should be a list of words.")
    require_few(len(words), "words", MAX_WORDS, what)
    texts = [as_text(word, f"a word in {what}") for word in words]
    if not "".join(texts).strip():
        raise BadRecordError(f"{what} is empty.")
    return [Piece(f" {text}", supervised=True, is_input=True) for text in texts]


class TagTask(LabelledTask):
    name = "tag"
    options_class = TagOptions
    main_metrics = ("accuracy", "f1")
    formatter_class = TagFormatter
    built_in_records = staticmethod(builtin.entities)

    def read_labels(self, record: Record, key: Columns | None) -> Iterator[tuple[str, Label]]:
        keys = _one_column(self.data.text_key, TEXT_KEY), _one_column(key, "label_key")
        name, tags = _read_tags(record, *keys)
        if isinstance(tags, list) and span_field(record, *keys):
            # Other texts may have longer entities of the same types, or words outside them.
            tags = [OUTSIDE, *tags, *{f"I-{tag[2:]}" for tag in tags if tag and tag != OUTSIDE}]
        if isinstance(tags, str) and folded(tags) not in (*USUAL_MARKS, *map(folded, self.options.no_label or ())):
            raise BadRecordError(f"the field {name!r} should be a list, with a tag for each word.")
        yield name, tags if isinstance(tags, list) else None

    def head_for_data(self) -> BertHead:
        labels = self.known_labels or self.labels_in_data()
        if not self.known_labels and not self.seen_labels.declared:
            labels = tuple(sorted(labels, key=lambda tag: tag != "O"))
        return replace(self.kept_head, labels=labels)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.data.text_pair_key:
            yield "model.data.text_pair_key is not for bert_tag, which reads one list of words."

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        if all(is_whole_number(tag.removeprefix("LABEL_")) for tag in self.chosen_head.labels):
            yield "The tags are numbers, so F1 is by word. For entity F1, give their names in model.labels."
        if self.data.train_ds.truncation_method == "left":
            yield "truncation_method has no effect on bert_tag, which splits a long row and drops no words."

    def score_names(self) -> list[str]:
        has_entities = entity_tags(self.chosen_head.labels) is not None
        return ["accuracy", "f1", "precision", "recall"] if has_entities else ["accuracy", "f1"]

    def scores(self, outputs: list[Tensor]) -> dict[str, float]:
        """Compute the accuracy by word, and entity F1. If the tags mark no entities, F1 is the macro F1 by word."""
        labels = self.chosen_head.labels
        predicted, wanted = torch.cat(outputs).unbind(1)
        by_word = one_label_scores(predicted, wanted, len(labels))
        if (tags := entity_tags(labels)) is None:
            return by_word
        sides = [[[tags[output] for output in rows[:, side].tolist()] for rows in outputs] for side in (0, 1)]
        return by_word | entity_scores(*sides)
