"""Trains a BERT to give a text, or a pair of texts, one label, several labels or a number."""

from collections.abc import Iterable, Mapping, Sequence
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
from isotron.data.records.labels import Label, LabelIndex, SeenLabels, as_label, is_whole_number
from isotron.data.records.record import BadRecordError, Record, as_numbers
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
    *(("question", "sentence"), ("query", "passage"), ("query", "document"), ("sentence", "text_pair")),
]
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

    def __init__(
        self, data: TextData, split: Split, context: DataContext, configured: Sequence[str] | None, lists_labels: bool
    ) -> None:
        """With `lists_labels`, [0, 1] is the labels 0 and 1. Without, it may be a probability for each of two."""
        super().__init__(data, split, context, configured, lists_labels)
        self._lists_labels = lists_labels
        self._index = LabelIndex(self.head.labels, configured)
        self._order = [self.head.labels.index(name) for name in configured or self.head.labels]
        self._problem_type = problem_type_of(self.head)

    def sequences(self, record: Record) -> list[list[Piece]]:
        names = filter(None, paired_fields(record, self.data, _TEXT_FIELDS))
        return [[text_piece(record.require(name, "bert_classify"), f"the field {name!r}") for name in names]]

    def kept_fields(self, record: Record) -> dict[str, Any]:
        return super().kept_fields(record) | {"label": self._label(record)}

    def _label(self, record: Record) -> int | list[float]:
        label = ClassifyTask.read_label(record, self.label_key)
        names = label if isinstance(label, list) else [label]
        size = len(self.head.labels)
        if self._problem_type == ONE_LABEL:
            if isinstance(label, list):
                raise BadRecordError(f"its label is a list, which needs model.problem_type={MANY_LABELS}.")
            return self._index.output_of(label, record)
        numbers = _numbers(names)
        are_probabilities = _are_probabilities(numbers) and not self._lists_labels
        if len(numbers) == size and (self._problem_type == REGRESSION or are_probabilities):
            return [numbers[self._order.index(output)] for output in range(size)]
        if self._problem_type == REGRESSION:
            raise BadRecordError(f"its label is {str(label)[:40]}, but the model regresses on {size} number(s).")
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
        labels = self.known_labels
        problem_type = self.options.problem_type
        if problem_type is None and self.restored_head and self.keeps_head:
            problem_type = self.restored_head.problem_type
        if problem_type is None and self.has_training_data:
            problem_type = _problem_type_for(self.seen_labels, labels)
        if labels is None:
            labels = self._new_labels(problem_type)
        if problem_type == ONE_LABEL and len(labels) == 1:
            raise IsotronError(f"One output cannot choose among labels. Set model.problem_type={MANY_LABELS}.")
        return BertHead(task="classify", labels=labels, problem_type=problem_type)

    def _new_labels(self, problem_type: ProblemType | None) -> tuple[str, ...]:
        seen = self.seen_labels
        is_vector = problem_type == REGRESSION or (problem_type == MANY_LABELS and _are_vectors(seen))
        if not is_vector:
            return self.labels_in_data()
        size = max(seen.lengths, default=1)
        return ("score",) if size == 1 else tuple(f"LABEL_{number}" for number in range(size))

    def keeps_pooler(self, architecture: BertArchitecture) -> bool:
        return True

    def encoder(self, data: TextData, split: Split, context: DataContext) -> ClassEncoder:
        head = self.chosen_head
        lists_labels = all(map(is_whole_number, head.labels))
        if head.problem_type == MANY_LABELS and self.has_training_data:
            lists_labels |= len(self.seen_labels.lengths) > 1
        return ClassEncoder(data, split, context, self.options.labels, lists_labels)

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
        return {
            "accuracy": float((chosen == right).all(1).double().mean()),
            "f1": float(torch.stack(by_label).mean()),
            "f1_micro": float(classification.binary_f1_score(chosen.flatten(), right.flatten())),
        }


def _problem_type_for(seen: SeenLabels, labels: Sequence[str] | None) -> ProblemType:
    """Whole numbers are classes. One output that is always 0 or 1 is a probability, as a reranker's is."""
    numbers = _numbers(seen.values)
    is_binary = bool(numbers) and set(numbers) <= {0, 1}
    are_names = not numbers or all(
        is_whole_number(each) or each.isalpha() or each in (labels or ()) for each in seen.values
    )
    if seen.lengths:
        return MANY_LABELS if are_names or _are_probabilities(numbers) else REGRESSION
    if labels is not None and len(labels) > 1:
        return ONE_LABEL
    if labels is None and are_names:
        return ONE_LABEL
    return MANY_LABELS if is_binary else REGRESSION


def _are_vectors(seen: SeenLabels) -> bool:
    """Whether a label has a probability for each output, and does not list those that apply."""
    numbers = _numbers(seen.values)
    return bool(numbers) and _are_probabilities(numbers) and len(seen.lengths) <= 1


def _are_probabilities(numbers: Sequence[float]) -> bool:
    return all(0 <= number <= 1 for number in numbers)


def _numbers(names: Sequence[str]) -> list[float]:
    """None of them, unless all are numbers."""
    try:
        numbers = as_numbers(list(names), "")
    except BadRecordError:
        return []
    assert isinstance(numbers, list)
    return numbers
