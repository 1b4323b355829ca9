"""Resizes the weights that have a row for each token: the embeddings, the output layer and its bias."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from isotron.convert.lazy import LazyTensor, stacked_rows

TYING_KEYS = ("share_embeddings_and_output_weights", "share_decoder_tokens_head_embeddings")
"""The architecture keys that tie the output layer to the embeddings. Each kind of model has one of them."""


def mean_row(weight: LazyTensor) -> Tensor:
    """Average the rows a block at a time. The sum is in fp64, so the fp32 result does not depend on the blocks."""
    total = sum(weight.read(box).sum(0, dtype=torch.float64) for box in weight.blocks())
    return torch.as_tensor(total / weight.shape[0]).float()


def with_more_rows(weight: LazyTensor, size: int, make_rows: Callable[[], Tensor]) -> LazyTensor:
    """Extend `weight` to `size` rows. `make_rows` is called once, and only by a process that reads the new rows."""
    rows = cache(make_rows)
    shape = torch.Size([size - weight.shape[0], *weight.shape[1:]])
    return stacked_rows([weight, LazyTensor(shape, torch.float32, lambda box: rows().expand(shape)[box])])


def resized(weight: LazyTensor, size: int) -> LazyTensor:
    """Cut or extend `weight` to `size` rows, as transformers does. Each further row is the mean of the others.

    Saved adapters store their new tokens as differences from that mean, so it is a part of their format.
    """
    return weight.rows(0, size) if size <= weight.shape[0] else with_more_rows(weight, size, lambda: mean_row(weight))
