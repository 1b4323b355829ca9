"""Core attention on torch's fused kernels. Unlike megatron-core's own, it packs and runs context-parallel.

The `attention_mask` that megatron-core hands from layer to layer takes one of three forms here:

- None: rows without padding, or plain causal rows, where padding on the right can do no harm;
- booleans, `[rows, 1, queries, keys]`, for other padded rows;
- integers, `[blocks, 3]`, on the host, for a packed row. Each block is a run of queries in one segment,
  given as their number and the start and stop of their keys.

It has to be a tensor, because activation recompute saves it as one.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from isotron.data.micro_batches import Rows, context_columns
from isotron.data.samples import FILLER
from isotron.engine import cpu_kernels, mcore
from isotron.engine.fused_attention import TransformerEngineKernel, has_fused_kernel, lengths_of, torch_attention

_MOST_PLAIN_SCORES = 512**2  # For each head. They are kept for the backward pass.

Bias = Callable[[int, int], Tensor] | None
"""Gives what to add to the scores, for so many queries and keys."""


def causal_mask(rows: Rows, window: int | None = None) -> Tensor | None:
    """Each token sees itself and earlier tokens of its own segment, as far back as `window`."""
    segments, columns = rows.segments, rows.columns
    length = segments.shape[1]
    if rows.is_packed:
        return _causal_blocks(segments[0], torch.arange(length) if rows.is_ring else columns)
    one_segment_each = ((segments == segments[:, :1]) | (segments == FILLER)).all()
    if one_segment_each and len(columns) == length and length <= (window or length):
        return None
    segments, columns = (each.to(rows.tokens.device, non_blocking=True) for each in (segments, columns))
    same_segment = segments[:, columns, None] == segments[:, None, :]
    return (same_segment & _in_sight(columns, length, window))[:, None]


def bidirectional_mask(queries: Rows, keys: Rows) -> Tensor | None:
    """Each query sees all keys of the segment with its number. Filler, which must see something, sees any."""
    own, theirs = queries.segments[:, queries.columns], keys.segments
    if queries.is_packed:
        numbers, counts = own[0].unique_consecutive(return_counts=True)
        members = theirs[0] == torch.where(numbers == FILLER, theirs[0, -1], numbers)[:, None]
        starts = members.int().argmax(1)
        return torch.stack([counts, starts, starts + members.sum(1)], dim=1)
    if (theirs == theirs[:, :1]).all():
        return None
    own, theirs = (each.to(queries.tokens.device, non_blocking=True) for each in (own[:, :, None], theirs[:, None, :]))
    return ((own == theirs) | (own == FILLER))[:, None]


def _causal_blocks(segments: Tensor, columns: Tensor) -> Tensor:
    _, lengths = segments.unique_consecutive(return_counts=True)
    key_starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)[columns]
    # A block ends with its segment, or where this rank's columns jump to its second chunk.
    ends = torch.ones_like(columns, dtype=torch.bool)
    ends[:-1] = (key_starts.diff() != 0) | (columns.diff() != 1)
    last = ends.nonzero().flatten()
    return torch.stack([last.diff(prepend=last.new_tensor([-1])), key_starts[last], columns[last] + 1], dim=1)


def _in_sight(queries: Tensor, num_keys: int, window: int | None) -> Tensor:
    distance = queries[:, None] - torch.arange(num_keys, device=queries.device)
    return (distance >= 0) & (distance < (window or num_keys))


def _causal_square(length: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).tril_()


class KeyValueCache:
    """One layer's keys and values so far. Its room doubles, so that a new token seldom copies the earlier ones."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []
        self._length = 0

    def extended_by(self, key: Tensor, value: Tensor) -> list[Tensor]:
        start, self._length = self._length, self._length + key.shape[2]
        if not self._buffers:
            self._buffers = [key.contiguous(), value.contiguous()]
            return self._buffers
        if self._length > self._buffers[0].shape[2]:
            self._buffers = [nn.functional.pad(buffer, (0, 0, 0, self._length)) for buffer in self._buffers]
        for buffer, new in zip(self._buffers, (key, value), strict=True):
            buffer[:, :, start : self._length] = new
        return [buffer[:, :, : self._length] for buffer in self._buffers]

    def keep(self, rows: Tensor) -> None:
        self._buffers = [buffer[rows] for buffer in self._buffers]


