"""The step that every model shares: one global batch through megatron-core's schedule, at any layout."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isotron.configs.model import ModelConfig
from isotron.data.batches import GlobalBatch, MicroBatch, Splitter
from isotron.data.samples import Sample
from isotron.engine import mcore
from isotron.engine.adapter import cuda_tensor_methods, megatron_on
from isotron.engine.groups import Groups, all_reduce
from isotron.engine.layers import Stage
from isotron.engine.output_layer import Scores
from isotron.engine.pipeline import Communicator, Shape
from isotron.engine.randomness import borrowed_rng, dropout_rng
from isotron.engine.shards import Shard, WeightSource, find_shards, gather_whole
from isotron.errors import IsotronError
from isotron.losses import weighted_loss


@dataclass(frozen=True)
class Totals:
    """One term of the loss, summed over all ranks and micro-batches."""

    loss: float
    token_loss_sum: float
    tokens: float
    correct: float


class Engine:
    """This rank's chunks of a network, and the means to run them."""

    def __init__(
        self,
        build_chunk: Callable[[Stage], nn.Module],
        config: ModelConfig,
        vocab_size: int,
        groups: Groups,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.config, self.groups, self.device, self.dtype = config, groups, device, dtype
        stages = [Stage(config, groups, dtype, chunk) for chunk in range(config.chunks_per_rank)]
        with megatron_on(device), cuda_tensor_methods(device), borrowed_rng(device):
            self.chunks = nn.ModuleList(map(build_chunk, stages)).to(device, dtype)
        self.shards = find_shards(self.chunks, vocab_size, groups.tensor)
        self._scheduled: list[Any] = list(self.chunks)
        self._splitter = Splitter(
            micro_batch_size=config.micro_batch_size,
            packed=config.data.packed_sequence is not False,
            data_rank=groups.data.rank(),
            data_size=groups.data.size(),
            context_rank=groups.context.rank(),
            context_size=groups.context.size(),
            length_multiple=groups.tensor.size() if config.sequence_parallel else 1,
            count_multiple=groups.pipeline.size() if config.chunks_per_rank > 1 else 1,
        )
        if config.sequence_parallel and mcore.parallel_state._GLOBAL_MEMORY_BUFFER is None:
            mcore.parallel_state._set_global_memory_buffer()  # Scratch space that its layers cannot be handed.

    @torch.no_grad()
    def load(self, source: WeightSource) -> None:
        self.loaded_from = source
        for shard in self.shards:
            shard.parameter.copy_(shard.cut(source(shard.name, shard.whole_shape)))

    def gather(self, local_value: Callable[[Shard], Tensor], only_trained: bool = False) -> dict[str, Tensor]:
        shards = [shard for shard in self.shards if shard.is_trained or not only_trained]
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

    def forward_backward(self, batch: GlobalBatch, step: int) -> dict[str, Totals]:
        """Leaves the gradient of the batch's loss in the buffers."""
        with megatron_on(self.device), dropout_rng(self.config.seed, step, self.groups, self.device):
            for chunk in self.with_gradient_buffers():
                chunk.zero_grad_buffer()
            return self._run_schedule(batch, forward_only=False)

    @torch.no_grad()
    def evaluate(self, batch: GlobalBatch) -> dict[str, Totals]:
        with megatron_on(self.device), dropout_rng(self.config.seed, 0, self.groups, self.device):
            return self._run_schedule(batch, forward_only=True)

    def logits(self, samples: Sequence[Sample]) -> Any:
        """The network's full output, for padded rows."""
        if self.groups.pipeline.size() > 1 or self.groups.context.size() > 1 or self.config.sequence_parallel:
            raise IsotronError("Calling a model needs a layout without pipeline, context or sequence parallelism.")
        batch = Splitter(micro_batch_size=len(samples), packed=False).collate(
            GlobalBatch(samples, {}), range(len(samples))
        )
        network: Any = self.chunks[0]
        seed = int(torch.randint(2**62, ())) if network.training else 0
        with megatron_on(self.device), dropout_rng(seed, 0, self.groups, self.device):
            return network.logits(batch.to(self.device))

    def _run_schedule(self, batch: GlobalBatch, forward_only: bool) -> dict[str, Totals]:
        micro_batches = self._splitter.split(batch)
        pipeline, megatron_config = self.groups.pipeline, self._scheduled[0].config
        schedule = mcore.get_forward_backward_func(
            pipeline.size(), megatron_config.virtual_pipeline_model_parallel_size
        )
        shapes = [self._shape_between_stages(micro_batch) for micro_batch in micro_batches]
        reports = schedule(
            forward_step_func=self._forward_step,
            data_iterator=[iter(micro_batches) for _ in self.chunks],
            model=self._scheduled,
            num_microbatches=len(micro_batches),
            seq_length=0,  # The communicator knows the shape of every micro-batch.
            micro_batch_size=0,
            forward_only=forward_only,
            p2p_communicator=Communicator(pipeline, megatron_config, shapes) if pipeline.size() > 1 else None,
            pg_collection=self.groups.for_megatron(),
        )
        # Only the last stage has reports. Its tensor ranks all hold the same ones.
        totals = sum(reports, torch.zeros(len(batch.terms), 4, dtype=torch.float64, device=self.device))
        rows = all_reduce(totals, self.groups.replicas, pipeline).tolist()
        return {term: Totals(*row) for term, row in zip(batch.terms, rows, strict=True)}

    def _shape_between_stages(self, batch: MicroBatch) -> Shape:
        rows, length = (batch.source or batch.rows).tokens.shape  # An encoder's stage hands on the source.
        return length // self._splitter.length_multiple, rows, self._scheduled[0].config.hidden_size

    def _forward_step(self, micro_batches: Iterator[MicroBatch], chunk: nn.Module) -> tuple[Tensor, Any]:
        batch = next(micro_batches).to(self.device)
        output: Tensor | dict[str, Scores] = chunk(batch)
        if isinstance(output, Tensor):
            return output, None
        losses = {term: weighted_loss(output[term].losses, batch.targets[term].weights) for term in batch.targets}
        report = torch.stack([_report(loss, output[term]) for term, loss in losses.items()])
        # megatron-core divides the gradient by the sum of these counts, unless that is 0.
        no_tokens = torch.zeros((), dtype=torch.int, device=self.device)
        return torch.stack(list(losses.values())).sum(), lambda loss: (loss, no_tokens, report)


@torch.no_grad()
def _report(loss: Tensor, scores: Scores) -> Tensor:
    """The fields of `Totals`, left on the device."""
    sums = (loss, scores.losses.double().sum(), torch.ones_like(scores.correct).sum(), scores.correct.sum())
    return torch.stack([value.double() for value in sums])
