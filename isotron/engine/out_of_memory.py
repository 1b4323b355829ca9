"""Recovers from a pass that ran out of memory, and names the micro-batch, so that the step can be retried."""

import gc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from isotron.allocator import AddressReserve
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.micro_batches import MicroBatch
from isotron.engine.schedule import Pass
from isotron.errors import is_out_of_memory
from isotron.parallel import patches
from isotron.parallel.data_parallel import DataParallel
from isotron.parallel.groups import all_gather_objects, all_reduce


@dataclass(frozen=True)
class Failure:
    """A micro-batch that did not fit in a rank's memory."""

    tokens: int
    samples: int
    origin: str
    """The file and line of its first sample."""
    in_training: bool
    """True if it kept activations for a backward pass."""
    can_recompute: bool
    """True if the job may recompute more activations than it did."""

    @classmethod
    def among(cls, in_flight: Iterable[MicroBatch], batch: GlobalBatch, in_training: bool, can_recompute: bool) -> Self:
        """Blame the largest micro-batch in flight that can be split or recomputed, or else the largest of all."""
        culprit = max(in_flight, key=lambda each: (can_recompute or len(each.samples) > 1, each.num_tokens))
        samples = [batch.lazy[number] for number in culprit.samples.tolist()]
        tokens = culprit.num_tokens
        if len(samples) == 1:  # A lone sample is reported without its padding.
            tokens = min(tokens, samples[0].counts.num_tokens)
        return cls(tokens, len(samples), samples[0].origin if samples else "", in_training, can_recompute)


class MicroBatchOutOfMemoryError(MemoryError):
    """Raised by all ranks together under data parallelism, and only by the failed rank under other layouts."""

    def __init__(self, failures: Sequence[Failure]) -> None:
        super().__init__(f"A micro-batch of {failures[0].tokens:,} tokens ran out of memory.")
        self.failures = failures


def run_or_recover(attempt: Pass, reserve: AddressReserve) -> None:
    """Run the pass. If memory runs out, clean up and raise `MicroBatchOutOfMemoryError`."""
    model = attempt.model
    reserve.hold()
    own = None
    try:
        attempt.run()
    except (MemoryError, RuntimeError) as error:
        is_reducing = any(isinstance(chunk, DataParallel) and chunk.is_reducing for chunk in model.scheduled)
        if not is_out_of_memory(error) or is_reducing or not attempt.in_flight:
            raise
        own = _describe_failure(attempt)
    # The rest must stay outside `except`, where the traceback still holds the failed pass's activations.
    if not model.config.is_data_parallel_only:
        if own:  # The other ranks are waiting in a layer's collective, and cannot be told.
            raise MicroBatchOutOfMemoryError([own])
        return
    if own:
        _catch_up(attempt, reserve)
    if all_reduce(torch.tensor(int(own is not None)), model.groups.host):
        raise MicroBatchOutOfMemoryError([each for each in all_gather_objects(own, model.groups.host) if each])


def _describe_failure(attempt: Pass) -> Failure:
    config, batch = attempt.model.config, attempt.batch
    assert batch.budget is not None
    in_training = torch.is_grad_enabled()
    recomputed = batch.budget.layers_to_recompute(batch.heaviest_micro_batch)
    most_layers = config.most_layers_in_a_chunk(attempt.model.architecture)
    can_recompute = in_training and config.chooses_recompute and recomputed < most_layers
    return Failure.among(attempt.in_flight, batch, in_training, can_recompute)


def _catch_up(attempt: Pass, reserve: AddressReserve) -> None:
    """Free the failed pass's memory, and join the collectives that the other data ranks are waiting in."""
    model = attempt.model
    patches.forget_failed_pass(model.chunks)
    reserve.release()
    gc.collect()
    if model.device.type == "cuda":  # NCCL needs free memory if it has yet to connect the ranks.
        torch.cuda.empty_cache()
    if attempt.balancing:
        attempt.balancing.join_counting()
    if torch.is_grad_enabled():
        model.scheduled[0].join_reductions()
