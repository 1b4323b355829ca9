"""Decides when a run saves a checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from isotron.checkpoint.retention import best_first
from isotron.configs.trainer import CheckpointConfig
from isotron.convert.checkpoint.manifest import Manifest
from isotron.training.callbacks.monitors import final_model_ranking
from isotron.training.loops import is_validation_step
from isotron.training.run import Run

_IS_TEMPORARY = "is_temporary"


class Checkpointing(Callback):
    """Saves after each validation and at the end. Without validation data it saves at the same interval."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._config = run.job.exp_manager.checkpoint_callback_params
        self._saved_step = 0
        self._before_step: dict[str, Tensor] = {}

    @property
    def _folder(self) -> Path:
        return self._run.folder.checkpoints

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._before_step = dict(trainer.callback_metrics)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if not trainer.enable_validation and is_validation_step(trainer):
            self._save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._saved_step = -1  # An interruption may have saved this step without its scores.
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)
        self._run.checkpointer.finish()

    def _save(self, trainer: Trainer) -> None:
        if trainer.global_step == self._saved_step:
            return
        logged = trainer.callback_metrics  # Lightning keeps each name's last tensor, however old it is.
        fresh = {name: value for name, value in logged.items() if value is not self._before_step.get(name)}
        self._run.metrics.add_from_callbacks(fresh)
        self._run.save_checkpoint(self._folder, self._config)
        self._saved_step = trainer.global_step


class BestStepOnly(Checkpointing):
    """Saves only the best step of a run without checkpoints, so that early stopping can go back to it."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        monitor = self._config.monitor if self._config.save_best_model else CheckpointConfig.monitor
        self._config = replace(self._config, monitor=monitor, save_top_k=0, save_last_k=1)
        self._best = math.inf

    @property
    def _folder(self) -> Path:
        return self._run.folder.best_step

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._best = math.inf
        if ranking := final_model_ranking(trainer, self._config):  # A resumed run has a best step already.
            for best in self._run.world.on_first_rank(lambda: best_first(self._folder, ranking)[:1]):
                self._best = _cost(Manifest.read(best).metrics, ranking)

    def _save(self, trainer: Trainer) -> None:
        if (ranking := final_model_ranking(trainer, self._config)) is None:
            return
        cost = _cost(trainer.callback_metrics, ranking)
        if self._run.runtime.any_rank(cost < self._best):
            self._best = cost
            super()._save(trainer)


class StopCheckpoint(Callback):
    """Saves a run without checkpoints when it is interrupted, and deletes that checkpoint once it is superseded."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._earlier: Path | None = None

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        is_temporary = trainer.state.fn == "fit" and checkpoint.get(_IS_TEMPORARY)
        if is_temporary and checkpoint["folder"].parent == self._run.folder.checkpoints:
            self._earlier = checkpoint["folder"]

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_IS_TEMPORARY] = self._run.interruption.happened

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        if run.interruption.happened and run.save_checkpoint(run.folder.checkpoints, None) == self._earlier:
            self._earlier = None

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._earlier is not None:
            trainer.strategy.remove_checkpoint(self._earlier)
            self._earlier = None


def _cost(metrics: Mapping[str, Any], ranking: CheckpointConfig) -> float:
    """Return the monitored metric, with the sign that makes a lower value better."""
    return (1 if ranking.direction == "min" else -1) * float(metrics.get(ranking.monitor, math.nan))
