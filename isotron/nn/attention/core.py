"""Core attention, which unlike megatron-core's takes packed rows and a bias, and supports context parallelism."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from isotron.data.batching.splitter import context_columns
from isotron.data.batching.transfer import to_device
from isotron.nn import kernels
from isotron.nn.attention.blocks import Blocks
from isotron.nn.attention.fused import MAX_CHANNELS, MAX_TILED_CHANNELS, TransformerEngineAttention
from isotron.nn.attention.packed_cpu import attention_in_pieces, suits_pieces
from isotron.nn.attention.plain import (
    MAX_SAVED_SCORES,
    TILE_SCORES,
    attention_with_matmuls,
    band_shape,
    plain_attention,
)
from isotron.nn.attention.scoring import Bias, Scoring
from isotron.nn.dropout import Dropout
from isotron.nn.sublayer import FP32, BlockCounts, Footprint, Sizes
from isotron.parallel import mcore


class KeyValueCache:
    """One layer's keys and values so far. Its capacity doubles, so that a new token seldom causes a copy."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []
        self._length = 0

    def extended_by(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """Append, and return both buffers as `[rows, capacity, heads, channels]`. The mask says how much is in use."""
        start = self._length
        self._length += key.shape[1]
        if not self._buffers:
            self._buffers = [key.contiguous(), value.contiguous()]
            return self._buffers
        if self._length > self._buffers[0].shape[1]:
            self._buffers = [nn.functional.pad(buffer, (0, 0, 0, 0, 0, self._length)) for buffer in self._buffers]
        for buffer, new in zip(self._buffers, (key, value), strict=True):
            buffer[:, start : self._length] = new
        return self._buffers

    def keep(self, rows: Tensor) -> None:
        self._buffers = [buffer[rows] for buffer in self._buffers]


class CoreAttention(nn.Module):
    cache: KeyValueCache | None = None

    def __init__(
        self,
        config: Any,
        with_transformer_engine: bool = False,
        is_ring: bool = False,
        exact_dropout: bool = True,
        score_cap: float | None = None,
        **arguments: Any,
    ) -> None:
        """Build the module. Without `exact_dropout`, a GPU kernel may generate its own dropout mask."""
        super().__init__()
        self._config = config
        self._scale = arguments["softmax_scale"]
        self._score_cap = score_cap
        self._is_ring = is_ring
        self._exact_dropout = exact_dropout
        self.dropout = Dropout(config.attention_dropout)
        self._context_group = arguments["pg_collection"].cp
        self._is_causal = arguments["attn_mask_type"] == mcore.AttnMaskType.causal
        self._window = config.window_size[0] + 1 if config.window_size else None
        self.kernel = TransformerEngineAttention(config, is_ring, **arguments) if with_transformer_engine else None

    @contextmanager
    def decoding(self) -> Iterator[KeyValueCache]:
        """Cache keys and values until the context ends. Meanwhile every context rank has the whole sequence."""
        self.cache = KeyValueCache()
        try:
            yield self.cache
        finally:
            self.cache = None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor,
        attention_bias: Bias | None = None,
        **_: Any,
    ) -> Tensor:
        """Map `[length, rows, heads, channels]` to `[length, rows, heads * channels]`."""
        is_ring = self._is_ring and self.cache is None
        if not self._is_ring and self.cache is None:
            key = self._from_all_context_ranks(key)
            value = self._from_all_context_ranks(value)
        query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
        if self.cache is not None:
            key, value = self.cache.extended_by(key, value)
        elif value.requires_grad and key.untyped_storage().data_ptr() != value.untyped_storage().data_ptr():
            # As a view, the values would keep the queries and keys from before RoPE alive.
            value = value.contiguous()
        row_length = key.shape[1] * (self._context_group.size() if is_ring else 1)
        blocks = Blocks.of(attention_mask, row_length, self._is_causal, self._window, query.device)
        return self._attend(query, key, value, blocks, attention_bias).flatten(2).transpose(0, 1).contiguous()

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, bias: Bias | None) -> Tensor:
        """Choose the kernel: a library's for plain attention, else our tiled one, or else a loop over blocks."""
        needs_own_scores = self._score_cap or (self.dropout.is_active and (self._exact_dropout or query.is_cpu))
        is_plain = not needs_own_scores and bias is None and query.shape[-1] <= MAX_CHANNELS
        has_tiles = kernels.tiled_attention.is_trusted(query) and query.shape[-1] <= MAX_TILED_CHANNELS
        if has_tiles and not (is_plain and self._has_flash_for(query, blocks)):
            return kernels.tiled_attention(query, key, value, blocks, self._scoring(query, bias))
        if needs_own_scores:
            return attention_with_matmuls(query, key, value, blocks, self._scoring(query, bias))
        # Tensor ranks hold different heads, so they need different masks. Sequence parallelism has forked already.
        needs_own_rng = self.dropout.is_active and not self._config.sequence_parallel
        with mcore.tensor_parallel.get_cuda_rng_tracker().fork() if needs_own_rng else nullcontext():
            return self._in_library(query, key, value, blocks, bias)

    def _has_flash_for(self, query: Tensor, blocks: Blocks) -> bool:
        if self.cache is not None:
            return kernels.attention_over_cache.is_trusted(query)
        if self.kernel is not None and blocks.is_square:
            return True
        return kernels.attention.is_trusted(query) and not blocks.repeats_keys and not blocks.has_shifted_window

    def _scoring(self, query: Tensor, bias: Bias | None) -> Scoring:
        mask = self.dropout.for_heads(query.shape[2]) if self.dropout.is_active else None
        return Scoring(self._scale, self._score_cap, bias, dropout=mask)

    def _in_library(self, query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, bias: Bias | None) -> Tensor:
        """Attend with torch's or Transformer Engine's kernels, which generate their own dropout masks."""
        dropout_prob = self.dropout.prob if self.training else 0.0
        if bias is None and self.cache is None and suits_pieces(query, blocks):
            return attention_in_pieces(query, key, value, blocks, self._scale)
        if len(blocks.parts) > 1:
            return self._in_parts(query, key, value, blocks.parts)
        if bias is not None or query.shape[-1] > MAX_CHANNELS or blocks.has_shifted_window:
            return plain_attention(query, key, value, blocks, dropout_prob, self._scale, bias)
        if self.cache is not None:
            return kernels.attention_over_cache(query, key, value, blocks, dropout_prob, self._scale)
        if self.kernel is not None and blocks.is_square:
            return self.kernel(query, key, value, blocks)
        return kernels.attention(query, key, value, blocks, dropout_prob, self._scale)

    def _in_parts(self, query: Tensor, key: Tensor, value: Tensor, parts: list[Blocks]) -> Tensor:
        """Attend over many branches of a long prefix. The backward pass makes the copies of its keys again."""
        attend = plain_attention if query.shape[-1] > MAX_CHANNELS else kernels.attention
        queries = query.split([int(part.sizes[0].sum()) for part in parts], 1)
        outputs = [
            checkpoint(attend, own, key, value, part, 0.0, self._scale, use_reentrant=False, preserve_rng_state=False)
            for own, part in zip(queries, parts, strict=True)
        ]
        return torch.cat(outputs, dim=1)

    def _from_all_context_ranks(self, tensor: Tensor) -> Tensor:
        size = self._context_group.size()
        if size == 1:
            return tensor
        gathered = mcore.tensor_parallel.gather_from_sequence_parallel_region(tensor, group=self._context_group)
        return gathered.index_select(0, _row_order(len(gathered), size, tensor.device))


