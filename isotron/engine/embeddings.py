"""Trains embeddings against all documents of a global batch, in the memory of one micro-batch.

The batch is embedded without gradients, and the loss is differentiated by those embeddings. Each micro-batch then
runs again, with the same dropout, and goes back from its own part of that gradient.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.micro_batches import MicroBatch
from isotron.data.batching.transfer import to_device
from isotron.data.samples import main_term
from isotron.engine.compat import mcore
from isotron.engine.compat.kernel_settings import without_tf32
from isotron.engine.loss_accumulator import LossAccumulator
from isotron.engine.nn.output_layer import Scores
from isotron.engine.parallel.groups import all_reduce
from isotron.engine.step import Engine
from isotron.losses import CrossEntropy
from isotron.losses.contrastive import in_batch_losses, pooled

SCORES_AT_ONCE = 2**22


class EmbeddedBatch:
    """A sample's segments are its query, its document and its negatives. A masked sample has no part at all."""

    def __init__(self, engine: Engine, batch: GlobalBatch, pooling: str, step: int | None) -> None:
        """With a `step`, the embeddings have that step's dropout. All ranks call it together, and get them all."""
        self._engine = engine
        self._batch = batch
        self._pooling = pooling
        self._step = step
        self._lengths = [list(counts.segments) if counts.num_targets else [] for counts in batch.counts]
        self._starts = np.cumsum([0, *map(len, self._lengths)])
        self.embeddings = torch.zeros(self._starts[-1], engine.hidden_size, device=engine.device)
        run = engine.forward_only if step is None else partial(engine.rehearse, step=step)
        run(batch, self._keep)
        all_reduce(self.embeddings, engine.groups.data, engine.groups.pipeline)

    def by_sample(self) -> tuple[Tensor, ...]:
        return self.embeddings.cpu().split([len(lengths) for lengths in self._lengths])

    @without_tf32()
    def losses(self, scale: float) -> LossAccumulator:
        """With a step, it also leaves the gradient of their mean in the engine's buffers."""
        engine = self._engine
        replicas = engine.groups.replicas
        accumulator = LossAccumulator(self._batch, CrossEntropy(), {}, engine.groups, engine.device)
        valid = torch.tensor([number for number, lengths in enumerate(self._lengths) if lengths], dtype=torch.long)
        queries = torch.from_numpy(self._starts)[valid]
        documents = self._on_device(np.delete(np.arange(self._starts[-1]), queries.numpy()))
        # A query's document follows it. Among the documents alone, it has moved up by the queries so far.
        positives = queries - torch.arange(len(valid))

        is_training = self._step is not None
        embeddings = self.embeddings.detach().requires_grad_(is_training)
        gradient = torch.zeros_like(self.embeddings)
        own = torch.arange(len(valid)).tensor_split(replicas.size())[replicas.rank()]
        for rows in own.split(max(SCORES_AT_ONCE // max(len(documents), 1), 1)) if len(own) else ():
            own_queries, own_positives = (to_device(each[rows], engine.device) for each in (queries, positives))
            losses = in_batch_losses(embeddings[own_queries], embeddings[documents], own_positives, scale)
            accumulator.add_samples(valid[rows], losses.detach())
            if is_training:
                gradient += torch.autograd.grad(losses.sum() / len(valid), embeddings)[0]
        if self._step is not None:
            engine.backward_from(self._batch, partial(self._replay, all_reduce(gradient, replicas)), self._step)
        return accumulator

    def _keep(self, micro_batch: MicroBatch, output: Mapping[str, Scores]) -> Tensor:
        self.embeddings[self._rows(micro_batch)] = self._pooled(micro_batch, output)
        return self.embeddings.new_zeros(())

    def _replay(self, gradient: Tensor, micro_batch: MicroBatch, output: Mapping[str, Scores]) -> Tensor:
        """Not the loss, but something that has its gradient."""
        return (self._pooled(micro_batch, output) * gradient[self._rows(micro_batch)]).sum()

    def _pooled(self, micro_batch: MicroBatch, output: Mapping[str, Scores]) -> Tensor:
        hidden = main_term(output).values
        lengths = [length for number in micro_batch.samples.tolist() for length in self._lengths[number]]
        context = self._engine.groups.context
        if lengths and context.size() > 1:
            # Every context rank gets whole texts. The gradient passes back unchanged, and each keeps its own tokens'.
            targets = main_term(micro_batch.targets)
            places = targets.mask.flatten().cumsum(0)[targets.whole_index] - 1
            whole = hidden.new_zeros(sum(lengths), hidden.shape[1]).index_put((places,), hidden)
            hidden = mcore.tensor_parallel.reduce_from_tensor_model_parallel_region(whole, context)
        return pooled(hidden, self._on_device(lengths), self._pooling) if lengths else hidden

    def _rows(self, micro_batch: MicroBatch) -> Tensor:
        starts = self._starts
        return self._on_device([row for i in micro_batch.samples.tolist() for row in range(starts[i], starts[i + 1])])

    def _on_device(self, numbers: list[int] | np.ndarray) -> Tensor:
        return to_device(torch.as_tensor(numbers, dtype=torch.long), self._engine.device)
