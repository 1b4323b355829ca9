"""How fast a run trains."""

import time
from typing import Any

import torch

from isotron.data.batching.global_batch import GlobalBatch
from isotron.engine.flops import measure_matrix_rate, training_flops
from isotron.specs.base import ModelSpec
from isotron.training.strategy import MegatronStrategy


class Throughput:
    """The rates since the last logged step. All ranks use it together."""

    def __init__(self, spec: ModelSpec[Any], strategy: MegatronStrategy) -> None:
        self._spec = spec
        self._strategy = strategy
        self._device = strategy.root_device
        if self._device.type == "cuda":
            own_rate = measure_matrix_rate(self._device, strategy.cluster.dtype)
            self._matrix_rate = strategy.max_over_ranks(own_rate) * strategy.world_size
            torch.cuda.reset_peak_memory_stats(self._device)
        self.restart()

    def restart(self) -> None:
        self._tokens = 0
        self._shared_tokens = 0
        self._flops = 0.0
        self._seconds = 0.0

    def add_step(self, batch: GlobalBatch, asked_at: float) -> dict[str, float]:
        """A step's time runs from when its batch was asked for, so it holds any wait for data, but no validation."""
        self._seconds += time.perf_counter() - asked_at
        self._tokens += batch.num_tokens
        metrics = {"tokens_per_second": self._tokens / self._seconds}
        if batch.shared_lengths is not None:
            self._shared_tokens += sum(batch.shared_lengths)
            metrics["shared_prefix_saving"] = self._shared_tokens / self._tokens
        if self._device.type == "cuda":
            self._flops += training_flops(batch, self._spec.architecture, self._spec.config)
            metrics["matrix_rate_share"] = self._flops / self._seconds / self._matrix_rate
            peak_bytes = self._strategy.max_over_ranks(torch.cuda.max_memory_allocated(self._device))
            metrics["peak_memory_gib"] = peak_bytes / 2**30
        return metrics
