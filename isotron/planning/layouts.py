"""The layouts that `isotron train` would accept for a job, and their order of speed."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

from isotron.configs.layout import Layout
from isotron.configs.model import ModelConfig, optimizer_name
from isotron.data.batching.budget import Budget
from isotron.nn.blocks import layout_problems
from isotron.parallel.cluster import Cluster
from isotron.planning.budgets import BudgetChooser
from isotron.planning.memory import MemoryModel, Peak
from isotron.planning.timing import TimeModel
from isotron.planning.workload import Workload

_KEYS = [key.name for key in fields(Layout) if key.name not in ("make_vocab_size_divisible_by", "transformer_engine")]
"""The keys that a proposed layout sets."""
_CHUNKS = (1, 2, 3, 4, 5, 8)
"""The numbers of interleaved chunks that are tried."""
_WORTH_MORE_KEYS = 0.98
"""Interleaving or uneven stages are proposed only if they take at most this share of a simpler pipeline's time."""
_COST_OF_COMPLEXITY = 1.02
"""The times are rough, so each further kind of model parallelism must gain this much to rank higher."""
_MOST_RANKS_PROPOSED = 256


@dataclass(frozen=True)
class Choice:
    config: ModelConfig
    budget: Budget
    overrides: list[str]
    peak: Peak
    step_seconds: float

    @property
    def score(self) -> float:
        """The time of a step, raised a little for each kind of model parallelism. The lowest ranks first."""
        return _score(self.step_seconds, self.config)


