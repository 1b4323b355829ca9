"""Collects a run's metrics: the results of a validation, the training throughput, and the log that both go to."""

import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer

from isotron.data.batching.global_batch import GlobalBatch
from isotron.engine.flops import measure_matrix_rate, training_flops
from isotron.engine.totals import TermTotals
from isotron.tasks.base import Task
from isotron.training.runtime import Runtime


class MetricLog:
    """Passes metrics, which are already reduced over all ranks, to Lightning's callbacks and loggers."""

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        """All metrics of the latest step, in full precision."""
        self._own_names: set[str] = set()

    def at(self, step: int) -> dict[str, float]:
        return dict(self.latest) if self.latest.get("global_step") == step else {}

    def restore(self, metrics: Mapping[str, float]) -> None:
        self.latest = dict(metrics)

    def add_from_callbacks(self, logged: Mapping[str, Any]) -> None:
        """Add the scalars that the user's callbacks have logged, so that a checkpoint stores them."""
        values = {name: torch.as_tensor(value) for name, value in logged.items() if name not in self._own_names}
        self.latest |= {name: value.item() for name, value in values.items() if value.numel() == 1}

    def record(self, trainer: Trainer, metrics: Mapping[str, float], *, to_loggers: bool) -> None:
        step = trainer.global_step
        self.latest = {"global_step": step, **self.at(step), **metrics}
        self._own_names.update(metrics)
        is_result = trainer.state.fn != "fit"  # `validate` and `test` return only what Lightning itself logs.
        # A step's values stay on the host, where reading them needs no device sync. The others are about to be reduced.
        device = "cpu" if trainer.training else trainer.strategy.root_device
        values = {name: torch.tensor(value, dtype=torch.float64, device=device) for name, value in metrics.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*but have no logger configured")
            # Lightning wants epoch-level values reduced over ranks, and the maximum of equal values changes nothing.
            trainer.lightning_module.log_dict(
                values, logger=is_result, batch_size=1, sync_dist=not trainer.training, reduce_fx="max"
            )
        if to_loggers and not is_result:  # Call the loggers directly, because Lightning would number the steps from 0.
            for logger in trainer.loggers:
                logger.log_metrics({"global_step": step, **metrics}, step)
                logger.save()


class Evaluation:
    """The results of one pass over the validation or test data. Sums are pooled first and divided once."""

    def __init__(self, task: Task, prefix: str, dropped: Mapping[str, int]) -> None:
        """`dropped` gives, by dataset, the number of samples that `validation_drop_last` left out."""
        self._task = task
        self._prefix = prefix
        self._dropped = dropped
        self._batches: dict[str, list[Mapping[str, TermTotals]]] = {name: [] for name in dropped}

    def add(self, dataset_name: str, totals: Mapping[str, TermTotals]) -> None:
        self._batches[dataset_name].append(totals)

    def metrics(self) -> dict[str, float]:
        """Compute the metrics of all datasets together and, if there are several, of each under its own name."""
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


class Throughput:
    """Measures the training speed since the last logged step. All ranks use it together."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._device = runtime.engine.device
        if self._device.type == "cuda":
            own_rate = measure_matrix_rate(self._device, runtime.engine.dtype)
            self._matrix_rate = runtime.max_over_ranks(own_rate) * runtime.trainer.world_size
            torch.cuda.reset_peak_memory_stats(self._device)
        self.restart()

    def restart(self) -> None:
        self._tokens = 0
        self._shared_tokens = 0
        self._flops = 0.0
        self._seconds = 0.0

    def add_step(self, batch: GlobalBatch, asked_at: float) -> dict[str, float]:
        """Time a step from the request for its batch, which includes any wait for data but no validation."""
        self._seconds += time.perf_counter() - asked_at
        self._tokens += batch.num_tokens
        metrics = {"tokens_per_second": self._tokens / self._seconds}
        if batch.shared_lengths is not None:
            self._shared_tokens += sum(batch.shared_lengths)
            metrics["shared_prefix_saving"] = self._shared_tokens / self._tokens
        if self._device.type == "cuda":
            self._flops += training_flops(batch, self._runtime.spec.architecture, self._runtime.config)
            metrics["matrix_rate_share"] = self._flops / self._seconds / self._matrix_rate
            peak_bytes = self._runtime.max_over_ranks(torch.cuda.max_memory_allocated(self._device))
            metrics["peak_memory_gib"] = peak_bytes / 2**30
        return metrics
