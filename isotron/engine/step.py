"""The step that every model shares: one global batch through megatron-core's schedule, at any layout."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isotron.configs.architecture import Architecture, GPTArchitecture
from isotron.configs.model import ModelConfig
from isotron.data.batches import GlobalBatch
from isotron.data.micro_batches import MicroBatch, Splitter, unweighted_batch
from isotron.data.samples import Sample
from isotron.engine import mcore
from isotron.engine.adapter import cuda_tensor_methods, environment_left_alone, megatron_on
from isotron.engine.backend import Backend
from isotron.engine.fused_attention import suits_flash_attention
from isotron.engine.groups import Groups
from isotron.engine.layers import Stage
from isotron.engine.ledger import Ledger, Totals
from isotron.engine.lora import add_adapters
from isotron.engine.output_layer import Scores
from isotron.engine.pipeline import Communicator, Shape
from isotron.engine.randomness import borrowed_rng, dropout_rng
from isotron.engine.shards import Shard, WeightSource, find_shards, gather_whole
from isotron.errors import IsotronError
from isotron.losses import Objective
from isotron.quiet import quietly

OnScores = Callable[[MicroBatch, Mapping[str, Scores]], Tensor]
"""Called on the last stage for each micro-batch. Gives the loss to run backward from."""


class Engine:
    """This rank's chunks of a network, and the means to run them."""

    def __init__(
        self,
        build_chunk: Callable[[Stage], nn.Module],
        config: ModelConfig,
        architecture: Architecture,
        groups: Groups,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.config, self.groups = config, groups
        self.backend, packed = Backend.choose(config, device.type, dtype), config.data.packed_sequence is not False
        has_ring = self.backend.transformer_engine_attention and packed and _suits_a_ring(architecture, groups, dtype)
        stages = [
            Stage(config, groups, dtype, self.backend, chunk, has_ring) for chunk in range(config.chunks_per_rank)
        ]
        with (
            megatron_on(device),
            cuda_tensor_methods(device),
            borrowed_rng(device),
            environment_left_alone(),
            quietly(),
        ):
            self.chunks = nn.ModuleList(map(build_chunk, stages))
            for chunk in self.chunks if config.peft.lora else ():
                add_adapters(chunk, config.peft.lora_tuning, groups.tensor)
            self.chunks.to(device, dtype)
        self.shards = find_shards(self.chunks, architecture.vocab_size, groups.tensor)
        self._scheduled: list[Any] = list(self.chunks)
        self._splitter = Splitter(
            micro_batch_size=config.micro_batch_size,
            micro_batch_tokens=config.micro_batch_tokens,
            packed=packed,
            cuts_each_segment=has_ring,
            data_rank=groups.data.rank(),
            data_size=groups.data.size(),
            context_rank=groups.context.rank(),
            context_size=groups.context.size(),
            length_multiple=groups.tensor.size() if config.sequence_parallel else 1,
            count_multiple=groups.pipeline.size() if config.chunks_per_rank > 1 else 1,
        )
        if config.sequence_parallel and mcore.parallel_state._GLOBAL_MEMORY_BUFFER is None:
            mcore.parallel_state._set_global_memory_buffer()  # Scratch space that its layers cannot be handed.

    @property
    def device(self) -> torch.device:
        return self.shards[0].parameter.device  # Asked each time, because a user may move the model.

    @property
    def dtype(self) -> torch.dtype:
        return self.shards[0].parameter.dtype

    @torch.no_grad()
    def load(self, source: WeightSource, is_in_base: Callable[[str], bool]) -> None:
        """`is_in_base` tells the weights that a save can leave to its base model, as long as they are frozen."""
        self.loaded_from = source
        self.stored_shards = [shard for shard in self.shards if shard.is_trained or not is_in_base(shard.name)]
        for shard in self.shards:
            shard.parameter.copy_(shard.cut(source(shard.name, shard.whole_shape)))

    def gather(self, shards: Sequence[Shard], local_value: Callable[[Shard], Tensor]) -> dict[str, Tensor]:
        return gather_whole(shards, local_value, self.groups, self.device)

    def with_gradient_buffers(self) -> list[Any]:
        """The chunks inside megatron-core's DDP, which accumulates and reduces their gradients in fp32."""
        if not isinstance(self._scheduled[0], mcore.DistributedDataParallel):
            options = mcore.DistributedDataParallelConfig(
                grad_reduce_in_fp32=True, use_distributed_optimizer=self.config.optim.is_distributed
            )
            with megatron_on(self.device):
                self._scheduled = [
                    mcore.DistributedDataParallel(
                        chunk.config, options, chunk, pg_collection=self.groups.for_megatron()
                    )
                    for chunk in self.chunks
                ]
        return self._scheduled

    def forward_backward(
        self, batch: GlobalBatch, objective: Objective, fields: Mapping[str, Tensor], step: int
    ) -> dict[str, Totals]:
        """Leaves the gradient of the batch's loss in the buffers."""
        ledger = Ledger(batch, objective, fields, self.groups, self.device)
        with megatron_on(self.device), dropout_rng(self.config.seed, step, self.groups, self.device):
            for chunk in self.with_gradient_buffers():
                chunk.zero_grad_buffer()
            self._run_schedule(batch, ledger.add, forward_only=False)
        return ledger.totals()

    def evaluate(self, batch: GlobalBatch, objective: Objective, fields: Mapping[str, Tensor]) -> dict[str, Totals]:
        ledger = Ledger(batch, objective, fields, self.groups, self.device)
        self.forward_only(batch, ledger.add)
        return ledger.totals()

    def forward_only(self, batch: GlobalBatch, on_scores: OnScores) -> None:
        with self._evaluating():
            self._run_schedule(batch, on_scores, forward_only=True)

    def logits(self, samples: Sequence[Sample]) -> Any:
        """The network's full output, for padded rows."""
        network = self._whole_network()
        rng = dropout_rng(int(torch.randint(2**62, ())), 0, self.groups, self.device) if network.training else None
        with megatron_on(self.device), rng or nullcontext():
            return network.logits(unweighted_batch(samples).to(self.device))

    @contextmanager
    def inference(self) -> Iterator[Any]:
        """The network, to be called directly, without gradients or dropout."""
        network = self._whole_network()
        with self._evaluating():
            yield network

    def _whole_network(self) -> Any:
        if self.groups.pipeline.size() > 1 or self.groups.context.size() > 1 or self.config.sequence_parallel:
            raise IsotronError(
                "This needs a layout without pipeline, context or sequence parallelism. Save and restore the model."
            )
        return self.chunks[0]

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        # Sequence parallelism forks the stream even when it draws nothing. Otherwise other threads keep theirs.
        rng = dropout_rng(0, 0, self.groups, self.device) if self.config.sequence_parallel else nullcontext()
        with torch.no_grad(), megatron_on(self.device), rng:
            was_training = self.chunks.training
            try:
                self.chunks.eval()
                yield
            finally:
                self.chunks.train(was_training)

    def _run_schedule(self, batch: GlobalBatch, on_scores: OnScores, forward_only: bool) -> None:
        micro_batches = self._splitter.split(batch)
        pipeline, megatron_config = self.groups.pipeline, self._scheduled[0].config
        schedule = mcore.get_forward_backward_func(
            pipeline.size(), megatron_config.virtual_pipeline_model_parallel_size
        )
        shapes = [self._shape_between_stages(micro_batch) for micro_batch in micro_batches]
        schedule(
            forward_step_func=partial(self._forward_step, on_scores),
            data_iterator=[iter(micro_batches) for _ in self.chunks],
            model=self._scheduled,
            num_microbatches=len(micro_batches),
            seq_length=0,  # The communicator knows the shape of every micro-batch.
            micro_batch_size=0,
            forward_only=forward_only,
            p2p_communicator=Communicator(pipeline, megatron_config, shapes) if pipeline.size() > 1 else None,
            pg_collection=self.groups.for_megatron(),
        )

    def _shape_between_stages(self, batch: MicroBatch) -> Shape:
        rows, length = (batch.source or batch.rows).tokens.shape  # An encoder's stage hands on the source.
        return length // self._splitter.length_multiple, rows, self._scheduled[0].config.hidden_size

    def _forward_step(
        self, on_scores: OnScores, micro_batches: Iterator[MicroBatch], chunk: nn.Module
    ) -> tuple[Tensor, Any]:
        batch = next(micro_batches).to(self.device)
        output: Tensor | dict[str, Scores] = chunk(batch)
        if isinstance(output, Tensor):
            return output, None
        # megatron-core divides the gradient by the sum of these counts, unless that is 0.
        no_tokens = torch.zeros((), dtype=torch.int, device=self.device)
        return on_scores(batch, output), lambda loss: (loss, no_tokens, {})


def _suits_a_ring(architecture: Architecture, groups: Groups, dtype: torch.dtype) -> bool:
    """Transformer Engine's has no sliding window and no fp32, and only causal attention is blind to its padding."""
    if not isinstance(architecture, GPTArchitecture) or architecture.window_size is not None:
        return False
    return groups.context.size() > 1 and suits_flash_attention(dtype, architecture.kv_channels)
