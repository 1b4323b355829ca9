"""The norms of a layer."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from isotron.nn import kernels
from isotron.nn.initial_weights import Initializer, constant, new_weight, set_initializer
from isotron.parallel import mcore
from isotron.parallel.groups import with_summed_gradient
from isotron.parallel.shards import Sharding


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)


class ZeroCenteredRMSNorm(nn.RMSNorm):
    """An RMSNorm with a gain of 1 + weight. That sum is never formed, since half precision would lose most of it."""

    def forward(self, x: Tensor) -> Tensor:
        normal = kernels.rms_norm(x, torch.ones_like(self.weight), self.eps)
        return torch.addcmul(normal, normal, self.weight)


class ZeroCenteredLayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        normal = nn.functional.layer_norm(input, self.normalized_shape, eps=self.eps)
        return torch.addcmul(normal + self.bias, normal, self.weight)


_NORMS: dict[tuple[str, bool], Any] = {
    ("RMSNorm", False): RMSNorm,
    ("RMSNorm", True): ZeroCenteredRMSNorm,
    ("LayerNorm", False): nn.LayerNorm,
    ("LayerNorm", True): ZeroCenteredLayerNorm,
}


class Norm:
    """Builds one of torch's norms, marked so that megatron-core sums its gradients under sequence parallelism."""

    options: ClassVar[dict[str, Any]] = {}

    def __new__(cls, config: Any, hidden_size: int, eps: float, **_: Any) -> Any:
        norm = _NORMS[config.normalization, config.layernorm_zero_centered_gamma](hidden_size, eps, **cls.options)
        for parameter in norm.parameters():
            vars(parameter)["sequence_parallel"] = config.sequence_parallel
        set_initializer(norm.weight, _unit_gain(config))
        return norm


class LayerNormWithoutBias(Norm):
    options: ClassVar = {"bias": False}


class NormAcrossHeads(nn.Module):
    """An RMSNorm over the channels of all heads, which the tensor ranks split along with the heads."""

    def __init__(self, config: Any, num_heads: int, group: ProcessGroup) -> None:
        super().__init__()
        self._size = num_heads * config.kv_channels
        self._eps = config.layernorm_epsilon
        self._is_zero_centered = config.layernorm_zero_centered_gamma
        self._group = group
        self.weight = new_weight([self._size // group.size()], _unit_gain(config), Sharding(dim=0))

    def forward(self, heads: Tensor) -> Tensor:
        wide = heads.flatten(2).float()
        squares = wide.square().sum(-1, keepdim=True)
        squares = mcore.tensor_parallel.reduce_from_tensor_model_parallel_region(squares, self._group)
        scale = (with_summed_gradient(squares, self._group) / self._size + self._eps).rsqrt()
        gain = self.weight.float() + int(self._is_zero_centered)
        return (wide * scale * gain).to(heads.dtype).view(heads.shape)


def _unit_gain(config: Any) -> Initializer:
    return constant(0 if config.layernorm_zero_centered_gamma else 1)
