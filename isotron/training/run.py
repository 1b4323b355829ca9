"""A run from start to finish: prepare, resume, build, step, validate, save and report.

Lightning runs the loop. The hooks of the model, the strategy and `RunHooks` only call the methods below, which are
listed in the order in which they run. Every rank calls each of them.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from isotron import atomic
from isotron.checkpoint.retention import prune
from isotron.checkpoint.save_load import load_moments, load_weights
from isotron.configs.data import Split
from isotron.configs.job import Job
from isotron.configs.model import ModelConfig
from isotron.configs.trainer import CheckpointConfig
from isotron.convert.checkpoint.manifest import Manifest, is_checkpoint
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.loaders import Loader, PrefetchedLoader, Prefetcher
from isotron.data.batching.transfer import read_together
from isotron.data.samples import main_term
from isotron.engine.loss_accumulator import LossAccumulator
from isotron.errors import IsotronError
from isotron.optim.schedules import Schedule
from isotron.parallel.groups import Groups
from isotron.parallel.watchdog import is_lost_contact
from isotron.runs.data_module import DataOffset
from isotron.runs.folder import FinishedRunError, RunFolder
from isotron.runs.lost_inputs import find_inputs
from isotron.runs.search import training_folder
from isotron.specs.found_inputs import FoundInputs
from isotron.training import checks, saving
from isotron.training.callbacks.interruption import Interruption
from isotron.training.callbacks.monitors import check_monitors, final_model_ranking, has_user_hooks
from isotron.training.given_records import reading_records, require_same_samples
from isotron.training.interval import interval_state, validation_interval
from isotron.training.loggers.run_loggers import RunLoggers
from isotron.training.loops import set_counters, set_max_steps
from isotron.training.metrics import Evaluation, MetricLog, Throughput
from isotron.training.runtime import Runtime
from isotron.training.start import Start, prepare_data, record_start, start_or_resume
from isotron.training.story.scored_set import ScoredSet
from isotron.training.story.story import Story
from isotron.training.world import World


class Run:
    """The work of one trainer. Each call of `fit`, `validate` or `test` is a stage, and starts with `begin`."""

    trainer: Trainer
    runtime: Runtime
    stage: str = ""

    def __init__(self, job: Job, may_resume: bool) -> None:
        self.job = job
        self.world = World(job.trainer)
        self.metrics = MetricLog()
        self.checkpointer = saving.Checkpointer(self.world)
        self.interruption = Interruption(job.exp_manager.max_time_per_run, self.world)
        self.loggers = RunLoggers(job, lambda: self.interruption.was_signalled or self.interruption.happened)
        self.story = Story(self.world, self.interruption)
        self.start = Start()
        self.kept: saving.KeptStep | None = None
        """The best step, if the final model holds that one rather than the last."""
        self._may_resume = may_resume
        self._folder: RunFolder | None = None
        self._prefetcher: Prefetcher | None = None
        self._unchecked_update: GlobalBatch | None = None
        """The batch of the latest update, until a forward pass has shown that the new weights work."""

    @property
    def folder(self) -> RunFolder:
        assert self._folder is not None
        return self._folder

    # 1. Prepare. Everything that can fail without weights fails here.

    def find_inputs(self, config: ModelConfig, needs_start: bool) -> FoundInputs:
        """Tell a model that is being constructed where the input files of the run that it will resume are now."""
        return find_inputs(self.job, config, needs_start) if self._may_resume else FoundInputs(config)

    @contextmanager
    def given(self, runtime: Runtime, records: Mapping[Split, Any], is_training: bool = False) -> Iterator[None]:
        """Run a stage on the records that the trainer was given, as if the config had named their files."""
        job = self.job
        with reading_records(runtime, records, is_training):
            self.job = job.with_data(keys) if (keys := runtime.spec.given_data_keys) else job
            try:
                yield
            finally:
                self.job = job

    def begin(self, trainer: Trainer, runtime: Runtime, stage: str, ckpt_path: Path | None = None) -> None:
        self.trainer, self.runtime, self.stage = trainer, runtime, stage
        self.start, self._unchecked_update = Start(), None
        # Lightning opens `ckpt_path` only after the data is read, which is too late for a classifier's labels.
        if stage == "fit" and ckpt_path and is_checkpoint(ckpt_path):
            runtime.take_shapes_from(Manifest.read(ckpt_path).identity)

    def preflight(self) -> None:
        """Check the data and the run folder in the launching process, so that a mistake starts no ranks."""
        path = training_folder(self.job, self.runtime.data) if self.stage == "fit" else None
        folder = RunFolder(self.job, self.stage, path)
        self._check_data(folder)
        try:
            self._claim(folder)
        finally:
            folder.release()

    def _check_data(self, folder: RunFolder) -> None:
        prepare_data(folder, self.runtime, self.stage)
        self.runtime.choose_budget(self.world, self.stage)
        if self.stage == "fit":
            check_monitors(self.runtime)

    def _claim(self, folder: RunFolder) -> None:
        try:
            folder.claim_for(self.runtime.spec, self.runtime.data)
        except FinishedRunError:
            self.loggers.send_backlog(self.trainer, folder.path)
            self.loggers.end("success")
            raise

    # 2. Resume. A trainer without a run folder, as in `isotron verify`, skips this.

    def open_folder(self) -> None:
        """Find and claim the run folder, find the checkpoint to resume from, and start the loggers."""
        runtime, world = self.runtime, self.world
        checks.require_same_config(self.job.model, runtime.spec.given_config)
        if self.stage == "fit":
            runtime.data.forget_objective()  # The user may have edited it since this model was last trained.
            folder = RunFolder(self.job, "fit", world.on_first_rank(lambda: training_folder(self.job, runtime.data)))
        else:
            folder = self._folder or RunFolder(self.job, self.stage)
        self._check_data(folder)  # Bad data must leave no folder behind.
        require_same_samples(runtime, world, self.stage)
        self._folder = folder
        if self.stage == "fit":
            _ = runtime.data.identity  # Every rank hashes the data now, while no collective can time out.
            world.on_first_rank(lambda: self._claim(folder))
            self.start, self.kept = start_or_resume(folder, runtime, world), None
        else:
            world.on_first_rank(folder.claim)
        runtime.budgeting.remember_in(folder.path, world.waiting)
        record_start(self.start, folder, runtime, world, self.loggers)

    # 3. Build the loaders, the network and the optimizer, and restore the checkpoint into them.

    def set_up_data(self) -> None:
        runtime, trainer, stage = self.runtime, self.trainer, self.stage
        checks.require_hardware(runtime.config, self.world.cluster)
        runtime.data.prepare(stage)
        runtime.choose_budget(self.world, stage)
        self._prefetcher = Prefetcher(lambda batch: runtime.engine.split(batch))
        if stage != "test":
            trainer.limit_val_batches = 1.0 if runtime.data.evaluation("validation") else 0
        if stage == "fit":
            self._plan_steps(DataOffset())
        for warning in checks.warnings(runtime, self.world.cluster, stage):
            runtime.warn(warning)

    def _plan_steps(self, offset: DataOffset) -> None:
        self.runtime.data.continue_at(offset)
        set_max_steps(self.trainer, self.runtime.data.total_steps(offset))
        self._schedule = Schedule(self.runtime.config.optim, self.trainer.max_steps)

    def prefetched(self, loader: Loader) -> Loader | PrefetchedLoader:
        """Wrap a loader so that it splits the next batch during the current step, while a stage is running."""
        return loader if self._prefetcher is None else PrefetchedLoader(loader, self._prefetcher)

    def build_network(self) -> None:
        """Build this rank's part of the network. A new one takes its weights straight from the checkpoint."""
        cluster, device = self.world.cluster, self.trainer.strategy.root_device
        groups = Groups.of(self.runtime.config, cluster.is_one_machine, self.world.timeout)
        is_new = self.runtime.build(groups, device, cluster.dtype, self.stage == "fit", self.start.checkpoint)
        self._built_from = self.start.checkpoint if is_new else None
        self.runtime.engine.load_frozen(self.runtime.spec.frozen_models)
        self.runtime.engine.set_budget(self.runtime.budgeting.at(self.trainer.global_step))
        self.world.barrier()  # Some ranks take longer to read their weights.
        if self.stage == "fit":
            self.trainer.val_check_interval = self.start.interval or validation_interval(self.runtime)

    def build_optimizer(self) -> torch.optim.Optimizer:
        return self.runtime.build_optimizer()

    def introduce(self) -> None:
        self.story.introduce(self.runtime, self.folder, self.start)

    def restore_position(self, checkpoint: dict[str, Any]) -> None:
        """Continue the data and the learning-rate schedule from a checkpoint."""
        if self.stage != "fit":
            return
        data, manager = self.runtime.data, self.job.exp_manager
        if checkpoint["folder"] != self.start.checkpoint:  # The user's own `ckpt_path` has not been checked yet.
            allowed = (manager.resume_on_changed_data, manager.resume_on_changed_objective)
            data.require_same_run(checkpoint["identity"], checkpoint["folder"], *allowed)
        step = checkpoint["global_step"]
        self._plan_steps(data.offset_after(checkpoint))
        self._schedule = self._schedule.resumed(step, checkpoint["lr_schedule"], checkpoint["metrics"].get("lr"))
        checkpoint["epoch"] = (step + data.offset.batches) // len(data.training)

    def restore_tensors(self, checkpoint: Mapping[str, Any]) -> None:
        """Load a checkpoint's weights, and for training the optimizer's state and Lightning's counters."""
        engine, folder = self.runtime.engine, checkpoint["folder"]
        optimizer = self.runtime.optimizer if self.stage == "fit" else None
        if self._built_from != folder:
            load_weights(folder, engine, optimizer)
        self.metrics.restore(checkpoint["metrics"])
        if optimizer:
            load_moments(folder, engine, optimizer)
            optimizer.load_scaler_state(checkpoint["loss_scaler"])
            set_counters(self.trainer, checkpoint["global_step"], checkpoint["epoch"])
            self.trainer.num_sanity_val_steps = 0
        self.world.barrier()

    # 4. Step.

    def start_training(self) -> None:
        if self.start.step not in (0, step := self.trainer.global_step):
            raise IsotronError(
                f"ckpt_path is at step {step}, but {self.folder.path} is at step {self.start.step}. "
                "To branch off, name another folder in exp_manager.explicit_log_dir."
            )
        self.trainer.lightning_module.train()
        self._throughput = Throughput(self.runtime)

    def step(self, batch: GlobalBatch) -> float:
        """Compute the gradient of one global batch, update the weights, and return the loss."""
        runtime, trainer, optimizer = self.runtime, self.trainer, self.runtime.optimizer
        assert optimizer is not None
        step = trainer.global_step
        rate = self._schedule.rate(step)
        optimizer.set_learning_rate(rate)

        batch = runtime.spec.task.make_batch(runtime.engine, checks.own_batch(batch), step)
        batch, accumulator = runtime.within_budget(batch, self._forward_backward)
        balancing = accumulator.balancing
        sums = [accumulator.reduce(), optimizer.measure_gradient(), *([balancing.reduce()] if balancing else [])]
        loss_sums, gradient_sums, *routing_sums = read_together(*sums)  # This is the step's only device sync.
        metrics = runtime.spec.task.training_metrics(accumulator.totals(loss_sums))
        metrics |= optimizer.review_gradient(gradient_sums, batch.is_empty)
        metrics |= balancing.metrics(*routing_sums) if balancing else {}
        checks.require_finite_step(metrics, optimizer.overflowed, step + 1, batch)

        self.checkpointer.wait_for_tensors()
        lightning_optimizer: Any = trainer.lightning_module.optimizers()  # Its `step` advances `global_step`.
        lightning_optimizer.step(skip=batch.is_empty, max_grad_norm=self.job.trainer.gradient_clip_val)
        if not batch.is_empty and not optimizer.overflowed:
            self._unchecked_update = batch

        self._log_step(batch, metrics | {"lr": rate})
        return metrics["reduced_train_loss"]

    def _forward_backward(self, batch: GlobalBatch) -> tuple[GlobalBatch, LossAccumulator]:
        """Make one attempt at the gradient, and return the batch as it was split for this attempt."""
        runtime = self.runtime
        assert runtime.optimizer is not None
        runtime.optimizer.zero_grad()
        fields = runtime.first_pass.fields(batch)
        return batch, runtime.spec.task.forward_backward(runtime.engine, batch, fields, self.trainer.global_step)

    def _log_step(self, batch: GlobalBatch, metrics: dict[str, float]) -> None:
        assert self._prefetcher is not None
        trainer, step = self.trainer, self.trainer.global_step
        metrics["consumed_samples"] = self.runtime.data.consumed_samples(step)
        metrics |= self._throughput.add_step(batch, self._prefetcher.asked_at)
        is_last = step == trainer.max_steps
        trainer.should_stop |= is_last  # Stopping also makes Lightning validate, whatever the interval.
        is_logged = is_last or step % self.job.trainer.log_every_n_steps == 0
        self.metrics.record(trainer, metrics, to_loggers=is_logged)
        if is_logged:
            self._throughput.restart()

    # 5. Validate, or test.

    def start_evaluation(self) -> None:
        prefix, split = ("test", "test") if self.trainer.testing else ("val", "validation")
        self._evaluation = Evaluation(self.runtime.spec.task, prefix, self.runtime.evaluation_loader.dropped)
        self.scored = ScoredSet(self.runtime, split, self.trainer.global_step)

    def evaluate(self, batch: GlobalBatch) -> dict[str, Any]:
        made = self.runtime.spec.task.make_batch(self.runtime.engine, checks.own_batch(batch), None)
        totals = self.runtime.evaluate(made)
        checks.require_finite("the loss", sum(term.loss for term in totals.values()), "Scoring stopped", batch)
        self._unchecked_update = None
        self._evaluation.add(batch.dataset_name, totals)
        self.scored.add(made, totals)
        return {"batch": made, "sample_losses": main_term(totals).by_sample}

    def end_evaluation(self) -> None:
        self.metrics.record(self.trainer, self._evaluation.metrics(), to_loggers=True)
        self.story.remember(self.scored)

    # 6. Save checkpoints, when the callbacks in `callbacks/checkpoints.py` ask for one, and then the final model.

    def save_checkpoint(self, folder: Path, retention: CheckpointConfig | None) -> Path:
        """Save the current step in `folder`. With `retention`, write in the background and then prune the folder."""
        self._require_working_weights()
        options = None
        if retention is not None:
            pruning = partial(prune, folder, retention, final_model_ranking(self.trainer, retention))
            options = saving.InBackground(pruning, weights_may_change=has_user_hooks(self.trainer))
        path = folder / f"step-{self.trainer.global_step:08d}"
        self.trainer.save_checkpoint(path, weights_only=False, storage_options=options)  # Calls `write_checkpoint`.
        return path

    def write_checkpoint(self, checkpoint: dict[str, Any], path: Path, options: object) -> None:
        """Add what `restore_position` and `restore_tensors` need to Lightning's checkpoint, and write it."""
        if not self.stage or not self.trainer.optimizers or self.runtime.optimizer is None:
            raise IsotronError("Only a model that has been trained has a checkpoint. Use save_to for its weights.")
        data, step = self.runtime.data, checkpoint["global_step"]
        state = {key: value for key, value in checkpoint.items() if key != "loops"}  # The step gives their counters.
        state["identity"] = data.identity
        state["steps_per_epoch"] = len(data.training)
        state["data_offset"] = asdict(data.offset)
        state["lr_schedule"] = self._schedule.state(step)
        state["scored_on"] = data.validation_fingerprint
        state |= interval_state(self.runtime)
        state["metrics"] = self.metrics.at(step)
        state["loss_scaler"] = self.runtime.optimizer.scaler_state()
        self.checkpointer.write(path, state, self.runtime, options)

    def save_final_model(self) -> None:
        """Write the best step's weights or the last step's as the run's model, unless the run was interrupted."""
        if self.interruption.happened:
            return
        runtime, world, folder = self.runtime, self.world, self.folder
        self._require_working_weights()
        checks.warn_of_skipped_steps(runtime)
        if ranking := final_model_ranking(self.trainer, self.job.exp_manager.checkpoint_callback_params):
            if not self.start.has_work and world.on_first_rank(lambda: saving.may_have_lost_best_step(folder)):
                return
            self.kept = saving.restore_best_step(folder, runtime, world, ranking, self.interruption)
        saving.write_final_model(folder.model, runtime, world, self.start, self.kept)
        world.on_first_rank(lambda: atomic.remove(folder.best_step))

    def _require_working_weights(self) -> None:
        if self._unchecked_update is not None:
            checks.require_finite_outputs(self.runtime, self._unchecked_update)
            self._unchecked_update = None

    # 7. Report the result, and clean up.

    def report(self) -> None:
        if self.stage == "fit":
            self.story.end_training(self.kept)
        else:
            self.story.end_scoring(self.metrics.latest)

    def stop_prefetching(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._prefetcher = None

    def close_folder(self, error: BaseException | None = None) -> None:
        """Flush the loggers and release the run folder. After an error, first finish the pending checkpoint."""
        try:
            if error is not None and not isinstance(error, KeyboardInterrupt):
                self.checkpointer.finish()
        except (IsotronError, RuntimeError) as failure:
            if not is_lost_contact(failure):  # The watchdog reports that one.
                logging.getLogger("isotron").warning(str(failure))
        try:
            self.loggers.end("success" if error is None else "failed")
        finally:
            if self._folder is not None:
                self._folder.release()
