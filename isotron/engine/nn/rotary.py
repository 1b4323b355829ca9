"""Rotary angles from each token's position. megatron-core's count columns, which packing makes wrong."""

import torch
from torch import Tensor

from isotron.configs.architecture import GPTArchitecture
from isotron.data.batching.transfer import to_device


class Rotary:
    def __init__(self, architecture: GPTArchitecture) -> None:
        channels = int(architecture.kv_channels * architecture.rotary_percentage)
        self._frequencies = 1.0 / architecture.rotary_base ** (torch.arange(0, channels, 2).float() / channels)
        magnitude = 1.0
        if architecture.rope_scaling is not None:
            self._frequencies, magnitude = _scaled(architecture, architecture.rope_scaling)
        # YaRN lengthens queries and keys alike, which comes to scaling their products.
        self.softmax_scale = magnitude**2 / architecture.kv_channels**0.5

    def angles(self, positions: Tensor) -> Tensor:
        """From `[rows, length]` to `[length, rows, 1, channels]`, always in fp32."""
        self._frequencies = to_device(self._frequencies, positions.device)
        angles = positions.T[:, :, None, None].float() * self._frequencies
        return torch.cat([angles, angles], dim=-1)


def _scaled(architecture: GPTArchitecture, scaling: dict[str, object]) -> tuple[Tensor, float]:
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = LlamaConfig(
        head_dim=architecture.kv_channels,
        max_position_embeddings=architecture.max_position_embeddings,
        rope_parameters={**scaling, "rope_theta": architecture.rotary_base},
    )
    return ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config)