@lru_cache(maxsize=1)  # Every layer asks for the same order.
@torch.inference_mode(False)  # A tensor made in inference mode could not be reused in training.
def _row_order(length: int, context_size: int, device: torch.device) -> Tensor:
    """Return the index that puts the gathered columns of all context ranks back in order."""
    columns = torch.cat([context_columns(length, rank, context_size) for rank in range(context_size)])
    return to_device(columns.argsort(), device)


def core_footprint(
    sizes: Sizes, blocks: BlockCounts, query: float, key: float, has_bias: bool, output_is_saved: bool
) -> Footprint:
    """Estimate the memory of the kernel that `CoreAttention` chooses. `query` and `key` are those tensors' bytes."""
    settings = sizes.settings
    is_capped = getattr(sizes.stack, "attn_logit_softcapping", None) is not None
    has_own_dropout = settings.attention_dropout > 0 and (sizes.on_cpu or settings.exact_attention_dropout)
    heads = sizes.stack.num_attention_heads / settings.tensor_model_parallel_size
    is_rotated = sizes.layer.rotary_base is not None
    is_grouped = sizes.stack.num_query_groups < sizes.stack.num_attention_heads
    qkv = query + 2 * key
    # Without RoPE, keys and values are views, which keep all of the projection's output alive.
    keys_and_values = 2 * key if is_rotated else qkv

    def of_blocks(queries: int, keys: int, count: int) -> Footprint:
        share = count * queries / max(sizes.lengths.tokens, 1)
        pairs = queries * keys / settings.context_parallel_size
        is_short = pairs <= MAX_SAVED_SCORES
        window = None if sizes.lengths.is_causal else sizes.layer.window_size
        if window and not is_short and not has_own_dropout:  # The block runs as a batch of short bands.
            pairs, is_short = pairs / keys * band_shape(window)[1], True
        scores = pairs * heads * sizes.itemsize
        if is_capped or has_own_dropout:  # Short blocks save their scores. Long ones have one tile at a time.
            copies = (1 + (settings.attention_dropout > 0) + is_capped) * count * is_short
            tile = TILE_SCORES["cpu" if sizes.on_cpu else "cuda"] * sizes.itemsize
            saved = share * (query + keys_and_values) + copies * scores
            return Footprint(saved, 5 * (scores if is_short else min(scores, tile)))
        if not sizes.on_cpu:
            return Footprint(4 * share * query + has_bias * count * scores)
        per_call = scores if sizes.lengths.is_packed else count * scores  # Padded rows all take one call.
        widening = FP32 / sizes.itemsize
        if is_short and (has_bias or widening > 1):
            return Footprint(share * (query + keys_and_values) + count * scores, 3 * per_call)
        if has_bias:  # torch's math kernel works in fp32.
            return Footprint(widening * (3 * share * query + count * scores), 2 * widening * per_call)
        if widening > 1:
            return Footprint(2 * widening * share * (query + key))
        # A packed row's outputs are joined into the one tensor that the projection saves.
        copies = (is_rotated or is_grouped) + (not (sizes.lengths.is_packed and output_is_saved))
        return Footprint(share * (copies * query + keys_and_values))

    if not sizes.on_cpu and sizes.stack.kv_channels <= MAX_TILED_CHANNELS:
        # A fused kernel's output is the very tensor that the projection saves.
        whole = Footprint(qkv + (0 if output_is_saved else query), qkv + 3 * query)
    else:
        parts = Footprint.in_sequence(of_blocks(*block, count) for block, count in blocks.items())
        whole = Footprint(parts.saved, parts.working + 2 * qkv)
    is_recomputed = settings.activations_checkpoint_granularity == "selective"
    return Footprint(qkv, whole.saved + whole.working) if is_recomputed else whole
