"""The operations that have a fused CUDA kernel, each paired with plain code that computes the same result.

A kernel runs only on a device and in a precision for which `kernel_checks` has compared it with the plain code.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from isotron.nn import cpu_kernels
from isotron.nn.attention.fused import flash_attention
from isotron.nn.attention.plain import attention_in_products, plain_attention


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    fused: Callable[..., Tensor]
    plain: Callable[..., Tensor]
    trusted: dict[tuple[torch.device, torch.dtype], bool] = field(default_factory=dict)
    """The outcome of its checks, by device and precision. It holds for all models in the process."""

    def __call__(self, first: Tensor, *arguments: Any) -> Tensor:
        return (self.fused if self.is_trusted(first) else self.plain)(first, *arguments)

    def is_trusted(self, tensor: Tensor) -> bool:
        """Tell whether the fused kernel passed its check on this tensor's device and in its precision."""
        return bool(self.trusted) and self.trusted.get((tensor.device, tensor.dtype), False)


def _in_triton(name: str, module: str = "triton_kernels") -> Callable[..., Tensor]:
    """Import a function on its first use, because only the CUDA builds of torch bring Triton."""
    return lambda *arguments: getattr(import_module(f"isotron.nn.{module}"), name)(*arguments)


def _rms_norm(hidden: Tensor, gain: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(hidden, gain.shape, gain, eps)


def _add_matmul(left: Tensor, right: Tensor, total: Tensor) -> Tensor:
    """Add a half-precision matmul to an fp32 total, in one cuBLAS call."""
    return torch.addmm(total, left, right.T, out_dtype=total.dtype, out=total)


def _grouped_matmul(inputs: Tensor, weights: Tensor, runs: cpu_kernels.Runs) -> Tensor:
    """Run all experts in one launch. The kernel needs fewer than 1,024 experts, and rows aligned to 16 bytes."""
    if not len(inputs) or len(weights) >= 1024 or any(size % 8 for size in weights.shape[1:]):
        return cpu_kernels.grouped_product(inputs, weights, runs)
    return torch.nn.functional.grouped_mm(inputs, weights.mT, offs=runs.ends)


attention = Kernel("attention", flash_attention, plain_attention)
attention_over_cache = Kernel("attention in generation", partial(flash_attention, cached=True), plain_attention)
tiled_attention = Kernel("tiled attention", _in_triton("tiled_attention", "attention.tiled"), attention_in_products)
rms_norm = Kernel("RMSNorm", _rms_norm, cpu_kernels.rms_norm)
rotate = Kernel("RoPE", _in_triton("rotate"), cpu_kernels.rotate)
swiglu = Kernel("SwiGLU", _in_triton("swiglu"), cpu_kernels.swiglu)
dropout = Kernel("dropout", _in_triton("dropout"), cpu_kernels.dropout)
add_product = Kernel("gradient accumulation", _add_matmul, cpu_kernels.add_product)
grouped_product = Kernel("grouped matmul", _grouped_matmul, cpu_kernels.grouped_product)
sum_rows = Kernel("expert dispatch", _in_triton("sum_rows"), cpu_kernels.sum_rows)
tile_statistics = Kernel("cross-entropy", _in_triton("tile_statistics"), cpu_kernels.tile_statistics)
tile_gradient = Kernel("cross-entropy's gradient", _in_triton("tile_gradient"), cpu_kernels.tile_gradient)
