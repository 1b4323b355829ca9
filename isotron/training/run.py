"""The life of a run in its folder: claim it, resume, log, and leave the final model there."""

import logging
import math
from dataclasses import asdict
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from isotron import atomic
from isotron.checkpoint.retention import PINNED_FILE, list_checkpoints, pin_if_changed
from isotron.configs.job import Job
from isotron.configs.model import ModelConfig
from isotron.configs.predictions import prediction_configs
from isotron.configs.section import flatten
from isotron.convert.spares import keep_earlier_model
from isotron.errors import IsotronError, first_few
from isotron.models.base import MegatronModel, runtime_of
from isotron.parallel.groups import on_first_rank
from isotron.parallel.watchdog import is_lost_contact
from isotron.runs.data_module import DataOffset
from isotron.runs.folder import FinishedRunError, RunFolder
from isotron.runs.lost_inputs import find_inputs
from isotron.runs.search import RunSearch, training_folder
from isotron.runs.stored_run import stand_ins, started_job
from isotron.runs.validation_history import record_validation_data
from isotron.specs.found_inputs import FoundInputs
from isotron.training.best_step import KeptStep, restore_best_step
from isotron.training.callbacks.checkpoints import BestStepOnly, Checkpointing, final_model_ranking
from isotron.training.callbacks.configured import configured_callbacks
from isotron.training.callbacks.early_stopping import ConfiguredEarlyStopping, forget_scores, has_stopped_early
from isotron.training.callbacks.interruption import Interruption, owes_validation
from isotron.training.callbacks.monitors import RequireMonitored, check_monitors
from isotron.training.callbacks.sample_losses import SampleLosses
from isotron.training.callbacks.stop_checkpoint import StopCheckpoint
from isotron.training.callbacks.task_metrics import TaskMetrics
from isotron.training.loggers.metrics_file import forget_after, forget_validation
from isotron.training.loggers.run_loggers import RunLoggers
from isotron.training.reports import introduce, warn_of_skipped_steps
from isotron.training.resuming import allowed_changes, claim, prepare_data, resume, secure_inputs
from isotron.training.runtime import Runtime
from isotron.training.strategy import MegatronStrategy, set_counters

logger = logging.getLogger("isotron")

_SIMILAR_RUNS_SHOWN = 3


