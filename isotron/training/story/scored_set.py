"""Collects the results of one validation or test pass for the report. It keeps no tokens."""

import heapq
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.samples import Dataset, main_term
from isotron.engine.totals import TermTotals
from isotron.tasks.labelled_task import LabelledTask
from isotron.training.runtime import Runtime

WORST_SHOWN = 20


class ScoredSample(NamedTuple):
    loss: float
    dataset: Dataset
    number: int
    """The sample's index in its dataset."""
    outputs: Any
    """The outputs of a classifier or a tagger."""


class Answer(NamedTuple):
    label: str
    prediction: str


class ScoredSet:
    """Every rank has each sample's loss and outputs already, so adding a batch takes no communication."""

    def __init__(self, runtime: Runtime, split: str, step: int) -> None:
        self.split = split
        """validation, test or training."""
        self.step = step
        self.samples = 0
        self.outputs: list[Any] = []
        self.worst: list[ScoredSample] = []
        self.answers: dict[str, Answer] = {}
        """The generated answers, by their samples' origins."""
        self._has_labels = isinstance(runtime.spec.task, LabelledTask)
        self._seen: dict[Dataset, int] = {}

    def add(self, batch: GlobalBatch, totals: Mapping[str, TermTotals]) -> None:
        main = main_term(totals)
        self.samples += main.samples
        if self._has_labels:
            self.outputs += main.outputs
        # A task's own batch comes from no dataset, and only scoring goes through each dataset in order.
        if batch.datasets and self.split != "training":
            self.worst = heapq.nlargest(WORST_SHOWN, [*self.worst, *self._scored(batch, main)], lambda each: each.loss)

    def add_answers(self, answers: Mapping[str, Answer]) -> None:
        self.answers |= answers

    def _scored(self, batch: GlobalBatch, totals: TermTotals) -> Iterable[ScoredSample]:
        dataset = batch.datasets[0]
        first = self._seen.get(dataset, 0)
        self._seen[dataset] = first + len(batch.samples)
        numbers = [number for number, sample in enumerate(batch.lazy) if not sample.is_masked]
        outputs = totals.outputs if self._has_labels else [None] * len(numbers)
        return [
            ScoredSample(totals.by_sample[number], dataset, first + number, own)
            for number, own in zip(numbers, outputs, strict=True)
        ]
