"""One pass of a rank's micro-batches through megatron-core's pipeline schedule."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.micro_batches import MicroBatch
from isotron.engine.balancing import Balancing
from isotron.engine.local_model import LocalModel
from isotron.nn.heads import Scores
from isotron.nn.router import Routing
from isotron.parallel import mcore
from isotron.parallel.patches import Communicator, TensorShape

OnScores = Callable[[MicroBatch, Mapping[str, Scores]], Tensor]
"""A function that the last stage calls with each micro-batch's scores. It returns the loss to backpropagate."""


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
        self.in_flight: deque[MicroBatch] = deque(maxlen=most)

    def run(self) -> None:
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
        self.in_flight.append(batch)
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
        return length // (model.groups.tensor.size() if model.config.sequence_parallel else 1), rows, model.hidden_size
