"""The life of a run in its folder: claim it, resume, log, and leave the final model there."""

import logging
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.trainer.states import TrainerFn

from isotron.configs.job import Job
from isotron.configs.section import flatten
from isotron.engine.checkpoint import DamagedCheckpointError, Manifest, check_checkpoint, load_checkpoint
from isotron.engine.groups import on_first_rank
from isotron.engine.shards import WORD_EMBEDDINGS
from isotron.errors import IsotronError, first_few
from isotron.models.base import MegatronModel
from isotron.training.checkpoints import Checkpointing, best_first, list_checkpoints, set_aside
from isotron.training.interruption import Interruption
from isotron.training.metrics_file import MetricsFile, forget_after
from isotron.training.run_folder import RunFolder
from isotron.training.sample_losses import SampleLosses

logger = logging.getLogger("isotron")


class Run(Callback):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._loggers: list[Logger] = []
        self._opened: RunFolder | None = None
        self._resumed_step = 0
        self.had_nothing_to_do = False
        self.interruption = Interruption(job.exp_manager.max_time_per_run)

    def callbacks(self) -> list[Callback]:
        """Itself and its helpers."""
        manager = self._job.exp_manager
        saving = Checkpointing(manager.checkpoint_callback_params, RunFolder(self._job, "fit").checkpoints)
        listing = SampleLosses(lambda: self.folder.path)
        stopping = EarlyStopping(**vars(manager.early_stopping_callback_params), check_on_train_epoch_end=False)
        optional = {
            stopping: manager.create_early_stopping_callback,
            listing: self._job.write_sample_losses,
            saving: manager.create_checkpoint_callback,
        }
        return [self, self.interruption, *(callback for callback, is_on in optional.items() if is_on)]

    @property
    def folder(self) -> RunFolder:
        assert self._opened is not None
        return self._opened

    def preflight(self, model: MegatronModel, stage: str) -> None:
        """Everything that can be checked before the ranks start."""
        model._feed.prepare(stage)
        folder = RunFolder(self._job, stage)
        try:
            _claim(folder, model)
        finally:
            folder.release()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        model, stage = _own_model(pl_module), TrainerFn(stage).value
        self._require_same_config(model)
        model._feed.prepare(stage)  # Bad data should leave no folder behind.
        if self._opened is None or stage == "fit":
            self._opened = RunFolder(self._job, stage)
        folder, world = self.folder, model._strategy.world
        if stage == "fit":
            on_first_rank(lambda: _claim(folder, model), world)
            step = self._resumed_step = self._resume(trainer, model)
            self.had_nothing_to_do = step >= self._job.trainer.total_steps(len(model._feed.training))
            if step and (changed := folder.changed_keys()):
                effect = "have no effect, as no step is left" if self.had_nothing_to_do else "apply from here on"
                model._warn(f"Changes to {first_few(changed, 10)} {effect}.")
            on_first_rank(lambda: forget_after(folder.path, step or -1), world)
        else:
            on_first_rank(folder.claim, world)
            step = None
        if stage != "fit" or not self.had_nothing_to_do:
            on_first_rank(folder.write_config, world)

        others = [each for each in trainer.loggers if each not in self._loggers]
        self._loggers = [MetricsFile(folder.path)]
        if self._job.exp_manager.create_tensorboard_logger:
            purge_step = step and step + 1
            self._loggers.append(TensorBoardLogger(folder.path, "", "", default_hp_metric=False, purge_step=purge_step))
        trainer.loggers = [*others, *self._loggers]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._introduce(_own_model(pl_module))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._resumed_step and trainer.global_step != self._resumed_step:
            raise IsotronError(
                f"ckpt_path is at step {trainer.global_step}, but {self.folder.path} is at step {self._resumed_step}. "
                "To branch off, name another folder in exp_manager.explicit_log_dir."
            )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._introduce(_own_model(pl_module))

    on_test_start = on_validation_start

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.interruption.happened:
            return
        model, saving = _own_model(pl_module), self._job.exp_manager.checkpoint_callback_params
        world = model._strategy.world
        if saving.save_best_model:
            for best in on_first_rank(lambda: best_first(self.folder.checkpoints, saving)[:1], world):
                check_checkpoint(best, world)
                load_checkpoint(best, model._engine, model._optimizer)
        model.save_to(self.folder.model)  # Even with no step left: a kill may have come just before this.

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._opened is not None:
            self._opened.release()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def _require_same_config(self, model: MegatronModel) -> None:
        ours, theirs = (flatten(asdict(config), "model") for config in (self._job.model, model._config))
        differing = {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}
        if self._job.model.restore_from_path is None:
            differing.discard("model.restore_from_path")
        if differing:
            raise IsotronError(
                f"The model and the trainer come from configs that differ in {first_few(sorted(differing))}. "
                "Give both one cfg: Model(cfg.model, trainer) or Model.restore_from(path, cfg.model, trainer=trainer)."
            )

    def _resume(self, trainer: Trainer, model: MegatronModel) -> int:
        """Point Lightning at the newest whole checkpoint. Returns its step, or 0 for a fresh start."""
        world, damaged = model._strategy.world, list[Path]()
        for checkpoint in on_first_rank(lambda: list_checkpoints(self.folder.checkpoints), world):
            try:
                trainer._checkpoint_connector.resume_start(checkpoint)
            except DamagedCheckpointError as error:
                model._warn(f"{error} It is skipped.")
                damaged.append(checkpoint)
                continue
            on_first_rank(lambda: set_aside(damaged), world)
            if trainer.is_global_zero:
                logger.info(f"Resuming from {checkpoint}.")
            return Manifest.read(checkpoint).global_step
        if damaged:
            raise IsotronError(f"No checkpoint in {self.folder.checkpoints} is whole. Remove them to start again.")
        return 0

    def _introduce(self, model: MegatronModel) -> None:
        if not model.trainer.is_global_zero:
            return
        config, cluster = model._config, model._strategy.cluster
        sizes: dict[str, Any] = {
            "data": cluster.world_size // config.ranks_per_replica,
            "tensor": config.tensor_model_parallel_size,
            "pipeline": config.pipeline_model_parallel_size,
            "context": config.context_parallel_size,
        }
        layout = " x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "one rank"
        depth = ", ".join(
            f"{s.num_layers} layers of {s.hidden_size}" for s in model._blueprint.architecture.stacks().values()
        )
        source = model._blueprint.source_of(WORD_EMBEDDINGS)
        origin = f"from {source.name}" if source else "with random weights"
        logger.info(f"Model: {model._blueprint.kind}, {depth}, {origin}")
        precision = str(cluster.dtype).removeprefix("torch.")
        logger.info(f"Running on {cluster.accelerator} in {precision}, {layout}, with {model._engine.backend}")
        logger.info(f"Run folder: {self.folder.path}")


def _claim(folder: RunFolder, model: MegatronModel) -> None:
    folder.claim()
    if not folder.is_training:
        return
    checkpoints = list_checkpoints(folder.checkpoints)
    folder.require_usable(has_checkpoints=bool(checkpoints))
    for checkpoint in checkpoints:
        with suppress(DamagedCheckpointError):  # That is reported on resuming.
            model._feed.require_same_run(Manifest.read(checkpoint).identity, checkpoint)
            break


def _own_model(module: LightningModule) -> MegatronModel:
    if not isinstance(module, MegatronModel):
        raise IsotronError(f"A Trainer from isotron.build_trainer runs Isotron's models, not {type(module).__name__}.")
    return module
