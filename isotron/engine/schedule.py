"""One pass through megatron-core's pipeline schedule, which cleans up for a retry if it runs out of memory."""

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from isotron.allocator import AddressReserve
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.micro_batches import MicroBatch
from isotron.engine.balancing import Balancing
from isotron.engine.local_model import LocalModel
from isotron.errors import is_out_of_memory
from isotron.nn.feed_forward import Routing
from isotron.nn.heads import Scores
from isotron.parallel import mcore
from isotron.parallel.data_parallel import DataParallel
from isotron.parallel.groups import all_gather_objects, all_reduce
from isotron.parallel.patches import Communicator, TensorShape, forget_failed_pass

OnScores = Callable[[MicroBatch, Mapping[str, Scores]], Tensor]
"""A function that the last stage calls with each micro-batch's scores. It returns the loss to backpropagate."""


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


@dataclass
class Pass:
    """Runs forward, and also backward if gradients are enabled. `batch` must be split already."""

    model: LocalModel
    batch: GlobalBatch
    on_scores: OnScores
    dropout_seed: int | None
    balancing: Balancing | None

    def __post_init__(self) -> None:
        # A pipeline has at most two micro-batches in flight for each chunk of each other stage.
        most = 1 + 2 * (self.model.groups.pipeline.size() - 1) * len(self.model.chunks)
        self._in_flight: deque[MicroBatch] = deque(maxlen=most)

    def run(self, reserve: AddressReserve) -> None:
        """Run the pass. If memory runs out, clean up and raise `MicroBatchOutOfMemoryError`."""
        model = self.model
        reserve.hold()
        own = None
        try:
            self._run_schedule()
        except (MemoryError, RuntimeError) as error:
            is_reducing = any(isinstance(chunk, DataParallel) and chunk.is_reducing for chunk in model.scheduled)
            if not is_out_of_memory(error) or is_reducing or not self._in_flight:
                raise
            own = self._describe_failure()
        # The rest must stay outside `except`, where the traceback still holds the failed pass's activations.
        if not model.config.is_data_parallel_only:
            if own:  # The other ranks are waiting in a layer's collective, and cannot be told.
                raise MicroBatchOutOfMemoryError([own])
            return
        if own:
            self._catch_up(reserve)
        if all_reduce(torch.tensor(int(own is not None)), model.groups.host):
            raise MicroBatchOutOfMemoryError([each for each in all_gather_objects(own, model.groups.host) if each])

    def _run_schedule(self) -> None:
        model = self.model
        micro_batches = self.batch.micro_batches or ()
        routings = self.balancing.routings if self.balancing else [None] * len(micro_batches)
        pipeline = model.groups.pipeline
        config = model.scheduled[0].config
        shapes = list(map(self._shape_between_stages, micro_batches))
        schedule = mcore.get_forward_backward_func(pipeline.size(), config.virtual_pipeline_model_parallel_size)
        schedule(
            forward_step_func=self._forward_step,
            data_iterator=[zip(micro_batches, routings, strict=True) for _ in model.chunks],
            model=model.scheduled,
            num_microbatches=len(micro_batches),
            seq_length=0,  # The communicator knows the shape of every micro-batch.
            micro_batch_size=0,
            forward_only=not torch.is_grad_enabled(),
            p2p_communicator=Communicator(pipeline, config, shapes) if pipeline.size() > 1 else None,
            pg_collection=model.groups.for_megatron(),
        )

    def _forward_step(
        self, micro_batches: Iterator[tuple[MicroBatch, Routing | None]], chunk: nn.Module
    ) -> tuple[Tensor, Any]:
        batch, routing = next(micro_batches)
        self._in_flight.append(batch)
        batch = batch.to(self.model.device)
        self.model.set_up_micro_batch(batch, self.dropout_seed, routing)
        output: Tensor | dict[str, Scores] = chunk(batch)
        if isinstance(output, Tensor):  # Hidden states for the next stage.
            return output, None
        scores = {term: output[term].spread(batch.targets[term]) for term in output}
        # megatron-core does not rescale a loss that comes with a token count, and nothing divides by the count.
        no_tokens = torch.zeros((), dtype=torch.int, device=self.model.device)
        return self.on_scores(batch, scores), lambda loss: (loss, no_tokens, {})

    def _shape_between_stages(self, batch: MicroBatch) -> TensorShape:
        model = self.model
        rows, length = (batch.source or batch.rows).tokens.shape  # An encoder's stage sends the source's states.
        length //= model.groups.tensor.size() if model.config.sequence_parallel else 1
        network: Any = model.chunks[0]
        return length + network.extra_length(rows), rows, model.hidden_size

    def _describe_failure(self) -> Failure:
        config, batch = self.model.config, self.batch
        assert batch.budget is not None
        in_training = torch.is_grad_enabled()
        recomputed = batch.budget.layers_to_recompute(batch.heaviest_micro_batch)
        most_layers = config.most_layers_in_a_chunk(self.model.architecture)
        can_recompute = in_training and config.chooses_recompute and recomputed < most_layers
        return Failure.among(self._in_flight, batch, in_training, can_recompute)

    def _catch_up(self, reserve: AddressReserve) -> None:
        """Free the failed pass's memory, and join the collectives that the other data ranks are waiting in."""
        forget_failed_pass(self.model.chunks)
        reserve.release()
        gc.collect()
        if self.model.device.type == "cuda":  # NCCL needs free memory if it has yet to connect the ranks.
            torch.cuda.empty_cache()
        if self.balancing:
            self.balancing.join_counting()
        if torch.is_grad_enabled():
            self.model.scheduled[0].join_reductions()
