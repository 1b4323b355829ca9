"""The step that every model shares: split a global batch, run it forward and backward, and add up its loss."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from isotron.allocator import AddressReserve
from isotron.configs.model import ModelConfig, prefix_sharing
from isotron.data.batching.budget import Budget
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.micro_batches import MicroBatch
from isotron.data.batching.splitter import Splitter
from isotron.data.samples import main_term
from isotron.engine.balancing import Balancing
from isotron.engine.local_model import LocalModel
from isotron.engine.loss_accumulator import LossAccumulator, target_positions
from isotron.engine.schedule import OnScores, Pass
from isotron.engine.totals import TermTotals
from isotron.errors import IsotronError
from isotron.losses import Objective, TokenBatch
from isotron.nn.heads import Scores
from isotron.nn.kernels import kernel_rng
from isotron.nn.layers import Stage
from isotron.parallel.groups import all_reduce
from isotron.parallel.patches import recomputing
from isotron.seeding import derive_seed

_UNPLANNED_TOKENS = 2048
"""The tokens in a micro-batch until a job has chosen a budget."""


class FrozenModel(Protocol):
    """The parts of a `ModelSpec` that an engine is built from."""

    config: ModelConfig
    architecture: Any
    source: Any

    def build_chunk(self, stage: Stage) -> nn.Module: ...


class Engine(LocalModel):
    """Runs global batches through this rank's part of a network. All ranks call its passes together."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        config, groups = self.config, self.groups
        self.budget = Budget(_UNPLANNED_TOKENS if config.chooses_micro_batches else config.micro_batch_tokens)
        self.frozen: dict[str, Engine] = {}
        """The task's frozen models, by their keys in `Task.frozen_models`."""
        self._reserve = AddressReserve()
        self._splitter = Splitter(
            micro_batch_size=config.micro_batch_size,
            packed=config.data.packed_sequence is not False,
            share_prefixes=False if self.backend.has_ring else prefix_sharing(config, self.architecture),
            cuts_each_segment=self.backend.has_ring,
            data_rank=groups.data.rank(),
            data_size=groups.data.size(),
            context_rank=groups.context.rank(),
            context_size=groups.context.size(),
            length_multiple=groups.tensor.size() if config.sequence_parallel else 1,
            count_multiple=groups.pipeline.size() if config.chunks_per_rank > 1 else 1,
            loads_images=groups.pipeline.rank() == 0,
        )

    def load_frozen(self, models: Mapping[str, FrozenModel]) -> None:
        """Build and load the frozen models on this engine's ranks. Those that are loaded already are kept."""
        for name in sorted(models.keys() - self.frozen.keys()):
            model = models[name]
            engine = Engine(model.build_chunk, model.config, model.architecture, self.groups, self.device, self.dtype)
            if engine.backend.has_ring != self.backend.has_ring:  # They could not run the same micro-batches.
                raise IsotronError(f"{name} needs model.transformer_engine=false under context parallelism.")
            engine.chunks.requires_grad_(False).eval()
            engine.load(model.source.weights(), is_in_base=lambda _: True)
            engine.set_budget(self.budget)
            self.frozen[name] = engine

    def set_budget(self, budget: Budget) -> None:
        self.budget = budget
        for engine in self.frozen.values():
            engine.set_budget(budget)

    def split(self, batch: GlobalBatch) -> GlobalBatch:
        """Cut out and pin this rank's micro-batches. Any thread may call this, ahead of the step."""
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
        """Accumulate the gradient of the batch's loss in the gradient buffers, without waiting for the device."""
        batch = self._cut(batch, is_training=True)
        balancing = self._balancing(batch, step)
        accumulator = LossAccumulator(self, batch, objective, fields, balancing)
        self.backward_from(batch, accumulator.add, step, balancing)
        return accumulator

    def backward_from(
        self, batch: GlobalBatch, on_scores: OnScores, step: int, balancing: Balancing | None = None
    ) -> None:
        """Run forward and backward for the loss that `on_scores` returns, plus the routers' losses in `balancing`."""
        batch = self._cut(batch, is_training=True)
        chunks = self.with_gradient_buffers()
        recomputed = self.budget.layers_to_recompute(batch.heaviest_micro_batch)
        with self._dropout_of(step) as seed, recomputing(self.chunks, recomputed), ExitStack() as stack:
            for chunk in chunks:
                stack.enter_context(chunk.training_step())
            self._run_schedule(batch, on_scores, seed, balancing)

    def forward_with_dropout(
        self, batch: GlobalBatch, on_scores: OnScores, step: int, balancing: Balancing | None = None
    ) -> None:
        """Run forward without gradients, but with the dropout masks of that training step."""
        with torch.no_grad(), self._dropout_of(step) as seed:
            self._run_schedule(self._cut(batch, is_training=True), on_scores, seed, balancing)

    def forward_only(self, batch: GlobalBatch, on_scores: OnScores) -> None:
        """Run forward without gradients or dropout."""
        with self.evaluating():
            self._run_schedule(self._cut(batch, is_training=False), on_scores)

    def evaluate(
        self, batch: GlobalBatch, objective: Objective, fields: Mapping[str, Tensor], keeps_outputs: bool = False
    ) -> dict[str, TermTotals]:
        accumulator = LossAccumulator(self, batch, objective, fields, keeps_outputs=keeps_outputs)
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

    def has_finite_scores(self, batch: GlobalBatch) -> bool:
        """Check that the batch's scores are finite. Every rank gets the same answer."""
        total = torch.zeros((), device=self.device)

        def add(micro_batch: MicroBatch, output: Mapping[str, Scores]) -> Tensor:
            total.add_(main_term(output).values.float().sum())
            return torch.zeros_like(total)

        self.forward_only(batch, add)
        return bool(all_reduce(total, self.groups.replicas, self.groups.pipeline).isfinite())

    def _cut(self, batch: GlobalBatch, is_training: bool) -> GlobalBatch:
        """Cut out this rank's micro-batches, unless that was done ahead of time for the same budget."""
        budget = self.budget
        if batch.budget == budget:
            return batch
        splitter = replace(self._splitter, micro_batch_tokens=budget.tokens)
        if is_training and self.config.dropout_keys:  # Each sample has its own dropout, so none shares activations.
            splitter = replace(splitter, share_prefixes=False)
        return replace(splitter.cut(batch), budget=budget)

    def _balancing(self, batch: GlobalBatch, step: int) -> Balancing | None:
        """Prepare the routers' losses, if there are experts. That may take a first pass, to count their choices."""
        if not self.architecture.has_experts:
            return None
        balancing = Balancing(self, batch)
        if balancing.needs_first_pass:
            unscored = replace(batch, micro_batches=[replace(each, targets={}) for each in batch.micro_batches or ()])
            self.forward_with_dropout(unscored, lambda *_: torch.zeros((), device=self.device), step, balancing)
            balancing.end_first_pass()
        return balancing

    @contextmanager
    def _dropout_of(self, step: int) -> Iterator[int]:
        """Seed the kernels' random state for a training step, and yield the seed of its dropout masks."""
        seed = derive_seed(self.config.seed, "dropout", step)
        with self._running(), kernel_rng(seed, self.groups, self.device):
            yield seed

    def _run_schedule(
        self, batch: GlobalBatch, on_scores: OnScores, seed: int | None = None, balancing: Balancing | None = None
    ) -> None:
        Pass(self, batch, on_scores, seed, balancing).run(self._reserve)
