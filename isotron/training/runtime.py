"""A model's working parts: its data, its engine and its optimizer. These outlive any one trainer."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from torch import nn

from isotron.checkpoint.held_tensors import held_tensors, with_whole_tensors
from isotron.checkpoint.save_load import checkpoint_weights
from isotron.configs.job import Job
from isotron.convert.lazy import LazyTensor, assembled
from isotron.convert.saved_model import has_weights, write_saved_model
from isotron.convert.source import ModelSource
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.loaders import EvaluationLoader
from isotron.data.chunking import in_batches
from isotron.data.samples import Sample, main_term
from isotron.engine.first_pass import FirstPass
from isotron.engine.step import Engine
from isotron.engine.totals import TermTotals
from isotron.errors import IsotronError
from isotron.losses import Objective
from isotron.optim.megatron import MegatronOptimizer
from isotron.parallel.groups import Groups, all_reduce
from isotron.parallel.shards import WeightSource
from isotron.runs.data_module import DataModule
from isotron.runs.identity import Identity
from isotron.specs.base import ModelSpec
from isotron.specs.weights import initial_weights, is_in_base, reference_weights, row_rate_factors
from isotron.training.budgeting import Budgeting
from isotron.training.world import World

logger = logging.getLogger("isotron")

T = TypeVar("T")

_SAMPLES_SCORED_AT_ONCE = 256
_CPU = torch.device("cpu")
WRONG_TRAINER = "An Isotron model needs a Trainer from isotron.build_trainer(cfg)."


class Runtime:
    """The state behind a model, kept apart from it so that none of this becomes public interface."""

    def __init__(self, spec: ModelSpec[Any]) -> None:
        self.spec = spec
        self.config = spec.config
        self.network = nn.ModuleList()
        """The engine's chunks, once it is built. The model registers this list, and so has their parameters."""
        self.optimizer: MegatronOptimizer | None = None
        self.budgeting = Budgeting(spec)
        self._trainer: Trainer | None = None
        self._job: Job | None = None
        self._data: DataModule | None = None
        self._engine: Engine | None = None
        self._first_passes: dict[bool, FirstPass] = {}

    def attach(self, trainer: Trainer | None, job: Job | None) -> None:
        """Record the model's new trainer. `job` is None if Isotron did not build that trainer."""
        if job is None or self._job is None or job.trainer != self._job.trainer:
            self._data = None
        self._trainer, self._job = trainer, job

    @property
    def trainer(self) -> Trainer:
        assert self._trainer is not None
        return self._trainer

    @property
    def job(self) -> Job:
        if self._job is None:
            raise IsotronError(WRONG_TRAINER)
        return self._job

    @property
    def data(self) -> DataModule:
        if self._data is None:
            self._data = DataModule(self.spec, self.job.trainer, self.warn, lambda: self.trainer.global_step)
        return self._data

    @property
    def evaluation_loader(self) -> EvaluationLoader:
        loader = self.data.evaluation("test" if self.trainer.testing else "validation")
        assert loader is not None
        return loader

    @property
    def engine(self) -> Engine:
        """The engine. If no trainer has built it yet, it is built on the CPU."""
        if self._engine is None:
            self.build_alone()
        assert self._engine is not None
        return self._engine

    @property
    def is_only_scored(self) -> bool:
        """True if a trainer validates or tests the model as it was restored, without training it."""
        trainer = self._trainer
        return trainer is not None and trainer.state.fn != "fit" and self.optimizer is None and not trainer.ckpt_path

    @property
    def first_pass(self) -> FirstPass:
        """The objective's first pass. Its reference depends on whether the model is trained or only scored."""
        spec, is_only_scored = self.spec, self.is_only_scored
        if is_only_scored not in self._first_passes:
            reference = reference_weights(spec, is_only_scored)
            first_pass = FirstPass(self.engine, spec.objective, spec.architecture.position_limit, reference)
            self._first_passes = {is_only_scored: first_pass}
        return self._first_passes[is_only_scored]

    # Building.

    def take_shapes_from(self, identity: Identity) -> bool:
        """Give the model the head and the vocabulary of the run that it resumes. Return whether that changed it.

        A new head's labels follow from the data, which may have been edited since, or be read differently today.
        """
        return self._change_spec(self.spec.with_resumed_head(identity).with_resumed_vocabulary(identity))

    @contextmanager
    def using(self, spec: ModelSpec[Any], for_good: bool) -> Iterator[None]:
        """Switch to a spec that has other data, either for good or until the block ends."""
        before, data = self.spec, self._data
        self._change_spec(spec)
        try:
            yield
        finally:
            if not for_good:
                self._change_spec(before)
                self._data = data

    def _change_spec(self, spec: ModelSpec[Any]) -> bool:
        """Drop what was built for the current spec and does not fit `spec`. Return whether the network was."""
        before, self.spec, self.config = self.spec, spec, spec.config
        if self.spec is not before:
            self._data = None
        if (spec.architecture, spec.new_tokens) == (before.architecture, before.new_tokens):
            return False
        self._engine = None
        self.budgeting = Budgeting(self.spec)
        return True

    def choose_budget(self, world: World, stage: str) -> None:
        """Choose the micro-batch size for one of Lightning's stages, or refuse a job that cannot fit."""
        data, is_training = self.data, stage == "fit"
        loader = data.training if is_training else data.evaluation("test" if stage == "test" else "validation")
        assert loader is not None
        steps = self.job.trainer.total_steps(len(loader)) if is_training else len(loader)
        self.budgeting.choose_for_job(world, self.job.device_memory_gib, loader, steps, is_training)

    def build_alone(self, device: torch.device = _CPU, dtype: torch.dtype = torch.float32) -> None:
        """Build the whole network in this process, without a process group."""
        if not self.config.is_data_parallel_only:
            raise IsotronError("A model that is split over ranks has weights only once its trainer has started.")
        self.build(Groups.alone(), device, dtype, will_train=False, checkpoint=None)

    def build(
        self, groups: Groups, device: torch.device, dtype: torch.dtype, will_train: bool, checkpoint: Path | None
    ) -> bool:
        """Build the engine and return True, or keep the current one if its groups, device and dtype match.

        The weights come from `checkpoint`, from the engine that is replaced, or from the spec, in that order.
        """
        spec, old = self.spec, self._engine
        if old is not None and (old.groups, old.device, old.dtype) == (groups, device, dtype):
            return False
        config = spec.network_config
        if self._trainer is None and config.transformer_engine is None:  # TE's layers could not move to a CPU later.
            config = replace(config, transformer_engine=False)
        weights = initial_weights(spec) if old is None else self._current_weights()
        engine = Engine(spec.build_chunk, config, spec.architecture, groups, device, dtype)
        resumed = checkpoint_weights(checkpoint) if checkpoint else None
        engine.load(weights, partial(is_in_base, spec), resumed, will_train)
        self._engine, self.optimizer, self._first_passes = engine, None, {}
        del self.network[:]
        self.network.extend(engine.chunks.train(self.network.training))
        return True

    def build_optimizer(self) -> MegatronOptimizer:
        """Build the optimizer, or keep the one that has trained this engine before."""
        if self.optimizer is None:
            engine = self.engine
            factors = row_rate_factors(self.spec, engine.shards)
            self.optimizer = MegatronOptimizer(
                engine.config, engine.with_gradient_buffers(), engine.shards, engine.groups, engine.take_exact, factors
            )
        return self.optimizer

    def _current_weights(self) -> WeightSource:
        """Copy this rank's weights. They suffice, because the new engine has the same layout or the old was whole."""
        engine = self.engine
        engine.wait_for_weights()
        whole = {}
        for shard in engine.shards:
            if self.optimizer is not None and shard.is_trained:
                pieces = shard.pieces(self.optimizer.read(shard, "weight").view(-1))
            else:
                pieces = shard.unrounded(engine.loaded_from(shard.name, shard.whole_shape))
            whole[shard.name] = assembled(shard.whole_shape, pieces)
        return lambda name, shape: whole[name]

    # Scoring and saving. All ranks call these together.

    def within_budget(self, batch: GlobalBatch, attempt: Callable[[GlobalBatch], T]) -> T:
        """Call `attempt` with the batch split for the budget, and retry with a smaller budget if memory runs out."""
        return self.budgeting.run(self.engine, batch, self._trainer.global_step if self._trainer else 0, attempt)

    def evaluate(self, batch: GlobalBatch) -> dict[str, TermTotals]:
        """Score a batch of validation or test data."""
        task = self.spec.task
        return self.within_budget(batch, lambda split: task.evaluate(self.engine, split, self.first_pass.fields(split)))

    def evaluate_each(self, samples: Sequence[Sample], objective: Objective) -> list[float]:
        """Compute the objective's value for each sample."""
        engine = self.engine
        values = []
        for group in in_batches(samples, _SAMPLES_SCORED_AT_ONCE):
            batch = replace(GlobalBatch.weighted(group, "per_sample", 1), is_for_evaluation=True)
            self.budgeting.choose_for_scoring(engine, batch)
            totals = self.within_budget(batch, lambda split: engine.evaluate(split, objective, {}))
            values += main_term(totals).by_sample
        return values

    def max_over_ranks(self, value: float) -> float:
        """Take the maximum on the host, without waiting for the device."""
        own = torch.tensor(value, dtype=torch.float64)
        return all_reduce(own, self.engine.groups.host, op=torch.distributed.ReduceOp.MAX).item()

    def any_rank(self, flag: bool) -> bool:
        return bool(self.max_over_ranks(flag))

    def wait_for_weights(self) -> None:
        if self._engine is not None:
            self._engine.wait_for_weights()

    def save(self, folder: Path) -> None:
        if (source := self.spec.source) and _depends_on(source, folder):
            raise IsotronError(f"{folder} is the base of {source.name}, so it is left alone. Choose another path.")
        description, tokenizer = self.spec.description, self.spec.tokenizer.backend
        self._with_whole_weights(lambda weights: write_saved_model(folder, description, weights, tokenizer))

    def is_saved_in(self, folder: Path) -> bool:
        """Tell whether the saved model in `folder` has exactly the current weights."""
        return self._with_whole_weights(lambda weights: has_weights(folder, weights))

    def _with_whole_weights(self, action: Callable[[dict[str, LazyTensor]], T]) -> T:
        held = held_tensors(self.engine, self.optimizer, "weight")
        return with_whole_tensors(held, action, self.engine.groups.waiting)

    # Messages, which only rank 0 prints.

    def inform(self, message: str) -> None:
        if self.trainer.is_global_zero:
            logger.info(message)

    def warn(self, message: str) -> None:
        if self.trainer.is_global_zero:
            logger.warning(message)


def runtime_of(model: object) -> Runtime:
    """Return a model's runtime, and refuse a model that is not one of Isotron's."""
    runtime = getattr(model, "_runtime", None)
    if not isinstance(runtime, Runtime):
        raise IsotronError(f"A Trainer from isotron.build_trainer runs Isotron's models, not {type(model).__name__}.")
    return runtime


def _depends_on(source: ModelSource[Any], folder: Path) -> bool:
    """Tell whether stored adapters need the model in `folder`, directly or through other adapters."""
    with suppress(IsotronError):  # A base that is gone cannot be overwritten.
        bases = source.bases.values()
        return any(base.path.resolve() == folder.resolve() or _depends_on(base, folder) for base in bases)
    return False
