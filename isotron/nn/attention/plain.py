"""Attention where no variable-length kernel applies: in torch's `scaled_dot_product_attention`, or in matmuls."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from isotron.nn import cpu_kernels
from isotron.nn.attention.blocks import Blocks
from isotron.nn.attention.masks import causal_bias, reversed_causal_bias, window_bias
from isotron.nn.attention.scoring import Bias, Scoring

MAX_SAVED_SCORES = 512**2
"""The most scores per head that the unfused code may keep for the backward pass."""
TILE_SCORES = {"cpu": 2**20, "cuda": 2**27}
"""The number of scores, over all heads, that a long block computes at a time."""
_MOST_MASKED_KEYS = 512
"""The most keys for which a short prefix gets a mask. Beyond it, dummy queries on the causal kernel are faster."""


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: Blocks,
    dropout: float,
    scale: float | None,
    bias: Bias | None = None,
) -> Tensor:
    """Attend over `[rows, length, heads, channels]`. `dropout` uses torch's generator, not our per-sample masks."""
    attend = partial(_attend, is_causal=blocks.is_causal, bias=bias, dropout=dropout, scale=scale)
    if not blocks.is_causal and (blocks.hides_keys or (bias is not None and not blocks.is_square)):
        return _by_distance(query, key, value, blocks, attend, has_bias=bias is not None)
    if len(query) > 1 or len(blocks.table) == 1:
        used = blocks.keys_in_use
        return attend(query, key[:, :used], value[:, :used], blocks.dense)

    outputs = []
    for queries, keys, values in blocks.each(query, key, value):
        count = queries.shape[1]
        if first := blocks.first_in_window(count, keys.shape[1]):
            keys = keys[:, first:]
            values = values[:, first:]
        length = keys.shape[1]
        earlier = length - count
        has_window = length > (blocks.window or length)
        if not blocks.is_causal or (not has_window and count in (1, length)):
            output = attend(queries, keys, values, None)
        elif not has_window and earlier < count and length > _MOST_MASKED_KEYS:
            output = attend(pad(queries, (0, 0, 0, 0, earlier, 0)), keys, values, None)[:, earlier:]
        elif queries.is_cpu and bias is None and count * length > MAX_SAVED_SCORES:
            sight = reversed_causal_bias(count, length, blocks.window, queries.device, _kernel_dtype(queries))
            output = attend(queries.flip(1), keys, values, sight).flip(1)
        else:
            output = attend(queries, keys, values, blocks.sight(count, length, _kernel_dtype(queries)))
        outputs.append(output)
    return torch.cat(outputs, dim=1)


def _by_distance(
    query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, attend: Callable[..., Tensor], has_bias: bool
) -> Tensor:
    """Attend in both directions block by block, where a window or a bias makes each query's position matter."""
    outputs = []
    for (queries, keys, values), trailing in zip(blocks.each(query, key, value), blocks.trailing.tolist(), strict=True):
        count, length = queries.shape[1], keys.shape[1]
        if blocks.window is None or length <= blocks.window:
            outputs.append(attend(queries, keys, values, None, trailing=trailing))
        elif has_bias or count * length <= MAX_SAVED_SCORES:
            sight = blocks.sight(count, length, _kernel_dtype(queries), trailing)
            outputs.append(attend(queries, keys, values, sight, trailing=trailing))
        else:
            outputs.append(_in_bands(queries, keys, values, length - trailing - count, blocks.window, attend))
    return torch.cat(outputs, dim=1).view(query.shape)


def band_shape(window: int) -> tuple[int, int]:
    """Return the number of queries in a band, and the number of keys that their bidirectional windows cover."""
    height = max(2 * (window - 1), 16)
    return height, height + 2 * (window - 1)


def _in_bands(
    query: Tensor, key: Tensor, value: Tensor, first: int, window: int, attend: Callable[..., Tensor]
) -> Tensor:
    """Attend within a long block as a batch of short bands, in linear time and memory.

    The first query is at the key `first`. Neighbouring bands overlap in their keys, which are views of one tensor.
    """
    count, length = query.shape[1], key.shape[1]
    height, width = band_shape(window)
    padded = count + -count % height
    start, stop = first - window + 1, first + padded + window - 1
    keys, values = (
        pad(each[0], (0, 0, 0, 0, -start, stop - length)).unfold(0, width, height).permute(0, 3, 1, 2)
        for each in (key, value)
    )
    positions = torch.arange(start, stop, device=query.device).unfold(0, width, height)[:, None, None]
    is_filler = torch.arange(padded, device=query.device).view(-1, 1, height, 1) >= count  # It must see something.
    sight = window_bias(height, width, window - 1, window, query.device, _kernel_dtype(query))
    sight = torch.where(((positions >= 0) & (positions < length)) | is_filler, sight, -torch.inf)
    queries = pad(query[0], (0, 0, 0, 0, 0, padded - count)).unflatten(0, (-1, height))
    return attend(queries, keys, values, sight).flatten(0, 1)[None, :count]


