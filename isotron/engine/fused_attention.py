"""Attention over a whole packed row in one CUDA kernel: Transformer Engine's, or torch's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from isotron.engine import mcore


@dataclass(frozen=True)
class Lengths:
    """Where each sequence of a row starts, and the end, as the kernels want them."""

    queries: Tensor
    keys: Tensor
    most_queries: int
    most_keys: int


@lru_cache(maxsize=8)  # All layers ask for the same.
def lengths_of(blocks: tuple[tuple[int, ...], ...], device: torch.device) -> Lengths | None:
    """None unless the blocks' keys lie end to end."""
    counts, starts, stops = zip(*blocks, strict=True)
    if starts != (0, *stops[:-1]):
        return None

    def borders(ends: Sequence[int]) -> Tensor:
        return torch.tensor([0, *ends], dtype=torch.int32).to(device, non_blocking=True)

    return Lengths(borders(list(accumulate(counts))), borders(stops), max(counts), max(b - a for _, a, b in blocks))


def suits_flash_attention(dtype: torch.dtype, channels: int) -> bool:
    return dtype in (torch.bfloat16, torch.float16) and channels % 8 == 0 and channels <= 128


def has_fused_kernel(query: Tensor) -> bool:
    fits = query.is_cuda and suits_flash_attention(query.dtype, query.shape[-1])
    return fits and torch.cuda.get_device_capability(query.device) >= (8, 0)


def torch_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Lengths,
    is_causal: bool,
    window: int | None,
    scale: float | None,
) -> Any:
    """From `[tokens, heads, channels]` to the same."""
    reach = (window - 1 if window else -1, 0 if is_causal else -1)
    sizes = (lengths.queries, lengths.keys, lengths.most_queries, lengths.most_keys)
    return varlen_attn(query, key, value, *sizes, scale=scale, window_size=reach, enable_gqa=True)


class TransformerEngineKernel(torch.nn.Module):
    """With `is_ring`, it exchanges keys and values among the context ranks by itself."""

    def __init__(self, config: Any, is_ring: bool, attn_mask_type: Any, **arguments: Any) -> None:
        super().__init__()
        self._mask_type, self._is_ring = attn_mask_type, is_ring
        config = config if is_ring else replace(config, context_parallel_size=1)
        self.attention = mcore.transformer_engine.TEDotProductAttention(
            config, attn_mask_type=attn_mask_type, **arguments
        )

    def forward(self, query: Tensor, key: Tensor, value: Tensor, lengths: Lengths) -> Tensor:
        packing = mcore.PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=lengths.queries,
            cu_seqlens_kv=lengths.keys,
            # Before 2.18 it waits for the device to compare these with the others, so only a ring gets them.
            cu_seqlens_q_padded=lengths.queries if self._is_ring else None,
            cu_seqlens_kv_padded=lengths.keys if self._is_ring else None,
            max_seqlen_q=lengths.most_queries,
            max_seqlen_kv=lengths.most_keys,
        )
        return self.attention(query, key, value, None, attn_mask_type=self._mask_type, packed_seq_params=packing)
