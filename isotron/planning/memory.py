"""Estimates a rank's peak memory: resident memory on the CPU, and torch's allocations on a GPU."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from isotron.configs.architecture import LayerSettings, Stack
from isotron.configs.model import ModelConfig
from isotron.configs.vision import NevaArchitecture
from isotron.data.batching.budget import Budget
from isotron.nn.blocks import layer_footprint, lengths_by_stack
from isotron.nn.output_layer import output_footprint
from isotron.nn.sublayer import FP32, Footprint, Lengths, Sizes
from isotron.planning.machine import MIB, idle_rank_bytes
from isotron.planning.weights import RankWeights, layers_of_stage
from isotron.planning.workload import Estimator, Load, MicroBatchSize

_CUBLAS_WORKSPACES = 64 * MIB  # One for the forward pass's thread, and one for the backward pass's.
_MARGIN_BYTES, _MARGIN_SHARE = 32 * MIB, 0.2
_GROWTH_BYTES, _GROWTH_SHARE = 900 * MIB, 0.6
_LENGTHS_TO_LEVEL_OFF = {4: 32, 2: 16}  # By the bytes of a number. In half precision, attention uses oneDNN too.


@dataclass(frozen=True)
class Peak:
    stage: int
    parts: dict[str, int]

    @property
    def bytes(self) -> int:
        return sum(self.parts.values())


class MemoryModel(Estimator):
    def peak(self, config: ModelConfig, budget: Budget) -> Peak:
        """Estimate the peak of the rank that needs the most, over the workload's steps and at any layout."""
        schedule = self.workload.schedule(config, budget.tokens, self.cluster.data_ranks(config))
        recomputed = np.array([budget.layers_to_recompute(tokens) for tokens in schedule.heaviest_of_steps])
        peaks = [
            self._highest(_recomputing(config, layers), schedule.load(recomputed == layers, _most_in_flight(config)))
            for layers in np.unique(recomputed).tolist()
        ]
        return max(peaks, key=lambda peak: peak.bytes)

    def bound(self, config: ModelConfig, tokens: int, recomputed_layers: int) -> Peak:
        """Estimate the peak of a long run whose micro-batches all have so many tokens."""
        samples = -(-self.workload.batch_size // self.cluster.data_ranks(config))
        load = self.workload.filled(tokens, min(_most_in_flight(config), samples))
        return self._highest(_recomputing(config, recomputed_layers), load)

    def least(self, config: ModelConfig) -> float:
        """Add up what the fullest rank holds before it runs any micro-batch."""
        states = (self._state(config, self.weights.share(config, stage)) for stage in self._candidate_stages(config))
        return max(sum(state.values()) for state in states) + self.idle_bytes

    @property
    def idle_bytes(self) -> int:
        return idle_rank_bytes(self.cluster, self.spec.architecture.vocab_size) if self._on_cpu else 0

    def _highest(self, config: ModelConfig, load: Load) -> Peak:
        peaks = [self._peak_of(config, stage, load) for stage in self._candidate_stages(config)]
        return max(peaks, key=lambda peak: peak.bytes)

    @cached_property
    def _layers(self) -> dict[int, list[LayerSettings]]:
        """The layers of each stack, by the stack's `id`."""
        return {id(stack): stack.layers for stack in self.spec.architecture.stacks().values()}

    def _stage_layers(self, stack: Stack, config: ModelConfig, stage: int) -> list[LayerSettings]:
        layers = self._layers[id(stack)]
        if self.spec.architecture.has_a_stack_per_stage:
            is_encoder = stack is self.spec.architecture.encoder
            return layers if stage == (0 if is_encoder else config.pipeline_model_parallel_size - 1) else []
        return [layers[index] for index in layers_of_stage(config, len(layers), stage)]

    def _candidate_stages(self, config: ModelConfig) -> list[int]:
        """List the stages that may have the peak. Among equal middle stages, the first has the most in flight."""
        last = config.pipeline_model_parallel_size - 1
        stack = self.spec.architecture  # Only a network with one stack has middle stages.
        middle = {tuple(self._stage_layers(stack, config, stage)): stage for stage in range(last - 1, 0, -1)}
        return sorted({0, *middle.values(), last})

    def _peak_of(self, config: ModelConfig, stage: int, load: Load) -> Peak:
        share = self.weights.share(config, stage)
        step = self._step(config, stage, load)
        if self.trains:
            # A weight's gradient exists whole for a moment, before it is added to the buffer.
            # For experts, only a GPU's grouped matmul makes it whole.
            largest = max(share.largest_trained_matrix, 0 if self._on_cpu else share.largest_trained_experts)
            step = replace(step, working=step.working + largest * self._itemsize)
        parts = self._state(config, share)
        parts["activations"] = step.saved
        parts["working space"] = step.working
        parts |= self.spec.task.batch_memory(self.workload.segments_per_step, self._hidden_size)
        if not self._on_cpu:
            parts["working space"] += _CUBLAS_WORKSPACES
        else:
            # gloo scatters a sum by reducing a copy of the whole buffer.
            scattered = [size for size, ranks in self._gradient_buffers(config, share) if ranks > 1]
            exchanged = max(scattered, default=0) * FP32 / config.chunks_per_rank if self._is_sharded(config) else 0
            parts["working space"] += exchanged
            parts["margin for the allocator and kernel caches"] = self._host_margin(step, load)
            parts["Python, libraries and data"] = self.idle_bytes
        return Peak(stage, {name: int(size) for name, size in parts.items() if size})

    def _host_margin(self, step: Footprint, load: Load) -> float:
        """Allow for the memory that a CPU rank holds beyond its live tensors.

        Holes in glibc's heap and oneDNN's compiled kernels both grow with each new micro-batch length, and level off.
        The constants are measured, and `python -m benchmarks.plan_accuracy` checks them.
        """
        tensors = step.saved + step.working
        growth = min((load.distinct_lengths - 1) / _LENGTHS_TO_LEVEL_OFF[self._itemsize], 1)
        return _MARGIN_BYTES + _MARGIN_SHARE * tensors + growth * (_GROWTH_BYTES + _GROWTH_SHARE * tensors)

    def _state(self, config: ModelConfig, share: RankWeights) -> dict[str, float]:
        """Size the tensors that last from step to step."""
        trained = share.trained if self.trains else 0
        scattered = sum(size / ranks for size, ranks in self._gradient_buffers(config, share))
        owned = scattered if self._is_sharded(config) else trained
        state: float = share.optimizer_state if self.trains else 0
        if self._is_sharded(config):  # Fewer ranks hold each expert, so its state is cut into fewer parts.
            state += (config.expert_model_parallel_size - 1) * share.optimizer_state_of_experts
            state /= self.cluster.replicas(config)
        compared = share.trained if self.spec.objective.needs_reference else 0
        return {
            "weights": share.total * self._itemsize,
            "gradients": trained * FP32,
            "fp32 master weights": owned * FP32 if self._itemsize < FP32 else 0,
            "optimizer state": state * FP32,
            "reference weights": (share.total if config.reference_path else compared) * self._itemsize,
            "frozen models": share.frozen * self._itemsize,
        }

    def _is_sharded(self, config: ModelConfig) -> bool:
        return self.trains and config.optim.on_replicas(self.cluster.replicas(config)).is_distributed

    def _gradient_buffers(self, config: ModelConfig, share: RankWeights) -> list[tuple[int, int]]:
        """List each buffer's parameters and the ranks that hold the same. Sharded experts have their own buffer."""
        replicas = self.cluster.replicas(config)
        ranks = config.expert_model_parallel_size
        if ranks == 1:
            return [(share.trained, replicas)]
        return [(share.trained - share.trained_experts, replicas), (share.trained_experts, replicas // ranks)]

    def _step(self, config: ModelConfig, stage: int, load: Load) -> Footprint:
        """Size the micro-batches that are between their forward and their backward pass at once."""
        in_flight = min(_in_flight(config, stage), len(load.heaviest)) if self.trains else 1
        batches = load.heaviest[: math.ceil(in_flight)]
        if batches[0] is batches[-1]:
            return self._forward_pass(config, stage, batches[0]).times(in_flight)
        passes = [self._forward_pass(config, stage, batch) for batch in batches]
        return Footprint.in_sequence(passes).times(in_flight / len(batches))

    def _forward_pass(self, config: ModelConfig, stage: int, batch: MicroBatchSize) -> Footprint:
        architecture = self.spec.architecture
        parts = [self._stack(config, stage, *each) for each in lengths_by_stack(architecture, batch.lengths)]
        if stage == 0 and isinstance(architecture, NevaArchitecture):
            parts.append(self._tower(architecture, batch))
        if stage == config.pipeline_model_parallel_size - 1:
            parts.append(self._output_layer(config, batch))
        return Footprint.in_sequence(parts)

    def _stack(self, config: ModelConfig, stage: int, stack: Stack, lengths: Lengths) -> Footprint:
        """Add up the figures that a stage's layers of `stack` state, allowing for recompute."""
        if not (layers := self._stage_layers(stack, config, stage)):
            return Footprint()
        sizes = Sizes(
            stack=stack,
            layer=layers[0],
            settings=config,
            lengths=lengths,
            itemsize=self._itemsize,
            on_cpu=self._on_cpu,
            is_frozen=not self.weights.trains("embedding."),
        )
        by_kind = {layer: layer_footprint(replace(sizes, layer=layer)) for layer in set(layers)}
        footprints = [by_kind[layer] for layer in layers]
        largest = max(by_kind.values(), key=lambda each: each.saved)
        ends = 2 * sizes.hidden
        if not self.trains:  # Only one layer's tensors exist at a time.
            return Footprint(ends, largest.saved + largest.working)
        if config.activations_checkpoint_granularity != "full":
            # Only on the first stage can the graph start late: what a later one receives always needs a gradient.
            starts_late = stage == 0 and not lengths.cross_blocks and config.expert_model_parallel_size == 1
            skipped = self.weights.lowest_trained_layer if starts_late else 0
            return Footprint.in_sequence([Footprint(ends, largest.working), *footprints[skipped:]])
        number = config.activations_checkpoint_num_layers or 1
        if config.activations_checkpoint_method == "block":
            recomputed = min(number * config.chunks_per_rank, len(layers))
            working = largest.working + (largest.saved if recomputed == len(layers) else 0)
            inputs = Footprint(ends + recomputed * sizes.hidden, working)
            return Footprint.in_sequence([inputs, *footprints[recomputed:]])
        return Footprint(ends + len(layers) // number * sizes.hidden, largest.working + number * largest.saved)

    def _tower(self, architecture: NevaArchitecture, batch: MicroBatchSize) -> Footprint:
        """Estimate the vision tower, whose layers are transformers' and state no figures."""
        vision = architecture.vision
        column = batch.images * vision.num_tokens * self._itemsize
        hidden = column * vision.hidden_size
        inner = column * vision.intermediate_size
        pixels = batch.images * 3 * vision.image_size**2 * FP32
        saved = pixels + hidden + 3 * column * architecture.hidden_size
        if self.trains and self.weights.trains("vision_tower."):
            layer = 8 * hidden + (3 if vision.hidden_act == "quick_gelu" else 2) * inner
            return Footprint(saved + vision.layers_used * layer, 2 * inner)
        return Footprint(saved, 3 * hidden + 2 * inner)

    def _output_layer(self, config: ModelConfig, batch: MicroBatchSize) -> Footprint:
        targets = batch.targets / config.context_parallel_size
        if not self.spec.architecture.predicts_tokens:  # A head works in fp32.
            return Footprint(targets * self._hidden_size * self._itemsize, 2 * targets * self._hidden_size * FP32)
        rows = self.spec.architecture.vocab_size / config.tensor_model_parallel_size
        return output_footprint(targets, self._hidden_size, rows, self._itemsize, self.cluster.accelerator, self.trains)


def _recomputing(config: ModelConfig, layers: int) -> ModelConfig:
    """Express a budget's recompute as the equivalent config keys."""
    if not layers:
        return config
    return replace(
        config,
        activations_checkpoint_granularity="full",
        activations_checkpoint_method="block",
        activations_checkpoint_num_layers=layers,
    )


def _in_flight(config: ModelConfig, stage: int) -> float:
    """Count the micro-batches whose activations a stage holds at once, given enough of them."""
    later = config.pipeline_model_parallel_size - stage - 1
    chunks = config.chunks_per_rank
    ahead = later if chunks == 1 else 2 * later + (chunks - 1) * config.pipeline_model_parallel_size
    return (ahead + 1) / chunks


def _most_in_flight(config: ModelConfig) -> int:
    return math.ceil(_in_flight(config, 0))
