"""Estimates how long a step takes, from the arithmetic and the communication of its slowest pipeline stage."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from isotron.configs.architecture import Stack
from isotron.configs.model import ModelConfig
from isotron.configs.vision import NevaArchitecture
from isotron.data.batching.budget import Budget
from isotron.engine.flops import tower_flops
from isotron.nn.blocks import lengths_by_stack, stack_flops
from isotron.nn.sublayer import FP32
from isotron.parallel.cluster import Cluster
from isotron.planning.machine import GIB, Capacity
from isotron.planning.workload import Estimator

_OPTIMIZER_TRAFFIC = 48
"""The bytes that are read and written for each parameter to measure, clip and apply its gradient."""
_LOSS_PER_DOUBLING = 0.03
"""The slowdown for each doubling of the ranks that split a layer, from smaller kernels and from waiting."""
_LEAST_EXPOSED = 0.1
"""The share of the gradients' exchange that no backward pass hides."""


@dataclass(frozen=True, kw_only=True)
class Rates:
    """Round figures for one rank. They are what kernels reach in practice, not the hardware's peak."""

    device: str
    matmul_flops: float
    """The rate over whole layers, which includes the time of their norms and activations."""
    attention_flops: float
    memory_bytes: float
    bytes_within_node: float
    bytes_between_nodes: float
    """The bandwidth of one rank's own network card."""
    seconds_per_layer: float
    """The host's time to run a layer forward and backward, however small the micro-batch."""

    @staticmethod
    def of(cluster: Cluster, capacity: Capacity) -> "Rates":
        """Guess the kind of device from its memory, which is all that is known about a remote device."""
        if cluster.accelerator == "cpu":
            return _TWO_CORES
        rates = _H100 if capacity.total_bytes >= _SMALLEST_WITH_NVLINK else _PCIE_CARD
        if cluster.dtype.itemsize < FP32:
            return rates
        return replace(rates, matmul_flops=_GPU_FP32_FLOPS, attention_flops=_GPU_FP32_FLOPS)


_H100 = Rates(
    device="H100s with NVLink and 400 Gb/s each",
    matmul_flops=5e14,
    attention_flops=3e14,
    memory_bytes=2.5e12,
    bytes_within_node=3e11,
    bytes_between_nodes=4e10,
    seconds_per_layer=1e-3,
)
_PCIE_CARD = Rates(
    device="GPUs on PCIe, without NVLink",
    matmul_flops=1.2e14,
    attention_flops=8e13,
    memory_bytes=8e11,
    bytes_within_node=2e10,
    bytes_between_nodes=1e10,
    seconds_per_layer=1e-3,
)
_SMALLEST_WITH_NVLINK = 39 * GIB  # An A100 of 40 GB.
_GPU_FP32_FLOPS = 4e13
_TWO_CORES = Rates(
    device="two CPU cores a rank",
    matmul_flops=1.5e11,
    attention_flops=8e10,
    memory_bytes=1e10,
    bytes_within_node=1e9,
    bytes_between_nodes=5e8,
    seconds_per_layer=5e-3,
)


@dataclass(frozen=True)
class _Cost:
    """The seconds that a pipeline stage takes for a micro-batch."""

    fixed: float
    per_token: float
    launches: float
    """The host's time to launch a GPU's kernels, which overlaps with the GPU's work."""

    def seconds(self, tokens: float) -> float:
        return max(self.fixed + self.per_token * tokens, self.launches)


