"""The LightningModule behind every model: one training step, one validation, one way to save."""

import logging
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from isotron.configs.section import plain
from isotron.convert.saved_model import write_saved_model
from isotron.data.batches import GlobalBatch
from isotron.data.encoding import in_batches
from isotron.data.loaders import EvaluationLoader, TrainingLoader
from isotron.data.samples import LANGUAGE_MODELLING, Sample
from isotron.data.tokenizer import Tokenizer
from isotron.engine.backend import Backend
from isotron.engine.first_pass import FirstPass
from isotron.engine.groups import Groups, on_first_rank
from isotron.engine.learning_rate import learning_rate
from isotron.engine.optimizer import MegatronAdamW
from isotron.engine.shards import Shard, WeightSource
from isotron.engine.step import Engine
from isotron.engine.strategy import MegatronStrategy
from isotron.errors import IsotronError, first_few
from isotron.losses import DPO, KTO, CrossEntropy, Objective
from isotron.losses.weights import MICRO_BATCH_MEAN_WARNING
from isotron.models.blueprint import Blueprint
from isotron.models.feed import Feed
from isotron.models.metrics import EvaluationTally, Throughput, training_losses

logger = logging.getLogger("isotron")

_VITAL = ("reduced_train_loss", "grad_norm")
_SAMPLES_SCORED_AT_ONCE = 256


