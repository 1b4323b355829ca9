"""The keys that say how a job's work is split over ranks and micro-batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator

from isotron.configs.architecture import Architecture
from isotron.configs.limits import Layers, Ranks, Width
from isotron.configs.section import Count, Section

_CountOrAuto = Annotated[Count | None, BeforeValidator(lambda value: None if value == "auto" else value)]


@dataclass(frozen=True, kw_only=True)
class Layout(Section):
    """The parallel layout and the micro-batch size. These keys change speed and memory, never what is trained."""

    micro_batch_size: _CountOrAuto = None
    micro_batch_tokens: _CountOrAuto = None
    """The token limit for a micro-batch. If this and `micro_batch_size` are both None, the job chooses one."""
    tensor_model_parallel_size: Ranks = 1
    pipeline_model_parallel_size: Layers = 1
    virtual_pipeline_model_parallel_size: Layers | None = None
    num_layers_in_first_pipeline_stage: Count | None = None
    num_layers_in_last_pipeline_stage: Count | None = None
    context_parallel_size: Ranks = 1
    expert_model_parallel_size: Ranks = 1
    """The number of ranks that the experts are sharded over, among those that would otherwise be replicas."""
    sequence_parallel: bool = False
    activations_checkpoint_granularity: Literal["auto", "full", "selective"] | None = "auto"
    activations_checkpoint_method: Literal["uniform", "block"] | None = None
    activations_checkpoint_num_layers: Count | None = None
    make_vocab_size_divisible_by: Width = 128
    transformer_engine: bool | None = None

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor_model_parallel_size * self.pipeline_model_parallel_size * self.context_parallel_size

    @property
    def fewest_ranks(self) -> int:
        """The smallest world size for this layout. Experts are sharded over the data and context ranks."""
        replicas = math.lcm(self.context_parallel_size, self.expert_model_parallel_size)
        return self.tensor_model_parallel_size * self.pipeline_model_parallel_size * replicas

    @property
    def chunks_per_rank(self) -> int:
        return self.virtual_pipeline_model_parallel_size or 1

    @property
    def is_data_parallel_only(self) -> bool:
        return self.ranks_per_replica == 1 and self.expert_model_parallel_size == 1

    @property
    def has_uneven_stages(self) -> bool:
        return bool(self._uneven_keys)

    @property
    def chooses_micro_batches(self) -> bool:
        return self.micro_batch_size is None and self.micro_batch_tokens is None

    @property
    def chooses_recompute(self) -> bool:
        return self.activations_checkpoint_granularity == "auto"

    def stage_layers(self, num_layers: int) -> list[int]:
        """Count each pipeline stage's layers. The stages without a count of their own share the rest equally."""
        counts = self._given_stage_layers
        rest = num_layers - sum(filter(None, counts))
        return [count or rest // counts.count(None) for count in counts]

    def layer_indices(self, num_layers: int, stage: int, chunk: int) -> range:
        """List the layers of one chunk of a stage. With interleaving, the stages take turns."""
        per_chunk = [count // self.chunks_per_rank for count in self.stage_layers(num_layers)]
        first = chunk * sum(per_chunk) + sum(per_chunk[:stage])
        return range(first, first + per_chunk[stage])

    def most_layers_in_a_chunk(self, architecture: Architecture) -> int:
        depth = max(stack.num_layers for stack in architecture.stacks().values())
        return depth if architecture.has_a_stack_per_stage else max(self.stage_layers(depth)) // self.chunks_per_rank

    @property
    def _given_stage_layers(self) -> list[int | None]:
        stages = self.pipeline_model_parallel_size
        if stages == 1:
            return [None]
        return [self.num_layers_in_first_pipeline_stage, *[None] * (stages - 2), self.num_layers_in_last_pipeline_stage]

    @property
    def _uneven_keys(self) -> list[str]:
        keys = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")
        return [f"model.{key}" for key in keys if getattr(self, key)]

    def problems(self) -> Iterator[str]:
        if self.pipeline_model_parallel_size == 1:
            yield from (f"{key} needs model.pipeline_model_parallel_size above 1." for key in self._uneven_keys)
        if self.sequence_parallel and self.tensor_model_parallel_size == 1:
            yield "model.sequence_parallel needs model.tensor_model_parallel_size above 1."
        if self.chunks_per_rank > 1 and self.pipeline_model_parallel_size == 1:
            yield "model.virtual_pipeline_model_parallel_size needs model.pipeline_model_parallel_size above 1."
        for key in ("activations_checkpoint_method", "activations_checkpoint_num_layers"):
            if getattr(self, key) is not None and self.activations_checkpoint_granularity != "full":
                yield f"model.{key} needs model.activations_checkpoint_granularity=full."

    def fit_problems(self, architecture: Architecture) -> Iterator[str]:
        """Yield the reasons why `architecture` cannot be split this way."""
        tensor = self.tensor_model_parallel_size
        chunks = self.pipeline_model_parallel_size * self.chunks_per_rank
        if architecture.has_a_stack_per_stage:
            if chunks > 2:
                yield (
                    "The encoder and the decoder take a stage each, so model.pipeline_model_parallel_size "
                    "must be 1 or 2, with no virtual_pipeline_model_parallel_size."
                )
            if self.context_parallel_size > 1:
                yield "An encoder-decoder model needs model.context_parallel_size=1."
            yield from (
                f"The encoder and the decoder take a stage each, so {key} must be null." for key in self._uneven_keys
            )
        experts = getattr(architecture, "num_moe_experts", None)
        if (experts or 1) % self.expert_model_parallel_size:
            yield (
                f"model.expert_model_parallel_size ({self.expert_model_parallel_size}) "
                + (f"must divide model.num_moe_experts ({experts})." if experts else "needs a model with experts.")
            )
        for prefix, stack in architecture.stacks().items():
            for key, size in stack.split_sizes.items():
                if size % tensor:
                    yield f"model.tensor_model_parallel_size ({tensor}) must divide {prefix}.{key} ({size})."
                    break
            stages = Layout() if architecture.has_a_stack_per_stage else self
            if problem := stages._stage_problem(stack.num_layers, f"{prefix}.num_layers ({stack.num_layers})"):
                yield problem
            elif self.activations_checkpoint_method != "block":
                recomputed = self.activations_checkpoint_num_layers or 1
                counts = {count // stages.chunks_per_rank for count in stages.stage_layers(stack.num_layers)}
                for layers in sorted(count for count in counts if count % recomputed):
                    key = f"model.activations_checkpoint_num_layers ({recomputed})"
                    yield f"{key} must divide a stage's {layers} layers."

    def _stage_problem(self, num_layers: int, layers_key: str) -> str | None:
        counts = self.stage_layers(num_layers)
        chunks = self.chunks_per_rank
        is_whole = sum(counts) == num_layers and min(counts) > 0
        if is_whole and not any(count % chunks for count in counts):
            return None
        virtual_key = "model.virtual_pipeline_model_parallel_size"
        if not self._uneven_keys:
            parts = len(counts) * chunks
            keys = "model.pipeline_model_parallel_size" + (f" x {virtual_key}" if chunks > 1 else "")
            hint = " For uneven stages, set model.num_layers_in_last_pipeline_stage." if num_layers > parts else ""
            return f"{keys} ({parts}) must divide {layers_key}.{hint}"
        if is_whole:
            return f"{virtual_key} ({chunks}) must divide each stage's layers, which are {counts}."
        given = self._given_stage_layers
        keys = " and ".join(self._uneven_keys)
        if others := given.count(None):
            return (
                f"After {keys}, {max(num_layers - sum(filter(None, given)), 0)} of {layers_key} are left. "
                f"That must be a positive multiple of the number of other stages ({others})."
            )
        return f"With two stages, {keys} must add up to {layers_key}."
