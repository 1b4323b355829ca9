"""Describes the micro-batch with which a rank ran out of memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.micro_batches import MicroBatch


@dataclass(frozen=True)
class Failure:
    """A micro-batch that did not fit in a rank's memory."""

    tokens: int
    samples: int
    origin: str
    """The file and line of its first sample."""
    kept_activations: bool
    """Whether it kept activations for a backward pass, so that recomputing them would save memory."""

    @classmethod
    def among(cls, in_flight: Iterable[MicroBatch], batch: GlobalBatch, kept_activations: bool) -> "Failure":
        """Blame the largest micro-batch in flight that can be split, or else the largest single sample."""
        culprit = max(in_flight, key=lambda each: (len(each.samples) > 1, each.num_tokens))
        samples = [batch.lazy[number] for number in culprit.samples.tolist()]
        if not samples:
            return cls(0, 0, "", kept_activations)
        # Padding is left out, so that the count can be compared with a budget.
        tokens = samples[0].counts.num_tokens if len(samples) == 1 else culprit.num_tokens
        return cls(tokens, len(samples), samples[0].origin, kept_activations)


class MicroBatchOutOfMemoryError(MemoryError):
    """Under data parallelism every rank raises it together. Under other layouts only the rank that failed does."""

    def __init__(self, failures: Sequence[Failure]) -> None:
        super().__init__(f"A micro-batch of {failures[0].tokens:,} tokens ran out of memory.")
        self.failures = failures