class Run(Callback):
    def __init__(self, job: Job, may_train: bool = True) -> None:
        self._job = job
        self._may_train = may_train
        self.loggers = RunLoggers(job, lambda: self.interruption.was_signalled or self.interruption.happened)
        self._opened: RunFolder | None = None
        self._resumed_step = self._last_step = 0
        self.interruption = Interruption(job.exp_manager.max_time_per_run)
        self.task_metrics = TaskMetrics(prediction_configs(job.model.data), lambda: self.folder.path, self.interruption)
        self.had_nothing_to_do = False
        self.had_stopped_early = False
        self.kept: KeptStep | None = None

    def callbacks(self) -> list[Callback]:
        """The config's own, then itself and its helpers."""
        manager = self._job.exp_manager
        saving = Checkpointing(manager.checkpoint_callback_params, lambda: self.folder.checkpoints)
        best_only = BestStepOnly(manager.checkpoint_callback_params, lambda: self.folder.best_step)
        listing = SampleLosses(lambda: self.folder.path)
        stopping = ConfiguredEarlyStopping(manager.early_stopping_callback_params)
        optional = {
            self.task_metrics: self.task_metrics.is_wanted,
            stopping: manager.create_early_stopping_callback,
            listing: self._job.write_sample_losses,
            saving: manager.create_checkpoint_callback,
            best_only: not manager.create_checkpoint_callback,
            StopCheckpoint(self.interruption, lambda: self.folder.checkpoints): not manager.create_checkpoint_callback,
        }
        chosen = [callback for callback, is_on in optional.items() if is_on]
        return [*configured_callbacks(self._job.trainer), self, self.interruption, *chosen, RequireMonitored(manager)]

    @property
    def folder(self) -> RunFolder:
        assert self._opened is not None
        return self._opened

    def find_inputs(self, config: ModelConfig, needs_start: bool) -> FoundInputs:
        """Tell a model that is being built where the files of the run that it will resume are now."""
        return find_inputs(self._job, config, needs_start) if self._may_train else FoundInputs(config)

    def preflight(self, model: MegatronModel, stage: str) -> None:
        """Everything that can be checked before the ranks start."""
        runtime = runtime_of(model)
        path = training_folder(self._job, runtime.data) if stage == "fit" else None
        folder = RunFolder(self._job, stage, path)
        self._check_data(folder, runtime, model.trainer, stage)
        try:
            self._claim(folder, runtime, model.trainer)
        finally:
            folder.release()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        runtime = runtime_of(pl_module)
        stage = TrainerFn(stage).value
        self._require_same_config(runtime)
        world = runtime.strategy.waiting
        if stage == "fit":
            runtime.data.forget_objective()  # It may have been edited since this model was last trained.
            path = on_first_rank(lambda: training_folder(self._job, runtime.data), world)
            folder = RunFolder(self._job, stage, path)
        else:
            folder = self._opened or RunFolder(self._job, stage)
        self._check_data(folder, runtime, trainer, stage)  # Bad data should leave no folder behind.
        self._opened = folder
        if stage == "fit":
            self._start_or_resume(trainer, runtime)
            on_first_rank(lambda: secure_inputs(folder.path, runtime, not self.had_nothing_to_do), world)
        else:
            on_first_rank(folder.claim, world)
        runtime.budgeting.remember_in(folder.path, world)
        has_work = stage != "fit" or not self.had_nothing_to_do
        if has_work:
            on_first_rank(lambda: folder.write_config(runtime.config), world)
            if variables := on_first_rank(lambda: stand_ins(folder.path), world):
                runtime.warn(f"config.yaml leaves out secrets. To run that file, set {', '.join(variables)}.")
        if stage == "fit":
            # Only once the folder is marked as this run's, or a kill would leave logs that pass for a stranger's.
            on_first_rank(lambda: forget_after(folder.path, self._resumed_step or -1), world)

        self.loggers.add_files(trainer, folder.path, self._resumed_step if stage == "fit" else None)
        if has_work:
            goes_on = self._resumed_step > 0 if stage == "fit" else folder.is_training
            last_step = self._resumed_step if stage == "fit" else math.inf
            on_first_rank(lambda: self.loggers.start(trainer, folder.path, last_step if goes_on else None), world)
        else:
            on_first_rank(lambda: self.loggers.send_backlog(trainer, folder.path), world)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        runtime = runtime_of(pl_module)
        introduce(trainer, runtime, self.folder.path, None if self.had_nothing_to_do else self._last_step)
        if trainer.early_stopping_callbacks and runtime.data.evaluation("validation") is None:
            runtime.warn("Nothing is validated, so early stopping has no effect.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._resumed_step and trainer.global_step != self._resumed_step:
            raise IsotronError(
                f"ckpt_path is at step {trainer.global_step}, but {self.folder.path} is at step {self._resumed_step}. "
                "To branch off, name another folder in exp_manager.explicit_log_dir."
            )

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self.folder.require_claim()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            introduce(trainer, runtime_of(pl_module), self.folder.path)

    on_test_start = on_validation_start

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.interruption.happened:
            return
        assert isinstance(pl_module, MegatronModel)
        runtime = runtime_of(pl_module)
        runtime.require_sound_weights()
        warn_of_skipped_steps(trainer, runtime)
        manager = self._job.exp_manager
        if ranking := final_model_ranking(trainer, manager.checkpoint_callback_params):
            world = runtime.strategy.waiting
            if self.had_nothing_to_do and on_first_rank(self._may_have_lost_its_best, world):
                return
            saved = self.folder.checkpoints if manager.create_checkpoint_callback else self.folder.best_step
            self.kept = restore_best_step(runtime, saved, ranking, lambda: self.interruption.was_signalled)
            if trainer.is_global_zero and self.kept and self.kept.step != trainer.global_step:
                logger.info(f"Restored the weights of step {self.kept.step}, the best by {ranking.monitor}.")
        self._save_model(pl_module, runtime)
        on_first_rank(lambda: atomic.remove(self.folder.best_step), runtime.strategy.waiting)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end("success")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if not isinstance(exception, KeyboardInterrupt) and isinstance(trainer.strategy, MegatronStrategy):
            try:  # The checkpoint that is under way is from before this.
                trainer.strategy.finish_saving()
            except (IsotronError, RuntimeError) as error:
                if not is_lost_contact(error):  # The watchdog explains that.
                    logger.warning(str(error))
        self._end("failed")

    def _end(self, status: str) -> None:
        try:
            self.loggers.end(status)
        finally:
            if self._opened is not None:
                self._opened.release()

    def _claim(self, folder: RunFolder, runtime: Runtime, trainer: Trainer) -> None:
        try:
            claim(folder, runtime)
        except FinishedRunError:
            self.loggers.send_backlog(trainer, folder.path)
            self.loggers.end("success")
            raise

    def _check_data(self, folder: RunFolder, runtime: Runtime, trainer: Trainer, stage: str) -> None:
        prepare_data(folder, runtime, stage)
        if stage == "fit":
            check_monitors(self._job.exp_manager, runtime, trainer)

    def _start_or_resume(self, trainer: Trainer, runtime: Runtime) -> None:
        folder = self.folder
        data = runtime.data
        world = runtime.strategy.waiting
        identity = data.identity  # Every rank hashes the data now, while no collective can time out.
        on_first_rank(lambda: self._claim(folder, runtime, trainer), world)
        state = resume(folder, trainer, runtime)
        self._resumed_step = state["global_step"] if state else 0
        self.had_stopped_early = trainer.should_stop = state is not None and has_stopped_early(trainer, state)
        self._last_step = data.total_steps(data.offset_after(state) if state else DataOffset())
        must_validate = state is not None and owes_validation(state) and data.evaluation("validation") is not None
        if must_validate:
            on_first_rank(lambda: forget_validation(folder.path, self._resumed_step), world)
        self.had_nothing_to_do = (self._resumed_step >= self._last_step or self.had_stopped_early) and not must_validate
        self.kept = None
        changes = allowed_changes(state, runtime) if state else []
        if state is None:
            self._start_afresh(trainer, runtime)
        elif changed := folder.changed_keys():
            effect = "have no effect on training, which is over" if self.had_nothing_to_do else "apply from here on"
            runtime.warn(f"Changes to {first_few(changed, 10)} {effect}.")
        for change in changes:
            runtime.warn(change if self.had_nothing_to_do else f"{change} The run continues with that change.")
        if changes or not self.had_nothing_to_do:
            on_first_rank(lambda: folder.write_identity(identity), world)
        if state is not None and not self.had_nothing_to_do:
            on_first_rank(lambda: self._keep_earlier_results(state, runtime), world)
        on_first_rank(self._carry_over_best_step, world)

    def _carry_over_best_step(self) -> None:
        """Keep the best step that a run without checkpoints had reached when it was stopped, if that run goes on."""
        folder = self.folder
        if not self._resumed_step:
            atomic.remove(folder.best_step)
        elif self._job.exp_manager.create_checkpoint_callback:
            for best in list_checkpoints(folder.best_step):
                if not (folder.checkpoints / best.name).exists():
                    best.rename(folder.checkpoints / best.name)

    def _keep_earlier_results(self, state: dict[str, Any], runtime: Runtime) -> None:
        """Keep new settings and new validation data from deleting or outranking what the run has so far."""
        folder = self.folder
        stored = started_job(folder.path)
        if pinned := stored and pin_if_changed(folder.checkpoints, stored.exp_manager, self._job.exp_manager):
            names = first_few([path.name for path in pinned])
            logger.info(f"The earlier settings kept {names}. {folder.checkpoints / PINNED_FILE} now protects those.")
        now = runtime.data.validation_fingerprint
        record_validation_data(folder.path, state["global_step"] - owes_validation(state), state["scored_on"], now)

    def _start_afresh(self, trainer: Trainer, runtime: Runtime) -> None:
        if trainer.global_step:  # It has run before, with another objective.
            set_counters(trainer, 0, 0)
            trainer.num_sanity_val_steps = float("inf") if self._job.trainer.validate_at_start else 0
            forget_scores(trainer)
        if trainer.is_global_zero and self._job.sweep is None:
            search = RunSearch(self._job, runtime.spec.given_config, runtime.data)
            for notice in list(search.similar_runs())[-_SIMILAR_RUNS_SHOWN:]:
                runtime.warn(notice)

    def _save_model(self, model: MegatronModel, runtime: Runtime) -> None:
        """Write the final model, and keep the one that it replaces."""
        folder, world = self.folder.model, runtime.strategy.waiting
        has_model = on_first_rank(folder.exists, world)
        is_from_before = (self.kept.step if self.kept else model.global_step) <= self._resumed_step
        is_same = has_model and is_from_before and runtime.is_saved_in(folder)
        if has_model and not is_same:
            earlier = on_first_rank(lambda: keep_earlier_model(folder), world)
            if runtime.strategy.is_global_zero:
                logger.info(f"The run's earlier model is kept as {earlier}.")
        # Even with no step left, since a kill may have come just before this.
        if not (self.had_nothing_to_do and is_same):
            model.save_to(folder)

    def _may_have_lost_its_best(self) -> bool:
        """The model that is there is then better than any that the checkpoints could give."""
        return self.folder.model.exists() and any(self.folder.checkpoints.glob("damaged-*"))

    def _require_same_config(self, runtime: Runtime) -> None:
        ours, theirs = (flatten(asdict(config), "model") for config in (self._job.model, runtime.spec.given_config))
        differing = {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}
        if "model.left_to_model" in differing:  # It is no key of the user's, so name those that it stands for.
            differing.remove("model.left_to_model")
            left = set(self._job.model.left_to_model) ^ set(runtime.spec.given_config.left_to_model)
            differing |= {key for key in ours if key.rpartition(".")[2] in left}
        if self._job.model.restore_from_path is None:
            differing.discard("model.restore_from_path")
        if differing:
            raise IsotronError(
                f"The model and the trainer come from configs that differ in {first_few(sorted(differing))}. "
                "Give both one cfg: Model(cfg.model, trainer) or Model.restore_from(path, cfg.model, trainer=trainer)."
            )
