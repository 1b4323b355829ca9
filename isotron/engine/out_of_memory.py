"""Describes the micro-batch with which a rank ran out of memory."""

import gc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.micro_batches import MicroBatch


@dataclass(frozen=True)
class Failure:
    """A micro-batch that did not fit in a rank's memory."""

    tokens: int
    samples: int
    origin: str
    """The file and line of its first sample."""
    in_training: bool
    """Whether it kept activations for a backward pass."""
    can_recompute: bool
    """Whether the job may recompute more of those than it did."""

    @classmethod
    def among(
        cls, in_flight: Iterable[MicroBatch], batch: GlobalBatch, in_training: bool, can_recompute: bool
    ) -> "Failure":
        """Blame the largest micro-batch in flight that can be split or recomputed, or else the largest of all."""
        culprit = max(in_flight, key=lambda each: (can_recompute or len(each.samples) > 1, each.num_tokens))
        samples = [batch.lazy[number] for number in culprit.samples.tolist()]
        tokens = culprit.num_tokens
        if len(samples) == 1:  # Without its padding.
            tokens = min(tokens, samples[0].counts.num_tokens)
        return cls(tokens, len(samples), samples[0].origin if samples else "", in_training, can_recompute)


class MicroBatchOutOfMemoryError(MemoryError):
    """Under data parallelism every rank raises it together. Under other layouts only the rank that failed does."""

    def __init__(self, failures: Sequence[Failure]) -> None:
        super().__init__(f"A micro-batch of {failures[0].tokens:,} tokens ran out of memory.")
        self.failures = failures


def free_memory(device: torch.device) -> None:
    """Hand a failed pass's memory back to the device. NCCL needs some of it if it has yet to connect the ranks."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
