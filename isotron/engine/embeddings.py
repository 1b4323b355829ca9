"""Trains embeddings against all documents of a global batch, in the memory of one micro-batch.

This is GradCache. The batch is embedded without gradients, and the loss is differentiated with respect to the
embeddings. Each micro-batch then runs again, with the same dropout, and backpropagates its part of that gradient.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from isotron.configs.architecture import BertHead
from isotron.data.batching.global_batch import GlobalBatch, LazySample
from isotron.data.batching.micro_batches import MicroBatch
from isotron.data.batching.transfer import to_device
from isotron.data.records.retrieval_samples import RightDocuments, text_key
from isotron.data.samples import main_term
from isotron.engine.loss_accumulator import LossAccumulator
from isotron.engine.step import Engine
from isotron.engine.totals import Embedded
from isotron.losses import CrossEntropy
from isotron.losses.contrastive import in_batch_losses, pooled, similarities
from isotron.nn.heads import Scores
from isotron.nn.kernels import without_tf32
from isotron.parallel import mcore
from isotron.parallel.groups import all_reduce


class EmbeddedBatch:
    """The embeddings of a global batch: each sample's query, document and negatives. Masked samples are left out."""

    def __init__(
        self, engine: Engine, batch: GlobalBatch, head: BertHead, right_documents: RightDocuments, step: int | None
    ) -> None:
        """Embed the whole batch on all ranks together, with the dropout of `step` unless that is None."""
        self._engine = engine
        self._batch = batch
        self._head = head
        self._step = step
        self._lengths = list(map(_pooled_lengths, batch.lazy))
        self._keys = [list(map(text_key, each.sequences())) for each in batch.lazy if not each.is_masked]
        self._right = [right_documents.of(query, own) for query, own, *_ in self._keys]
        self._starts = np.cumsum([0, *map(len, self._lengths)])
        self.embeddings = torch.zeros(self._starts[-1], engine.hidden_size, device=engine.device)
        run = engine.forward_only if step is None else partial(engine.forward_with_dropout, step=step)
        run(batch, self._keep)
        all_reduce(self.embeddings, engine.groups.data, engine.groups.pipeline)

    def by_sample(self) -> list[Embedded]:
        """Return the embeddings of each sample that is not masked, on the host."""
        vectors = self._normalized(self.embeddings).cpu().split(list(map(len, self._keys)))
        return [Embedded(*each) for each in zip(self._keys, self._right, vectors, strict=True)]

    @without_tf32()
    def losses(self, scale: float, scores_at_once: int) -> LossAccumulator:
        """Compute each query's loss. With a step, also leave their weighted mean's gradient in the engine's buffers."""
        engine = self._engine
        replicas = engine.groups.replicas
        accumulator = LossAccumulator(engine, self._batch, CrossEntropy(), {})
        valid = torch.tensor([number for number, lengths in enumerate(self._lengths) if lengths], dtype=torch.long)
        queries = torch.from_numpy(self._starts)[valid]
        documents = self._on_device(np.delete(np.arange(self._starts[-1]), queries.numpy()))
        # A query's document follows it. Its index among the documents leaves out the queries so far.
        positives = queries - torch.arange(len(valid))

        is_training = self._step is not None
        embeddings = self.embeddings.detach().requires_grad_(is_training)
        gradient = torch.zeros_like(self.embeddings)
        own = torch.arange(len(valid)).tensor_split(replicas.size())[replicas.rank()]
        similarity = self._head.similarity_fn_name
        # On a GPU, the backward pass of Manhattan distances holds a whole vector for each score.
        row_size = len(documents) * (engine.hidden_size if similarity == "manhattan" else 1)
        document_keys = np.array([key for keys in self._keys for key in keys[1:]], np.int64)
        for rows in own.split(max(scores_at_once // max(row_size, 1), 1)) if len(own) else ():
            own_queries, own_positives = (to_device(each[rows], engine.device) for each in (queries, positives))
            vectors = self._normalized(embeddings)
            logits = scale * similarities(vectors[own_queries], vectors[documents], similarity)
            excluded = np.stack([self._not_negatives(row, document_keys) for row in rows.tolist()])
            losses = in_batch_losses(logits, own_positives, to_device(torch.from_numpy(excluded), engine.device))
            loss = accumulator.add_samples(valid[rows], losses)
            if is_training:
                gradient += torch.autograd.grad(loss, embeddings)[0]
        if self._step is not None:
            engine.backward_from(self._batch, partial(self._replay, all_reduce(gradient, replicas)), self._step)
        return accumulator

    def _not_negatives(self, row: int, document_keys: np.ndarray) -> np.ndarray:
        """Mark the documents that are right for that query, or are the query's own text."""
        right = self._right[row]  # It is sorted, and may be far longer than the batch.
        is_right = right.take(right.searchsorted(document_keys), mode="clip") == document_keys
        return is_right | (document_keys == self._keys[row][0])

    def _normalized(self, embeddings: Tensor) -> Tensor:
        """Normalize as the served model does. Cosine similarity normalizes by itself."""
        is_needed = self._head.normalize and self._head.similarity_fn_name != "cosine"
        return torch.nn.functional.normalize(embeddings, dim=1) if is_needed else embeddings

    def _keep(self, micro_batch: MicroBatch, output: Mapping[str, Scores]) -> Tensor:
        self.embeddings[self._rows(micro_batch)] = self._pooled(micro_batch, output)
        return self.embeddings.new_zeros(())

    def _replay(self, gradient: Tensor, micro_batch: MicroBatch, output: Mapping[str, Scores]) -> Tensor:
        """Compute GradCache's surrogate loss: the embeddings times their cached gradients."""
        return (self._pooled(micro_batch, output) * gradient[self._rows(micro_batch)]).sum()

    def _pooled(self, micro_batch: MicroBatch, output: Mapping[str, Scores]) -> Tensor:
        hidden = main_term(output).values
        lengths = [length for number in micro_batch.samples.tolist() for length in self._lengths[number]]
        context = self._engine.groups.context
        if lengths and context.size() > 1:
            # Every context rank gets whole texts. Each token's gradient returns to the rank that has it.
            targets = main_term(micro_batch.targets)
            places = targets.mask.flatten().cumsum(0)[targets.whole_index] - 1
            whole = hidden.new_zeros(sum(lengths), hidden.shape[1]).index_put((places,), hidden)
            hidden = mcore.tensor_parallel.reduce_from_tensor_model_parallel_region(whole, context)
        return pooled(hidden, self._on_device(lengths), self._head.pooling) if lengths else hidden

    def _rows(self, micro_batch: MicroBatch) -> Tensor:
        starts = self._starts
        return self._on_device([row for i in micro_batch.samples.tolist() for row in range(starts[i], starts[i + 1])])

    def _on_device(self, numbers: list[int] | np.ndarray) -> Tensor:
        return to_device(torch.as_tensor(numbers, dtype=torch.long), self._engine.device)


def _pooled_lengths(sample: LazySample) -> list[int]:
    """Count the pooled tokens of each text, which are the supervised ones. A prompt may be left out."""
    if sample.is_masked:
        return []
    return np.bincount(sample.counts.sequence_index[sample.mask]).tolist()
