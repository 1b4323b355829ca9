"""Trains a few rows of frozen embeddings, and of a frozen output layer, through an update that is added to them."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn import functional

from isotron.nn.initial_weights import constant, new_weight
from isotron.parallel.groups import all_reduce, with_summed_gradient


class TokenRows(nn.Module):
    """An update for the rows of some tokens in one vocabulary matrix. Every tensor rank holds all of the update."""

    ids: Tensor

    def __init__(self, ids: Sequence[int], hidden_size: int, group: ProcessGroup) -> None:
        """Create the update for `ids`, which must be sorted."""
        super().__init__()
        self.update = new_weight((len(ids), hidden_size), constant(0))
        self.register_buffer("ids", torch.tensor(ids), persistent=False)
        self._ids_on_host = tuple(ids)
        self._group = group

    def between(self, start: int, stop: int) -> slice:
        """Locate the rows of the update whose token ids are in that range."""
        return slice(bisect_left(self._ids_on_host, start), bisect_left(self._ids_on_host, stop))

    def add_to_embeddings(self, module: Any, inputs: tuple[Tensor], embedded: Tensor) -> Tensor:
        """Add the update to the output of megatron-core's `VocabParallelEmbedding`, as its forward hook."""
        tokens = inputs[0]
        update: Tensor = self.update
        if module.reduce_scatter_embeddings:  # The output is this rank's part of the sequence, as [length, rows].
            tokens = tokens.T.chunk(self._group.size())[self._group.rank()]
            update = with_summed_gradient(update, self._group)
        count = len(self.ids)
        slots = torch.searchsorted(self.ids, tokens.contiguous()).clamp(max=count - 1)
        slots = torch.where(self.ids[slots] == tokens, slots, count)  # All other tokens read a row of zeros.
        return embedded + functional.embedding(slots, functional.pad(update, (0, 0, 0, 1)), padding_idx=count)


def add_token_rows(chunk: Any, ids: Sequence[int], group: ProcessGroup) -> None:
    """Give an update to each vocabulary matrix that this chunk holds."""
    for module in _vocabulary_layers(chunk):
        module.token_rows = TokenRows(ids, module.weight.shape[1], group)
        # Where two pipeline stages each hold the tied embeddings, each holds their update too.
        for mark in ("shared", "shared_embedding"):
            setattr(module.token_rows.update, mark, getattr(module.weight, mark, False))
    if hasattr(chunk, "embedding"):  # The hook comes before any that scales the embeddings.
        embeddings = chunk.embedding.word_embeddings
        embeddings.register_forward_hook(embeddings.token_rows.add_to_embeddings, prepend=True)


def sum_tied_gradients(chunks: Iterable[Any], stages: ProcessGroup | None) -> None:
    """Add up the gradients of the first and the last stage's copies, as megatron-core does for whole embeddings."""
    if stages is None:
        return
    for chunk in chunks:
        for module in _vocabulary_layers(chunk.module):
            if hasattr(module, "token_rows") and module.token_rows.update.shared_embedding:
                all_reduce(module.token_rows.update.main_grad, stages)


def _vocabulary_layers(chunk: Any) -> list[Any]:
    """List the embeddings and the output layer, if this chunk has them and they have a weight of their own."""
    layers = [chunk.embedding.word_embeddings] if hasattr(chunk, "embedding") else []
    if hasattr(chunk, "output_layer") and chunk.output_layer.weight is not None:
        layers.append(chunk.output_layer)
    return layers
