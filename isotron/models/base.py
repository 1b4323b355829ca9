"""The LightningModule behind every model: one training step, one validation, one way to save."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from isotron.configs.job import RECIPES, parse_model_alone
from isotron.configs.migration import migrate
from isotron.configs.model import ModelConfig
from isotron.configs.section import plain
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.loaders import EvaluationLoader, Loader
from isotron.data.batching.prefetch import PrefetchedLoader, Prefetcher
from isotron.data.batching.transfer import read_together
from isotron.data.samples import main_term
from isotron.data.text.tokenizer import Tokenizer
from isotron.engine.loss_accumulator import LossAccumulator
from isotron.errors import IsotronError, first_few
from isotron.losses import CrossEntropy, Objective
from isotron.optim.megatron import MegatronOptimizer
from isotron.optim.schedules import Schedule
from isotron.parallel.groups import Groups
from isotron.runs.data_module import DataOffset
from isotron.specs.base import ModelSpec
from isotron.specs.found_inputs import finder_of
from isotron.training.evaluation import Evaluation
from isotron.training.runtime import Runtime
from isotron.training.strategy import MegatronStrategy
from isotron.training.throughput import Throughput

_placement = ContextVar("placement", default=(torch.device("cpu"), torch.float32))
"""Where `restore_from` wants the network built. It is no argument, since subclasses have their own constructors."""


class MegatronModel(LightningModule):
    """Given a trainer, it builds its network when the trainer starts. Given none, at once and on the CPU."""

    _spec_class: ClassVar[type[ModelSpec[Any]]]

    def __init__(
        self, cfg: Mapping[str, Any], trainer: Trainer | None = None, *, objective: Objective | None = None
    ) -> None:
        super().__init__()
        self.automatic_optimization = False  # megatron-core's schedule runs the backward pass.
        self.cfg = cfg
        spec = self._spec_class(self._checked_config(plain(cfg), trainer), objective, finder=finder_of(trainer))
        self._runtime = Runtime(spec)
        self._prefetcher: Prefetcher | None = None
        self._schedule = Schedule(self._spec.config.optim, 1)
        self.network = self._runtime.network
        if trainer is None:
            self._runtime.build_alone(*_placement.get())
        else:
            self.trainer = trainer
            self._runtime.check_trainer()
            for note in self._spec.found.notes:  # Now, since the model may be scored or saved without a `fit`.
                self._runtime.warn(note)

    @classmethod
    def restore_from(
        cls,
        restore_path: str | os.PathLike[str],
        override_config_path: Mapping[str, Any] | None = None,
        map_location: str | torch.device | None = None,
        *,
        trainer: Trainer | None = None,
        dtype: torch.dtype | str | None = None,
    ) -> Self:
        """Load a saved model, a checkpoint, a .nemo archive, a Hugging Face or peft folder, or `hf://org/name`.

        It is built in evaluation mode, on `map_location` and in `dtype`, by default on the CPU and in fp32.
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
        if dtype is not None and trainer is not None:
            raise IsotronError("With a trainer, trainer.precision chooses the dtype. Leave dtype out.")
        token = _placement.set((torch.empty(0, device=map_location or "cpu").device, _float_type(dtype)))
        try:
            values = plain(override_config_path or {}) | {"restore_from_path": os.fspath(restore_path)}
            model = cls(values, trainer).eval()
        finally:
            _placement.reset(token)
        # Load the tokenizer now, while its files are there. A model without one still gives logits.
        with suppress(IsotronError):
            _ = model.tokenizer
        # The weights are there already. This tells Lightning.
        model = model if dtype is None else model.to(_float_type(dtype))
        return model if map_location is None else model.to(map_location)

    def save_to(self, save_path: str | os.PathLike[str]) -> None:
        """Write the model as a folder that `restore_from` reads. Under a launcher, call it on every rank."""
        self._runtime.save(Path(save_path).expanduser())

    def score(self, records: Iterable[Mapping[str, Any]], *, prompt_template: str | None = None) -> list[float]:
        """Each record's mean loss over its supervised tokens, or 0 if it has none. They read as in a data file."""
        return self._runtime.evaluate_each(self._spec.samples_to_score(records, prompt_template), CrossEntropy())

    @property
    def _spec(self) -> ModelSpec[Any]:
        return self._runtime.spec

    @property
    def tokenizer(self) -> Tokenizer:
        return self._spec.tokenizer

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        # Python has no super() for a setter.
        vars(LightningModule)["trainer"].fset(self, trainer)
        self._runtime.trainer = trainer

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Parameter]]:
        self._runtime.wait_for_weights()
        return super().named_parameters(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._runtime.wait_for_weights()
        return super().state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if assign:
            raise IsotronError("assign=True would cut the weights off from saving and training. Leave it out.")
        self._runtime.wait_for_weights()
        return super().load_state_dict(state_dict, strict)

    def __getstate__(self) -> dict[str, Any]:
        raise IsotronError("A model cannot be pickled or copied. Use save_to and restore_from.")

    # Lightning's hooks, in the order in which it calls them.

    def setup(self, stage: str) -> None:
        runtime = self._runtime
        runtime.check_trainer()
        data = runtime.data
        data.prepare(stage)
        runtime.choose_budget(stage)
        self._prefetcher = Prefetcher(lambda batch: runtime.engine.split(batch))
        runtime.strategy.cleanup.callback(self._stop_prefetching)
        if stage != "test":
            self.trainer.limit_val_batches = 1.0 if data.evaluation("validation") else 0
        if stage == "fit":
            self._plan_steps(DataOffset())
            self.trainer.val_check_interval = runtime.strategy.config.validation_interval(len(data.training))
        for warning in runtime.warnings(stage):
            runtime.warn(warning)

    def configure_model(self) -> None:
        strategy = self._runtime.strategy
        groups = Groups.of(self._spec.config, strategy.cluster.is_one_machine, strategy.timeout)
        will_train = self.trainer.state.fn == "fit"
        strategy.engine = self._runtime.build(groups, strategy.root_device, strategy.cluster.dtype, will_train)
        strategy.engine.load_frozen(self._spec.frozen_models)
        strategy.engine.set_budget(self._runtime.budgeting.at(self.global_step))
        strategy.barrier()  # Some ranks take longer to read their weights.

    def configure_optimizers(self) -> MegatronOptimizer:
        runtime = self._runtime
        if runtime.optimizer is None:
            engine = runtime.engine
            runtime.optimizer = MegatronOptimizer(
                engine.config, engine.with_gradient_buffers(), engine.shards, engine.groups, engine.take_exact
            )
        return runtime.optimizer

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.trainer.state.fn != "fit":
            return
        data = self._runtime.data
        strategy = self._runtime.strategy
        if checkpoint["folder"] != strategy.resumes_from:  # The run has checked its own checkpoint already.
            manager = strategy.job.exp_manager
            allowed = (manager.resume_on_changed_data, manager.resume_on_changed_objective)
            data.require_same_run(checkpoint["identity"], checkpoint["folder"], *allowed)
        step = checkpoint["global_step"]
        self._plan_steps(data.offset_after(checkpoint))
        self._schedule = self._schedule.resumed(step, checkpoint.get("lr_schedule"), checkpoint["metrics"].get("lr"))
        checkpoint["epoch"] = (step + data.offset.batches) // len(data.training)

    def train_dataloader(self) -> Loader | PrefetchedLoader:
        return self._prefetched(self._runtime.data.training)

    def on_train_start(self) -> None:
        self.train()
        self._throughput = Throughput(self._spec, self._runtime.strategy)

    def training_step(self, batch: GlobalBatch, batch_idx: int) -> Tensor:
        runtime = self._runtime
        optimizer = runtime.optimizer
        assert optimizer is not None
        step = self.global_step
        rate = self._schedule.rate(step)
        optimizer.set_learning_rate(rate)

        batch = self._spec.task.make_batch(runtime.engine, _own(batch), step)
        batch, accumulator = runtime.run(batch, self._forward_backward)
        balancing = accumulator.balancing
        routing_sums = [balancing.reduce()] if balancing else []
        # The step's one wait for the device.
        loss_sums, gradient_sums, *routing = read_together(
            accumulator.reduce(), optimizer.measure_gradient(), *routing_sums
        )
        metrics = self._spec.task.training_metrics(accumulator.totals(loss_sums))
        metrics |= optimizer.review_gradient(gradient_sums, batch.is_empty)
        metrics |= balancing.metrics(*routing) if balancing else {}
        metrics["lr"] = rate
        # A lower loss scale can mend a gradient, but the loss is computed before any scaling.
        can_lower_scale = optimizer.overflowed and metrics["loss_scale"] > 1
        checked = ["reduced_train_loss"] if can_lower_scale else ["reduced_train_loss", "grad_norm"]
        _require_finite({key: metrics[key] for key in checked}, f"Step {step + 1} was not taken", batch)
        lightning_optimizer: Any = self.optimizers()  # Its `step` is what advances `global_step`.
        runtime.strategy.wait_for_saved_tensors()
        lightning_optimizer.step(skip=batch.is_empty, max_grad_norm=runtime.strategy.config.gradient_clip_val)
        if not batch.is_empty and not optimizer.overflowed:
            runtime.untried_since = batch

        assert self._prefetcher is not None
        metrics["consumed_samples"] = runtime.data.consumed_samples(step + 1)
        metrics |= self._throughput.add_step(batch, self._prefetcher.asked_at)
        is_last = step + 1 == self.trainer.max_steps
        self.trainer.should_stop |= is_last  # Stopping also makes Lightning validate, whatever the interval.
        is_logged = is_last or (step + 1) % runtime.strategy.config.log_every_n_steps == 0
        runtime.strategy.record(metrics, to_loggers=is_logged)
        if is_logged:
            self._throughput.restart()
        return torch.tensor(metrics["reduced_train_loss"])

    def on_train_end(self) -> None:
        self._runtime.wait_for_weights()

    def val_dataloader(self) -> Loader | PrefetchedLoader:
        return self._prefetched(self._evaluation_loader)

    def on_validation_epoch_start(self) -> None:
        prefix = "test" if self.trainer.testing else "val"
        self._evaluation = Evaluation(self._spec.task, prefix, self._evaluation_loader.dropped)

    def validation_step(self, batch: GlobalBatch, batch_idx: int) -> dict[str, Any]:
        made = self._spec.task.make_batch(self._runtime.engine, _own(batch), None)
        totals = self._runtime.evaluate(made)
        _require_finite({"the loss": sum(term.loss for term in totals.values())}, "Scoring stopped", batch)
        self._runtime.untried_since = None
        self._evaluation.add(batch.dataset_name, totals)
        return {"batch": made, "sample_losses": main_term(totals).by_sample}

    def on_validation_epoch_end(self) -> None:
        self._runtime.strategy.record(self._evaluation.metrics(), to_loggers=True)

    def test_dataloader(self) -> Loader | PrefetchedLoader:
        return self.val_dataloader()

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: GlobalBatch, batch_idx: int) -> dict[str, Any]:
        return self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        data = self._runtime.data
        checkpoint["identity"] = data.identity
        checkpoint["steps_per_epoch"] = len(data.training)
        checkpoint["data_offset"] = asdict(data.offset)
        checkpoint["lr_schedule"] = self._schedule.state(self.global_step)
        checkpoint["scored_on"] = data.validation_fingerprint
        self._runtime.strategy.description = self._spec.description
        self._runtime.strategy.tokenizer = self.tokenizer

    def teardown(self, stage: str) -> None:
        self._runtime.data.monitor.close()

    @classmethod
    def _checked_config(cls, values: dict[str, Any], trainer: Trainer | None) -> ModelConfig:
        """The trainer's job has parsed these very keys already, unless the caller has changed some since."""
        spec_class = cls._spec_class
        if trainer is not None and isinstance(trainer.strategy, MegatronStrategy):
            job = trainer.strategy.job
            is_same_kind = RECIPES[job.recipe].schema.architecture is spec_class.architecture_class
            if is_same_kind:  # The keys may come from a config that the job has migrated.
                values = migrate({"config_version": job.config_version, "recipe": job.recipe, "model": values})["model"]
            job_values = job.values.get("model") or {}
            if is_same_kind and values == job_values:
                return job.model
            path = values.get("restore_from_path")
            if is_same_kind and path and isinstance(path, str) and values == job_values | {"restore_from_path": path}:
                return replace(job.model, restore_from_path=path)  # As `restore_from` calls it.
        return parse_model_alone(values, spec_class.recipe_for(values))

    def _plan_steps(self, offset: DataOffset) -> None:
        data = self._runtime.data
        data.offset = offset
        steps = self.trainer.fit_loop.epoch_loop.max_steps = data.total_steps(offset)
        self._schedule = Schedule(self._spec.config.optim, steps)

    @property
    def _evaluation_loader(self) -> EvaluationLoader:
        loader = self._runtime.data.evaluation("test" if self.trainer.testing else "validation")
        assert loader is not None
        return loader

    def _prefetched(self, loader: Loader) -> Loader | PrefetchedLoader:
        """Only while the trainer runs."""
        return loader if self._prefetcher is None else PrefetchedLoader(loader, self._prefetcher)

    def _stop_prefetching(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._prefetcher = None

    def _forward_backward(self, batch: GlobalBatch) -> tuple[GlobalBatch, LossAccumulator]:
        """Make one attempt at a step's gradient. The batch comes back as it was cut for this attempt."""
        runtime = self._runtime
        assert runtime.optimizer is not None
        runtime.optimizer.zero_grad()
        fields = runtime.first_pass.fields(batch)
        return batch, self._spec.task.forward_backward(runtime.engine, batch, fields, self.global_step)


def runtime_of(module: LightningModule) -> Runtime:
    """How Isotron's own callbacks and commands reach a model. It is not public, and may change."""
    if not isinstance(module, MegatronModel):
        raise IsotronError(f"A Trainer from isotron.build_trainer runs Isotron's models, not {type(module).__name__}.")
    return module._runtime


def _own(batch: object) -> GlobalBatch:
    if not isinstance(batch, GlobalBatch):
        raise IsotronError("The model loads its own data, from model.data. Give the trainer no dataloader.")
    return batch


def _float_type(dtype: torch.dtype | str | None) -> torch.dtype:
    name = str(dtype or "float32").removeprefix("torch.")
    if name not in ("float32", "bfloat16", "float16"):
        raise IsotronError(f"dtype is {dtype!r}, but should be float32, bfloat16 or float16.")
    return getattr(torch, name)


def _require_finite(values: Mapping[str, float], consequence: str, batch: GlobalBatch) -> None:
    """The values are global, so every rank raises together."""
    for name, value in values.items():
        if not math.isfinite(value):
            origins = first_few(batch.origins)
            raise IsotronError(
                f"{consequence}: {name} is {value}, on a batch of {origins}. "
                "Check the weights, or lower model.optim.lr."
            )
