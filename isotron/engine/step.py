"""The step that every model shares: one global batch through megatron-core's schedule, at any layout."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from isotron.allocator import AddressReserve
from isotron.configs.architecture import Architecture, GPTArchitecture
from isotron.configs.model import ModelConfig, prefix_sharing
from isotron.convert.lazy import LazyTensor, assembled
from isotron.data.batching.budget import Budget
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.micro_batches import MicroBatch
from isotron.data.batching.splitter import Splitter, unweighted_batch
from isotron.data.samples import Sample, main_term
from isotron.engine.balancing import Balancing
from isotron.engine.loss_accumulator import LossAccumulator, target_positions
from isotron.engine.out_of_memory import Failure, MicroBatchOutOfMemoryError, free_memory
from isotron.engine.totals import TermTotals
from isotron.errors import IsotronError, is_out_of_memory
from isotron.losses import Objective, TokenBatch
from isotron.nn.backend import Backend
from isotron.nn.dropout import DropoutSites
from isotron.nn.heads import Scores
from isotron.nn.kernel_checks import check_kernels
from isotron.nn.kernel_settings import kernels_on
from isotron.nn.layers import Stage
from isotron.nn.lora import add_adapters
from isotron.nn.recompute import recomputing
from isotron.nn.router import Routing, connect_routers
from isotron.parallel import mcore
from isotron.parallel.data_parallel import DataParallel
from isotron.parallel.groups import Groups, all_gather_objects, all_reduce
from isotron.parallel.patches import cuda_tensor_methods, environment_left_alone, megatron_on
from isotron.parallel.pipeline import Communicator, TensorShape
from isotron.parallel.randomness import borrowed_rng, kernel_rng
from isotron.parallel.shards import Shard, WeightSource, find_shards, gather_whole
from isotron.quiet import quietly
from isotron.seeding import derive_seed

_UNPLANNED_TOKENS = 2048
"""The budget of an engine until a job has chosen one."""

OnScores = Callable[[MicroBatch, Mapping[str, Scores]], Tensor]
"""Called on the last stage for each micro-batch. Gives the loss to run backward from."""


class FrozenModel(Protocol):
    """The parts of a `ModelSpec` that an engine is built from."""

    config: ModelConfig
    architecture: Any

    def build_chunk(self, stage: Stage) -> nn.Module: ...

    def initial_weights(self) -> WeightSource: ...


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
        self.config = config = replace(config, optim=config.optim.on_replicas(groups.replicas.size()))
        self.groups = groups
        self.budget = Budget(_UNPLANNED_TOKENS if config.chooses_micro_batches else config.micro_batch_tokens)
        self.frozen: dict[str, Engine] = {}
        """The task's frozen models, by the names in `Task.frozen_models`."""
        self.architecture = architecture
        self._reserve = AddressReserve()
        with kernels_on(device, dtype):
            installed = Backend.choose(config, device.type, dtype)
            self.backend = check_kernels(installed, config, architecture, groups, device, dtype)
        self._checked_for = device, dtype
        self.chunks = build_chunks(build_chunk, config, groups, device, dtype, self.backend).to(device, dtype)
        self.shards = find_shards(self.chunks, architecture.vocab_size, groups.tensor)
        self._scheduled: list[Any] = list(self.chunks)
        self._dropout = DropoutSites(self.chunks, groups.tensor)
        self._routing = connect_routers(self.chunks)
        self._splitter = Splitter(
            micro_batch_size=config.micro_batch_size,
            packed=config.data.packed_sequence is not False,
            share_prefixes=False if self.backend.has_ring else prefix_sharing(config, architecture),
            cuts_each_segment=self.backend.has_ring,
            data_rank=groups.data.rank(),
            data_size=groups.data.size(),
            context_rank=groups.context.rank(),
            context_size=groups.context.size(),
            length_multiple=groups.tensor.size() if config.sequence_parallel else 1,
            count_multiple=groups.pipeline.size() if config.chunks_per_rank > 1 else 1,
            loads_pictures=groups.pipeline.rank() == 0,
        )
        if config.sequence_parallel and mcore.parallel_state._GLOBAL_MEMORY_BUFFER is None:
            # megatron-core's layers read this scratch buffer from a global.
            mcore.parallel_state._set_global_memory_buffer()

    @property
    def device(self) -> torch.device:
        return self.shards[0].parameter.device  # Asked each time, because a user may move the model.

    @property
    def hidden_size(self) -> int:
        return self._scheduled[0].config.hidden_size

    @property
    def dtype(self) -> torch.dtype:
        return self.shards[0].parameter.dtype

    @torch.no_grad()
    def load(
        self,
        source: WeightSource,
        is_in_base: Callable[[str], bool],
        resumed: WeightSource | None = None,
        will_train: bool = False,
    ) -> None:
        """`is_in_base` tells the weights that a save can leave to its base model, as long as they are frozen.

        `resumed` is a checkpoint's, which takes the place of `source` for the weights that it stores.
        """
        self.loaded_from = source
        self.stored_shards = [shard for shard in self.shards if shard.is_trained or not is_in_base(shard.name)]
        self._exact: dict[Shard, Tensor] = {}
        stored = set(self.stored_shards)
        # Under the distributed optimizer a rank needs only its own range in fp32, and reads that later.
        keeps_digits = will_train and self.dtype != torch.float32 and not self.config.optim.is_distributed
        for shard in self.shards:
            whole = source(shard.name, shard.whole_shape)
            if resumed is not None and shard in stored:
                whole = resumed(shard.name, shard.whole_shape)
            if shard.is_trained and keeps_digits and whole.dtype != self.dtype:
                local = shard.cut(whole, torch.float32)
                shard.parameter.copy_(local)
                self._exact[shard] = local
            else:
                shard.fill(whole)
        self._resumed = resumed

    def load_frozen(self, models: Mapping[str, FrozenModel]) -> None:
        """Build and load the frozen models on this engine's ranks, unless that is done. All ranks call it together."""
        for name in sorted(models.keys() - self.frozen.keys()):
            model = models[name]
            engine = Engine(model.build_chunk, model.config, model.architecture, self.groups, self.device, self.dtype)
            if engine.backend.has_ring != self.backend.has_ring:  # They could not run the same micro-batches.
                raise IsotronError(f"{name} needs model.transformer_engine=false under context parallelism.")
            engine.chunks.requires_grad_(False).eval()
            engine.load(model.initial_weights(), is_in_base=lambda _: True)
            engine.set_budget(self.budget)
            self.frozen[name] = engine

    def set_budget(self, budget: Budget) -> None:
        self.budget = budget
        for engine in self.frozen.values():
            engine.set_budget(budget)

    def take_exact(self, shard: Shard) -> LazyTensor:
        """What a trained weight was loaded from, for its fp32 master. What `load` kept of it is then let go."""
        if (local := self._exact.pop(shard, None)) is not None:
            return assembled(shard.whole_shape, shard.pieces(local.view(-1)))
        return (self._resumed or self.loaded_from)(shard.name, shard.whole_shape)

    def gather(self, shards: Sequence[Shard], local_value: Callable[[Shard], Tensor]) -> dict[str, Tensor]:
        return gather_whole(shards, local_value, self.groups, self.device)

    def with_gradient_buffers(self) -> list[DataParallel]:
        if not isinstance(self._scheduled[0], DataParallel):
            on_cuda = self.device.type == "cuda"
            with megatron_on(self.device):
                self._scheduled = [
                    DataParallel(chunk, self.config.optim, self.groups, on_cuda) for chunk in self.chunks
                ]
            # The schedule holds the reduction back until each chunk's last micro-batch.
            holders = [chunk.no_sync for chunk in self._scheduled]
            self._scheduled[0].config.no_sync_func = holders if len(holders) > 1 else holders[0]
        return self._scheduled

    def wait_for_weights(self) -> None:
        """For whatever reads weights outside a forward pass: after an update, they may still be on their way."""
        for chunk in self._scheduled:
            if isinstance(chunk, DataParallel):
                chunk.wait_for_weights()

    def split(self, batch: GlobalBatch) -> GlobalBatch:
        """Do all of a step's work on the host that can be done ahead of it. Any thread may call it."""
        if batch.budget == self.budget:
            return batch
        batch = self._cut(batch, is_training=not batch.is_for_evaluation)
        if self.device.type != "cuda":
            return batch
        with torch.cuda.device(self.device):  # A new thread would otherwise pin memory through the first GPU.
            return replace(batch, micro_batches=[micro_batch.pinned() for micro_batch in batch.micro_batches or ()])

    def forward_backward(
        self, batch: GlobalBatch, objective: Objective, fields: Mapping[str, Tensor], step: int
    ) -> LossAccumulator:
        """Leaves the gradient of the batch's loss in the buffers, and does not wait for the device."""
        batch = self._cut(batch, is_training=True)
        self.with_gradient_buffers()
        balancing = self._balancing(batch, self._dropout_seed(step))
        accumulator = LossAccumulator(batch, objective, fields, self.groups, self.device, balancing)
        self.backward_from(batch, accumulator.add, step, balancing)
        return accumulator

    def backward_from(
        self, batch: GlobalBatch, on_scores: OnScores, step: int, balancing: Balancing | None = None
    ) -> None:
        """A training step's passes, for whatever loss `on_scores` gives."""
        seed = self._dropout_seed(step)
        batch = self._cut(batch, is_training=True)
        chunks = self.with_gradient_buffers()
        with self._running(), kernel_rng(seed, self.groups, self.device), ExitStack() as steps:
            steps.enter_context(recomputing(self.chunks, self.budget.layers_to_recompute(batch.heaviest_micro_batch)))
            for chunk in chunks:
                steps.enter_context(chunk.training_step())
            self._run_schedule(batch, on_scores, seed, balancing)

    def forward_with_dropout(self, batch: GlobalBatch, on_scores: OnScores, step: int) -> None:
        """That step's forward pass, with its dropout and without gradients."""
        seed = self._dropout_seed(step)
        with torch.no_grad(), self._running(), kernel_rng(seed, self.groups, self.device):
            self._run_schedule(self._cut(batch, is_training=True), on_scores, seed)

    def _dropout_seed(self, step: int) -> int:
        return derive_seed(self.config.seed, "dropout", step)

    def _balancing(self, batch: GlobalBatch, seed: int) -> Balancing | None:
        """For a model with experts. A first pass, with the step's own dropout, counts what the routers choose."""
        architecture = self.architecture
        if not isinstance(architecture, GPTArchitecture) or not architecture.has_experts:
            return None
        micro_batches = batch.micro_batches or ()
        scale_loss = self._scheduled[0].config.grad_scale_func
        balancing = Balancing(batch, micro_batches, self.config, architecture, self.groups, self.device, scale_loss)
        if balancing.needs_first_pass:
            unscored = replace(batch, micro_batches=[replace(each, targets={}) for each in micro_batches])
            with torch.no_grad(), self._running(), kernel_rng(seed, self.groups, self.device):
                self._run_schedule(unscored, lambda *_: torch.zeros((), device=self.device), seed, balancing)
            balancing.end_first_pass()
        return balancing

    def evaluate(
        self, batch: GlobalBatch, objective: Objective, fields: Mapping[str, Tensor], keeps_outputs: bool = False
    ) -> dict[str, TermTotals]:
        accumulator = LossAccumulator(batch, objective, fields, self.groups, self.device, keeps_outputs=keeps_outputs)
        self.forward_only(batch, accumulator.add)
        return accumulator.totals(accumulator.reduce().tolist())

    def score(self, batch: GlobalBatch) -> TokenBatch:
        """Score every supervised token, without gradients or dropout. Every rank gets the whole batch's scores."""
        whole = batch.unscored(self.device)

        def keep(micro_batch: MicroBatch, output: Mapping[str, Scores]) -> Tensor:
            whole.scores[0, target_positions(micro_batch)] = main_term(output).values
            return whole.scores.new_zeros(())

        self.forward_only(batch, keep)
        all_reduce(whole.scores, self.groups.replicas, self.groups.pipeline)
        return whole

    def forward_only(self, batch: GlobalBatch, on_scores: OnScores) -> None:
        with self._evaluating():
            self._run_schedule(self._cut(batch, is_training=False), on_scores)

    def has_finite_scores(self, batch: GlobalBatch) -> bool:
        """All ranks call it together, and get the same answer."""
        total = torch.zeros((), device=self.device)

        def add(micro_batch: MicroBatch, output: Mapping[str, Scores]) -> Tensor:
            total.add_(main_term(output).values.float().sum())
            return torch.zeros_like(total)

        self.forward_only(batch, add)
        return bool(all_reduce(total, self.groups.replicas, self.groups.pipeline).isfinite())

    def logits(self, samples: Sequence[Sample]) -> Any:
        """The network's full output, for padded rows."""
        network = self._whole_network()
        batch = unweighted_batch(samples).to(self.device)
        with self._running(), ExitStack() as stack:
            if network.training:
                seed = int(torch.randint(2**62, ()))
                stack.enter_context(kernel_rng(seed, self.groups, self.device))
                self._dropout.draw_for(batch, seed)
            return network.logits(batch)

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
        self.wait_for_weights()
        return self.chunks[0]

    @contextmanager
    def _running(self) -> Iterator[None]:
        device = self.device
        dtype = self.dtype
        with kernels_on(device, dtype):
            if self._checked_for != (device, dtype):  # The user has moved or cast the model.
                check_kernels(Backend(), self.config, self.architecture, Groups.alone(), device, dtype)
                self._checked_for = device, dtype
            try:
                yield
            finally:
                self._routing.value = None

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        # Only sequence parallelism needs the random state here: it forks that state even without dropout.
        rng = kernel_rng(0, self.groups, self.device) if self.config.sequence_parallel else nullcontext()
        with torch.no_grad(), self._running(), rng:
            was_training = self.chunks[0].training
            try:
                self.chunks.eval()
                yield
            finally:
                self.chunks.train(was_training)

    def _cut(self, batch: GlobalBatch, is_training: bool) -> GlobalBatch:
        """Cut out this rank's micro-batches, unless that was done ahead of time for the same budget."""
        budget = self.budget
        if batch.budget == budget:
            return batch
        splitter = replace(self._splitter, micro_batch_tokens=budget.tokens)
        if is_training and self.config.dropout_keys:  # Each sample has its own masks, so it shares no activations.
            splitter = replace(splitter, share_prefixes=False)
        return replace(splitter.cut(batch), budget=budget)

    def _run_schedule(
        self,
        batch: GlobalBatch,
        on_scores: OnScores,
        dropout_seed: int | None = None,
        balancing: Balancing | None = None,
    ) -> None:
        """Run this rank's micro-batches forward, and also backward if gradients are on."""
        micro_batches = batch.micro_batches or ()
        routings = balancing.routings if balancing else [None] * len(micro_batches)
        pipeline = self.groups.pipeline
        megatron_config = self._scheduled[0].config
        schedule = mcore.get_forward_backward_func(
            pipeline.size(), megatron_config.virtual_pipeline_model_parallel_size
        )
        shapes = [self._shape_between_stages(micro_batch) for micro_batch in micro_batches]
        # A pipeline has at most two micro-batches in flight for each chunk of each other stage.
        in_flight: deque[MicroBatch] = deque(maxlen=1 + 2 * (pipeline.size() - 1) * len(self.chunks))
        self._reserve.hold()
        failure = None
        try:
            schedule(
                forward_step_func=partial(self._forward_step, on_scores, dropout_seed, in_flight),
                data_iterator=[zip(micro_batches, routings, strict=True) for _ in self.chunks],
                model=self._scheduled,
                num_microbatches=len(micro_batches),
                seq_length=0,  # The communicator knows the shape of every micro-batch.
                micro_batch_size=0,
                forward_only=not torch.is_grad_enabled(),
                p2p_communicator=Communicator(pipeline, megatron_config, shapes) if pipeline.size() > 1 else None,
                pg_collection=self.groups.for_megatron(),
            )
        except (MemoryError, RuntimeError) as error:
            is_reducing = any(isinstance(chunk, DataParallel) and chunk.is_reducing for chunk in self._scheduled)
            if not is_out_of_memory(error) or is_reducing or not in_flight:
                raise
            failure = self._failure(in_flight, batch)
        # Only out here has the traceback let go of the failed pass's activations.
        if failures := self._failures_of_all_ranks(failure, balancing):
            raise MicroBatchOutOfMemoryError(failures)

    def _failure(self, in_flight: Iterable[MicroBatch], batch: GlobalBatch) -> Failure:
        in_training = torch.is_grad_enabled()
        recomputed = self.budget.layers_to_recompute(batch.heaviest_micro_batch)
        has_more = self.config.chooses_recompute and recomputed < self.config.most_layers_in_a_chunk(self.architecture)
        return Failure.among(in_flight, batch, in_training, can_recompute=in_training and has_more)

    def _failures_of_all_ranks(self, own: Failure | None, balancing: Balancing | None) -> list[Failure]:
        """Tell the other data ranks whether this one ran out of memory, and hear the same from them.

        Under any other layout a failed rank has left the others in a collective of a layer, and cannot tell them.
        """
        if not self.config.is_data_parallel_only:
            return [own] if own else []
        if own:
            mcore.forget_failed_pass(self.chunks)
            self._reserve.release()
            free_memory(self.device)
            if balancing:
                balancing.join_counting()
            if own.in_training:
                self._scheduled[0].join_reductions()
        if not all_reduce(torch.tensor(int(own is not None)), self.groups.host):
            return []
        return [failure for failure in all_gather_objects(own, self.groups.host) if failure]

    def _shape_between_stages(self, batch: MicroBatch) -> TensorShape:
        rows, length = (batch.source or batch.rows).tokens.shape  # An encoder's stage hands on the source.
        return length // self._splitter.length_multiple, rows, self.hidden_size

    def _forward_step(
        self,
        on_scores: OnScores,
        dropout_seed: int | None,
        in_flight: deque[MicroBatch],
        micro_batches: Iterator[tuple[MicroBatch, Routing | None]],
        chunk: nn.Module,
    ) -> tuple[Tensor, Any]:
        batch, self._routing.value = next(micro_batches)
        in_flight.append(batch)
        batch = batch.to(self.device)
        if dropout_seed is not None:
            self._dropout.draw_for(batch, dropout_seed)
        output: Tensor | dict[str, Scores] = chunk(batch)
        if isinstance(output, Tensor):
            return output, None
        scores = {term: output[term].spread(batch.targets[term]) for term in output}
        # With a count beside it, megatron-core leaves the loss as it is. Nothing is divided by the count.
        no_tokens = torch.zeros((), dtype=torch.int, device=self.device)
        return on_scores(batch, scores), lambda loss: (loss, no_tokens, {})


def build_chunks(
    build_chunk: Callable[[Stage], nn.Module],
    config: ModelConfig,
    groups: Groups,
    device: torch.device,
    dtype: torch.dtype,
    backend: Backend,
) -> nn.ModuleList:
    """With no values in their weights yet."""
    stages = [Stage(config, groups, dtype, backend, chunk) for chunk in range(config.chunks_per_rank)]
    with megatron_on(device), cuda_tensor_methods(device), borrowed_rng(device), environment_left_alone(), quietly():
        chunks = nn.ModuleList(map(build_chunk, stages))
        if lora := config.peft.lora:
            for chunk in chunks:
                add_adapters(chunk, lora, groups.tensor)
    return chunks
