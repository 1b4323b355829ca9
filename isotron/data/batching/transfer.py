"""Moves tensors between the host and the device with as few waits as possible."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting. CUDA may hold the host up for a copy from memory that is not pinned."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def read_together(*vectors: Tensor) -> list[list[float]]:
    """Each vector's numbers, for the price of one wait."""
    on_host = torch.cat([vector.double() for vector in vectors]).cpu()
    return [part.tolist() for part in on_host.split([len(vector) for vector in vectors])]
