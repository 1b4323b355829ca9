"""A classifier's or a tagger's results for each class, and the confusions between its classes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from isotron.tasks.classify import MANY_LABELS, ONE_LABEL, problem_type_of
from isotron.tasks.label_metrics import entity_counts, entity_tags
from isotron.tasks.labelled_task import LabelledTask
from isotron.tasks.tag import TagTask

_CLASSES_IN_MATRIX = 16
Kind = Literal["class", "tag", "entity type", "label"]


class ClassResult(NamedTuple):
    name: str
    right: int
    missed: int
    wrongly_given: int

    @property
    def support(self) -> int:
        return self.right + self.missed

    @property
    def precision(self) -> float | None:
        given = self.right + self.wrongly_given
        return self.right / given if given else None

    @property
    def recall(self) -> float | None:
        return self.right / self.support if self.support else None

    @property
    def f1(self) -> float:
        return 2 * self.right / (2 * self.right + self.missed + self.wrongly_given)


class Matrix(NamedTuple):
    names: list[str]
    counts: list[list[int]]
    """A row for each true class. If classes are left out, each row ends with the count for all of those."""
    left_out: int


@dataclass(frozen=True)
class ClassResults:
    kind: Kind
    classes: list[ClassResult]
    """The classes that are true or predicted at least once, with the lowest F1 first."""
    confusions: Counter[tuple[str, str]]
    """The number of samples or words for each true and predicted class. It is sparse, since classes may be many."""

    @property
    def unit(self) -> str:
        return "word" if self.kind in ("tag", "entity type") else "sample"

    def mistakes(self) -> list[tuple[tuple[str, str], int]]:
        """List the pairs of a true and a wrongly predicted class, with the commonest first."""
        return [(pair, count) for pair, count in self.confusions.most_common() if pair[0] != pair[1]]

    def usual_mistakes(self) -> dict[str, str]:
        """Map each class to the one that it is most often taken for."""
        return dict(pair for pair, _ in reversed(self.mistakes()))

    def matrix(self) -> Matrix:
        """Build the confusion matrix of all classes, or of those in the commonest mistakes if they are too many."""
        ranked = list(dict.fromkeys(chain(*(pair for pair, _ in self.mistakes()), *self.confusions)))
        names = sorted(ranked[:_CLASSES_IN_MATRIX], key=lambda name: (len(name) if name.isdecimal() else 0, name))
        columns = {name: column for column, name in enumerate(names)}
        left_out = len(ranked) - len(names)
        counts = [[0] * (len(names) + bool(left_out)) for _ in names]
        for (wanted, predicted), count in self.confusions.items():
            if wanted in columns:
                counts[columns[wanted]][columns.get(predicted, -1)] += count
        return Matrix(names, counts, left_out)


def class_results(task: LabelledTask, outputs: Sequence[Any]) -> ClassResults | None:
    """Tally what the task kept of each sample. A regression has no classes."""
    labels = task.chosen_head.labels
    if isinstance(task, TagTask):
        return _of_tagger(outputs, labels)
    problem_type = problem_type_of(task.chosen_head)
    if problem_type == ONE_LABEL:
        return _of_one_label("class", _confusions(outputs, labels))
    return _of_many_labels(outputs, labels) if problem_type == MANY_LABELS else None


def _confusions(outputs: Sequence[Tensor], names: Sequence[str]) -> Counter[tuple[str, str]]:
    predicted, wanted = torch.cat(list(outputs)).numpy().T
    pairs, counts = np.unique(wanted * len(names) + predicted, return_counts=True)
    confusions: Counter[tuple[str, str]] = Counter()
    for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
        confusions[names[pair // len(names)], names[pair % len(names)]] += count
    return confusions


def _of_one_label(kind: Kind, confusions: Counter[tuple[str, str]]) -> ClassResults:
    missed: Counter[str] = Counter()
    wrongly_given: Counter[str] = Counter()
    for (wanted, predicted), count in confusions.items():
        missed[wanted] += count * (wanted != predicted)
        wrongly_given[predicted] += count * (wanted != predicted)
    names = dict.fromkeys([*missed, *wrongly_given])
    classes = [ClassResult(name, confusions[name, name], missed[name], wrongly_given[name]) for name in names]
    return ClassResults(kind, _worst_first(classes), confusions)


def _of_tagger(outputs: Sequence[Tensor], labels: Sequence[str]) -> ClassResults:
    """Score entities by their exact spans, and count the confusions of their types by word."""
    if (tags := entity_tags(labels)) is None:
        return _of_one_label("tag", _confusions(outputs, labels))
    sides = [[[tags[output] for output in rows[:, side].tolist()] for rows in outputs] for side in (0, 1)]
    classes = [ClassResult(name, *counts) for name, counts in entity_counts(*sides).items()]
    return ClassResults("entity type", _worst_first(classes), _confusions(outputs, [tag.type_name for tag in tags]))


def _of_many_labels(outputs: Sequence[np.ndarray], labels: Sequence[str]) -> ClassResults:
    counts = np.zeros((3, len(labels)), np.int64)
    for predicted, wanted in outputs:
        cases = [predicted & wanted, ~predicted & wanted, predicted & ~wanted]
        counts += np.unpackbits(cases, axis=1, count=len(labels))
    classes = [ClassResult(name, *own) for name, own in zip(labels, counts.T.tolist(), strict=True) if any(own)]
    return ClassResults("label", _worst_first(classes), Counter())


def _worst_first(classes: Sequence[ClassResult]) -> list[ClassResult]:
    return sorted(classes, key=lambda each: (each.f1, -each.support, each.name))


def label_names(bits: np.ndarray, labels: Sequence[str]) -> list[str]:
    """Name the labels in one of the two rows that `label_bits` packs."""
    return [labels[index] for index in np.unpackbits(bits, count=len(labels)).nonzero()[0].tolist()]
