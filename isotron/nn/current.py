"""What belongs to the micro-batch that a network now runs, going forward or back."""

from functools import partial
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from isotron.parallel import mcore

T = TypeVar("T")


class Current(Generic[T]):
    """Recompute runs a layer again after a pipeline has gone on to other micro-batches.

    So when a micro-batch's gradient reaches a stack, `value` returns to what it was in that forward pass.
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
