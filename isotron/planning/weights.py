"""The sizes of a model's weights, from the real network built without storage, and each rank's share of them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, Protocol

from isotron.configs.layout import Layout
from isotron.configs.model import ModelConfig
from isotron.convert.stored import WORD_EMBEDDINGS
from isotron.data.batching.grouping import round_up
from isotron.engine.local_model import shards_without_storage
from isotron.engine.step import FrozenModel
from isotron.losses import Objective
from isotron.optim.base import choose_optimizer
from isotron.parallel.shards import Shard
from isotron.tasks.base import Task

_LAYER = re.compile(r"(encoder|decoder)\.layers\.(\d+)\.")
_ON_FIRST_STAGE = ("embedding.", "vision_tower.", "projector.")
_SPLITTING_KEYS = [key.name for key in fields(Layout) if not key.name.startswith(("micro_batch", "activations"))]


class Spec(FrozenModel, Protocol):
    """The parts of a `ModelSpec` that planning reads."""

    objective: Objective
    task: Task

    @property
    def frozen_models(self) -> Mapping[str, "Spec"]: ...

    @property
    def config_with_new_rows(self) -> ModelConfig: ...


@dataclass(frozen=True)
class RankWeights:
    """The numbers of parameters that one rank holds."""

    total: int
    trained: int
    trained_experts: int
    """The part of `trained` that is in routed experts."""
    optimizer_state: int
    optimizer_state_of_experts: int
    largest_trained_matrix: int
    """The largest trained weight in a layer, apart from routed experts."""
    largest_trained_experts: int
    frozen: int
    """The parameters of the task's frozen models, which `total` leaves out."""


class Weights:
    def __init__(self, spec: Spec) -> None:
        self._architecture = architecture = spec.architecture
        self._frozen = list(map(Weights, spec.frozen_models.values()))
        self._all = shards_without_storage(spec.build_chunk, spec.config_with_new_rows, architecture.vocab_size)
        self._by_layer: dict[int | None, list[Shard]] = defaultdict(list)
        self._layer_of = {each: int(match[2]) for each in self._all if (match := _LAYER.match(each.name))}
        for weight in self._all:
            self._by_layer[self._layer_of.get(weight)].append(weight)
        self._trained = trained = [weight for weight in self._all if weight.is_trained]
        optimizer = choose_optimizer(spec.config.optim)
        self._num_states = {each: len(optimizer.state_names(each.name, each.whole_shape)) for each in trained}
        self.total = sum(weight.whole_shape.numel() for weight in self._all)
        self.trained = sum(weight.whole_shape.numel() for weight in trained)
        self.optimizer_state = sum(count * weight.whole_shape.numel() for weight, count in self._num_states.items())
        self.active = sum(map(self._active_size, self._all))
        """The number of parameters that one token uses."""
        is_tied = architecture.predicts_tokens and all(each.name != "output_layer.weight" for each in self._all)
        self._has_copy_on_last_stage = is_tied or architecture.has_a_stack_per_stage
        # Token rows are chosen from the weights, which a plan does not read. They are few, but come before every layer.
        may_train_rows = spec.config.peft.lora_tuning.trainable_tokens is None
        trains_inputs = may_train_rows or any(map(self._trains, _ON_FIRST_STAGE))
        trained_layers = [layer for weight, layer in self._layer_of.items() if weight.is_trained]
        self.lowest_trained_layer = 0 if trains_inputs else min(trained_layers, default=0)
        """The layer at which the backward pass ends."""
        self._share = cache(self._count)
        self.trains = cache(self._trains)

    def share(self, layout: Layout, stage: int) -> RankWeights:
        return self._share(tuple(getattr(layout, key) for key in _SPLITTING_KEYS), stage)

    def _active_size(self, weight: Shard) -> int:
        if weight.experts is None:
            return weight.whole_shape.numel()
        return weight.whole_shape[1:].numel() * self._architecture.moe_router_topk

    def _trains(self, prefix: str) -> bool:
        return any(weight.name.startswith(prefix) for weight in self._trained)

    def _count(self, splitting: tuple[Any, ...], stage: int) -> RankWeights:
        layout = Layout(**dict(zip(_SPLITTING_KEYS, splitting, strict=True)))
        sizes = {weight: _size_on_rank(weight, layout) for weight in self._held_by(layout, stage)}
        trained = {weight: size for weight, size in sizes.items() if weight in self._num_states}
        experts = {weight: size for weight, size in trained.items() if weight.experts is not None}
        matrices = [size for weight, size in trained.items() if weight in self._layer_of and weight not in experts]
        even = replace(layout, num_layers_in_first_pipeline_stage=None, num_layers_in_last_pipeline_stage=None)
        return RankWeights(
            total=sum(sizes.values()),
            trained=sum(trained.values()),
            trained_experts=sum(experts.values()),
            optimizer_state=sum(self._num_states[weight] * size for weight, size in trained.items()),
            optimizer_state_of_experts=sum(self._num_states[weight] * size for weight, size in experts.items()),
            largest_trained_matrix=max(matrices, default=0),
            largest_trained_experts=max(experts.values(), default=0),
            frozen=sum(each.share(even, stage).total for each in self._frozen),
        )

    def _held_by(self, layout: Layout, stage: int) -> list[Shard]:
        architecture = self._architecture
        is_first = stage == 0
        is_last = stage == layout.pipeline_model_parallel_size - 1

        def is_held(weight: Shard) -> bool:
            if weight.name == WORD_EMBEDDINGS and self._has_copy_on_last_stage:
                return is_first or is_last
            is_encoders = architecture.has_a_stack_per_stage and weight.name.startswith("encoder")
            return is_first if is_encoders or weight.name.startswith(_ON_FIRST_STAGE) else is_last

        if architecture.has_a_stack_per_stage:
            return list(filter(is_held, self._all))
        layers = layers_of_stage(layout, architecture.num_layers, stage)
        return [*filter(is_held, self._by_layer[None]), *(each for layer in layers for each in self._by_layer[layer])]


def layers_of_stage(layout: Layout, num_layers: int, stage: int) -> list[int]:
    """List the indices of the layers in all chunks of a pipeline stage."""
    return [
        index for chunk in range(layout.chunks_per_rank) for index in layout.layer_indices(num_layers, stage, chunk)
    ]


def _size_on_rank(weight: Shard, layout: Layout) -> int:
    ranks = 1 if weight.dim is None else layout.tensor_model_parallel_size
    rows = weight.whole_shape[0]
    if weight.is_padded:
        rows = round_up(rows, layout.make_vocab_size_divisible_by * ranks)
    if weight.experts is not None:
        rows //= layout.expert_model_parallel_size
    return weight.whole_shape.numel() // weight.whole_shape[0] * rows // ranks
