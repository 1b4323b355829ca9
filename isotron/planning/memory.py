"""A rank's peak memory, by its parts: resident memory on the CPU, and torch's allocations on a GPU."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from isotron.configs.architecture import GPTArchitecture, Stack
from isotron.configs.model import ModelConfig
from isotron.configs.vision import NevaArchitecture
from isotron.data.batching.budget import Budget
from isotron.nn.output_layer import KEPT_BYTES, TILES
from isotron.parallel.cluster import Cluster
from isotron.planning import host_allocator
from isotron.planning.activations import FP32, Attended, Footprint, Layer, Tensors, one_after_another, repeated, total
from isotron.planning.machine import MIB, idle_rank_bytes
from isotron.planning.weights import Share, Spec, Weights
from isotron.planning.workload import Load, MicroBatchSize, Workload

_CUBLAS_WORKSPACES = 64 * MIB  # One for the forward pass's thread, and one for the backward pass's.


@dataclass(frozen=True)
class Peak:
    stage: int
    parts: dict[str, int]

    @property
    def bytes(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class MemoryModel:
    spec: Spec
    weights: Weights
    workload: Workload
    cluster: Cluster
    trains: bool = True
    """False for validation, which keeps no gradients, no optimizer and no activations."""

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
        states = (self._state(config, self.weights.share(config, stage)) for stage in self._telling_stages(config))
        return max(sum(state.values()) for state in states) + self.idle_bytes

    @property
    def idle_bytes(self) -> int:
        return idle_rank_bytes(self.cluster, self.spec.architecture.vocab_size) if self._on_cpu else 0

    @property
    def _on_cpu(self) -> bool:
        return self.cluster.accelerator == "cpu"

    @property
    def _element(self) -> int:
        return self.cluster.dtype.itemsize

    @property
    def _width(self) -> int:
        return max(stack.hidden_size for stack in self.spec.architecture.stacks().values())

    def _highest(self, config: ModelConfig, load: Load) -> Peak:
        return max(
            (self._peak_of(config, stage, load) for stage in self._telling_stages(config)), key=lambda peak: peak.bytes
        )

    def _telling_stages(self, config: ModelConfig) -> list[int]:
        """List the stages that may have the peak. Among like middle stages, the first has the most in flight."""
        last = config.pipeline_model_parallel_size - 1
        middle = {
            tuple(_which_have_experts(self.spec.architecture, config, stage)): stage for stage in range(last - 1, 0, -1)
        }
        return sorted({0, *middle.values(), last})

    def _peak_of(self, config: ModelConfig, stage: int, load: Load) -> Peak:
        share = self.weights.share(config, stage)
        step = self._step(config, stage, load)
        if self.trains:
            # A weight's gradient exists whole for a moment, before it is added to the buffer.
            # For experts, only a GPU's grouped matmul makes it whole.
            largest = max(share.largest_trained_matrix, 0 if self._on_cpu else share.largest_trained_experts)
            step = replace(step, working=[*step.working, (largest * self._element, 1)])
        parts = self._state(config, share)
        parts["activations"] = total(step.kept)
        parts["working space"] = total(step.working)
        parts |= self.spec.task.batch_memory(self.workload.segments_per_step, self._width)
        if not self._on_cpu:
            parts["working space"] += _CUBLAS_WORKSPACES
        else:
            # gloo scatters a sum by reducing a copy of the whole buffer.
            scattered = [size for size, ranks in self._gradient_buffers(config, share) if ranks > 1]
            exchanged = max(scattered, default=0) * FP32 / config.chunks_per_rank if self._is_sharded(config) else 0
            parts["working space"] += host_allocator.beyond_the_step(exchanged, step)
            parts["freed, but still resident"] = host_allocator.unused_heap(step, load)
            parts["compiled kernels"] = host_allocator.compiled_kernels(
                load, self.cluster.dtype, self._width, self.spec.architecture
            )
            parts["Python, libraries and data"] = self.idle_bytes
        return Peak(stage, {name: int(size) for name, size in parts.items() if size})

    def _state(self, config: ModelConfig, share: Share) -> dict[str, float]:
        """Size what lasts from step to step."""
        trained = share.trained if self.trains else 0
        scattered = sum(size / ranks for size, ranks in self._gradient_buffers(config, share))
        owned = scattered if self._is_sharded(config) else trained
        state: float = share.optimizer_state if self.trains else 0
        if self._is_sharded(config):  # Fewer ranks hold each expert, so its state is cut into fewer parts.
            state += (config.expert_model_parallel_size - 1) * share.optimizer_state_of_experts
            state /= self.cluster.replicas(config)
        compared = share.trained if self.spec.objective.needs_reference else 0
        return {
            "weights": share.total * self._element,
            "gradients": trained * FP32,
            "fp32 master weights": owned * FP32 if self._element < FP32 else 0,
            "optimizer state": state * FP32,
            "reference weights": (share.total if config.reference_path else compared) * self._element,
            "frozen models": share.frozen * self._element,
        }

    def _is_sharded(self, config: ModelConfig) -> bool:
        return self.trains and config.optim.on_replicas(self.cluster.replicas(config)).is_distributed

    def _gradient_buffers(self, config: ModelConfig, share: Share) -> list[tuple[int, int]]:
        """List each buffer's parameters and the ranks that hold the same. Shared-out experts have their own."""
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
        return one_after_another(passes).times(in_flight / len(batches))

    def _forward_pass(self, config: ModelConfig, stage: int, batch: MicroBatchSize) -> Footprint:
        architecture = self.spec.architecture
        stages = config.pipeline_model_parallel_size
        is_first = stage == 0
        is_last = stage == stages - 1
        packed = batch.is_packed
        own = Attended(queries=batch.tokens, keys=batch.tokens, blocks=batch.self_attention, is_packed=packed)
        parts = []
        if architecture.has_a_stack_per_stage:
            length = batch.source_tokens
            source = Attended(queries=length, keys=length, blocks=batch.source_attention, is_packed=packed)
            cross = Attended(queries=batch.tokens, keys=length, blocks=batch.cross_attention, is_packed=packed)
            if is_first:
                parts.append(self._layers(config, architecture.encoder, None, source, None))
            if is_last:
                parts.append(self._layers(config, architecture.decoder, None, own, cross))
        else:
            parts.append(self._layers(config, architecture, stage, own, None))
        if is_first and isinstance(architecture, NevaArchitecture):
            parts.append(self._tower(architecture, batch))
        if is_last:
            parts.append(self._output_layer(config, batch))
        return one_after_another(parts)

    def _layers(
        self, config: ModelConfig, stack: Stack, stage: int | None, own: Attended, source: Attended | None
    ) -> Footprint:
        """Size a stage's layers of `stack`. With no `stage`, the stack is whole on this rank."""
        is_frozen = not self.weights.trains("embedding.")
        layer = Layer(stack=stack, config=config, element=self._element, on_cpu=self._on_cpu, is_frozen=is_frozen)
        has_experts = [False] * stack.num_layers if stage is None else _which_have_experts(stack, config, stage)
        kinds = {each: layer.footprint(own, source, each) for each in set(has_experts)}
        largest = max(kinds.values(), key=lambda each: total(each.kept))

        def layers_from(first: int) -> list[Footprint]:
            counts = Counter(has_experts[first:])
            return [footprint.times(counts[kind]) for kind, footprint in kinds.items()]

        hidden = layer.hidden(own.queries)
        layers = len(has_experts)
        ends: Tensors = [(hidden, 2)]
        if not self.trains:  # Only one layer's tensors exist at a time.
            return Footprint(ends, largest.kept + largest.working)
        if config.activations_checkpoint_granularity != "full":
            # Only on the first stage can the graph start late: what a later one receives always needs a gradient.
            starts_late = not stage and source is None and config.expert_model_parallel_size == 1
            skipped = self.weights.lowest_trained_layer if starts_late else 0
            return one_after_another([Footprint(ends, []), *layers_from(skipped)])
        number = config.activations_checkpoint_num_layers or 1
        if config.activations_checkpoint_method == "block":
            recomputed = min(number * config.chunks_per_rank, layers)
            working = largest.working + (largest.kept if recomputed == layers else [])
            return one_after_another([Footprint([*ends, (hidden, recomputed)], working), *layers_from(recomputed)])
        again = largest.times(number)
        return Footprint([*ends, (hidden, layers // number)], again.working + again.kept, again.freed)

    def _tower(self, architecture: NevaArchitecture, batch: MicroBatchSize) -> Footprint:
        vision = architecture.vision
        column = batch.pictures * vision.num_tokens * self._element
        hidden = column * vision.hidden_size
        inner = column * vision.intermediate_size
        layer: Tensors = [(hidden, 8), (inner, 3 if vision.hidden_act == "quick_gelu" else 2)]
        pixels = batch.pictures * 3 * vision.image_size**2 * FP32
        kept: Tensors = [(pixels, 1), (hidden, 1), (column * architecture.hidden_size, 3)]
        if self.trains and self.weights.trains("vision_tower."):
            return Footprint(kept + repeated(layer, vision.layers_used), [(inner, 2)])
        return Footprint(kept, [(hidden, 3), (inner, 2)])

    def _output_layer(self, config: ModelConfig, batch: MicroBatchSize) -> Footprint:
        architecture = self.spec.architecture
        width = self._width
        targets = batch.targets / config.context_parallel_size
        kept: Tensors = [(targets * width * self._element, 1)]
        if not architecture.predicts_tokens:
            return Footprint(kept, [(targets * width * FP32, 2)])
        most_positions, most_rows = TILES[self.cluster.accelerator]
        own_rows = architecture.vocab_size / config.tensor_model_parallel_size
        rows = min(most_rows, own_rows)
        tile = min(most_positions, targets) * rows
        if tile and self.trains:
            logits = min(KEPT_BYTES[self.cluster.accelerator], targets * own_rows * self._element)
            kept.append((tile * self._element, logits / (tile * self._element)))
        working: Tensors = [(targets * width * FP32, 1), (tile * self._element, 2)]
        if self._on_cpu:
            working += [(tile * FP32, 1), (rows * width * self._element, 2)]
        return Footprint(kept, working)


def _recomputing(config: ModelConfig, layers: int) -> ModelConfig:
    """Write a budget's recompute as the keys that mean the same."""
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


def _which_have_experts(stack: Stack, config: ModelConfig, stage: int) -> list[bool]:
    """Tell for each layer of a stage whether it has experts."""
    chunks = [config.layer_indices(stack.num_layers, stage, chunk) for chunk in range(config.chunks_per_rank)]
    if not isinstance(stack, GPTArchitecture) or not stack.has_experts:
        return [False] * sum(map(len, chunks))
    layers = stack.layers
    return [layers[index].has_experts for chunk in chunks for index in chunk]
