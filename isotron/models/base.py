"""The LightningModule behind every model: one training step, one validation, one way to save."""

import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from isotron.convert.saved_model import write_saved_model
from isotron.data.batches import GlobalBatch
from isotron.data.loaders import EvaluationLoader, TrainingLoader
from isotron.data.tokenizer import Tokenizer
from isotron.engine.groups import Groups, on_first_rank
from isotron.engine.learning_rate import learning_rate
from isotron.engine.optimizer import MegatronAdamW
from isotron.engine.shards import Shard, WeightSource
from isotron.engine.step import Engine
from isotron.engine.strategy import MegatronStrategy
from isotron.errors import IsotronError, first_few
from isotron.losses.weights import MICRO_BATCH_MEAN_WARNING
from isotron.models.blueprint import Blueprint
from isotron.models.feed import Feed
from isotron.models.metrics import EvaluationTally, Throughput, training_losses

logger = logging.getLogger("isotron")


class MegatronModel(LightningModule):
    """Given a trainer, it builds its network when the trainer starts. Given none, at once and on the CPU."""

    _blueprint_class: ClassVar[type[Blueprint[Any]]]

    def __init__(self, cfg: Mapping[str, Any], trainer: Trainer | None = None) -> None:
        super().__init__()
        self.automatic_optimization = False  # megatron-core's schedule runs the backward pass.
        self.cfg = cfg
        self._blueprint = self._blueprint_class(cfg)
        self._config = self._blueprint.config
        self._built: Engine | None = None
        self._optimizer: MegatronAdamW | None = None
        self._feeds: dict[Any, Feed] = {}
        if trainer is None:
            self._build_alone(torch.device("cpu"))
        else:
            self.trainer = trainer
            self._check_trainer()

    @classmethod
    def restore_from(cls, restore_path: str | os.PathLike[str]) -> Self:
        """Load a saved Isotron model, a Hugging Face folder or `hf://org/name`, in fp32 and evaluation mode."""
        return cls({"restore_from_path": os.fspath(restore_path)}).eval()

    def save_to(self, save_path: str | os.PathLike[str]) -> None:
        """Write the model as a folder that `restore_from` reads. Under a launcher, call it on every rank."""
        blueprint, folder = self._blueprint, Path(save_path).expanduser()
        tokenizer, weights = self.tokenizer.backend, self._engine.gather(self._exact_weight)
        on_first_rank(
            lambda: write_saved_model(folder, blueprint.kind, blueprint.architecture, weights, tokenizer),
            self._engine.groups.world,
        )

    @property
    def tokenizer(self) -> Tokenizer:
        return self._blueprint.tokenizer

    # Lightning's hooks, in the order in which it calls them.

    def setup(self, stage: str) -> None:
        self._check_trainer()
        trainer, feed, limits = self.trainer, self._feed, self._strategy.config
        feed.prepare(stage)
        if stage != "test":
            trainer.limit_val_batches = 1.0 if feed.evaluation("validation") else 0
        if stage == "fit":
            trainer.fit_loop.epoch_loop.max_steps = limits.total_steps(len(feed.training))
            trainer.val_check_interval = limits.validation_interval(len(feed.training))
        if self._config.loss.reduction == "micro_batch_mean":
            self._warn(MICRO_BATCH_MEAN_WARNING)
        if self._config.data.is_built_in:
            self._warn("No data file is named, so this run uses a small built-in data set.")

    def configure_model(self) -> None:
        strategy = self._strategy
        groups = Groups.of(self._config, strategy.cluster.is_one_machine)
        place, engine = (groups, strategy.root_device, strategy.cluster.dtype), self._built
        if engine is None or (engine.groups, engine.device, engine.dtype) != place:
            self._build(*place)
        strategy.engine = self._engine

    def configure_optimizers(self) -> MegatronAdamW:
        if self._optimizer is None:
            self._optimizer = MegatronAdamW(self._engine)
        self._optimizer.max_grad_norm = self._strategy.config.gradient_clip_val
        return self._optimizer

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.trainer.state.fn == "fit":
            self._feed.require_same_run(checkpoint["identity"], checkpoint["folder"])

    def train_dataloader(self) -> TrainingLoader:
        return self._feed.training

    def on_train_start(self) -> None:
        self.train()
        self._throughput = Throughput()

    def on_train_batch_start(self, batch: GlobalBatch, batch_idx: int) -> None:
        self._throughput.resume()

    def training_step(self, batch: GlobalBatch, batch_idx: int) -> Tensor:
        trainer, optimizer, step = self.trainer, self._optimizer, self.global_step
        assert optimizer is not None
        rate = learning_rate(self._config.optim, step, trainer.max_steps)
        optimizer.set_learning_rate(rate)

        optimizer.zero_grad()
        totals = self._engine.forward_backward(_own_batch(batch), step)
        metrics = training_losses(totals, self._blueprint.reports_terms) | {
            "grad_norm": optimizer.measure_gradient(),
            "lr": rate,
        }
        _require_finite(metrics, f"Step {step + 1} was not taken", batch)
        lightning_optimizer: Any = self.optimizers()  # Its `step` is what advances `global_step`.
        lightning_optimizer.step(skip=batch.is_empty)

        metrics["consumed_samples"] = self._feed.training.consumed_samples(step + 1)
        metrics["tokens_per_second"] = self._throughput.add_step(batch.num_tokens)
        is_last = step + 1 == trainer.max_steps
        trainer.should_stop |= is_last  # Which also makes Lightning validate, whatever the interval.
        is_logged = is_last or (step + 1) % self._strategy.config.log_every_n_steps == 0
        self._strategy.record(metrics, to_loggers=is_logged)
        if is_logged:
            self._throughput.restart()
        return torch.tensor(metrics["reduced_train_loss"])

    def val_dataloader(self) -> EvaluationLoader:
        loader = self._feed.evaluation("test" if self.trainer.testing else "validation")
        assert loader is not None
        return loader

    def on_validation_epoch_start(self) -> None:
        prefix = "test" if self.trainer.testing else "val"
        self._tally = EvaluationTally(prefix, self.val_dataloader().dropped, self._blueprint.reports_terms)

    def validation_step(self, batch: GlobalBatch, batch_idx: int) -> None:
        totals = self._engine.evaluate(_own_batch(batch))
        _require_finite({"the loss": sum(term.loss for term in totals.values())}, "Scoring stopped", batch)
        self._tally.add(batch, totals)

    def on_validation_epoch_end(self) -> None:
        self._strategy.record(self._tally.metrics(), to_loggers=True)

    def test_dataloader(self) -> EvaluationLoader:
        return self.val_dataloader()

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: GlobalBatch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        feed, validation = self._feed, self._feed.evaluation("validation")
        scored_on = validation.fingerprint if validation else ""
        checkpoint.update(identity=feed.identity, steps_per_epoch=len(feed.training), scored_on=scored_on)

    def teardown(self, stage: str) -> None:
        self._feed.monitor.close()

    # Not for users: the rest is shared with Isotron's own callbacks and commands, and may change.

    @property
    def _strategy(self) -> MegatronStrategy:
        strategy = self.trainer.strategy
        if not isinstance(strategy, MegatronStrategy):
            raise IsotronError(f"{type(self).__name__} needs a Trainer from isotron.build_trainer(cfg).")
        return strategy

    @property
    def _feed(self) -> Feed:
        limits = self._strategy.config
        if limits not in self._feeds:
            self._feeds = {limits: Feed(self._blueprint, limits, self._warn, lambda: self.global_step)}
        return self._feeds[limits]

    @property
    def _engine(self) -> Engine:
        return self._built or self._build_alone(torch.device("cpu"))

    def _check_trainer(self) -> None:
        if problem := self._strategy.cluster.misfit(self._config):
            raise IsotronError(problem)

    def _build_alone(self, device: torch.device) -> Engine:
        if self._config.ranks_per_replica > 1:
            raise IsotronError("A model that is split over ranks has weights only once its trainer has started.")
        return self._build(Groups.alone(), device, torch.float32)

    def _build(self, groups: Groups, device: torch.device, dtype: torch.dtype) -> Engine:
        """Weights that the model already has are carried over."""
        weights = self._blueprint.initial_weights() if self._built is None else self._current_weights()
        blueprint = self._blueprint
        engine = Engine(blueprint.build_chunk, self._config, blueprint.architecture.vocab_size, groups, device, dtype)
        engine.load(weights)
        self._built, self._optimizer, self.network = engine, None, engine.chunks.train(self.training)
        return engine

    def _current_weights(self) -> WeightSource:
        whole = {shard.name: shard.join(self._exact_weight(shard)).cpu() for shard in self._engine.shards}
        return lambda name, shape: whole[name]

    def _exact_weight(self, shard: Shard) -> Tensor:
        return self._optimizer.read(shard, "weight") if self._optimizer else shard.unrounded(self._engine.loaded_from)

    def _warn(self, message: str) -> None:
        if self.trainer.is_global_zero:
            logger.warning(message)


def _own_batch(batch: object) -> GlobalBatch:
    if not isinstance(batch, GlobalBatch):
        raise IsotronError("The model loads its own data, from model.data. Give the trainer no dataloader.")
    return batch


def _require_finite(values: Mapping[str, float], consequence: str, batch: GlobalBatch) -> None:
    """The values are global, so every rank raises together."""
    for name, value in values.items():
        if not math.isfinite(value):
            origins = first_few([sample.origin for sample in batch.samples])
            raise IsotronError(
                f"{consequence}: {name} is {value}, on a batch of {origins}. "
                "Check the weights, or lower model.optim.lr."
            )
