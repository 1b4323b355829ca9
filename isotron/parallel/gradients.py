"""For a tensor that several ranks hold alike, and of whose gradient each computes a part."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from isotron.parallel.groups import all_reduce


def with_summed_gradient(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Unlike megatron-core's, it takes a gradient of any strides, and leaves it unchanged for its other readers."""
    return tensor if group.size() == 1 else _SummedGradient.apply(tensor, group)


class _SummedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return all_reduce(grads[0].clone(memory_format=torch.contiguous_format), ctx.group), None
