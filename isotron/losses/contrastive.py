"""Pooling, and the loss with in-batch negatives, as plain tensor code."""

import torch
from torch import Tensor
from torch.nn import functional


def pooled(hidden: Tensor, lengths: Tensor, pooling: str) -> Tensor:
    """From the states of texts that lie end to end, `[tokens, hidden]`, to `[texts, hidden]`."""
    ends = lengths.cumsum(0)
    if pooling in ("cls", "lasttoken"):
        return hidden[ends - lengths if pooling == "cls" else ends - 1]
    texts = torch.repeat_interleave(lengths, output_size=len(hidden))
    empty = hidden.new_zeros(len(lengths), hidden.shape[1])
    if pooling == "mean":
        return empty.index_add(0, texts, hidden) / lengths[:, None]
    return empty.scatter_reduce(0, texts[:, None].expand_as(hidden), hidden, "amax", include_self=False)


def in_batch_losses(queries: Tensor, documents: Tensor, positives: Tensor, scale: float) -> Tensor:
    """For each query, the cross-entropy of finding its own among all documents, by their scaled cosines."""
    cosines = functional.normalize(queries, dim=1) @ functional.normalize(documents, dim=1).T
    return functional.cross_entropy(scale * cosines, positives, reduction="none")
