"""The results of a global batch, from which a task computes its metrics."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

RESERVED_METRICS = ("loss", "token_loss", "samples", "tokens", "masked_samples", "dropped_samples")
Mean = tuple[float, float]
"""A sum and a count."""


@dataclass(frozen=True)
class TermTotals:
    """One term of the loss, over all ranks and micro-batches."""

    loss: float
    divisor: float
    """The samples, tokens or groups that `loss` averages over, each counted with its weight over `exp(log_scale)`."""
    samples: int
    """The number of samples with a supervised token."""
    masked_samples: int
    token_loss_sum: float
    tokens: int
    correct: float
    by_sample: list[float]
    """The loss of each sample: its term, or the mean of its tokens' terms. No weight affects it."""
    metrics: Mapping[str, Mean]
    outputs: Sequence[Any] = ()
    """The task's outputs for each sample that is not masked, from which it computes metrics of a whole set."""
    log_scale: float = 0.0

    @classmethod
    def pooled(cls, batches: Sequence["TermTotals"]) -> "TermTotals":
        """Combine batches as if they had been one. Each loss is a mean, so it is weighted by its divisor."""
        counted = [batch for batch in batches if batch.divisor]
        log_scale = max((batch.log_scale for batch in counted), default=0.0)
        divisors = [batch.divisor * math.exp(batch.log_scale - log_scale) for batch in counted]
        return cls(
            loss=sum(batch.loss * each for batch, each in zip(counted, divisors, strict=True)) / (sum(divisors) or 1),
            divisor=sum(divisors),
            log_scale=log_scale,
            samples=sum(batch.samples for batch in batches),
            masked_samples=sum(batch.masked_samples for batch in batches),
            token_loss_sum=sum(batch.token_loss_sum for batch in batches),
            tokens=sum(batch.tokens for batch in batches),
            correct=sum(batch.correct for batch in batches),
            by_sample=[loss for batch in batches for loss in batch.by_sample],
            metrics=pooled_means(batch.metrics for batch in batches),
            outputs=[output for batch in batches for output in batch.outputs],
        )

    @property
    def token_loss(self) -> float:
        return self.token_loss_sum / max(self.tokens, 1)

    @property
    def accuracy(self) -> float:
        return self.correct / max(self.tokens, 1)

    @property
    def metric_means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.metrics.items() if count}


class Embedded(NamedTuple):
    """One sample's query, document and negatives."""

    keys: Sequence[int]
    """Equal texts have equal keys."""
    right: np.ndarray
    """The keys of all of the query's right documents, in this row or any other."""
    vectors: Tensor


def pooled_means(parts: Iterable[Mapping[str, Mean]]) -> dict[str, Mean]:
    pooled: dict[str, Mean] = defaultdict(lambda: (0, 0))
    for metrics in parts:
        for name, (total, count) in metrics.items():
            pooled[name] = (pooled[name][0] + total, pooled[name][1] + count)
    return dict(pooled)
