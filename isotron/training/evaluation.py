"""The results of one pass over the validation or test data. Sums are pooled first and divided once."""

from collections.abc import Mapping, Sequence

from isotron.engine.totals import TermTotals
from isotron.tasks.base import Task


class Evaluation:
    def __init__(self, task: Task, prefix: str, dropped: Mapping[str, int]) -> None:
        """`dropped` has, for each dataset by name, how many samples `validation_drop_last` left out."""
        self._task = task
        self._prefix = prefix
        self._dropped = dropped
        self._batches: dict[str, list[Mapping[str, TermTotals]]] = {name: [] for name in dropped}

    def add(self, dataset_name: str, totals: Mapping[str, TermTotals]) -> None:
        self._batches[dataset_name].append(totals)

    def metrics(self) -> dict[str, float]:
        """All datasets together and, if there are several, each under its own name too."""
        metrics = self._pooled(list(self._batches))
        if len(self._batches) > 1:
            for name in self._batches:
                metrics |= {f"{key}_{name}": value for key, value in self._pooled([name]).items()}
        return metrics

    def _pooled(self, dataset_names: Sequence[str]) -> dict[str, float]:
        batches = [batch for name in dataset_names for batch in self._batches[name]]
        totals = {term: TermTotals.pooled([batch[term] for batch in batches]) for term in batches[0]}
        metrics = self._task.validation_metrics(totals)
        metrics["dropped_samples"] = sum(self._dropped[name] for name in dataset_names)
        return {f"{self._prefix}_{name}": value for name, value in metrics.items()}
