"""A mixture of experts. No token is ever dropped."""

from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from isotron.configs.architecture import GPTArchitecture
from isotron.configs.peft import LoraConfig
from isotron.nn import kernels
from isotron.nn.cpu_kernels import Runs
from isotron.nn.dispatch import through_experts
from isotron.nn.layers import Stage, mlp_parts
from isotron.nn.router import Router
from isotron.parallel import mcore
from isotron.parallel.gradients import with_summed_gradient
from isotron.parallel.groups import Groups


class ExpertLayer(nn.Module):
    """Takes the place of a layer's MLP. Tensor ranks each have a slice of every expert, and see all tokens."""

    def __init__(self, config: Any, architecture: GPTArchitecture, stage: Stage, **_: Any) -> None:
        super().__init__()
        assert architecture.num_moe_experts is not None
        groups = self._groups = stage.groups
        self._num_experts = architecture.num_moe_experts
        self.config = copy(config)
        self.config.moe_ffn_hidden_size = architecture.moe_ffn_hidden_size
        self.config.add_bias_linear = False
        self.router = Router(architecture, groups.tensor)
        self.experts = Experts(self._num_experts // groups.expert.size(), self.config, groups)
        self.shared_experts = None
        if architecture.moe_shared_expert_intermediate_size:
            shared = copy(self.config)
            shared.moe_shared_expert_intermediate_size = architecture.moe_shared_expert_intermediate_size
            gate = architecture.moe_shared_expert_gate
            self.shared_experts = mcore.SharedExpertMLP(shared, mlp_parts(stage), gate, groups.for_megatron())

    def set_layer_number(self, number: int) -> None:
        """Take the layer's number, which megatron-core's layer gives its MLP."""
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


class Experts(nn.Module):
    """This rank's experts, for tokens that are sorted by expert."""

    def __init__(self, count: int, config: Any, groups: Groups) -> None:
        super().__init__()
        self.config = config
        width = config.moe_ffn_hidden_size // groups.tensor.size()
        parts = 2 if config.gated_linear_unit else 1
        self.linear_fc1 = GroupedLinear(config, (count, parts * width, config.hidden_size), groups, splits_outputs=True)
        self.linear_fc2 = GroupedLinear(config, (count, config.hidden_size, width), groups, splits_outputs=False)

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

    def __init__(self, config: Any, shape: tuple[int, int, int], groups: Groups, splits_outputs: bool) -> None:
        super().__init__()
        self.config = config
        self.groups = groups
        self.splits_outputs = splits_outputs
        self.weight = self._parameter(*shape)
        self._adapter_scale: float | None = None

    def add_adapters(self, config: LoraConfig) -> None:
        experts, outputs, inputs = self.weight.shape
        self.lora_a = self._parameter(experts, config.adapter_dim, inputs)
        self.lora_b = self._parameter(experts, outputs, config.adapter_dim)
        self._adapter_scale = config.scale

    def split_dimension(self, name: str) -> int | None:
        """Of that parameter, over the tensor ranks."""
        if self.splits_outputs:
            return None if name == "lora_a" else 1
        return None if name == "lora_b" else 2

    def forward(self, inputs: Tensor, runs: Runs) -> Tensor:
        outputs = kernels.grouped_product(inputs, self.weight, runs)
        if self._adapter_scale is None:
            return outputs
        narrow = kernels.grouped_product(inputs, self._adapter("lora_a"), runs) * self._adapter_scale
        return outputs + kernels.grouped_product(narrow, self._adapter("lora_b"), runs)

    def _adapter(self, name: str) -> Tensor:
        matrix = getattr(self, name)
        return with_summed_gradient(matrix, self.groups.tensor) if self.split_dimension(name) is None else matrix

    def _parameter(self, *shape: int) -> nn.Parameter:
        parameter = nn.Parameter(torch.empty(shape, dtype=self.config.params_dtype))
        # False tells DDP and the optimizer that only the expert's own replicas hold it.
        vars(parameter)["allreduce"] = self.groups.expert.size() == 1
        return parameter
