"""Trains a BERT to give a text, or a pair of texts, one label, several labels or a number."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from isotron.configs.architecture import BertArchitecture, BertHead
from isotron.configs.architecture.bert import ProblemType
from isotron.configs.bert_tasks import ClassifyOptions, TextData
from isotron.configs.data import Columns, Split
from isotron.data import builtin
from isotron.data.batching.micro_batches import Targets
from isotron.data.context import DataContext
from isotron.data.holdout import Subject
from isotron.data.records.class_labels import LABEL_FIELDS, class_names, is_yes_or_no, read_label
from isotron.data.records.dataset import RecordDataset
from isotron.data.records.encoding import Tokenized
from isotron.data.records.label_columns import LabelColumns
from isotron.data.records.labels import (
    ClassName,
    Label,
    are_probabilities,
    as_floats,
    folded,
    is_marked_off,
    yes_as_one,
)
from isotron.data.records.notes import Note
from isotron.data.records.reading import Need, ReadOptions
from isotron.data.records.record import BadRecordError, EmptyTextError, Record, plain_name
from isotron.data.records.retrieval import QUERIES, JudgedPair, judged_pairs
from isotron.data.records.texts import (
    LABEL_KEY,
    PARTNER_FIELDS,
    TEXT_KEY,
    TEXT_PAIR_KEY,
    columns_of,
    is_supervised,
    joined_text,
    paired_fields,
)
from isotron.data.records.trained_columns import remember_num_texts
from isotron.data.samples import NO_LABEL, Mixture, Sample
from isotron.data.text.piece import Piece
from isotron.errors import IsotronError, first_few
from isotron.nn.heads import Scores
from isotron.tasks.label_metrics import label_bits, many_label_scores, one_label_scores, regression_scores
from isotron.tasks.labelled_task import LabelFormatter, LabelHead, LabelledTask

CLASS = "class"
ONE_LABEL: ProblemType = "single_label_classification"
MANY_LABELS: ProblemType = "multi_label_classification"
REGRESSION: ProblemType = "regression"

_SECOND_TEXTS = ("passage", "document", "doc", "answer", "response", "context", "text")
TEXT_PAIRS = [
    ("text", "text_pair"),
    *PARTNER_FIELDS.items(),
    ("question", "sentence"),
    *((first, second) for first in ("question", "query") for second in _SECOND_TEXTS),
    *(("sentence", "text_pair"), ("text_a", "text_b"), ("claim", "evidence")),
    *(("prompt", "response"), ("prompt", "completion")),
]
_LABELS_SHOWN = 30


def problem_type_of(head: BertHead) -> ProblemType:
    """Return the head's problem type, or the one that transformers assumes where a restored model leaves it open."""
    return head.problem_type or (REGRESSION if len(head.labels) == 1 else ONE_LABEL)


class ClassHead(LabelHead):
    def score(self, hidden: Tensor, targets: Targets) -> Scores:
        """Score each target. A vector label's score is the negative mean loss over its entries that are not NaN."""
        problem_type = problem_type_of(self.settings)
        if problem_type == ONE_LABEL:
            return super().score(hidden, targets)
        logits = self(hidden)
        wanted = torch.zeros_like(logits) if targets.vectors is None else targets.vectors  # Filler has none.
        loss = functional.mse_loss if problem_type == REGRESSION else functional.binary_cross_entropy_with_logits
        is_known = ~wanted.isnan()
        losses = torch.where(is_known, loss(logits, wanted.nan_to_num(), reduction="none"), 0)
        is_right = (((logits > 0) == (wanted > 0.5)) | ~is_known).all(1)
        scores = Scores(-losses.sum(1) / is_known.sum(1), is_right, torch.stack([logits.detach(), wanted], 1))
        if targets.positive_weights is None:
            return scores
        weighted = functional.binary_cross_entropy_with_logits(
            logits, wanted.nan_to_num(), reduction="none", pos_weight=targets.positive_weights
        )
        return replace(scores, weighted_values=-torch.where(is_known, weighted, 0).sum(1) / is_known.sum(1))


