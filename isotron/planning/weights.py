"""The sizes of a model's weights, from the real network built without storage, and each rank's share of them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Protocol

from torch import nn

from isotron.configs.layout import Layout
from isotron.configs.model import ModelConfig
from isotron.convert.stored import WORD_EMBEDDINGS
from isotron.engine.without_storage import shards_without_storage
from isotron.losses import Objective
from isotron.nn.layers import Stage
from isotron.optim.base import choose_optimizer
from isotron.tasks.base import Task

_LAYER = re.compile(r"(encoder|decoder)\.layers\.(\d+)\.")
_ON_FIRST_STAGE = ("embedding.", "vision_tower.", "projector.")


class Spec(Protocol):
    """The parts of a `ModelSpec` that planning reads."""

    config: ModelConfig
    architecture: Any
    objective: Objective
    task: Task

    @property
    def frozen_models(self) -> Mapping[str, "Spec"]: ...

    def build_chunk(self, stage: Stage) -> nn.Module: ...


@dataclass(frozen=True)
class Weight:
    name: str
    size: int
    is_trained: bool
    states: int
    """How many tensors of its size the optimizer keeps."""
    is_split: bool
    is_experts: bool
    """Whether it has a matrix for each routed expert."""
    vocabulary_rows: int | None
    layer: int | None

    def size_on_rank(self, layout: Layout) -> int:
        ranks = layout.tensor_model_parallel_size if self.is_split else 1
        if self.is_experts:
            return self.size // (ranks * layout.expert_model_parallel_size)
        if self.vocabulary_rows is None:
            return self.size // ranks
        multiple = layout.make_vocab_size_divisible_by * ranks
        padded = -(-self.vocabulary_rows // multiple) * multiple
        return self.size // self.vocabulary_rows * padded // ranks


@dataclass(frozen=True)
class Share:
    """What one rank holds, in parameters."""

    total: int
    trained: int
    trained_experts: int
    """The part of `trained` that is in routed experts."""
    optimizer_state: int
    optimizer_state_of_experts: int
    largest_trained_matrix: int
    """Of the layers, apart from routed experts."""
    largest_trained_experts: int
    frozen: int
    """The parameters of the task's frozen models, which `total` leaves out."""


class Weights:
    def __init__(self, spec: Spec) -> None:
        self._architecture = spec.architecture
        self._frozen = list(map(Weights, spec.frozen_models.values()))
        self.all = _list_weights(spec)
        self.total = sum(weight.size for weight in self.all)
        self.trained = sum(weight.size for weight in self.all if weight.is_trained)
        self.trained_experts = sum(each.size for each in self.all if each.is_trained and each.is_experts)
        self.active = sum(map(self._active_size, self.all))
        """Those that one token passes."""
        self._trained_names = {weight.name for weight in self.all if weight.is_trained}
        is_tied = spec.architecture.predicts_tokens and all(each.name != "output_layer.weight" for each in self.all)
        self._has_copy_on_last_stage = is_tied or spec.architecture.has_a_stack_per_stage
        trained_layers = [each.layer for each in self.all if each.is_trained and each.layer is not None]
        # Token rows are chosen from the weights, which a plan does not read. They are few, but lie below every layer.
        may_train_rows = spec.config.peft.lora_tuning.trainable_tokens is None
        trains_inputs = may_train_rows or any(map(self._trains, _ON_FIRST_STAGE))
        self.lowest_trained_layer = 0 if trains_inputs else min(trained_layers, default=0)
        """The backward pass ends there."""
        self._by_layer: dict[int | None, list[Weight]] = defaultdict(list)
        for weight in self.all:
            self._by_layer[weight.layer].append(weight)
        self._share = cache(self._count)
        self.trains = cache(self._trains)

    def share(self, layout: Layout, stage: int) -> Share:
        splitting = Layout(
            tensor_model_parallel_size=layout.tensor_model_parallel_size,
            pipeline_model_parallel_size=layout.pipeline_model_parallel_size,
            virtual_pipeline_model_parallel_size=layout.virtual_pipeline_model_parallel_size,
            num_layers_in_first_pipeline_stage=layout.num_layers_in_first_pipeline_stage,
            num_layers_in_last_pipeline_stage=layout.num_layers_in_last_pipeline_stage,
            expert_model_parallel_size=layout.expert_model_parallel_size,
            make_vocab_size_divisible_by=layout.make_vocab_size_divisible_by,
        )
        return self._share(splitting, stage)

    def _active_size(self, weight: Weight) -> int:
        if not weight.is_experts:
            return weight.size
        return weight.size // self._architecture.num_moe_experts * self._architecture.moe_router_topk

    def _trains(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._trained_names)

    def _count(self, layout: Layout, stage: int) -> Share:
        sizes = [(each, each.size_on_rank(layout)) for each in self._held_by(layout, stage)]
        trained = [(weight, size) for weight, size in sizes if weight.is_trained]
        experts = [size for weight, size in trained if weight.is_experts]
        matrices = [size for weight, size in trained if weight.layer is not None and not weight.is_experts]
        even = replace(layout, num_layers_in_first_pipeline_stage=None, num_layers_in_last_pipeline_stage=None)
        return Share(
            total=sum(size for _, size in sizes),
            trained=sum(size for _, size in trained),
            trained_experts=sum(experts),
            optimizer_state=sum(weight.states * size for weight, size in trained),
            optimizer_state_of_experts=sum(weight.states * size for weight, size in trained if weight.is_experts),
            largest_trained_matrix=max(matrices, default=0),
            largest_trained_experts=max(experts, default=0),
            frozen=sum(each.share(even, stage).total for each in self._frozen),
        )

    def _held_by(self, layout: Layout, stage: int) -> list[Weight]:
        architecture = self._architecture
        is_first = stage == 0
        is_last = stage == layout.pipeline_model_parallel_size - 1

        def is_held(weight: Weight) -> bool:
            if weight.name == WORD_EMBEDDINGS and self._has_copy_on_last_stage:
                return is_first or is_last
            is_encoders = architecture.has_a_stack_per_stage and weight.name.startswith("encoder")
            return is_first if is_encoders or weight.name.startswith(_ON_FIRST_STAGE) else is_last

        if architecture.has_a_stack_per_stage:
            return list(filter(is_held, self.all))
        chunks = [
            layout.layer_indices(architecture.num_layers, stage, chunk) for chunk in range(layout.chunks_per_rank)
        ]
        in_layers = [weight for layers in chunks for layer in layers for weight in self._by_layer[layer]]
        return [*filter(is_held, self._by_layer[None]), *in_layers]


def _list_weights(spec: Spec) -> list[Weight]:
    unsplit = replace(spec.config, **vars(Layout()))
    optimizer = choose_optimizer(spec.config.optim)
    weights = []
    for shard in shards_without_storage(spec.build_chunk, unsplit, spec.architecture.vocab_size):
        in_layer = _LAYER.match(shard.name)
        weights.append(
            Weight(
                name=shard.name,
                size=shard.whole_shape.numel(),
                is_trained=shard.is_trained,
                states=len(optimizer.state_names(shard.name, shard.whole_shape)) if shard.is_trained else 0,
                is_split=shard.dim is not None,
                is_experts=shard.experts is not None,
                vocabulary_rows=shard.whole_shape[0] if shard.is_padded else None,
                layer=int(in_layer[2]) if in_layer else None,
            )
        )
    return weights
