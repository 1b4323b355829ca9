"""Self-attention and cross-attention around our `CoreAttention`, and the position encodings that act inside them."""

from contextlib import AbstractContextManager
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isotron.configs.architecture import GPTArchitecture, LayerSettings, Stack
from isotron.data.batching.transfer import to_device
from isotron.nn.attention.core import CoreAttention, core_footprint
from isotron.nn.attention.masks import window_sides
from isotron.nn.initial_weights import new_weight, normal, residual_normal, set_initializer
from isotron.nn.layers import Stage, linear_classes, norm_class
from isotron.nn.norms import NormAcrossHeads
from isotron.nn.sublayer import FP32, Cache, Flops, Footprint, Lengths, Sizes, TokenMixer
from isotron.parallel import mcore
from isotron.parallel.patches import relative_position_buckets
from isotron.parallel.shards import Sharding


class SelfAttention(mcore.SelfAttention, TokenMixer):
    """Self-attention with a window and a RoPE that may differ from layer to layer."""

    can_skip_positions = True
    supports_context_parallelism = True
    core_attention: CoreAttention
    linear_proj: Any

    def __init__(
        self, config: Any, stack: Stack, layer: LayerSettings, stage: Stage, is_causal: bool, **arguments: Any
    ) -> None:
        column, row = linear_classes(stage)
        core = partial(
            CoreAttention,
            exact_dropout=stage.settings.exact_attention_dropout,
            score_cap=getattr(stack, "attn_logit_softcapping", None),
            with_transformer_engine=stage.backend.transformer_engine_attention,
            is_ring=stage.backend.has_ring,
        )
        head_norm = norm_class(stack, config, stage) if config.qk_layernorm else None
        parts = mcore.SelfAttentionSubmodules(
            linear_qkv=column, core_attention=core, linear_proj=row, q_layernorm=head_norm, k_layernorm=head_norm
        )
        mask_type = mcore.AttnMaskType.causal if is_causal else mcore.AttnMaskType.padding
        config = copy(config)
        config.window_size = window_sides(layer.window_size, is_causal)
        super().__init__(config, parts, attn_mask_type=mask_type, **arguments)
        set_initializer(self.linear_proj.weight, residual_normal)
        self._rotary = _rotary_of(stack, layer)

    def forward(self, *args: Any, rotary_pos_emb: Any = None, **kwargs: Any) -> Any:
        """Turn the positions, which arrive as `rotary_pos_emb`, into this layer's angles, and attend."""
        angles = self._rotary.shared_angles(rotary_pos_emb) if self._rotary else None
        return super().forward(*args, rotary_pos_emb=angles, **kwargs)

    def decoding(self) -> AbstractContextManager[Cache]:
        return self.core_attention.decoding()

    @classmethod
    def footprint(cls, sizes: Sizes) -> Footprint:
        stack = sizes.stack
        query, key = map(sizes.sharded, _widths(stack))
        projection = sizes.linear("self_attention.linear_proj", query)
        saved = sizes.first_linear("self_attention.linear_qkv") + projection
        if getattr(stack, "qk_layernorm_across_heads", False):  # That norm is plain fp32 code.
            saved += (query + key) * FP32 / sizes.itemsize * (1 if sizes.is_frozen else 2)
        elif getattr(stack, "qk_layernorm", False):
            saved += (query + key) * sizes.norm_copies
        has_bias = stack.has_relative_bias
        key *= sizes.settings.context_parallel_size  # Context ranks gather all keys and values.
        core = core_footprint(sizes, sizes.lengths.blocks, query, key, has_bias, output_is_saved=projection > 0)
        return Footprint(saved + core.saved, core.working)

    @classmethod
    def flops(cls, stack: Stack, layer: LayerSettings, lengths: Lengths) -> Flops:
        def pairs(queries: int, keys: int) -> int:
            if not lengths.is_causal:  # A window reaches as far ahead as behind, and both count the token itself.
                return (2 * _causal_pairs(keys, layer.window_size) - keys) * queries // max(keys, 1)
            return _causal_pairs(keys, layer.window_size) - _causal_pairs(keys - queries, layer.window_size)

        query, key = _widths(stack)
        all_pairs = sum(pairs(*block) * count for block, count in lengths.blocks.items())
        return Flops(4 * stack.hidden_size * (query + key) * lengths.tokens, 4 * query * all_pairs)


