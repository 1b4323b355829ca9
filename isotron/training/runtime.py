"""The working parts behind a model. `training/` and `commands/` reach a model through these and nothing else."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from torch import nn

from isotron.checkpoint.held_tensors import held_tensors, with_whole_tensors
from isotron.checkpoint.save_load import checkpoint_weights
from isotron.configs.trainer import TrainerConfig
from isotron.convert.lazy import LazyTensor, assembled
from isotron.convert.saved_model import has_weights, write_saved_model
from isotron.convert.source import Source
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.lazy_samples import LazySamples
from isotron.data.chunking import in_batches
from isotron.data.samples import Sample, main_term
from isotron.engine.first_pass import FirstPass
from isotron.engine.step import Engine
from isotron.engine.totals import TermTotals
from isotron.errors import IsotronError
from isotron.losses import Objective
from isotron.losses.weights import MICRO_BATCH_MEAN_WARNING
from isotron.nn.backend import Backend, dropout_warnings
from isotron.optim.megatron import MegatronOptimizer
from isotron.parallel.groups import Groups
from isotron.parallel.shards import WeightSource
from isotron.runs.data_module import DataModule
from isotron.runs.identity import Identity
from isotron.specs.base import ModelSpec
from isotron.training.budgeting import Budgeting
from isotron.training.strategy import MegatronStrategy

logger = logging.getLogger("isotron")

T = TypeVar("T")

_SAMPLES_SCORED_AT_ONCE = 256
_CPU = torch.device("cpu")


class Runtime:
    """It is kept apart from the model so that none of it becomes part of the public interface."""

    def __init__(self, spec: ModelSpec[Any]) -> None:
        self.spec = spec
        self.config = spec.config
        self.trainer: Trainer | None = None
        self.network = nn.ModuleList()
        """The engine's chunks, once it is built. The model registers this list, and so has their parameters."""
        self.optimizer: MegatronOptimizer | None = None
        self.untried_since: GlobalBatch | None = None
        """The batch of the latest update, until a forward pass has shown that the weights still work."""
        self.budgeting = Budgeting(spec)
        self._engine: Engine | None = None
        self._first_passes: dict[bool, FirstPass] = {}
        self._data: DataModule | None = None
        self._data_limits: TrainerConfig | None = None

    @property
    def strategy(self) -> MegatronStrategy:
        strategy = self.trainer and self.trainer.strategy
        if not isinstance(strategy, MegatronStrategy):
            raise IsotronError("An Isotron model needs a Trainer from isotron.build_trainer(cfg).")
        return strategy

    @property
    def data(self) -> DataModule:
        limits = self.strategy.config
        if self._data is None or self._data_limits != limits:
            self._data = DataModule(self.spec, limits, self.warn, self._steps_done)
            self._data_limits = limits
        return self._data

    @property
    def engine(self) -> Engine:
        """Before a trainer has started, asking for it builds it on the CPU."""
        return self._engine or self.build_alone()

    @property
    def first_pass(self) -> FirstPass:
        """The objective's first pass. Its reference depends on whether the model is trained or only scored."""
        spec = self.spec
        is_only_scored = self._is_only_scored
        if is_only_scored not in self._first_passes:
            reference = spec.reference_weights(is_only_scored)
            first_pass = FirstPass(self.engine, spec.objective, spec.architecture.position_limit, reference)
            self._first_passes = {is_only_scored: first_pass}
        return self._first_passes[is_only_scored]

    def take_labels_from(self, identity: Identity) -> bool:
        """Give a classifier or a tagger the head of the run that it resumes. Return whether that changed it.

        A new head's labels follow from the data, which may have been edited since, or be read differently today.
        """
        before = self.spec
        self.spec = before.with_resumed_head(identity)
        if self.spec is not before:
            self._data = None
        if self.spec.architecture == before.architecture:
            return False
        self._engine = None
        self.budgeting = Budgeting(self.spec)
        return True

    def check_trainer(self) -> None:
        cluster = self.strategy.cluster
        if problem := cluster.fit_problem(self.config):
            raise IsotronError(problem)
        Backend.choose(self.config, cluster.accelerator, cluster.dtype)

    def choose_budget(self, stage: str) -> None:
        """Choose the micro-batches for one of Lightning's stages, or refuse a job that cannot fit."""
        data = self.data
        is_training = stage == "fit"
        loader = data.training if is_training else data.evaluation("test" if stage == "test" else "validation")
        assert loader is not None
        steps = self.strategy.config.total_steps(len(loader)) if is_training else len(loader)
        self.budgeting.choose_for_job(self.strategy, loader, steps, is_training)

    def run(self, batch: GlobalBatch, attempt: Callable[[GlobalBatch], T]) -> T:
        """Call `attempt` with the batch cut for the budget, and again with a smaller one if memory runs out."""
        step = self.trainer.global_step if self.trainer else 0
        return self.budgeting.run(self.engine, batch, step, attempt)

    def evaluate(self, batch: GlobalBatch) -> dict[str, TermTotals]:
        """Score a batch of validation or test data. All ranks call this together."""
        return self.run(batch, lambda cut: self.spec.task.evaluate(self.engine, cut, self.first_pass.fields(cut)))

    def build_alone(self, device: torch.device = _CPU, dtype: torch.dtype = torch.float32) -> Engine:
        if not self.config.is_data_parallel_only:
            raise IsotronError("A model that is split over ranks has weights only once its trainer has started.")
        return self.build(Groups.alone(), device, dtype)

    def build(self, groups: Groups, device: torch.device, dtype: torch.dtype, will_train: bool = False) -> Engine:
        """Keeps an engine that is already so. Otherwise its weights are carried over to the new one."""
        old = self._engine
        if old is not None and (old.groups, old.device, old.dtype) == (groups, device, dtype):
            return old
        spec = self.spec
        architecture = spec.architecture
        config = spec.network_config
        if self.trainer is None and config.transformer_engine is None:  # Its layers could not move to a CPU later.
            config = replace(config, transformer_engine=False)
        weights = spec.initial_weights() if old is None else self._current_weights()
        engine = Engine(spec.build_chunk, config, architecture, groups, device, dtype)
        checkpoint = self.strategy.resumes_from if will_train else None
        engine.load(weights, spec.is_in_base, checkpoint_weights(checkpoint) if checkpoint else None, will_train)
        if checkpoint:
            self.strategy.has_weights_of = checkpoint
        self._first_passes = {}
        self._engine = engine
        self.optimizer = None
        del self.network[:]
        self.network.extend(engine.chunks.train(self.network.training))
        return engine

    def wait_for_weights(self) -> None:
        if self._engine is not None:
            self._engine.wait_for_weights()

    def save(self, folder: Path) -> None:
        """All ranks call it together."""
        if (source := self.spec.source) and _rests_on(source, folder):
            raise IsotronError(f"{folder} is the base of {source.name}, so it is left alone. Choose another path.")
        description = self.spec.description
        tokenizer = self.spec.tokenizer.backend
        self._with_whole_weights(lambda weights: write_saved_model(folder, description, weights, tokenizer))

    def is_saved_in(self, folder: Path) -> bool:
        """All ranks call it together. Adapters know their base by its files, so those are best left as they are."""
        return self._with_whole_weights(lambda weights: has_weights(folder, weights))

    def require_sound_weights(self) -> None:
        """Before they are saved. An update can ruin them, which only the next forward pass would show."""
        if (batch := self.untried_since) is None:
            return
        engine = self.engine
        supervised = main_term(batch.terms).supervised.nonzero().flatten().tolist()
        samples = LazySamples([batch.lazy[index] for index in supervised[: engine.groups.data.size()] or [0]])
        trial = replace(GlobalBatch.weighted(samples, "per_sample", 1), is_for_evaluation=True)
        if not self.run(trial, engine.has_finite_scores):
            raise IsotronError(
                f"The weights of step {self._steps_done()} give outputs that are not finite, so they are not saved. "
                "Lower model.optim.lr, or use trainer.precision=bf16."
            )
        self.untried_since = None

    def evaluate_each(self, samples: Sequence[Sample], objective: Objective) -> list[float]:
        """The objective's value for each sample."""
        engine = self.engine
        values = []
        for group in in_batches(samples, _SAMPLES_SCORED_AT_ONCE):
            batch = replace(GlobalBatch.weighted(group, "per_sample", 1), is_for_evaluation=True)
            self.budgeting.choose_for_scoring(engine, batch)
            totals = self.run(batch, lambda cut: engine.evaluate(cut, objective, {}))
            values += main_term(totals).by_sample
        return values

    def warn(self, message: str) -> None:
        if self.strategy.is_global_zero:
            logger.warning(message)

    def warnings(self, stage: str) -> Iterator[str]:
        """About settings that will run, but probably not as the user means them."""
        config = self.config
        if config.loss.reduction == "micro_batch_mean":
            yield MICRO_BATCH_MEAN_WARNING
        yield from self.spec.warnings()
        if self.spec.objective.needs_reference:
            yield from self._reference_warnings(stage)
        if config.transformer_engine and self.strategy.cluster.accelerator == "cpu":
            yield "model.transformer_engine is for GPUs, and has no effect on this run."
        if (self.strategy.cluster.bound_ranks or 1) > 1:
            yield (
                "Each Slurm task sees only its own GPU. NCCL may then fail or be unable to use NVLink, unless srun "
                "has --gres-flags=allow-task-sharing. --gpus-per-node in place of --gpus-per-task avoids this."
            )
        if stage == "fit":
            yield from dropout_warnings(config, self.strategy.cluster.accelerator)
        if config.data.share_prefixes is True and config.data.packed_sequence is False:
            yield "Samples that share a prefix are packed into one row, although model.data.packed_sequence is false."
        replicas = self.strategy.cluster.replicas(config)
        if config.optim.overlap_param_sync and not config.optim.on_replicas(replicas).is_distributed:
            yield "model.optim.overlap_param_sync has no effect without model.optim.name=distributed_fused_adam."
        if config.data.is_built_in:
            yield "No data file is named, so this run uses a small built-in data set."

    def _reference_warnings(self, stage: str) -> Iterator[str]:
        config = self.config
        if stage == "fit" and (config.hidden_dropout or config.attention_dropout):
            yield "The policy has dropout and its reference has none, which biases their log-ratios."
        if self._is_only_scored and not config.reference_path and self.spec.trained_against is None:
            yield (
                "The model does not record a reference, so it is compared with itself. "
                "Name the one that it was trained from in model.reference_path."
            )

    @property
    def _is_only_scored(self) -> bool:
        """Whether a trainer validates or tests the model as it was restored."""
        trainer = self.trainer
        return trainer is not None and trainer.state.fn != "fit" and self.optimizer is None and not trainer.ckpt_path

    def _with_whole_weights(self, action: Callable[[dict[str, LazyTensor]], T]) -> T:
        held = held_tensors(self.engine, self.optimizer, "weight")
        return with_whole_tensors(held, action, self.engine.groups.waiting)

    def _steps_done(self) -> int:
        assert self.trainer is not None
        return self.trainer.global_step

    def _current_weights(self) -> WeightSource:
        """A new engine has the same layout, or the old one was whole, so this rank's own pieces are enough."""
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


def _rests_on(source: Source[Any], folder: Path) -> bool:
    """Tell whether stored adapters need the model in `folder`, directly or through other adapters."""
    with suppress(IsotronError):  # A base that is gone cannot be overwritten.
        return any(base.path.resolve() == folder.resolve() or _rests_on(base, folder) for base in source.bases.values())
    return False
