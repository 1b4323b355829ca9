"""Rotary angles from each token's position. megatron-core's count columns, which packing makes wrong."""

from typing import Any

import torch
from torch import Tensor

from isotron.configs.architecture import GPTArchitecture
from isotron.data.batching.transfer import to_device


class Rotary:
    def __init__(self, architecture: GPTArchitecture, base: float, is_scaled: bool) -> None:
        channels = architecture.turned_channels
        self._kind = base, is_scaled
        self._frequencies = 1.0 / base ** (torch.arange(0, channels, 2).float() / channels)
        self.magnitude = 1.0
        """By which YaRN and LongRoPE lengthen the turned channels of queries and keys alike."""
        if is_scaled and architecture.rope_scaling is not None:
            self._frequencies, self.magnitude = _scaled(architecture, architecture.rope_scaling)

    def angles(self, positions: Tensor) -> Tensor:
        """From `[rows, length]` to `[length, rows, 1, channels]`, always in fp32."""
        self._frequencies = to_device(self._frequencies, positions.device)
        angles = positions.T[:, :, None, None].float() * self._frequencies
        return torch.cat([angles, angles], dim=-1)

    def shared_angles(self, positions: Tensor) -> Tensor:
        """They stay with `positions`, for the other layers that have this RoPE."""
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