class Layouts:
    """Estimates a run at any layout, with the budget that training would choose there."""

    def __init__(self, chooser: BudgetChooser, run: Workload) -> None:
        self._chooser = chooser
        self.memory: MemoryModel = replace(chooser.memory, workload=run)
        self.time: TimeModel = chooser.time
        self._cluster = chooser.memory.cluster
        self._own = chooser.memory.spec.config
        self._architecture = chooser.memory.spec.architecture

    def choice(self, config: ModelConfig) -> Choice:
        budget = self._chooser.choose(config)
        peak = self.memory.peak(config, budget)
        return Choice(config, budget, _overrides(config, self._own), peak, self.time.step_seconds(config, budget))

    def that_fit(self, count: int) -> list[Choice]:
        """Find the `count` best ways to split the model over the ranks, each with its best pipeline."""
        splits = [[(self._least_seconds(each), each) for each in self._pipelines(split)] for split in self._splits()]
        found: list[Choice] = []
        for pipelines in sorted(filter(None, splits), key=_least_score):
            if len(found) >= count and _least_score(pipelines) >= found[count - 1].score:
                break
            if best := self._best(pipelines):
                found = sorted([*found, best], key=lambda choice: choice.score)
        return found[:count]

    def advice(self, fitting: list[Choice]) -> str:
        """Name the first of the layouts that `that_fit` found. If it found none, look for one on more ranks."""
        if fitting:
            return f"This one fits: {' '.join(fitting[0].overrides)}"
        text = "No layout of these ranks fits."
        for cluster in self._larger_clusters():
            if found := Layouts(self._chooser.on(cluster), self.memory.workload).that_fit(1):
                ranks = [f"trainer.devices={cluster.devices}", f"trainer.num_nodes={cluster.num_nodes}"]
                text += f" With more ranks of this size, this one does: {' '.join([*ranks, *found[0].overrides])}"
                break
        else:
            text += " Each rank needs more memory."
        if self.memory.trains and not self._own.peft.lora:
            text += "\nmodel.peft.peft_scheme=lora trains adapters alone, which takes less memory."
        return text

    def _larger_clusters(self) -> Iterator[Cluster]:
        """Double the ranks again and again. A node has up to eight GPUs, and CPU ranks keep their share of a node."""
        cluster = replace(self._cluster, devices=self._cluster.ranks_per_node, bound_ranks=None)
        has_room = self.memory.idle_bytes < self._chooser.capacity.usable_bytes
        while has_room and cluster.world_size < _MOST_RANKS_PROPOSED:
            if cluster.accelerator == "cuda" and cluster.devices <= 4:
                cluster = replace(cluster, devices=2 * cluster.devices)
            else:
                cluster = replace(cluster, num_nodes=2 * cluster.num_nodes)
            yield cluster

    def _best(self, pipelines: list[tuple[float, ModelConfig]]) -> Choice | None:
        usable = self._chooser.capacity.usable_bytes
        best = None
        for least_seconds, config in pipelines:
            to_beat = _WORTH_MORE_KEYS * best.step_seconds if best else float("inf")
            if least_seconds < to_beat and self.memory.least(config) <= usable:
                choice = self.choice(config)
                if choice.peak.bytes <= usable and choice.step_seconds < to_beat:
                    best = choice
        return best

    def _least_seconds(self, config: ModelConfig) -> float:
        """Estimate a step as if memory were no limit."""
        budget = Budget(None)
        if config.chooses_micro_batches:
            budget = self._chooser.fastest(config, Budget(2**31))
        return self.time.step_seconds(config, budget)

    def _splits(self) -> Iterator[ModelConfig]:
        """List the ways to split the ranks. Tensor ranks communicate the most, so they stay within a node."""
        cluster = self._cluster
        own = self._own
        defaults = {key: getattr(Layout, key) for key in _KEYS}
        if own.loss.reduction == "micro_batch_mean":  # There, the size is part of the loss.
            del defaults["micro_batch_size"]
        sizes = _divisors(cluster.world_size)
        expert_sizes = sizes if self._architecture.has_experts else [1]
        for tensor, pipeline, context, expert in product(_divisors(cluster.ranks_per_node), sizes, sizes, expert_sizes):
            keys: dict[str, Any] = {
                "tensor_model_parallel_size": tensor,
                "sequence_parallel": tensor > 1,
                "pipeline_model_parallel_size": pipeline,
                "context_parallel_size": context,
                "expert_model_parallel_size": expert,
            }
            if not cluster.fit_problem(Layout(**keys)):
                config = replace(own, **defaults | keys)
                sharded = replace(own.optim, name=optimizer_name(own.optim.name, sharded=True))
                yield replace(config, optim=sharded) if cluster.replicas(config) > 1 else config

    def _pipelines(self, split: ModelConfig) -> Iterator[ModelConfig]:
        """List the ways to spread the layers over the stages of `split`, the simplest first."""
        stages = split.pipeline_model_parallel_size
        configs = [split]
        if stages > 1 and not self._architecture.has_a_stack_per_stage:
            even = [
                replace(split, virtual_pipeline_model_parallel_size=count if count > 1 else None) for count in _CHUNKS
            ]
            configs = [config for each in even for config in (each, self._balanced(each)) if config]
        valid = [config for config in configs if not any(config.fit_problems(self._architecture))]
        return (config for config in valid if not any(layout_problems(self._architecture, config)))

    def _balanced(self, even: ModelConfig) -> ModelConfig | None:
        """Size the first and the last stage to make the slowest stage fastest. Return None if they come out even."""
        chunks = even.chunks_per_rank
        middle_stages = even.pipeline_model_parallel_size - 2
        units, leftover = divmod(self._architecture.num_layers, chunks)
        before, after = (layers / chunks for layers in self.time.ends_in_layers(even))
        options = []
        for middle in range(1, units // middle_stages + 1) if middle_stages else [0]:
            ends = units - middle * middle_stages
            for first in range(1, ends):
                last = ends - first
                # Among equals, the first stage gets the fewest, since it keeps the most micro-batches in flight.
                options.append((max(first + before, middle, last + after), first, last))
        if leftover or not options:
            return None
        _, first, last = min(options)
        if first == last and units == first * even.pipeline_model_parallel_size:
            return None
        return replace(
            even, num_layers_in_first_pipeline_stage=first * chunks, num_layers_in_last_pipeline_stage=last * chunks
        )


def _score(seconds: float, config: ModelConfig) -> float:
    sizes = (
        config.tensor_model_parallel_size,
        config.pipeline_model_parallel_size,
        config.context_parallel_size,
        config.expert_model_parallel_size,
    )
    return seconds * _COST_OF_COMPLEXITY ** sum(size > 1 for size in sizes)


def _least_score(pipelines: list[tuple[float, ModelConfig]]) -> float:
    return min(_score(*each) for each in pipelines)


def _overrides(config: ModelConfig, own: ModelConfig) -> list[str]:
    """Write the keys that give this layout, whether they replace the user's layout keys or follow them."""
    values: dict[str, Any] = {
        key: getattr(config, key)
        for key in _KEYS
        if {getattr(config, key), getattr(own, key)} != {getattr(Layout, key)}
    }
    if config.optim.name != "auto":
        values["optim.name"] = config.optim.name
    return [f"model.{key}={'null' if value is None else str(value).lower()}" for key, value in values.items()]


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