@dataclass(frozen=True)
class TimeModel(Estimator):
    rates: Rates

    def step_seconds(self, config: ModelConfig, budget: Budget) -> float:
        """Estimate the mean time of a step. `config` is the spec's, at any layout."""
        schedule = self.workload.schedule(config, budget.tokens, self.cluster.data_ranks(config))
        tokens = schedule.tokens.sum(2).max(1)  # The slowest rank's, for each step.
        recomputed = [budget.layers_to_recompute(heaviest) for heaviest in schedule.heaviest_of_steps.tolist()]
        kinds = list(zip(recomputed, (schedule.counts > 1).tolist(), strict=True))
        costs = {kind: self._stage_costs(config, *kind) for kind in set(kinds)}
        seconds = []
        for kind, count, own_tokens in zip(kinds, schedule.counts.tolist(), tokens.tolist(), strict=True):
            by_stage = [cost.seconds(own_tokens / count) for cost in costs[kind]]
            slowest = max(by_stage)
            # The slowest stage works on every micro-batch, and waits while one passes through the other stages.
            bubble = (sum(by_stage) - slowest) / config.chunks_per_rank
            seconds.append(count * slowest + bubble + self._update_seconds(config, hidden_by=slowest))
        return float(np.mean(seconds))

    def saturating_tokens(self, config: ModelConfig) -> int:
        """Find the size from which a micro-batch's fixed cost is 2% of its time, and the host is well ahead."""
        costs = self._stage_costs(config, recomputed_layers=0, has_several_micro_batches=False)
        prefix = self.workload.prefix_tokens
        seconds = sum(max(50 * (cost.fixed + prefix * cost.per_token), 4 * cost.launches) for cost in costs)
        return int(seconds / sum(cost.per_token for cost in costs))

    def ends_in_layers(self, config: ModelConfig) -> tuple[float, float]:
        """Express the work before the first layer and after the last one as a number of layers."""
        (stack,) = self.spec.architecture.stacks().values()
        layer = self._layer_seconds(config, stack, recomputed_share=0, forward_passes=1)
        return self._tower_seconds() / layer, self._output_seconds(config) / layer

    def _stage_costs(self, config: ModelConfig, recomputed_layers: int, has_several_micro_batches: bool) -> list[_Cost]:
        architecture = self.spec.architecture
        stages = config.pipeline_model_parallel_size
        needs_counts = architecture.has_experts and config.balancing_coeff > 0 and not config.balances_each_sample
        forward_passes = 1 + self.spec.objective.needs_reference
        if self.trains:
            forward_passes += self.spec.task.extra_forward_passes + (needs_counts and has_several_micro_batches)

        layers = np.zeros(stages)
        per_token = np.zeros(stages)
        for number, stack in enumerate(architecture.stacks().values()):
            if architecture.has_a_stack_per_stage:
                counts = {number % stages: stack.num_layers}
            else:
                counts = dict(enumerate(config.stage_layers(stack.num_layers)))
            for stage, count in counts.items():
                share = _recomputed_share(config, recomputed_layers, count) if self.trains else 0
                layers[stage] += count
                per_token[stage] += count * self._layer_seconds(config, stack, share, forward_passes)
        per_token[0] += self._tower_seconds()
        per_token[-1] += self._output_seconds(config)
        if stages > 1:  # Each chunk sends its hidden states on, and their gradient back.
            size = 2 * config.chunks_per_rank * self._hidden_bytes / self._ranks_per_layer(config)
            per_token += size / self._link_rate(span=self.cluster.world_size, members_per_node=1)

        costs = []
        for stage in range(stages):
            held = self.weights.share(config, stage)
            # A micro-batch reads each weight in each pass, and adds to each gradient in fp32.
            traffic = (forward_passes + self.trains) * held.total * self._itemsize
            traffic += 2 * FP32 * held.trained * self.trains
            fixed = traffic / self.rates.memory_bytes
            host = float(layers[stage]) * self.rates.seconds_per_layer
            if not self._on_cpu:  # Its matmuls hide about half of that traffic.
                costs.append(_Cost(fixed / 2, float(per_token[stage]), launches=host))
            else:
                costs.append(_Cost(fixed + host, float(per_token[stage]), launches=0))
        return costs

    def _layer_seconds(self, config: ModelConfig, stack: Stack, recomputed_share: float, forward_passes: int) -> float:
        """Estimate one layer's time on one rank, for each token of a micro-batch."""
        forward = forward_passes + recomputed_share
        is_selective = self.trains and config.activations_checkpoint_granularity == "selective"
        matmul_flops, attention_flops = self._forward_flops[id(stack)]
        seconds = matmul_flops * (forward + self._backward_matmuls) / self.rates.matmul_flops
        seconds += attention_flops * (forward + is_selective + 2 * self.trains) / self.rates.attention_flops
        ranks = self._ranks_per_layer(config)
        seconds *= (1 + _LOSS_PER_DOUBLING * math.log2(ranks)) / ranks

        tensor = config.tensor_model_parallel_size
        context = config.context_parallel_size
        expert = config.expert_model_parallel_size
        # Attention and the MLP each sum their output over the tensor ranks, which moves it twice.
        exchanges = self._exchange_seconds(4 * self._hidden_bytes / context, tensor, stride=1)
        keys_and_values = 2 * stack.num_query_groups * stack.kv_channels * self._itemsize
        exchanges += self._exchange_seconds(keys_and_values / tensor, context, stride=tensor)
        if expert > 1:  # A token goes to each of its experts and returns. No ring shares the network cards for that.
            routed = 2 * self._hidden_bytes * self.spec.architecture.moe_router_topk / context
            exchanges += routed * (expert - 1) / expert / self._link_rate(tensor * expert, members_per_node=1)
        return seconds + exchanges * (forward + self.trains)

    def _output_seconds(self, config: ModelConfig) -> float:
        architecture = self.spec.architecture
        if not architecture.predicts_tokens:
            return 0
        flops = 2 * self._hidden_size * architecture.vocab_size * self.workload.all_samples.targets / self._tokens
        # The backward pass computes most tiles of logits again.
        passes = 1 + self.spec.objective.needs_reference + self.trains + self._backward_matmuls
        return flops * passes / self._ranks_per_layer(config) / self.rates.matmul_flops

    def _tower_seconds(self) -> float:
        architecture = self.spec.architecture
        if not isinstance(architecture, NevaArchitecture):
            return 0
        passes = 3 if self.trains and self.weights.trains("vision_tower.") else 1
        images = self.workload.all_samples.images / self._tokens
        return passes * images * tower_flops(architecture.vision) / self.rates.matmul_flops

    def _update_seconds(self, config: ModelConfig, hidden_by: float) -> float:
        """Estimate the exchange of gradients and weights that a micro-batch's time does not hide, and the update."""
        if not self.trains:
            return 0
        replicas = self.cluster.replicas(config)
        is_sharded = config.optim.on_replicas(replicas).is_distributed
        stride = config.tensor_model_parallel_size
        expert = config.expert_model_parallel_size
        stages = (0, config.pipeline_model_parallel_size - 1)
        held = max((self.weights.share(config, stage) for stage in stages), key=lambda share: share.trained)
        dense = held.trained - held.trained_experts
        # A sharded optimizer gathers the weights in their own precision, where a replicated one gathers fp32 sums.
        size = FP32 + (self._itemsize if is_sharded else FP32)
        exchange = self._exchange_seconds(size * dense, replicas, stride)
        exchange += self._exchange_seconds(size * held.trained_experts, replicas // expert, stride * expert)
        if not self._on_cpu:
            exchange = max(exchange - hidden_by, _LEAST_EXPOSED * exchange)
        owned = (dense + expert * held.trained_experts) / replicas if is_sharded else held.trained
        return exchange + (_OPTIMIZER_TRAFFIC * owned + FP32 * held.trained) / self.rates.memory_bytes

    def _exchange_seconds(self, size: float, ranks: int, stride: int) -> float:
        """Estimate a ring that gathers or scatters `size` bytes among ranks that are `stride` apart."""
        members_per_node = max(self.cluster.ranks_per_node // stride, 1)
        return size * (ranks - 1) / ranks / self._link_rate(ranks * stride, members_per_node)

    def _link_rate(self, span: int, members_per_node: int) -> float:
        """Return a ring's bandwidth. One that leaves a node uses the network cards of all its members there."""
        rates = self.rates
        if span <= self.cluster.ranks_per_node:
            return rates.bytes_within_node
        return min(rates.bytes_between_nodes * members_per_node, rates.bytes_within_node)

    @cached_property
    def _forward_flops(self) -> dict[int, list[float]]:
        """The `Flops` of an average layer for each token of the workload, by the `id` of its stack."""
        stacks = lengths_by_stack(self.spec.architecture, self.workload.all_samples.lengths)
        return {
            id(stack): [flops / stack.num_layers / self._tokens for flops in stack_flops(stack, lengths)]
            for stack, lengths in stacks
        }

    @property
    def _backward_matmuls(self) -> int:
        """The backward matmuls for each matrix. A frozen one needs its input's gradient, but none of its own."""
        return (1 + self.weights.trains("embedding.")) if self.trains else 0

    @property
    def _tokens(self) -> int:
        return self.workload.all_samples.tokens

    @property
    def _hidden_bytes(self) -> int:
        return self._hidden_size * self._itemsize

    @staticmethod
    def _ranks_per_layer(config: ModelConfig) -> int:
        return config.tensor_model_parallel_size * config.context_parallel_size


def duration(seconds: float) -> str:
    """Write a time to two or three digits, in the largest unit that suits it."""
    units = (("days", 86400), ("h", 3600), ("min", 60))
    name, size = next(((name, size) for name, size in units if seconds >= 2 * size), ("s", 1))
    count = seconds / size
    return f"{count:,.{(count < 100) + (count < 10)}f} {name}"


def _recomputed_share(config: ModelConfig, chosen_layers: int, stage_layers: int) -> float:
    if config.activations_checkpoint_granularity == "full":
        is_block = config.activations_checkpoint_method == "block"
        chosen_layers = (config.activations_checkpoint_num_layers or 1) if is_block else stage_layers
    return min(chosen_layers * config.chunks_per_rank / stage_layers, 1)
