"""The settings of torch's libraries while a network runs. The host program gets its own back afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from isotron.engine.compat.adapter import megatron_on

_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which builds a plan for each new shape. Uneven samples make most shapes new."""


@contextmanager
def kernels_on(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    with megatron_on(device), ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))  # Triton launches on the current device.
            stack.enter_context(sdpa_kernel(_ATTENTION_BACKENDS))
            if dtype == torch.float32:  # cuDNN would round a vision tower's convolution to TF32.
                stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                torch.backends.cudnn.enabled = False
        yield
