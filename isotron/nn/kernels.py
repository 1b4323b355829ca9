"""The operations that have a fused CUDA kernel, each paired with plain code, and the settings that they run under.

A kernel runs only on a device and in a precision for which `kernel_checks` has compared it with the plain code.
The host program's settings and random streams are restored after each call of a network.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from isotron.nn import cpu_kernels
from isotron.nn.attention.fused import flash_attention
from isotron.nn.attention.plain import attention_with_matmuls, plain_attention
from isotron.parallel import mcore
from isotron.parallel.groups import Groups
from isotron.parallel.patches import megatron_on, rebound, with_kernels
from isotron.seeding import derive_seed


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
        return cpu_kernels.grouped_matmul(inputs, weights, runs)
    return torch.nn.functional.grouped_mm(inputs, weights.mT, offs=runs.ends)


attention = Kernel("attention", flash_attention, plain_attention)
attention_over_cache = Kernel("attention in generation", partial(flash_attention, cached=True), plain_attention)
tiled_attention = Kernel("tiled attention", _in_triton("tiled_attention", "attention.tiled"), attention_with_matmuls)
rms_norm = Kernel("RMSNorm", _rms_norm, cpu_kernels.rms_norm)
rotate = Kernel("RoPE", _in_triton("rotate"), cpu_kernels.rotate)
swiglu = Kernel("SwiGLU", _in_triton("swiglu"), cpu_kernels.swiglu)
dropout = Kernel("dropout", _in_triton("dropout"), cpu_kernels.dropout)
add_matmul = Kernel("gradient accumulation", _add_matmul, cpu_kernels.add_matmul)
grouped_matmul = Kernel("grouped matmul", _grouped_matmul, cpu_kernels.grouped_matmul)
sum_rows = Kernel("expert dispatch", _in_triton("sum_rows"), cpu_kernels.sum_rows)
tile_statistics = Kernel("cross-entropy", _in_triton("tile_statistics"), cpu_kernels.tile_statistics)
tile_gradient = Kernel("cross-entropy's gradient", _in_triton("tile_gradient"), cpu_kernels.tile_gradient)


_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All backends but cuDNN's, which builds a plan for each new shape. Uneven samples make most shapes new."""


@contextmanager
def kernels_on(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Set up megatron-core and torch to run a network on `device`, with our kernels."""
    linear = cpu_kernels.linear if device.type == "cpu" else None
    ours = with_kernels(swiglu, rotate, add_matmul, cpu_kernels.embedding, linear)
    with megatron_on(device), ours, ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))  # Triton launches on the current device.
            stack.enter_context(sdpa_kernel(_ATTENTION_BACKENDS))
            stack.enter_context(without_tf32())  # In half precision too, for the routers and the losses.
            if dtype == torch.float32:  # cuDNN would round a vision tower's convolution to TF32.
                stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                torch.backends.cudnn.enabled = False
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Have cuBLAS multiply fp32 matrices in fp32.

    NVIDIA's containers set TORCH_ALLOW_TF32_CUBLAS_OVERRIDE, which despite its name only chooses torch's initial
    setting. torch has an older switch and a newer one, and raises if they disagree, so both are set.
    """
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.mkldnn.matmul]
    precisions = [switch.fp32_precision for switch in switches]
    if precisions[0] != "tf32":
        yield
        return
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:  # The host program has set only the newer one.
        older = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = "none"  # It then follows `torch.backends.fp32_precision` again, if it did.
            if switch.fp32_precision != precision:
                switch.fp32_precision = precision


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    """Restore the caller's random state when the block ends."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextmanager
def kernel_rng(seed: int, groups: Groups, device: torch.device) -> Iterator[None]:
    """Seed the streams that flash attention's dropout uses and megatron-core forks. Checkpoints need not store them."""
    # Tensor ranks share the default stream, for activations that they all hold, and differ in the tracked one.
    shared_seed = derive_seed(seed, groups.pipeline.rank(), groups.replicas.rank())
    tracker = mcore.tensor_parallel.get_cuda_rng_tracker()
    with forked_rng(device), rebound(tracker, **vars(tracker)):  # The host program gets its tracker back.
        tracker.reset()
        tracker.add("model-parallel-rng", derive_seed(shared_seed, groups.tensor.rank()))
        (torch.cuda if device.type == "cuda" else torch.default_generator).manual_seed(shared_seed)
        yield
