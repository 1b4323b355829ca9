"""Attention over a whole micro-batch in one CUDA kernel: torch's flash attention, or Transformer Engine's."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from isotron.nn.attention.blocks import Blocks
from isotron.nn.attention.masks import window_sides
from isotron.parallel import mcore

MAX_CHANNELS = 256
"""The largest head size that these kernels take."""
MAX_TILED_CHANNELS = 512
"""The largest head size that `tiled.py` takes. It is here because importing that module needs Triton."""


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, dropout: float, scale: float | None, cached: bool = False
) -> Tensor:
    """Attend over `[rows, length, heads, channels]`. `cached` keys are read in place, and have no backward pass."""
    sequences = blocks.sequences_in_place if cached else blocks.sequences
    rows, length, _, channels = query.shape
    query, key, value = (end_to_end(tensor) for tensor in (query, key, value))
    key = sequences.gathered(key)
    value = sequences.gathered(value)
    if padding := -channels % 8:
        query, key, value = (pad(tensor, (0, padding)) for tensor in (query, key, value))
    # A window that hides nothing would keep the kernel from its fast path for a single query.
    behind, ahead = window_sides(blocks.window if blocks.hides_keys else None, blocks.is_causal) or (None, None)
    assert not blocks.has_shifted_window
    # torch's public function for this has no dropout, and its arguments differ between versions.
    output, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        sequences.query_offsets,
        sequences.key_offsets,
        sequences.max_queries,
        sequences.max_keys,
        dropout_p=dropout,
        is_causal=blocks.is_causal,
        return_debug_mask=False,
        scale=channels**-0.5 if scale is None else scale,
        window_size_left=behind,
        window_size_right=ahead,
        seqused_k=sequences.key_lengths,
    )
    return (output[..., :channels] if padding else output).unflatten(0, (rows, length))


def end_to_end(tensor: Tensor) -> Tensor:
    """Concatenate the rows into contiguous memory. A view that a kernel saves would keep the whole projection alive."""
    return tensor.flatten(0, 1).contiguous()


class TransformerEngineAttention(torch.nn.Module):
    """Self-attention within whole segments. With `is_ring`, it exchanges keys and values among the context ranks."""

    def __init__(self, config: Any, is_ring: bool, attn_mask_type: Any, **arguments: Any) -> None:
        super().__init__()
        self._mask_type = attn_mask_type
        config = config if is_ring else replace(config, context_parallel_size=1)
        self.attention = mcore.transformer_engine.TEDotProductAttention(
            config, attn_mask_type=attn_mask_type, **arguments
        )

    def forward(self, query: Tensor, key: Tensor, value: Tensor, blocks: Blocks) -> Tensor:
        """Attend over `[rows, length, heads, channels]`. The output has the query's shape."""
        sequences = blocks.sequences
        # Given padded offsets too, Transformer Engine would wait for the device to compare the two.
        packing = mcore.PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=sequences.query_offsets,
            cu_seqlens_kv=sequences.key_offsets,
            max_seqlen_q=sequences.max_queries,
            max_seqlen_kv=sequences.max_keys,
        )
        inputs = (end_to_end(tensor) for tensor in (query, key, value))
        output = self.attention(*inputs, None, attn_mask_type=self._mask_type, packed_seq_params=packing)
        return output.reshape(query.shape)
