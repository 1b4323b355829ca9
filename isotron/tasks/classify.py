"""Trains a BERT to give a text, or a pair of texts, one label, several labels or a number."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from isotron.configs.architecture import BertArchitecture, BertHead
from isotron.configs.architecture.bert import ProblemType
from isotron.configs.bert_tasks import ClassifyOptions, TextData
from isotron.configs.data import Split
from isotron.data import builtin
from isotron.data.batching.micro_batches import Targets
from isotron.data.context import DataContext
from isotron.data.records.encoding import Encoded
from isotron.data.records.labels import Label, LabelIndex, are_probabilities, as_floats, as_label
from isotron.data.records.record import BadRecordError, Record
from isotron.data.records.texts import TextEncoder, field_among, is_supervised, paired_fields, text_piece
from isotron.data.samples import NO_LABEL, Sample
from isotron.data.text.piece import Piece
from isotron.engine.nn.output_layer import Scores
from isotron.errors import IsotronError
from isotron.tasks.labelled_task import LabelHead, LabelledTask

CLASS = "class"
ONE_LABEL: ProblemType = "single_label_classification"
MANY_LABELS: ProblemType = "multi_label_classification"
REGRESSION: ProblemType = "regression"

_TEXT_FIELDS = [
    *(("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")),
    *(
        ("question", "sentence"),
        ("question", "passage"),
        ("query", "passage"),
        ("query", "document"),
        ("sentence", "text_pair"),
    ),
]
_PARTNERS = {"sentence1": "sentence2", "premise": "hypothesis", "question1": "question2"}
"""These never stand alone."""
_LABEL_FIELDS = ("label", "labels", "score")


def problem_type_of(head: BertHead) -> ProblemType:
    """Where a restored model leaves it open, it is as transformers would take it."""
    return head.problem_type or (REGRESSION if len(head.labels) == 1 else ONE_LABEL)


class ClassHead(LabelHead):
    def score(self, hidden: Tensor, targets: Targets) -> Scores:
        """With a vector for a label, a score is minus the mean of the outputs' losses."""
        problem_type = problem_type_of(self.settings)
        if problem_type == ONE_LABEL:
            return super().score(hidden, targets)
        logits = self(hidden)
        wanted = torch.zeros_like(logits) if targets.vectors is None else targets.vectors  # Filler has none.
        loss = functional.mse_loss if problem_type == REGRESSION else functional.binary_cross_entropy_with_logits
        is_right = ((logits > 0) == (wanted > 0.5)).all(1)
        return Scores(
            -loss(logits, wanted, reduction="none").mean(1), is_right, torch.stack([logits.detach(), wanted], 1)
        )


class ClassEncoder(TextEncoder):
    field_names = (*(name for pair in _TEXT_FIELDS for name in pair), *_LABEL_FIELDS)

    def __init__(self, data: TextData, split: Split, context: DataContext, configured: Sequence[str] | None) -> None:
        super().__init__(data, split, context, configured)
        self._index = LabelIndex(self.head.labels, configured)
        self._order = [self.head.labels.index(name) for name in configured or self.head.labels]
        self._problem_type = problem_type_of(self.head)

    def sequences(self, record: Record) -> list[list[Piece]]:
        first, second = paired_fields(record, self.data, _TEXT_FIELDS)
        names = filter(None, [first, second or _PARTNERS.get(first)])
        return [[text_piece(record.require(name, "bert_classify"), f"the field {name!r}") for name in names]]

    def kept_fields(self, record: Record) -> dict[str, Any]:
        return super().kept_fields(record) | {"label": self._label(record)}

    def _label(self, record: Record) -> int | list[float]:
        label = ClassifyTask.read_label(record, self.label_key)
        if self._problem_type == ONE_LABEL:
            if isinstance(label, list):
                raise BadRecordError(f"its label is a list, which needs model.problem_type={MANY_LABELS}.")
            return self._index.output_of(label, record)
        names = label if isinstance(label, list) else [label]
        numbers = as_floats(names)
        size = len(self.head.labels)
        is_regression = self._problem_type == REGRESSION
        is_vector = len(numbers) == size and (is_regression or are_probabilities(numbers))
        if is_vector and self.head.vector_labels is not False:
            return [numbers[self._order.index(output)] for output in range(size)]
        if is_regression or (self.head.vector_labels and (numbers or not names)) or len(set(names)) < len(names):
            wanted = f"{size} number{'s' * (size > 1)}" + ("" if is_regression else " from 0 to 1, or names")
            raise BadRecordError(f"its label is {', '.join(names)[:40] or 'empty'}, but the model takes {wanted}.")
        chosen = {self._index.output_of(name, record) for name in names}
        return [float(output in chosen) for output in range(size)]

    def _fit(self, origin: str, sequences: list[list[Piece]], fields: Mapping[str, Any]) -> Encoded:
        (texts,) = sequences
        kept, excess = self.truncated(texts)
        ids = np.array(self.frames[len(kept)].around(kept), np.int32)
        is_read = (np.arange(len(ids)) == 0) & is_supervised(texts)
        return Encoded(origin, [ids], [is_read], excess, {**fields, "lengths": [len(each) for each in kept]})

    def sample(self, row: Encoded) -> Sample:
        label = row.fields["label"]
        is_vector = isinstance(label, list)
        return Sample(
            origin=row.origin,
            tokens=row.ids[0].astype(np.int64),
            labels={CLASS: np.where(row.supervised[0], 0 if is_vector else label, NO_LABEL)},
            label_vector=np.array(label, np.float32) if is_vector else None,
            token_types=self.token_types(row.fields["lengths"]),
        )

    def label_text(self, row: Encoded) -> str:
        label = row.fields["label"]
        if not isinstance(label, list):
            return self.head.labels[label]
        return ", ".join(f"{name}: {value:g}" for name, value in zip(self.head.labels, label, strict=True))


