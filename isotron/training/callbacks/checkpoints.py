"""Decides when a run writes a checkpoint."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ProgressBar
from torch import Tensor

from isotron.checkpoint.retention import best_first, prune
from isotron.configs.trainer import CheckpointConfig
from isotron.convert.checkpoint.manifest import Manifest
from isotron.models.base import runtime_of
from isotron.parallel.groups import on_first_rank
from isotron.training.strategy import InBackground

_HARMLESS = (EarlyStopping, ProgressBar)


def is_validation_step(trainer: Trainer) -> bool:
    assert trainer.val_check_batch is not None
    return trainer.global_step % trainer.val_check_batch == 0


def final_model_ranking(trainer: Trainer, config: CheckpointConfig) -> CheckpointConfig | None:
    """Give the metric whose best step becomes the run's model, or None if the last step does."""
    if config.save_best_model:
        return config
    stopping = trainer.early_stopping_callback
    if config.save_best_model is None and stopping is not None:
        return replace(config, monitor=stopping.monitor, mode="max" if stopping.mode == "max" else "min")
    return None


def has_users_hooks(trainer: Trainer) -> bool:
    """Tell whether there is a callback or a subclass of the user's, which may log metrics or change the weights."""
    others = [each for each in [trainer.lightning_module, *trainer.callbacks] if not isinstance(each, _HARMLESS)]  # type: ignore[attr-defined]
    return any(not type(each).__module__.startswith("isotron.") for each in others)


class Checkpointing(Callback):
    """Saves at each validation, or as often if there is nothing to validate on, and at the end."""

    def __init__(self, config: CheckpointConfig, folder: Callable[[], Path]) -> None:
        self._config = config
        self._folder = folder
        self._saved_step = 0
        self._before_step: dict[str, Tensor] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._before_step = dict(trainer.callback_metrics)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if not trainer.enable_validation and is_validation_step(trainer):
            self._save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._saved_step = -1  # A stop may have saved this step without its scores.
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)
        runtime_of(pl_module).strategy.finish_saving()

    def _save(self, trainer: Trainer) -> None:
        if trainer.global_step == self._saved_step:
            return
        runtime = runtime_of(trainer.lightning_module)
        runtime.require_sound_weights()
        runtime.strategy.latest_metrics.update(self._metrics_of_callbacks(trainer, runtime.strategy.recorded_names))
        folder = self._folder()
        pruning = partial(prune, folder, self._config, final_model_ranking(trainer, self._config))
        options = InBackground(pruning, has_users_hooks(trainer))
        path = folder / f"step-{trainer.global_step:08d}"
        trainer.save_checkpoint(path, weights_only=False, storage_options=options)
        self._saved_step = trainer.global_step

    def _metrics_of_callbacks(self, trainer: Trainer, ours: set[str]) -> dict[str, float]:
        """Those that were logged at this step. Lightning keeps each name's last tensor, however old."""
        fresh = {
            name: value for name, value in trainer.callback_metrics.items() if value is not self._before_step.get(name)
        }
        values = {name: torch.as_tensor(value) for name, value in fresh.items() if name not in ours}
        return {name: value.item() for name, value in values.items() if value.numel() == 1}


class BestStepOnly(Checkpointing):
    """In a run without checkpoints, saves the best step for early stopping to go back to, and nothing else."""

    def __init__(self, config: CheckpointConfig, folder: Callable[[], Path]) -> None:
        monitor = config.monitor if config.save_best_model else CheckpointConfig.monitor
        super().__init__(replace(config, monitor=monitor, save_top_k=0, save_last_k=1), folder)
        self._best = math.inf

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._best = math.inf
        if ranking := final_model_ranking(trainer, self._config):  # A run that was stopped has a best step already.
            world = runtime_of(pl_module).strategy.waiting
            for best in on_first_rank(lambda: best_first(self._folder(), ranking)[:1], world):
                self._best = _cost(Manifest.read(best).metrics, ranking)

    def _save(self, trainer: Trainer) -> None:
        if (ranking := final_model_ranking(trainer, self._config)) is None:
            return
        score = _cost(trainer.callback_metrics, ranking)
        if runtime_of(trainer.lightning_module).strategy.any_rank(score < self._best):
            self._best = score
            super()._save(trainer)


def _cost(metrics: Mapping[str, Any], ranking: CheckpointConfig) -> float:
    """Return the monitored metric, with the sign that makes a lower value better."""
    return (1 if ranking.direction == "min" else -1) * float(metrics.get(ranking.monitor, math.nan))
