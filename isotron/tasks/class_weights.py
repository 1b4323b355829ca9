"""Applies `model.loss.class_weights` to the samples of a classifier or a tagger.

The weights are not in the token cache, so changing them tokenizes nothing again.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

import numpy as np

from isotron.atomic import written_aside
from isotron.configs.architecture import BertHead
from isotron.configs.data import Split
from isotron.configs.model import ClassWeights
from isotron.data.cache_folder import cache_path, locked
from isotron.data.records.dataset import RecordDataset
from isotron.data.records.labels import folded
from isotron.data.samples import Counts, Mixture, Sample, mean_weight
from isotron.errors import IsotronError, did_you_mean, first_few, printable

_KEY = "model.loss.class_weights"
_MAX_POSITIVE_WEIGHT = 2**24
"""The limit for a weight that multiplies fp32 losses directly, and is not divided out again."""
_MIN_RELATIVE_WEIGHT = 1e-200
"""The floor for a row's weight over the heaviest one's, which keeps the inverse of a class's total finite."""
_LABELS_SHOWN = 20


class ClassWeightedDataset(RecordDataset):
    """The rows of a dataset, with a weight for each output of the head."""

    def __init__(self, rows: RecordDataset, weights: np.ndarray, head: BertHead) -> None:
        vars(self).update(vars(rows))
        self._weights = weights
        self._head = head

    def sample(self, index: int, epoch: int | None) -> Sample:
        sample = super().sample(index, epoch)
        if _is_multi_label(self._head):
            return replace(sample, positive_weights=self._weights.astype(np.float32))
        return sample if sample.is_masked else replace(sample, target_weights=self._target_weights(index))

    def counts(self, index: int, epoch: int | None) -> Counts:
        counts = super().counts(index, epoch)
        if _is_multi_label(self._head) or not counts.num_targets:
            return counts
        return counts._replace(mean_target_weight=mean_weight(self._target_weights(index)))

    def fingerprint(self) -> str:
        # Fewer digits than a float has, because balanced weights are sums whose rounding may vary by machine.
        text = " ".join([super().fingerprint(), *(f"{weight:.10g}" for weight in self._weights)])
        return hashlib.sha256(text.encode()).hexdigest()

    @property
    def description(self) -> str:
        """The weights by label, in words."""
        pairs = zip(self._head.labels, self._weights, strict=True)
        listed = first_few([f"{printable(label)} {weight:.3g}" for label, weight in pairs], _LABELS_SHOWN)
        return f"{listed}, for positives" if _is_multi_label(self._head) else listed

    def _target_weights(self, index: int) -> np.ndarray:
        return self._weights[_labels_of(self, self.rows[index])]


def with_class_weights(
    load: Callable[[Split], Mixture],
    split: Split,
    setting: ClassWeights | None,
    head: BertHead,
    listed_labels: Sequence[str] | None,
) -> Mixture:
    """Load a split, and weight its classes as `setting` says. A list follows `listed_labels`, if there are any."""
    if setting is None:
        return load(split)
    if head.problem_type == "regression":
        raise IsotronError(f"{_KEY} has no meaning for regression. To weight rows, give them a field named weight.")
    weights = None if setting == "balanced" else _given_weights(setting, head, listed_labels or head.labels)
    mixture = load(split)
    if not mixture.datasets:
        return mixture
    if weights is None:
        weights = _balanced_weights(mixture if split == "train" else load("train"), head)
    if _is_multi_label(head) and weights.max() > _MAX_POSITIVE_WEIGHT:
        raise IsotronError(
            f"{_KEY} gives {head.labels[weights.argmax()]!r} a weight of {weights.max():g}, "
            f"but the limit for a multi-label head is {_MAX_POSITIVE_WEIGHT:,}."
        )
    return replace(mixture, datasets=[ClassWeightedDataset(each, weights, head) for each in _datasets(mixture)])


