"""State that follows the micro-batch that a network is running, in the forward or the backward pass."""

from functools import partial
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from isotron.parallel import mcore

T = TypeVar("T")


class Current(Generic[T]):
    """A value that returns to what it was in a micro-batch's forward pass when that pass's gradient reaches a stack.

    Recompute needs this, because it runs a layer again after a pipeline has moved on to other micro-batches.
    """

    def __init__(self, value: T, chunks: nn.ModuleList) -> None:
        self.value = value
        for stack in chunks.modules():
            if isinstance(stack, mcore.TransformerBlock):
                stack.register_forward_hook(self._return_in_backward)

    def _return_in_backward(self, stack: nn.Module, inputs: Any, hidden: Tensor) -> None:
        if hidden.requires_grad:
            hidden.register_hook(partial(self._return_to, self.value))

    def _return_to(self, value: T, grad: Tensor) -> None:
        self.value = value