class GPTAttention(SelfAttention):
    """Self-attention with a GPT's own scale for the scores, and its norms across heads."""

    def __init__(
        self, config: Any, stack: GPTArchitecture, layer: LayerSettings, stage: Stage, **arguments: Any
    ) -> None:
        rotary = _rotary_of(stack, layer)
        # Scaling both queries and keys by the magnitude is the same as scaling the scores by its square.
        gain = rotary.magnitude**2 if rotary else 1.0
        is_partial = stack.rotary_channels < stack.kv_channels
        config = copy(config)
        config.softmax_scale = (stack.softmax_scale or config.kv_channels**-0.5) * (1 if is_partial else gain)
        super().__init__(config, stack, layer, stage, **arguments)
        self._rotated_channels = stack.rotary_channels
        self._rotated_gain = gain if is_partial else 1.0
        if stack.qk_layernorm_across_heads:
            self.q_layernorm = NormAcrossHeads(config, config.num_attention_heads, stage.groups.tensor)
            self.k_layernorm = NormAcrossHeads(config, config.num_query_groups, stage.groups.tensor)

    def get_query_key_value_tensors(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = super().get_query_key_value_tensors(*args, **kwargs)
        if self._rotated_gain != 1:
            rotated, rest = query.tensor_split([self._rotated_channels], -1)
            query = torch.cat([rotated * self._rotated_gain, rest], -1)
        return query, key, value


class CrossAttention(mcore.CrossAttention, TokenMixer):
    core_attention: CoreAttention
    linear_proj: Any

    def __init__(self, config: Any, stack: Stack, layer: LayerSettings, stage: Stage, **arguments: Any) -> None:
        column, row = linear_classes(stage)
        core = partial(CoreAttention, exact_dropout=stage.settings.exact_attention_dropout)
        super().__init__(config, mcore.CrossAttentionSubmodules(column, column, core, row), **arguments)
        set_initializer(self.linear_proj.weight, residual_normal)

    def decoding(self) -> AbstractContextManager[Cache]:
        return self.core_attention.decoding()

    @classmethod
    def footprint(cls, sizes: Sizes) -> Footprint:
        lengths = sizes.lengths
        query, key = map(sizes.sharded, _widths(sizes.stack))
        key *= lengths.source_tokens / max(lengths.tokens, 1)
        projection = sizes.linear("cross_attention.linear_proj", query)
        core = core_footprint(sizes, lengths.cross_blocks, query, key, has_bias=False, output_is_saved=projection > 0)
        return Footprint(sizes.first_linear("cross_attention.linear_q") + projection + core.saved, core.working)

    @classmethod
    def flops(cls, stack: Stack, layer: LayerSettings, lengths: Lengths) -> Flops:
        width, _ = _widths(stack)
        pairs = sum(queries * keys * count for (queries, keys), count in lengths.cross_blocks.items())
        return Flops(4 * stack.hidden_size * width * (lengths.tokens + lengths.source_tokens), 4 * width * pairs)


def _widths(stack: Stack) -> tuple[int, int]:
    """Count the channels of all query heads, and of all key heads."""
    return stack.num_attention_heads * stack.kv_channels, stack.num_query_groups * stack.kv_channels


def _causal_pairs(length: int, window: int | None) -> int:
    """Count the pairs of a query and a key that it sees, in one sequence."""
    seen = min(length, window or length)
    return seen * (seen + 1) // 2 + (length - seen) * seen


class Rotary:
    """Computes RoPE's angles from each token's position. megatron-core uses its column, which packing makes wrong."""

    def __init__(self, stack: Stack, base: float, is_scaled: bool) -> None:
        channels = stack.rotary_channels
        self._kind = base, is_scaled
        self._frequencies = 1.0 / base ** (torch.arange(0, channels, 2).float() / channels)
        self.magnitude = 1.0
        """The factor by which YaRN and LongRoPE scale the rotated channels of both queries and keys."""
        if is_scaled and isinstance(stack, GPTArchitecture) and stack.rope_scaling is not None:
            self._frequencies, self.magnitude = _scaled(stack, stack.rope_scaling)

    def angles(self, positions: Tensor) -> Tensor:
        """Map positions `[rows, length]` to angles `[length, rows, 1, channels]`, always in fp32."""
        self._frequencies = to_device(self._frequencies, positions.device)
        angles = positions.T[:, :, None, None].float() * self._frequencies
        return torch.cat([angles, angles], dim=-1)

    def shared_angles(self, positions: Tensor) -> Tensor:
        """Compute the angles once for all layers with this RoPE, by caching them on `positions`."""
        known = vars(positions).setdefault("angles", {})
        if self._kind not in known:
            known[self._kind] = self.angles(positions)
        return known[self._kind]


def _rotary_of(stack: Stack, layer: LayerSettings) -> Rotary | None:
    return None if layer.rotary_base is None else Rotary(stack, layer.rotary_base, layer.is_rope_scaled)


def _scaled(architecture: GPTArchitecture, scaling: dict[str, Any]) -> tuple[Tensor, float]:
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = LlamaConfig(
        head_dim=architecture.rotary_channels,
        max_position_embeddings=architecture.max_position_embeddings,
        rope_parameters={**scaling, "rope_theta": architecture.rotary_base},
    )
    return ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config)


class RelativeBias(nn.Module):
    """T5's attention bias, which depends on how far a key is from its query."""

    def __init__(self, shape: tuple[int, int], reach: int, bidirectional: bool) -> None:
        """Create a weight for each bucket and each of this rank's heads. Distances beyond `reach` count as `reach`."""
        super().__init__()
        self._reach = reach
        self._bidirectional = bidirectional
        self.weight = new_weight(shape, normal, Sharding(dim=1))

    def forward(self) -> Tensor:
        return bias_by_distance(self.weight, self._reach, self._bidirectional)


def bias_by_distance(weight: Tensor, reach: int, bidirectional: bool) -> Tensor:
    """Make the table that `Bias` takes. It is in fp32, so that a bucket's many gradients are added in fp32."""
    distances = torch.arange(-reach, reach + 1, device=weight.device)
    buckets = relative_position_buckets(distances, bidirectional, len(weight), reach)
    return weight.to(torch.promote_types(weight.dtype, torch.float32)).T[:, buckets]