class MegatronModel(LightningModule):
    """Given a trainer, it builds its network when the trainer starts. Given none, at once and on the CPU."""

    _blueprint_class: ClassVar[type[Blueprint[Any]]]

    def __init__(
        self, cfg: Mapping[str, Any], trainer: Trainer | None = None, *, objective: Objective | None = None
    ) -> None:
        super().__init__()
        self.automatic_optimization = False  # megatron-core's schedule runs the backward pass.
        self.cfg = cfg
        self._blueprint = self._blueprint_class(cfg, objective)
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
    def restore_from(
        cls,
        restore_path: str | os.PathLike[str],
        override_config_path: Mapping[str, Any] | None = None,
        map_location: str | torch.device | None = None,
        *,
        trainer: Trainer | None = None,
    ) -> Self:
        """Load a saved Isotron model, a Hugging Face folder or `hf://org/name`, in fp32 and evaluation mode.

        `override_config_path` holds keys of a recipe's `model` group, such as the data to train on with `trainer`.
        """
        if not isinstance(override_config_path or {}, Mapping):
            raise IsotronError(
                "override_config_path should be a group of keys, such as cfg.model. Load the file first."
            )
        try:
            torch.empty(0, device=map_location)
        except (RuntimeError, AssertionError) as error:
            raise IsotronError(f"The device {map_location} cannot be used: {str(error).splitlines()[0]}") from error
        model = cls(plain(override_config_path or {}) | {"restore_from_path": os.fspath(restore_path)}, trainer).eval()
        with suppress(IsotronError):  # While its files are there. A model without one still gives logits.
            _ = model.tokenizer
        return model if map_location is None else model.to(map_location)

    def save_to(self, save_path: str | os.PathLike[str]) -> None:
        """Write the model as a folder that `restore_from` reads. Under a launcher, call it on every rank."""
        engine, folder = self._engine, Path(save_path).expanduser()
        description, tokenizer = self._blueprint.description, self.tokenizer.backend
        weights = engine.gather(engine.stored_shards, self._exact_weight)
        on_first_rank(lambda: write_saved_model(folder, description, weights, tokenizer), engine.groups.world)

    def score(self, records: Iterable[Mapping[str, Any]], *, prompt_template: str | None = None) -> list[float]:
        """Each record's mean loss over its supervised tokens, or 0 if it has none. They read as in a data file."""
        return self._by_sample(self._blueprint.samples_of(records, prompt_template), CrossEntropy())

    @property
    def tokenizer(self) -> Tokenizer:
        return self._blueprint.tokenizer

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if assign:
            raise IsotronError("assign=True would cut the weights off from saving and training. Leave it out.")
        return super().load_state_dict(state_dict, strict)

    def __getstate__(self) -> dict[str, Any]:
        raise IsotronError("A model cannot be pickled or copied. Use save_to and restore_from.")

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
        for warning in self._blueprint.warnings():
            self._warn(warning)
        has_reference = isinstance(self._blueprint.objective, DPO | KTO)
        if stage == "fit" and has_reference and (self._config.hidden_dropout or self._config.attention_dropout):
            self._warn("The policy has dropout and its reference has none, which biases their log-ratios.")
        is_unchanged = stage != "fit" and self._optimizer is None and not trainer.ckpt_path
        if is_unchanged and has_reference and not self._config.reference_path:
            self._warn("The model is compared with itself. Name the one it was trained from in model.reference_path.")
        if self._config.transformer_engine and self._strategy.cluster.accelerator == "cpu":
            self._warn("model.transformer_engine is for GPUs, and has no effect on this run.")
        if self._config.data.is_built_in:
            self._warn("No data file is named, so this run uses a small built-in data set.")

    def configure_model(self) -> None:
        strategy = self._strategy
        groups = Groups.of(self._config, strategy.cluster.is_one_machine)
        place, engine = (groups, strategy.root_device, strategy.cluster.dtype), self._built
        if engine is None or (engine.groups, engine.device, engine.dtype) != place:
            self._build(*place)
        strategy.engine = self._engine
        strategy.describe_model = lambda folder: self._blueprint.description.write(folder, self.tokenizer.backend)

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
        totals = self._engine.forward_backward(batch, self._blueprint.objective, self._fields(batch), step)
        metrics = training_losses(totals, self._blueprint.reports_terms)
        scaling = optimizer.scaler_state
        metrics |= {"grad_norm": optimizer.measure_gradient(), "lr": rate}
        if scaling:
            metrics["loss_scale"] = scaling["scale"]
        if batch.is_empty:
            optimizer.scaler_state = scaling
        if not (scaling and optimizer.overflowed and scaling["scale"] > 1):  # Or else a lower scale may yet help.
            _require_finite({key: metrics[key] for key in _VITAL}, f"Step {step + 1} was not taken", batch)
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
        blueprint, dropped = self._blueprint, self.val_dataloader().dropped
        predicts_tokens = not getattr(blueprint.architecture, "reward_head", False)
        self._tally = EvaluationTally(prefix, dropped, blueprint.reports_terms, predicts_tokens)

    def validation_step(self, batch: GlobalBatch, batch_idx: int) -> dict[str, Any]:
        totals = self._engine.evaluate(batch, self._blueprint.objective, self._fields(batch))
        _require_finite({"the loss": sum(term.loss for term in totals.values())}, "Scoring stopped", batch)
        self._tally.add(batch, totals)
        return {"sample_losses": totals[LANGUAGE_MODELLING].by_sample}

    def on_validation_epoch_end(self) -> None:
        self._strategy.record(self._tally.metrics(), to_loggers=True)

    def test_dataloader(self) -> EvaluationLoader:
        return self.val_dataloader()

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: GlobalBatch, batch_idx: int) -> dict[str, Any]:
        return self.validation_step(batch, batch_idx)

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
        Backend.choose(self._config, self._strategy.cluster.accelerator, self._strategy.cluster.dtype)

    def _build_alone(self, device: torch.device) -> Engine:
        if self._config.ranks_per_replica > 1:
            raise IsotronError("A model that is split over ranks has weights only once its trainer has started.")
        return self._build(Groups.alone(), device, torch.float32)

    def _build(self, groups: Groups, device: torch.device, dtype: torch.dtype) -> Engine:
        """Weights that the model already has are carried over."""
        weights = self._blueprint.initial_weights() if self._built is None else self._current_weights()
        blueprint, shape = self._blueprint, self._blueprint.architecture
        engine = Engine(blueprint.build_chunk, self._config, shape, groups, device, dtype)
        engine.load(weights, blueprint.is_in_base)
        positions = shape.max_position_embeddings if shape.has_learned_positions else None
        self._first_pass = FirstPass(engine, blueprint.objective, positions, blueprint.reference_weights())
        self._built, self._optimizer, self.network = engine, None, engine.chunks.train(self.training)
        return engine

    def _current_weights(self) -> WeightSource:
        whole = {shard.name: shard.join(self._exact_weight(shard)).cpu() for shard in self._engine.shards}
        return lambda name, shape: whole[name]

    def _exact_weight(self, shard: Shard) -> Tensor:
        return self._optimizer.read(shard, "weight") if self._optimizer else shard.unrounded(self._engine.loaded_from)

    def _fields(self, batch: object) -> dict[str, Tensor]:
        if not isinstance(batch, GlobalBatch):
            raise IsotronError("The model loads its own data, from model.data. Give the trainer no dataloader.")
        return self._first_pass.fields(batch)

    def _by_sample(self, samples: Sequence[Sample], objective: Objective) -> list[float]:
        batches = (GlobalBatch.weigh(each, "per_sample", 1) for each in in_batches(samples, _SAMPLES_SCORED_AT_ONCE))
        return [x for each in batches for x in self._engine.evaluate(each, objective, {})[LANGUAGE_MODELLING].by_sample]

    def _warn(self, message: str) -> None:
        if self.trainer.is_global_zero:
            logger.warning(message)


def _require_finite(values: Mapping[str, float], consequence: str, batch: GlobalBatch) -> None:
    """The values are global, so every rank raises together."""
    for name, value in values.items():
        if not math.isfinite(value):
            origins = first_few([sample.origin for sample in batch.samples])
            raise IsotronError(
                f"{consequence}: {name} is {value}, on a batch of {origins}. "
                "Check the weights, or lower model.optim.lr."
            )