class ClassFormatter(LabelFormatter):
    field_names = (*(name for pair in TEXT_PAIRS for name in pair), *LABEL_FIELDS, "pos", "neg")
    needs = (
        Need("text", "texts", [first for first, _ in TEXT_PAIRS], TEXT_KEY),
        Need("text_pair", "text", key=TEXT_PAIR_KEY),
        Need("label", "labels", LABEL_FIELDS, LABEL_KEY),
    )

    def __init__(self, data: TextData, split: Split, context: DataContext, task: LabelledTask) -> None:
        super().__init__(data, split, context, task)
        places = {name: place for place, name in enumerate(self._configured or ())}
        self._places = [places.get(name, output) for output, name in enumerate(self.head.labels)]
        """The index of each output in a record's label vector."""
        self._problem_type = problem_type_of(self.head)
        taken = set(map(plain_name, columns_of(self.label_key)))
        self._text_fields = [pair for pair in TEXT_PAIRS if taken.isdisjoint(pair)]
        self._columns = None
        if isinstance(self.label_key, list):
            key = LABEL_KEY.format(split=split)
            self._columns = LabelColumns(self.label_key, key, self.head.labels, self._configured)

    @classmethod
    def options_for(cls, data: TextData, split: Split) -> ReadOptions:
        options = super().options_for(data, split)
        return replace(options, guesses_columns=not any(need.chosen for need in options.needs))

    def expanded(self, record: Record) -> Sequence[Record]:
        return judged_pairs(record, self.data, self.label_key) or [record]

    def sequences(self, record: Record) -> list[list[Piece]]:
        is_made_here = isinstance(record, JudgedPair)
        first, second = ("text", "text_pair") if is_made_here else paired_fields(record, self.data, self._text_fields)
        return [[self._text(record, key) for key in (first, second) if key]]

    def _text(self, record: Record, key: Columns) -> Piece:
        """Read one text. It may be empty in a record that has no label, which is masked anyway."""
        try:
            return joined_text(record, key, "bert_classify")
        except EmptyTextError as problem:
            _, label = read_label(record, self.label_key)
            if label is None or set(label) == {None}:
                return Piece("", supervised=False)
            problem.advice += " Or leave their labels empty too, which masks them."
            raise

    def subject(self, record: Record) -> Subject:
        samples = self.expanded(record)
        classes = {name for each in samples for name in class_names(read_label(each, self.label_key)[1])}
        texts = [piece.text for piece in self.sequences(samples[0])[0]]
        first, _ = paired_fields(record, self.data, self._text_fields)
        is_query = isinstance(samples[0], JudgedPair) or plain_name(str(first)) in QUERIES
        return Subject(texts[:1] if is_query else texts, classes)  # A query is never divided, however common it is.

    def unused_note(self, key: str, num_texts: int) -> Note:
        note = super().unused_note(key, num_texts)
        advice = (
            f"If it is the second text of a pair, set model.data.text_pair_key={key[:60]}. "
            f"If it is more of the text, list both columns in model.data.text_key. {note.advice}"
        )
        return note._replace(advice=advice) if num_texts == 1 and key not in LABEL_FIELDS else note

    def kept_fields(self, record: Record) -> dict[str, Any]:
        return super().kept_fields(record) | {"label": self._label(record)}

    def _label(self, record: Record) -> int | list[float | None] | None:
        """Return the record's class or a value for each output, with None for whatever has no label."""
        if self._columns:
            return self._label_in_columns(self._columns, record)
        _, label = read_label(record, self.label_key)
        names = [self._index.given(name, record) for name in (label if isinstance(label, list) else [label])]
        given = [name for name in names if name is not None]
        if names and not given:
            # The label of a row that is marked as not for training is never used, but it is part of the run's identity.
            return 0 if self._problem_type == ONE_LABEL and is_marked_off(record) else None
        if self._problem_type != ONE_LABEL:
            return self._vector(names, given, record)
        if isinstance(label, list):
            raise BadRecordError(f"its label is a list, which needs model.problem_type={MANY_LABELS}.")
        return self._index.output_of(given[0], record)

    def _label_in_columns(self, columns: LabelColumns, record: Record) -> int | list[float | None] | None:
        vector = columns.vector(record, self._index, self._problem_type == REGRESSION, self._gaps_are_zeros)
        given = [value for value in vector if value is not None]
        if not given or self._problem_type != ONE_LABEL:
            return vector if given else None
        if given.count(1) != 1 or sum(given) != 1:
            raise BadRecordError("the model chooses one label, so exactly one of its label columns should be 1.")
        return vector.index(1)

    def _vector(self, names: Sequence[str | None], given: Sequence[str], record: Record) -> list[float | None]:
        size = len(self.head.labels)
        is_regression = self._problem_type == REGRESSION
        if given and isinstance(given[0], ClassName) and not is_regression:
            if size == len(names) == 1 and is_yes_or_no(given[0]):
                own = folded(self.head.labels[0])
                is_named = own in map(folded, given[0].number.names)
                return [float(folded(given[0]) == own if is_named else yes_as_one(given[0].number))]
            numbers = []
        else:
            numbers = as_floats(given) or [float(each.number) for each in given if isinstance(each, ClassName)]
        is_vector = bool(numbers) and len(names) == size and (is_regression or are_probabilities(numbers))
        if is_vector and self.head.vector_labels is not False:
            rest = iter(numbers)
            values = [None if name is None else next(rest) for name in names]
            return [values[place] for place in self._places]
        if is_regression or (self.head.vector_labels and (numbers or not names)) or len(set(given)) < len(given):
            wanted = f"{size} number{'s' * (size > 1)}" + ("" if is_regression else " from 0 to 1, or names")
            raise BadRecordError(f"its label is {', '.join(given)[:40] or 'empty'}, but the model takes {wanted}.")
        vector: list[float | None] = [0.0] * size
        for name in given:
            vector[self._index.output_of(name, record)] = 1.0
        return vector

    def _fit(self, origin: str, sequences: list[list[Piece]], fields: Mapping[str, Any]) -> Tokenized:
        (texts,) = sequences
        is_trained = is_supervised(texts) and fields["label"] is not None
        is_blank = not is_trained and not all(text.ids for text in texts)
        kept, excess = ([()] * len(texts), 0) if is_blank else self.truncated(texts)
        ids = np.array(self.frames[len(kept)].around(kept), np.int32)
        is_read = (np.arange(len(ids)) == 0) & is_trained
        return Tokenized(origin, [ids], [is_read], excess, {**fields, "lengths": [len(each) for each in kept]})

    def sample(self, row: Tokenized) -> Sample:
        label = row.fields["label"]
        is_vector = self._problem_type != ONE_LABEL
        if label is None:
            label = [0] * len(self.head.labels) if is_vector else 0
        return Sample(
            origin=row.origin,
            tokens=row.ids[0].astype(np.int64),
            labels={CLASS: np.where(row.supervised[0], 0 if is_vector else label, NO_LABEL)},
            label_vector=np.array(label, np.float32) if is_vector else None,  # None becomes NaN.
            token_types=self.token_types(row.fields["lengths"]),
        )

    def label_text(self, row: Tokenized) -> str:
        label = row.fields["label"]
        if not isinstance(label, list):
            return "no label" if label is None else self.head.labels[label]
        pairs = list(zip(self.head.labels, label, strict=True))
        if len(pairs) > _LABELS_SHOWN:
            pairs.sort(key=lambda pair: not pair[1])
        texts = [f"{name}: {'no label' if value is None else format(value, 'g')}" for name, value in pairs]
        return first_few(texts, _LABELS_SHOWN)


