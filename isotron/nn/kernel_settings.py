"""The settings and random streams of torch and megatron-core while a network runs. Both are restored afterwards."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from isotron.nn import cpu_kernels, kernels
from isotron.parallel import mcore
from isotron.parallel.groups import Groups
from isotron.parallel.patches import megatron_on, rebound, with_kernels
from isotron.seeding import derive_seed

_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All backends but cuDNN's, which builds a plan for each new shape. Uneven samples make most shapes new."""


@contextmanager
def kernels_on(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Set up megatron-core and torch to run a network on `device`, with our kernels."""
    linear = cpu_kernels.linear if device.type == "cpu" else None
    ours = with_kernels(kernels.swiglu, kernels.rotate, kernels.add_product, cpu_kernels.embedding, linear)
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


def borrowed_rng(device: torch.device) -> AbstractContextManager[None]:
    """Restore the caller's random state when the block ends."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextmanager
def kernel_rng(seed: int, groups: Groups, device: torch.device) -> Iterator[None]:
    """Seed the streams that flash attention's dropout uses and megatron-core forks. Checkpoints need not store them."""
    # Tensor ranks share the default stream, for activations that they all hold, and differ in the tracked one.
    shared_seed = derive_seed(seed, groups.pipeline.rank(), groups.replicas.rank())
    tracker = mcore.tensor_parallel.get_cuda_rng_tracker()
    with borrowed_rng(device), rebound(tracker, **vars(tracker)):  # The host program gets its tracker back.
        tracker.reset()
        tracker.add("model-parallel-rng", derive_seed(shared_seed, groups.tensor.rank()))
        (torch.cuda if device.type == "cuda" else torch.default_generator).manual_seed(shared_seed)
        yield
