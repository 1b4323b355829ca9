"""Pooling, and the loss with in-batch negatives, as plain tensor code."""

import torch
from torch import Tensor
from torch.nn import functional


def pooled(hidden: Tensor, lengths: Tensor, pooling: str) -> Tensor:
    """Pool the hidden states of concatenated texts, `[tokens, hidden]`, into embeddings, `[texts, hidden]`."""
    ends = lengths.cumsum(0)
    if pooling in ("cls", "lasttoken"):
        return hidden[ends - lengths if pooling == "cls" else ends - 1]
    texts = torch.repeat_interleave(lengths, output_size=len(hidden))
    empty = hidden.new_zeros(len(lengths), hidden.shape[1])
    if pooling == "mean":
        return empty.index_add(0, texts, hidden) / lengths[:, None]
    return empty.scatter_reduce(0, texts[:, None].expand_as(hidden), hidden, "amax", include_self=False)


def similarities(queries: Tensor, documents: Tensor, name: str) -> Tensor:
    """Compare every query with every document, as sentence-transformers' function of that name does."""
    if name == "cosine":
        return functional.normalize(queries, dim=1) @ functional.normalize(documents, dim=1).T
    if name == "dot":
        return queries @ documents.T
    if name == "euclidean":  # cdist subtracts squared norms, which loses the short distances in fp32.
        return -torch.cdist(queries.double(), documents.double()).to(queries.dtype)
    return -torch.cdist(queries, documents, p=1)


def in_batch_losses(logits: Tensor, positives: Tensor, excluded: Tensor) -> Tensor:
    """Compute each query's cross-entropy over the documents that are not `excluded` for it."""
    others = excluded.scatter(1, positives[:, None], False)
    return functional.cross_entropy(logits.masked_fill(others, -torch.inf), positives, reduction="none")
