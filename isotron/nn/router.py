"""Chooses each token's experts. It looks at no other token, so no split changes a choice."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from isotron.configs.architecture import GPTArchitecture
from isotron.nn.current import Current
from isotron.parallel.groups import with_summed_gradient


class Routing(Protocol):
    """A training step's record of how one micro-batch is routed."""

    choices: dict[int, Tensor]
    """The chosen experts, by layer. A later pass reuses them, because rounding could otherwise flip a close call."""

    @property
    def is_first_pass(self) -> bool: ...

    def loss(self, layer: int, logits: Tensor, probs: Tensor, is_chosen: Tensor) -> Tensor | None:
        """Return the micro-batch's share of the layer's weighted losses, if it has one."""


class Router(nn.Module):
    routing: Current[Routing | None]

    def __init__(self, architecture: GPTArchitecture, tensor_group: ProcessGroup) -> None:
        super().__init__()
        assert architecture.num_moe_experts is not None
        self.weight = nn.Parameter(torch.empty(architecture.num_moe_experts, architecture.hidden_size))
        self._architecture = architecture
        self._group = tensor_group

    def set_layer_number(self, number: int) -> None:
        self._layer = number - 1
        self._is_last = not any(layer.has_experts for layer in self._architecture.layers[number:])

    @property
    def is_last_to_count(self) -> bool:
        """True in a first pass, if no later layer has a router. Nothing after this one needs to run then."""
        routing = self.routing.value
        return self._is_last and routing is not None and routing.is_first_pass

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's experts and their weights, both `[tokens, top-k]`. Routing is always in fp32."""
        weight = with_summed_gradient(self.weight.float(), self._group)
        logits = nn.functional.linear(hidden.flatten(0, -2).float(), weight)
        probs = logits.softmax(1)
        routing = self.routing.value
        choices = self._choices(logits, routing)
        is_chosen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, choices, True)
        weights = probs.gather(1, choices)
        if not self._architecture.moe_router_pre_softmax:
            weights = weights / weights.sum(1, keepdim=True)
        loss = None if routing is None else routing.loss(self._layer, logits, probs, is_chosen)
        if loss is not None and loss.requires_grad:
            # Each tensor rank has all of this loss, and their gradients are added up.
            weights = _WithLoss.apply(weights, loss / self._group.size())
        return choices, weights

    def _choices(self, logits: Tensor, routing: Routing | None) -> Tensor:
        if routing is not None and self._layer in routing.choices:
            return routing.choices[self._layer].long()
        choices = logits.detach().topk(self._architecture.moe_router_topk, sorted=False).indices
        if routing is not None:
            routing.choices[self._layer] = choices.to(torch.uint8 if logits.shape[1] <= 256 else torch.int32)
        return choices


def connect_routers(chunks: nn.ModuleList) -> Current[Routing | None]:
    """Give all routers one holder of the current routing, and return it. Its value is None outside a training step."""
    routers = [module for module in chunks.modules() if isinstance(module, Router)]
    current: Current[Routing | None] = Current(None, chunks if routers else nn.ModuleList())
    for router in routers:
        router.routing = current
    return current


class _WithLoss(torch.autograd.Function):
    """Runs backward from `loss` too, once a gradient reaches `carrier`. So the loss never has to leave its stage."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor) -> Tensor:
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        return grads[0], grads[0].new_ones(())
