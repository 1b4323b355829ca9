"""The dense MLP, and the mixture of experts that can take its place.

No token is ever dropped, and the router looks at one token at a time, so no split changes a choice.
"""

from copy import copy
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from isotron.configs.architecture import GPTArchitecture, LayerSettings, Stack
from isotron.nn import kernels
from isotron.nn.cpu_kernels import Runs
from isotron.nn.current import Current
from isotron.nn.dispatch import through_experts
from isotron.nn.dropout import Dropout
from isotron.nn.initial_weights import new_weight, normal, residual_normal, set_initializer
from isotron.nn.layers import Stage, linear_classes
from isotron.nn.sublayer import FP32, Flops, Footprint, Lengths, Sizes, Sublayer
from isotron.parallel import mcore
from isotron.parallel.groups import Groups, with_summed_gradient
from isotron.parallel.shards import Sharding, set_sharding, sharding_of


class MLP(mcore.MLP, Sublayer):
    can_skip_positions = True
    linear_fc2: Any

    def __init__(self, config: Any, stack: Stack, stage: Stage, **_: Any) -> None:
        config = copy(config)
        config.add_bias_linear = stack.has_mlp_bias
        super().__init__(
            config, _mlp_parts(stage), ffn_hidden_size=config.ffn_hidden_size, tp_group=stage.groups.tensor
        )
        _declare_mlp_weights(self)
        if getattr(stack, "drops_inside_mlp", False):
            self.dropout = Dropout(config.hidden_dropout)
            self._tensor_rank = stage.groups.tensor.rank()
            self.linear_fc2.register_forward_pre_hook(self._drop_activations)

    def _drop_activations(self, linear: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (activations,) = inputs
        return self.dropout(activations, first_channel=self._tensor_rank * activations.shape[-1])

    @classmethod
    def footprint(cls, sizes: Sizes) -> Footprint:
        inner = _mlp_footprint(sizes, "mlp", sizes.stack.ffn_hidden_size)
        return Footprint(sizes.first_linear("mlp.linear_fc1") + inner.saved, inner.working)

    @classmethod
    def flops(cls, stack: Stack, layer: LayerSettings, lengths: Lengths) -> Flops:
        return Flops(_mlp_flops(stack, stack.ffn_hidden_size) * lengths.tokens)


def _mlp_parts(stage: Stage) -> Any:
    column, row = linear_classes(stage)
    return mcore.MLPSubmodules(linear_fc1=column, linear_fc2=row)


def _declare_mlp_weights(mlp: Any) -> None:
    """State the sharding and the initial weights of an MLP that megatron-core has built."""
    for parameter in mlp.linear_fc1.parameters():
        set_sharding(parameter, Sharding(dim=0, parts=2 if mlp.config.gated_linear_unit else 1))
    set_initializer(mlp.linear_fc2.weight, residual_normal)


def _mlp_footprint(sizes: Sizes, name: str, width: int) -> Footprint:
    """Estimate an MLP's memory from the output of its first linear layer on."""
    stack = sizes.stack
    inner = sizes.sharded(width)
    first_output = 2 * inner if stack.is_gated else inner
    saved = sizes.linear(f"{name}.linear_fc2", inner)
    if stack.activation != "relu" or sizes.is_frozen:  # ReLU saves its output, which the next layer saves anyway.
        saved += first_output
    if stack.is_gated and stack.activation != "swiglu":  # Only SwiGLU has a fused kernel.
        saved += 2 * inner
    return Footprint(saved, first_output + inner * (2 if sizes.on_cpu and stack.is_gated else 1))


def _mlp_flops(stack: Stack, width: int) -> int:
    """Count an MLP's forward FLOPs for one token."""
    return 2 * (3 if stack.is_gated else 2) * stack.hidden_size * width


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


class ExpertLayer(Sublayer):
    """A mixture of experts. Tensor ranks each have a shard of every expert, and see all tokens."""

    can_skip_positions = False  # The router's losses count every token.

    def __init__(self, config: Any, stack: GPTArchitecture, stage: Stage, **_: Any) -> None:
        super().__init__()
        groups = self._groups = stage.groups
        self._num_experts, width, shared_width = _expert_sizes(stack)
        self.config = copy(config)
        self.config.moe_ffn_hidden_size = width
        self.config.add_bias_linear = False
        self.router = Router(stack, groups.tensor)
        self.experts = Experts(self._num_experts // groups.expert.size(), self.config, groups)
        self.shared_experts = None
        if shared_width:
            shared = copy(self.config)
            shared.moe_shared_expert_intermediate_size = shared_width
            gate = stack.moe_shared_expert_gate
            self.shared_experts = mcore.SharedExpertMLP(shared, _mlp_parts(stage), gate, groups.for_megatron())
            _declare_mlp_weights(self.shared_experts)

    def set_layer_number(self, number: int) -> None:
        """Receive the layer's number from megatron-core."""
        self.router.set_layer_number(number)

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        ranks = mcore.tensor_parallel
        group = self._groups.tensor
        splits_sequence = self.config.sequence_parallel
        if splits_sequence:
            whole = ranks.gather_from_sequence_parallel_region(hidden, group=group)
        else:
            whole = with_summed_gradient(hidden, group)
        choices, weights = self.router(whole)
        if self.router.is_last_to_count:
            return hidden, None
        tokens = whole.flatten(0, -2)
        output = through_experts(tokens, choices, weights, self.experts, self._num_experts, self._groups.expert)
        output = output.view(whole.shape)
        if splits_sequence:
            output = ranks.reduce_scatter_to_sequence_parallel_region(output, group=group)
        elif group.size() > 1:
            output = ranks.reduce_from_tensor_model_parallel_region(output.clone(), group)
        return (output if self.shared_experts is None else output + self.shared_experts(hidden)), None

    @classmethod
    def footprint(cls, sizes: Sizes) -> Footprint:
        """Estimate the memory of a rank that receives as many tokens as it sends."""
        stack = sizes.stack
        assert isinstance(stack, GPTArchitecture)
        num_experts, width, shared_width = _expert_sizes(stack)
        hidden = sizes.tensor(stack.hidden_size)
        router = (3 * sizes.tensor(num_experts) + (0 if sizes.is_frozen else hidden)) * FP32 / sizes.itemsize
        expert = _mlp_footprint(sizes, "mlp.experts", width)
        # The router's weights multiply the activations, so those are saved once more.
        saved = sizes.linear("mlp.experts.linear_fc1", hidden) + expert.saved + sizes.sharded(width)
        topk = stack.moe_router_topk
        parts = [Footprint(router + topk * saved, topk * (expert.working + 2 * hidden))]
        if shared_width:
            is_routers_input = sizes.itemsize == FP32 and not sizes.is_frozen and not sizes.settings.sequence_parallel
            inputs = 0 if is_routers_input else sizes.first_linear("mlp.shared_experts.linear_fc1")
            parts.append(Footprint(inputs + stack.moe_shared_expert_gate * sizes.hidden))
            parts.append(_mlp_footprint(sizes, "mlp.shared_experts", shared_width))
        return Footprint.in_sequence(parts)

    @classmethod
    def flops(cls, stack: Stack, layer: LayerSettings, lengths: Lengths) -> Flops:
        assert isinstance(stack, GPTArchitecture)
        num_experts, width, shared_width = _expert_sizes(stack)
        router = 2 * stack.hidden_size * num_experts
        return Flops((router + _mlp_flops(stack, stack.moe_router_topk * width + shared_width)) * lengths.tokens)


def _expert_sizes(stack: GPTArchitecture) -> tuple[int, int, int]:
    """Return the number of routed experts, their width, and the shared expert's width or 0."""
    return stack.num_moe_experts or 0, stack.moe_ffn_hidden_size or 0, stack.moe_shared_expert_intermediate_size or 0


class Experts(nn.Module):
    """This rank's experts. They take tokens that are sorted by expert."""

    def __init__(self, count: int, config: Any, groups: Groups) -> None:
        super().__init__()
        self.config = config
        width = config.moe_ffn_hidden_size // groups.tensor.size()
        parts = 2 if config.gated_linear_unit else 1
        hidden, dtype = config.hidden_size, config.params_dtype
        first = new_weight((count, parts * width, hidden), normal, Sharding(1, parts, groups.expert), dtype)
        second = new_weight((count, hidden, width), residual_normal, Sharding(2, experts=groups.expert), dtype)
        self.linear_fc1 = GroupedLinear(first, groups.tensor)
        self.linear_fc2 = GroupedLinear(second, groups.tensor)

    def forward(self, hidden: Tensor, weights: Tensor, runs: Runs) -> Tensor:
        inner = self._activated(self.linear_fc1(hidden, runs))
        return self.linear_fc2(inner * weights[:, None].to(inner.dtype), runs)

    def _activated(self, inner: Tensor) -> Tensor:
        config = self.config
        if config.bias_activation_fusion and len(inner):
            return kernels.swiglu(inner)
        if not config.gated_linear_unit:
            return config.activation_func(inner)
        gate, value = inner.chunk(2, -1)
        return config.activation_func(gate) * value


class GroupedLinear(nn.Module):
    """A matrix for each expert, `[experts, outputs, inputs]`, and perhaps an adapter for each."""

    def __init__(self, weight: nn.Parameter, tensor_group: ProcessGroup) -> None:
        super().__init__()
        self.weight = weight
        self._group = tensor_group
        self._adapter_scale: float | None = None

    def use_adapter(self, a: nn.Parameter, b: nn.Parameter, scale: float) -> None:
        self.lora_a, self.lora_b, self._adapter_scale = a, b, scale

    def forward(self, inputs: Tensor, runs: Runs) -> Tensor:
        outputs = kernels.grouped_matmul(inputs, self.weight, runs)
        if self._adapter_scale is None:
            return outputs
        narrow = kernels.grouped_matmul(inputs, self._adapter("lora_a"), runs) * self._adapter_scale
        return outputs + kernels.grouped_matmul(narrow, self._adapter("lora_b"), runs)

    def _adapter(self, name: str) -> Tensor:
        matrix = getattr(self, name)
        return with_summed_gradient(matrix, self._group) if sharding_of(self, name).dim is None else matrix
