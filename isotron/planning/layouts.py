"""The layouts that `isotron train` would accept for a job, and their order of speed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from isotron.configs.model import Layout, ModelConfig, OptimizerConfig
from isotron.planning.memory import MemoryModel, Peak

_KEYS = (
    "tensor_model_parallel_size",
    "sequence_parallel",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "micro_batch_size",
    "micro_batch_tokens",
    "activations_checkpoint_granularity",
    "activations_checkpoint_method",
    "activations_checkpoint_num_layers",
)


@dataclass(frozen=True)
class Rates:
    """Round figures for a kind of device. They only put layouts in order."""

    flops: float
    bytes_within_node: float
    bytes_between_nodes: float
    seconds_per_layer: float
    """What a micro-batch costs however small it is."""


_RATES = {"cuda": Rates(4e14, 2e11, 2.5e10, 1e-3), "cpu": Rates(5e10, 1e9, 5e8, 5e-3)}


@dataclass(frozen=True)
class Choice:
    config: ModelConfig
    overrides: list[str]
    peak: Peak


def choice_of(config: ModelConfig, model: MemoryModel) -> Choice:
    return Choice(config, _overrides(config, model.spec.config), model.peak(config))


def layouts_that_fit(model: MemoryModel, usable_bytes: int) -> list[Choice]:
    """For each way to split the model over the ranks, the fastest settings that fit. The fastest comes first."""
    found = []
    for split in _splits(model):
        for config in sorted(_settings(split, model), key=lambda each: _step_seconds(each, model)):
            choice = choice_of(config, model)
            if choice.peak.bytes <= usable_bytes:
                found.append(choice)
                break
    return sorted(found, key=lambda choice: _step_seconds(choice.config, model))


def _splits(model: MemoryModel) -> Iterator[ModelConfig]:
    """Tensor ranks talk the most, so they stay within a node."""
    cluster = model.cluster
    own = model.spec.config
    unsplit = replace(own, **{key: getattr(Layout, key) for key in _KEYS if key != "micro_batch_size"})
    sizes = _divisors(cluster.world_size)
    expert_sizes = sizes if model.spec.architecture.has_experts else [1]
    for tensor, pipeline, context, expert in product(_divisors(cluster.ranks_per_node), sizes, sizes, expert_sizes):
        config = replace(
            unsplit,
            tensor_model_parallel_size=tensor,
            sequence_parallel=tensor > 1,
            pipeline_model_parallel_size=pipeline,
            context_parallel_size=context,
            expert_model_parallel_size=expert,
        )
        if not cluster.fit_problem(config) and not any(config.fit_problems(model.spec.architecture)):
            yield config


def _settings(split: ModelConfig, model: MemoryModel) -> Iterator[ModelConfig]:
    data_ranks = model.cluster.world_size // split.ranks_per_replica
    share = -(-split.global_batch_size // data_ranks)
    sizes = sorted({min(2**power, share) for power in range(share.bit_length() + 1)})
    if split.loss.reduction == "micro_batch_mean":  # There, the size is part of the loss.
        sizes = [split.micro_batch_size]
    optimizers = [split.optim]
    if data_ranks * split.context_parallel_size > 1 and not split.optim.is_distributed:
        optimizers.append(replace(split.optim, name="distributed_fused_adam"))
    for size, optimizer in product(sizes, optimizers):
        config = replace(split, micro_batch_size=size, optim=optimizer)
        yield config
        yield replace(config, activations_checkpoint_granularity="full")


def _step_seconds(config: ModelConfig, model: MemoryModel) -> float:
    cluster = model.cluster
    rates = _RATES[cluster.accelerator]
    tensor = config.tensor_model_parallel_size
    stages = config.pipeline_model_parallel_size
    context = config.context_parallel_size
    expert = config.expert_model_parallel_size
    data = cluster.world_size // config.ranks_per_replica
    architecture = model.spec.architecture
    weights = model.weights

    def exchange_seconds(size: float, ranks: int, span: int) -> float:
        rate = rates.bytes_within_node if span <= cluster.ranks_per_node else rates.bytes_between_nodes
        return 2 * size * (ranks - 1) / ranks / rate

    samples = -(-config.global_batch_size // data)
    count = -(-samples // config.micro_batch_size)
    tokens = model.workload.tokens_per_step / config.global_batch_size * samples / count / context
    stacks = list(architecture.stacks().values())
    layers = sum(stack.num_layers for stack in stacks) / stages
    hidden = tokens * stacks[0].hidden_size * cluster.dtype.itemsize
    # A forward pass, the gradients of its inputs, and those of the weights that are trained.
    flops = tokens * (4 * weights.active + 2 * weights.active_trained) / (tensor * stages)
    in_a_layer = exchange_seconds(4 * hidden, tensor, tensor) + rates.seconds_per_layer
    in_a_layer += exchange_seconds(2 * hidden * context / tensor, context, tensor * context)
    if architecture.has_experts:  # Each choice goes to its expert and returns, and so does its gradient.
        in_a_layer += exchange_seconds(2 * hidden * architecture.moe_router_topk, expert, tensor * expert)
    micro_batch = flops / rates.flops + layers * in_a_layer
    is_recomputed = config.activations_checkpoint_granularity == "full"
    has_first_pass = architecture.has_experts and config.balancing_coeff > 0 and not config.balances_each_sample
    micro_batch *= 1 + (is_recomputed + (has_first_pass and count > 1)) / 3

    replicas = data * context
    dense_gradients = 4 * (weights.trained - weights.trained_experts) / (tensor * stages)
    expert_gradients = 4 * weights.trained_experts / (tensor * stages * expert)
    reduction = exchange_seconds(dense_gradients, replicas, replicas * tensor)
    reduction += exchange_seconds(expert_gradients, replicas // expert, replicas * tensor)
    return (count + stages - 1) * micro_batch + reduction


def _overrides(config: ModelConfig, own: ModelConfig) -> list[str]:
    """They give this layout whether they replace the user's layout keys or follow them."""
    values: dict[str, Any] = {
        key: getattr(config, key)
        for key in _KEYS
        if key == "micro_batch_size" or {getattr(config, key), getattr(own, key)} != {getattr(Layout, key)}
    }
    if config.optim.name != OptimizerConfig.name:
        values["optim.name"] = config.optim.name
    return [f"model.{key}={'null' if value is None else str(value).lower()}" for key, value in values.items()]


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
