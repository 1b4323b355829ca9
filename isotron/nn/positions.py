"""Position encodings that act inside attention: RoPE, and T5's relative bias."""

from typing import Any

import torch
from torch import Tensor, nn

from isotron.configs.architecture import EncoderDecoderStack, GPTArchitecture
from isotron.data.batching.transfer import to_device
from isotron.nn.initial_weights import new_weight, normal
from isotron.parallel.patches import relative_position_buckets
from isotron.parallel.shards import Sharding


class Rotary:
    """Computes RoPE's angles from each token's position. megatron-core uses its column, which packing makes wrong."""

    def __init__(self, architecture: GPTArchitecture, base: float, is_scaled: bool) -> None:
        channels = architecture.turned_channels
        self._kind = base, is_scaled
        self._frequencies = 1.0 / base ** (torch.arange(0, channels, 2).float() / channels)
        self.magnitude = 1.0
        """The factor by which YaRN and LongRoPE scale the rotated channels of both queries and keys."""
        if is_scaled and architecture.rope_scaling is not None:
            self._frequencies, self.magnitude = _scaled(architecture, architecture.rope_scaling)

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


def _scaled(architecture: GPTArchitecture, scaling: dict[str, Any]) -> tuple[Tensor, float]:
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = LlamaConfig(
        head_dim=architecture.turned_channels,
        max_position_embeddings=architecture.max_position_embeddings,
        rope_parameters={**scaling, "rope_theta": architecture.rotary_base},
    )
    return ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config)


class RelativeBias(nn.Module):
    """T5's attention bias, which depends on how far a key is from its query."""

    def __init__(self, stack: EncoderDecoderStack, bidirectional: bool, tensor_size: int) -> None:
        super().__init__()
        self._reach = stack.relative_attention_max_distance
        self._buckets = (bidirectional, stack.relative_attention_num_buckets, self._reach)
        heads = stack.num_attention_heads // tensor_size
        self.weight = new_weight((stack.relative_attention_num_buckets, heads), normal, Sharding(dim=1))

    def forward(self) -> Tensor:
        """Return the table that `Bias` takes. It is in fp32, so that a bucket's many gradients are added in fp32."""
        distances = torch.arange(-self._reach, self._reach + 1, device=self.weight.device)
        buckets = relative_position_buckets(distances, *self._buckets)
        return self.weight.to(torch.promote_types(self.weight.dtype, torch.float32)).T[:, buckets]