def _kernel_dtype(query: Tensor) -> torch.dtype:
    """Choose the dtype for torch's fused kernel. On the CPU, its backward pass is slow in half precision."""
    return torch.promote_types(query.dtype, torch.float32) if query.is_cpu and query.requires_grad else query.dtype


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    bias: Bias | None,
    dropout: float,
    scale: float | None,
    trailing: int = 0,
) -> Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    queries = query.shape[2]
    keys = key.shape[2]
    dtype = query.dtype
    # A single query is the last position, so it needs no causal mask.
    is_causal = is_causal and mask is None and queries > 1
    # On the CPU, torch's fused kernel is slow in half precision, and has no gradient for a bias.
    uses_matmuls = query.is_cpu and queries * keys <= MAX_SAVED_SCORES and (dtype != torch.float32 or bias)
    if is_causal and (bias or uses_matmuls):
        mask = causal_bias(queries, keys, None, query.device, dtype)
        is_causal = False
    if mask is not None and mask.dtype == torch.bool and (bias or uses_matmuls):
        mask = torch.where(mask, 0, -torch.inf).to(dtype)
    if bias is not None:
        added = bias.dense(queries, keys, dtype, trailing)
        mask = added if mask is None else added + mask
    if uses_matmuls and not dropout:
        probs = cpu_kernels.attention_probs(query, key, mask, scale)
        return cpu_kernels.attended_values(probs, value).transpose(1, 2)
    query, key, value = (tensor.to(_kernel_dtype(query)) for tensor in (query, key, value))
    if mask is not None and mask.dtype != torch.bool:
        mask = mask.to(query.dtype)
    rows, heads, _, channels = query.shape
    if queries == 1 and bias is None:  # A group's heads take the place of queries, so that its keys are read once.
        query = query.reshape(rows, key.shape[1], -1, channels)
    if query.is_cuda and (group_size := query.shape[1] // key.shape[1]) > 1:
        # The memory-efficient kernel lacks grouped queries, and the math kernel saves all of the scores.
        key = key.repeat_interleave(group_size, 1)
        value = value.repeat_interleave(group_size, 1)
    output = scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=is_causal, scale=scale, enable_gqa=query.is_cpu
    )
    return output.to(dtype).reshape(rows, heads, queries, channels).transpose(1, 2)


def attention_with_matmuls(query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, scoring: Scoring) -> Tensor:
    """Attend over `[rows, length, heads, channels]` block by block. It supports any `Scoring`, on any device."""
    outputs = []
    start = 0
    for heads, trailing in zip(blocks.each(query, key, value), blocks.trailing.tolist(), strict=True):
        queries, keys, values = (tensor.transpose(1, 2) for tensor in heads)
        outputs += [tile.transpose(1, 2) for tile in _tiles(queries, keys, values, blocks, scoring, start, trailing)]
        start += queries.shape[2]
    return torch.cat(outputs, dim=1).view(query.shape)


def _tiles(
    query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, scoring: Scoring, first: int, trailing: int
) -> list[Tensor]:
    """Attend within the block that starts at query `first`, as `[1, heads, length, channels]`.

    A long block keeps no scores, and computes them again in the backward pass.
    """
    _, heads, num_queries, _ = query.shape
    num_keys = key.shape[2]
    # On a GPU, scores stay in fp32 up to the softmax, as they do in the fused kernels.
    dtype = query.dtype if query.is_cpu else torch.promote_types(query.dtype, torch.float32)
    bias = None if scoring.bias is None else scoring.bias.dense(num_queries, num_keys, dtype, trailing)
    window = blocks.window if num_keys > (blocks.window or num_keys) else None

    def attend(queries: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, start: int) -> Tensor:
        count = queries.shape[2]
        stop = num_keys - trailing - num_queries + start + count
        seen, sight = slice(0, num_keys), None
        if blocks.is_causal:
            seen = slice(blocks.first_in_window(count, stop), stop)
            sight = causal_bias(count, seen.stop - seen.start, window, queries.device, dtype)
        elif window:
            seen = slice(blocks.first_in_window(count, stop), min(stop + window - 1, num_keys))
            sight = window_bias(count, seen.stop - seen.start, stop - count - seen.start, window, queries.device, dtype)
        added = None if bias is None else bias[..., seen]
        if sight is not None:
            added = sight if added is None else added + sight
        keys = key[:, :, seen].to(dtype)
        probs = cpu_kernels.attention_probs(queries.to(dtype), keys, added, scoring.scale, scoring.cap, scoring.sinks)
        if scoring.dropout is not None:
            probs = scoring.dropout.of_queries(first + start, first + start + count).apply(probs[0], seen.start)[None]
        return cpu_kernels.attended_values(probs.to(value.dtype), value[:, :, seen])

    if num_queries * num_keys <= MAX_SAVED_SCORES:
        return [attend(query, key, value, bias, 0)]
    height = max(TILE_SCORES.get(query.device.type, TILE_SCORES["cuda"]) // (heads * num_keys), 16)
    if window and not blocks.is_causal:
        height = band_shape(window)[0]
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