class ClassifyTask(LabelledTask):
    name = "classify"
    options_class = ClassifyOptions
    head = ClassHead
    main_metrics = ("accuracy", "f1", "pearson", "spearman")
    formatter_class = ClassFormatter
    built_in_records = staticmethod(builtin.topics)

    def read_labels(self, record: Record, key: Columns | None) -> Iterator[tuple[str, Label]]:
        records: Sequence[Record] = judged_pairs(record, self.data, key)
        return (read_label(each, key) for each in records or [record])

    def head_for_data(self) -> BertHead:
        kept = self.kept_head
        problem_type = self.options.problem_type or kept.problem_type or self._problem_type_in_data()
        vector_labels = None
        if problem_type == MANY_LABELS:
            has_data = bool(self.seen_labels.counts)
            is_training = bool(self.data.train_ds.file_names)
            is_open = has_data and (is_training or kept.vector_labels is None)
            is_one_flag = len(self.known_labels or ()) == 1 and len(self.seen_labels.declared) == 2
            vector_labels = (self.seen_labels.are_vectors or is_one_flag) if is_open else kept.vector_labels
        labels = self.known_labels or self._new_labels(problem_type == REGRESSION or bool(vector_labels))
        if problem_type == ONE_LABEL and len(labels) == 1:
            raise IsotronError(f"One output cannot choose among labels. Set model.problem_type={MANY_LABELS}.")
        # Training changes the scale of a score, so an imported CrossEncoder's activation no longer applies.
        trains_scores = self.data.train_ds.file_names and (len(labels) == 1 or problem_type == REGRESSION)
        head = replace(kept, labels=labels, problem_type=problem_type, vector_labels=vector_labels)
        return replace(head, activation=None) if trains_scores else head

    def _problem_type_in_data(self) -> ProblemType | None:
        seen = self.seen_labels
        labels = self.known_labels
        if self.label_columns:
            return REGRESSION if seen.has_fractions and not seen.are_probabilities else MANY_LABELS
        if not seen.counts:
            return None
        if seen.declared:
            if seen.lengths or len(labels or ()) != 1:
                return MANY_LABELS if seen.lengths else ONE_LABEL
            return MANY_LABELS if len(seen.declared) == 2 else REGRESSION
        if not labels and (unclear := seen.numbers_with_commas):
            raise IsotronError(
                f"The training data has labels with a comma, such as {unclear[0]!r}. Write a fraction as 4.5, and "
                f"several labels as [4, 5]. If they are names of classes, set model.problem_type={ONE_LABEL}."
            )
        if seen.lengths:
            return REGRESSION if seen.has_fractions and not seen.are_probabilities else MANY_LABELS
        if len(labels) > 1 if labels else seen.are_names:
            return ONE_LABEL
        # There is one output. A reranker's is a probability, for which the data may also have soft labels.
        is_binary = seen.are_probabilities and not seen.has_fractions
        return MANY_LABELS if is_binary or (seen.are_probabilities and self.keeps_head) else REGRESSION

    def _new_labels(self, are_vectors: bool) -> tuple[str, ...]:
        if not are_vectors:
            return self.labels_in_data()
        size = max(self.seen_labels.lengths, default=1)
        return ("score",) if size == 1 else tuple(f"LABEL_{number}" for number in range(size))

    def load_split(self, split: Split, context: DataContext) -> Mixture:
        """Load a split. The model remembers whether it is trained on single texts or on pairs, if on only one kind."""
        mixture = super().load_split(split, context)
        if split == "train" and self.data.train_ds.file_names:
            datasets = cast(list[RecordDataset], mixture.datasets)
            rows = (each.table.fields(row) for each in datasets for row in each.rows[:: len(each) // 100 + 1].tolist())
            if len(counts := {len(fields["lengths"]) for fields in rows}) == 1:
                remember_num_texts(context.tokenizer, *counts)
        return mixture

    def longest_sample(self, length: int) -> tuple[int, int]:
        return 1, 1

    def keeps_pooler(self, architecture: BertArchitecture) -> bool:
        return True

    def score_names(self) -> list[str]:
        problem_type = problem_type_of(self.chosen_head)
        if problem_type == REGRESSION:
            return ["pearson", "spearman"]
        return ["accuracy", "f1"] if problem_type == ONE_LABEL else ["accuracy", "f1", "f1_micro"]

    def kept_for_scores(self, outputs: Tensor) -> Any:
        return label_bits(outputs) if problem_type_of(self.chosen_head) == MANY_LABELS else outputs

    def scores(self, outputs: list[Any]) -> dict[str, float]:
        problem_type = problem_type_of(self.chosen_head)
        size = len(self.chosen_head.labels)
        if problem_type == MANY_LABELS:
            return many_label_scores(outputs, size)
        predicted, wanted = torch.cat(outputs).unbind(1)
        if problem_type == REGRESSION:
            return regression_scores(predicted, wanted)
        return one_label_scores(predicted, wanted, size)
