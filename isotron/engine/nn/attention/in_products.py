"""Attention block by block, in plain products: for a dropout mask of ours or capped scores, which no kernel takes."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from isotron.engine.nn import cpu_kernels
from isotron.engine.nn.attention.masks import Blocks, in_sight
from isotron.engine.nn.attention.plain import MOST_KEPT_SCORES, Bias
from isotron.engine.nn.dropout import Mask

TILE_SCORES = {"cpu": 2**20, "cuda": 2**27}
"""How many scores, over all heads, a long block has at a time."""


def attention_in_products(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: Blocks,
    mask: Mask | None,
    scale: float | None,
    bias: Bias,
    cap: float | None = None,
) -> Tensor:
    """From `[rows, length, heads, channels]` to the same."""
    outputs = []
    start = 0
    for heads in blocks.each(query, key, value):
        queries, keys, values = (tensor.transpose(1, 2) for tensor in heads)
        stop = start + queries.shape[2]
        own_bias = bias and bias(queries.shape[2], keys.shape[2])
        tiles = _tiles(queries, keys, values, own_bias, blocks, mask and mask.of_queries(start, stop), scale, cap)
        outputs += [tile.transpose(1, 2) for tile in tiles]
        start = stop
    return torch.cat(outputs, dim=1).view(query.shape)


def _tiles(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    blocks: Blocks,
    mask: Mask | None,
    scale: float | None,
    cap: float | None,
) -> list[Tensor]:
    """One block, `[1, heads, length, channels]`. A long one keeps no scores, and computes them again going back."""
    _, heads, num_queries, _ = query.shape
    num_keys = key.shape[2]

    def attend(queries: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, start: int) -> Tensor:
        count = queries.shape[2]
        seen = slice(0, num_keys)
        if blocks.is_causal:
            stop = num_keys - num_queries + start + count
            seen = slice(blocks.first_in_window(count, stop), stop)
        added = None if bias is None else bias[..., seen]
        if blocks.is_causal:
            sight = in_sight(count, seen.stop - seen.start, blocks.window, queries.device, queries.dtype)
            added = sight if added is None else added + sight
        probs = cpu_kernels.attention_probs(queries, key[:, :, seen], added, scale, cap)
        if mask is not None:
            probs = mask.of_queries(start, start + count).apply(probs[0], seen.start)[None]
        return cpu_kernels.attended_values(probs, value[:, :, seen])

    if num_queries * num_keys <= MOST_KEPT_SCORES:
        return [attend(query, key, value, bias, 0)]
    height = max(TILE_SCORES.get(query.device.type, TILE_SCORES["cuda"]) // (heads * num_keys), 16)
    key = key.contiguous()
    value = value.contiguous()
    tiles = query.split(height, 2)
    biases = [None] * len(tiles) if bias is None else bias.split(height, 2)
    # The largest tiles come first, so that the others fit into the memory that they leave.
    outputs = [
        checkpoint(attend, tiles[i], key, value, biases[i], i * height, use_reentrant=False, preserve_rng_state=False)
        for i in reversed(range(len(tiles)))
    ]
    return outputs[::-1]