class CoreAttention(nn.Module):
    cache: KeyValueCache | None = None

    def __init__(
        self, config: Any, with_transformer_engine: bool = False, is_ring: bool = False, **arguments: Any
    ) -> None:
        super().__init__()
        self._config, self._scale, self._is_ring = config, arguments["softmax_scale"], is_ring
        self._context_group = arguments["pg_collection"].cp
        self._is_causal = arguments["attn_mask_type"] == mcore.AttnMaskType.causal
        self._window = config.window_size[0] + 1 if config.window_size else None
        self.kernel = TransformerEngineKernel(config, is_ring, **arguments) if with_transformer_engine else None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attention_bias: Bias = None,
        **_: Any,
    ) -> Tensor:
        """From `[length, rows, heads, channels]` to `[length, rows, heads * channels]`."""
        # Tensor ranks hold different heads, so they need different dropout. Sequence parallelism has forked already.
        needs_own_rng = self._dropout and not self._config.sequence_parallel
        with mcore.tensor_parallel.get_cuda_rng_tracker().fork() if needs_own_rng else nullcontext():
            blocks = None if attention_mask is None or attention_mask.dtype == torch.bool else attention_mask.tolist()
            if blocks and not attention_bias and (fused := self._in_one_kernel(query, key, value, blocks)) is not None:
                return fused.reshape(len(query), 1, -1)
            key, value = self._from_all_context_ranks(key), self._from_all_context_ranks(value)
            query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
            if self.cache is not None:
                key, value = self.cache.extended_by(key, value)
            if blocks:
                return self._attend_in_blocks(query, key, value, blocks, attention_bias).flatten(2)
            return self._attend(query, key, value, attention_mask, attention_bias).flatten(2)

    def _in_one_kernel(self, query: Tensor, key: Tensor, value: Tensor, blocks: list[list[int]]) -> Tensor | None:
        is_whole = self._context_group.size() == 1 and blocks[-1][2] == len(key)
        if not self._is_ring and not (is_whole and has_fused_kernel(query)):
            return None
        if (lengths := lengths_of(tuple(map(tuple, blocks)), query.device)) is None:
            return None
        query, key, value = (tensor[:, 0].contiguous() for tensor in (query, key, value))
        if self.kernel is not None:
            return self.kernel(query, key, value, lengths)
        if self._dropout:  # torch's kernel has none.
            return None
        return torch_attention(query, key, value, lengths, self._is_causal, self._window, self._scale)

    @property
    def _dropout(self) -> float:
        return self._config.attention_dropout if self.training else 0.0

    def _attend_in_blocks(
        self, query: Tensor, key: Tensor, value: Tensor, blocks: list[list[int]], bias: Bias
    ) -> Tensor:
        # One split, not a slice for each block: every slice's gradient would be as large as the whole row.
        starts = sorted({0, *(start for _, start, _ in blocks)})
        sizes = [stop - start for start, stop in zip(starts, [*starts[1:], key.shape[2]], strict=True)]
        segments = dict(zip(starts, zip(key.split(sizes, 2), value.split(sizes, 2), strict=True), strict=True))
        outputs = []
        for queries, (count, start, stop) in zip(query.split([block[0] for block in blocks], 2), blocks, strict=True):
            length, mask = stop - start, None
            if self._is_causal and (count < length or length > (self._window or length)):
                mask = _in_sight(torch.arange(length - count, length, device=query.device), length, self._window)
            keys, values = segments[start]
            outputs.append(self._attend(queries, keys[:, :, :length], values[:, :, :length], mask, bias))
        return torch.cat(outputs)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, bias: Bias) -> Tensor:
        """From `[rows, heads, length, channels]` to `[length, rows, heads, channels]`."""
        queries, keys, on_cpu = query.shape[2], key.shape[2], query.device.type == "cpu"
        is_causal = self._is_causal and mask is None and queries > 1  # A lone query is the last, and sees all.
        # On the CPU, torch's fused kernel is slow in half precision, and has neither dropout nor a bias that learns.
        is_plain = (
            on_cpu and queries * keys <= _MOST_PLAIN_SCORES and (query.dtype != torch.float32 or self._dropout or bias)
        )
        if is_causal and (bias or is_plain):
            mask, is_causal = _causal_square(queries, query.device), False
        if bias is not None:
            mask = bias(queries, keys) if mask is None else bias(queries, keys).masked_fill(~mask, -torch.inf)
        if is_plain:
            return cpu_kernels.attention(query, key, value, mask, self._dropout, self._scale).permute(2, 0, 1, 3)
        dtype = query.dtype
        if on_cpu and query.requires_grad:
            query, key, value = query.float(), key.float(), value.float()
        output = scaled_dot_product_attention(
            query, key, value, mask, self._dropout, is_causal=is_causal, scale=self._scale, enable_gqa=True
        )
        return output.to(dtype).permute(2, 0, 1, 3)

    def _from_all_context_ranks(self, tensor: Tensor) -> Tensor:
        size = self._context_group.size()
        if size == 1:
            return tensor
        gathered = mcore.tensor_parallel.gather_from_sequence_parallel_region(tensor, group=self._context_group)
        columns = torch.cat([context_columns(len(gathered), rank, size) for rank in range(size)])
        return gathered.index_select(0, columns.argsort().to(tensor.device, non_blocking=True))