def _given_weights(given: Sequence[float] | Mapping[str, float], head: BertHead, order: Sequence[str]) -> np.ndarray:
    """Return the weight of each output. A label that a mapping leaves out has a weight of 1."""
    if not isinstance(given, Mapping):
        if len(given) != len(order):
            raise IsotronError(
                f"{_KEY} has {len(given)} weights, but should have {len(order)}, for the labels "
                f"{first_few(order, _LABELS_SHOWN)} in that order. A mapping by label may leave some out."
            )
        given = dict(zip(order, given, strict=True))
    outputs = {folded(label): output for output, label in enumerate(head.labels)}
    outputs |= {label: output for output, label in enumerate(head.labels)}
    by_output: dict[int, float] = {}
    for label, weight in given.items():
        if (output := outputs.get(label, outputs.get(folded(label)))) is None:
            raise IsotronError(
                f"{_KEY} names {label[:60]!r}, but the labels are {first_few(head.labels, _LABELS_SHOWN)}."
                + did_you_mean(label, head.labels)
            )
        if output in by_output:
            raise IsotronError(f"{_KEY} names the label {head.labels[output]!r} twice.")
        by_output[output] = weight
    weights = np.array([by_output.get(output, 1.0) for output in range(len(head.labels))])
    if not weights.any():
        raise IsotronError(f"{_KEY} gives every label a weight of 0. At least one must be positive.")
    return weights


def _balanced_weights(mixture: Mixture, head: BertHead) -> np.ndarray:
    """Compute the balanced weights, or load those that another rank or run computed from the same rows."""
    if not (training := _datasets(mixture)):
        raise IsotronError(
            f"{_KEY}=balanced counts the labels of the training data, and there is none. "
            "Set model.data.train_ds.file_names, or give the weights themselves."
        )
    key = ["balanced", head.problem_type, len(head.labels), mixture.weights, [each.fingerprint() for each in training]]
    entry = cache_path(training[0].formatter.context.cache_folder, key).with_suffix(".json")
    with locked(entry):
        with suppress(OSError, ValueError):
            return np.array(json.loads(entry.read_text()))
        weights = _count_and_balance(training, mixture.weights, head)
        with written_aside(entry) as draft:
            draft.write_text(json.dumps(weights.tolist()))
    return weights


def _count_and_balance(training: Sequence[RecordDataset], shares: Sequence[float] | None, head: BertHead) -> np.ndarray:
    """Compute `total / (classes * count)` for each class, or `negatives / positives` for each of several labels.

    Each row counts with its own weight, and as often as it is drawn if its file has one of the sampling `shares`.
    A label that no row has gets a weight of 1.
    """
    valid = [dataset.rows[dataset.table.column("targets")[dataset.rows] > 0] for dataset in training]
    row_weights = [dataset.table.column("weight")[rows] for dataset, rows in zip(training, valid, strict=True)]
    heaviest = max(each.max(initial=0) for each in row_weights)
    positives, negatives = np.zeros((2, len(head.labels)))
    for dataset, rows, weights, share in zip(training, valid, row_weights, shares or map(len, training), strict=True):
        counted = np.maximum(weights / heaviest, _MIN_RELATIVE_WEIGHT) * (share / len(dataset))
        for row, weight in zip(rows.tolist(), counted, strict=True):
            if _is_multi_label(head):
                vector = np.array(_labels_of(dataset, row), float)  # A missing label becomes NaN.
                positives += weight * np.nan_to_num(vector)
                negatives += weight * np.nan_to_num(1 - vector)
            else:
                np.add.at(positives, _labels_of(dataset, row), weight)
    wanted = negatives if _is_multi_label(head) else positives.sum() / max(np.count_nonzero(positives), 1)
    return np.divide(wanted, positives, out=np.ones_like(positives), where=(positives > 0) & (wanted > 0))


def _labels_of(dataset: RecordDataset, row: int) -> list[int]:
    """Return a valid row's label vector, or else the class of each supervised position, without reading its tokens."""
    fields = dataset.table.fields(row)
    labels = fields["tags"] if "tags" in fields else fields["label"]
    return labels if isinstance(labels, list) else [labels]


def _is_multi_label(head: BertHead) -> bool:
    return head.problem_type == "multi_label_classification"


def _datasets(mixture: Mixture) -> Sequence[RecordDataset]:
    return cast(Sequence[RecordDataset], mixture.datasets)