class ClassifyTask(LabelledTask):
    name = "classify"
    options_class = ClassifyOptions
    head = ClassHead
    main_metrics = ("accuracy", "f1", "pearson", "spearman")

    @staticmethod
    def read_label(record: Record, key: str | None) -> Label:
        name = field_among(record, key, _LABEL_FIELDS)
        return as_label(record.require(name, "bert_classify"), f"the field {name!r}")

    def choose_head(self) -> BertHead:
        kept = self.kept_head
        problem_type = self.options.problem_type or kept.problem_type or self._problem_type_in_data()
        vector_labels = None
        if problem_type == MANY_LABELS:
            has_data = bool(self.seen_labels.values)
            is_training = bool(self.data.train_ds.file_names)
            is_open = has_data and (is_training or kept.vector_labels is None)
            vector_labels = self.seen_labels.are_vectors if is_open else kept.vector_labels
        labels = self.known_labels or self._new_labels(problem_type == REGRESSION or bool(vector_labels))
        if problem_type == ONE_LABEL and len(labels) == 1:
            raise IsotronError(f"One output cannot choose among labels. Set model.problem_type={MANY_LABELS}.")
        return replace(kept, labels=labels, problem_type=problem_type, vector_labels=vector_labels)

    def _problem_type_in_data(self) -> ProblemType | None:
        seen = self.seen_labels
        labels = self.known_labels
        if not seen.values:
            return None
        if not labels and (unclear := seen.numbers_with_commas):
            raise IsotronError(
                f"The training data has labels with a comma, such as {unclear[0]!r}. Write a fraction as 4.5, and "
                f"several labels as [4, 5]. If they are names of classes, set model.problem_type={ONE_LABEL}."
            )
        if seen.lengths:
            has_fractions = any(number % 1 for number in as_floats(seen.values))
            return REGRESSION if has_fractions and not seen.are_probabilities else MANY_LABELS
        if len(labels) > 1 if labels else seen.are_names:
            return ONE_LABEL
        # One output. A reranker's is a probability, which its training data may give as a soft label too.
        is_binary = seen.are_probabilities and set(as_floats(seen.values)) <= {0, 1}
        return MANY_LABELS if is_binary or (seen.are_probabilities and self.keeps_head) else REGRESSION

    def _new_labels(self, are_vectors: bool) -> tuple[str, ...]:
        if not are_vectors:
            return self.labels_in_data()
        size = max(self.seen_labels.lengths, default=1)
        return ("score",) if size == 1 else tuple(f"LABEL_{number}" for number in range(size))

    def keeps_pooler(self, architecture: BertArchitecture) -> bool:
        return True

    def encoder(self, data: TextData, split: Split, context: DataContext) -> ClassEncoder:
        return ClassEncoder(data, split, context, self.options.labels)

    def built_in_records(self, split: Split) -> Iterable[Record]:
        return builtin.topics(split)

    def scores(self, outputs: list[Tensor]) -> dict[str, float]:
        from torchmetrics.functional import classification, regression

        predicted, wanted = torch.cat(outputs).unbind(1)
        problem_type = problem_type_of(self.chosen_head)
        size = len(self.chosen_head.labels)
        if problem_type == ONE_LABEL:
            f1 = classification.multiclass_f1_score(predicted, wanted, size, average="macro")
            return {"accuracy": float((predicted == wanted).double().mean()), "f1": float(f1)}
        if problem_type == REGRESSION:
            has_spread = bool((predicted != predicted[0]).any(0).all() and (wanted != wanted[0]).any(0).all())
            correlations = {"pearson": regression.pearson_corrcoef, "spearman": regression.spearman_corrcoef}
            pair = predicted.double().squeeze(1), wanted.double().squeeze(1)
            return {name: float(each(*pair).mean()) if has_spread else 0.0 for name, each in correlations.items()}
        chosen, right = (predicted > 0).long(), (wanted > 0.5).long()
        by_label = [classification.binary_f1_score(chosen[:, output], right[:, output]) for output in range(size)]
        occurs = (chosen | right).any(0)
        return {
            "accuracy": float((chosen == right).all(1).double().mean()),
            "f1": float(torch.stack(by_label)[occurs].mean()) if occurs.any() else 0.0,
            "f1_micro": float(classification.binary_f1_score(chosen.flatten(), right.flatten())),
        }
