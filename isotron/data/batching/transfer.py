"""Moves tensors between the host and the device with as little synchronization as possible."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor without blocking. It is pinned first, because CUDA may block on a copy from pageable memory."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def read_together(*vectors: Tensor) -> list[list[float]]:
    """Copy several vectors to the host as lists, with a single synchronization."""
    on_host = torch.cat([vector.double() for vector in vectors]).cpu()
    return [part.tolist() for part in on_host.split([len(vector) for vector in vectors])]
