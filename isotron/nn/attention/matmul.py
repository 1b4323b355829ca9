"""Attention block by block, in plain matmuls. It supports any `Scoring`, on the CPU and where Triton fails."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from isotron.nn import cpu_kernels
from isotron.nn.attention.masks import Blocks, in_sight
from isotron.nn.attention.plain import MOST_KEPT_SCORES
from isotron.nn.attention.scoring import Scoring

TILE_SCORES = {"cpu": 2**20, "cuda": 2**27}
"""The number of scores, over all heads, that a long block computes at a time."""


def attention_in_products(query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, scoring: Scoring) -> Tensor:
    """Attend over `[rows, length, heads, channels]`. The output has the query's shape."""
    outputs = []
    start = 0
    for heads in blocks.each(query, key, value):
        queries, keys, values = (tensor.transpose(1, 2) for tensor in heads)
        outputs += [tile.transpose(1, 2) for tile in _tiles(queries, keys, values, blocks, scoring, start)]
        start += queries.shape[2]
    return torch.cat(outputs, dim=1).view(query.shape)


def _tiles(query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, scoring: Scoring, first: int) -> list[Tensor]:
    """Attend within the block that starts at query `first`, as `[1, heads, length, channels]`.

    A long block keeps no scores, and computes them again in the backward pass.
    """
    _, heads, num_queries, _ = query.shape
    num_keys = key.shape[2]
    # On a GPU, scores stay in fp32 up to the softmax, as they do in the fused kernels.
    dtype = query.dtype if query.is_cpu else torch.promote_types(query.dtype, torch.float32)
    bias = None if scoring.bias is None else scoring.bias.dense(num_queries, num_keys, dtype)

    def attend(queries: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, start: int) -> Tensor:
        count = queries.shape[2]
        seen = slice(0, num_keys)
        if blocks.is_causal:
            stop = num_keys - num_queries + start + count
            seen = slice(blocks.first_in_window(count, stop), stop)
        added = None if bias is None else bias[..., seen]
        if blocks.is_causal:
            sight = in_sight(count, seen.stop - seen.start, blocks.window, queries.device, dtype)
            added = sight if added is None else added + sight
        keys = key[:, :, seen].to(dtype)
        probs = cpu_kernels.attention_probs(queries.to(dtype), keys, added, scoring.scale, scoring.cap, scoring.sinks)
        if scoring.dropout is not None:
            probs = scoring.dropout.of_queries(first + start, first + start + count).apply(probs[0], seen.start)[None]
        return cpu_kernels.attended_values(probs.to(value.dtype), value[:, :, seen])

    if num_queries * num_keys <= MOST_KEPT_SCORES:
        return [attend(query, key, value, bias, 0)]
    height = max(TILE_SCORES.get(query.device.type, TILE_SCORES["cuda"]) // (heads * num_keys), 16)
    key = key.contiguous()
    value = value.contiguous()
    tiles = query.split(height, 2)
    biases = [None] * len(tiles) if bias is None else bias.split(height, 2)
    # The largest tiles come first, so that the others fit into the memory that those free.
    outputs = [
        checkpoint(attend, tiles[i], key, value, biases[i], i * height, use_reentrant=False, preserve_rng_state=False)
        for i in reversed(range(len(tiles)))
    ]
    return outputs[::-1]
