"""A run's checkpoints: when one is written, which are kept, and which one to resume from."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ProgressBar
from torch import Tensor

from isotron import atomic
from isotron.configs.trainer import CheckpointConfig
from isotron.convert.checkpoint.manifest import DamagedCheckpointError, Manifest
from isotron.engine.strategy import InBackground
from isotron.errors import IsotronError, did_you_mean
from isotron.models.base import runtime_of

_HARMLESS = (EarlyStopping, ProgressBar)


def is_validation_step(trainer: Trainer) -> bool:
    assert trainer.val_check_batch is not None
    return trainer.global_step % trainer.val_check_batch == 0


def list_checkpoints(folder: Path) -> list[Path]:
    """The newest first."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step-")))


def set_aside(damaged: list[Path]) -> None:
    """Keep damaged checkpoints for inspection, under names that nothing loads or deletes."""
    for checkpoint in damaged:
        names = (checkpoint.with_name(f"damaged-{number}-{checkpoint.name}") for number in count(1))
        checkpoint.rename(next(name for name in names if not name.exists()))


def with_damaged_manifest(folder: Path) -> list[Path]:
    damaged = []
    for path in list_checkpoints(folder):
        try:
            Manifest.read(path)
        except DamagedCheckpointError:
            damaged.append(path)
    return damaged


def best_first(folder: Path, config: CheckpointConfig) -> list[Path]:
    """It goes by what is on disk, so a resumed run ranks the earlier ones too."""
    manifests = {}
    for path in list_checkpoints(folder):
        with suppress(DamagedCheckpointError):
            manifests[path] = Manifest.read(path)
    scored_on = next((manifest.scored_on for manifest in manifests.values()), None)
    scores = {
        path: manifest.metrics[config.monitor]
        for path, manifest in manifests.items()
        if not math.isnan(manifest.metrics.get(config.monitor, math.nan)) and manifest.scored_on == scored_on
    }
    return sorted(scores, key=scores.__getitem__, reverse=config.mode == "max")


def final_model_ranking(trainer: Trainer, config: CheckpointConfig) -> CheckpointConfig | None:
    """Give the metric whose best step becomes the run's model, or None if the last step does."""
    if config.save_best_model:
        return config
    stopping = trainer.early_stopping_callback
    if config.save_best_model is None and stopping is not None:
        return replace(config, monitor=stopping.monitor, mode="max" if stopping.mode == "max" else "min")
    return None


def prune(folder: Path, config: CheckpointConfig, final_ranking: CheckpointConfig | None = None) -> None:
    """Keep the latest, the best, and the one for the final model. One whose score cannot be read may be the best."""
    set_aside(with_damaged_manifest(folder))
    checkpoints = list_checkpoints(folder)
    for path in set(checkpoints) - {
        *checkpoints[: config.save_last_k],
        *best_first(folder, config)[: config.save_top_k],
        *(best_first(folder, final_ranking)[:1] if final_ranking else ()),
    }:
        atomic.retire(path)


def _others_may_change_weights(trainer: Trainer) -> bool:
    """A callback or a subclass of the user's might, as one that swaps in an average of the weights does."""
    others = [each for each in [trainer.lightning_module, *trainer.callbacks] if not isinstance(each, _HARMLESS)]  # type: ignore[attr-defined]
    return any(not type(each).__module__.startswith("isotron.") for each in others)


class Checkpointing(Callback):
    """Saves at each validation, or as often if there is nothing to validate on, and at the end."""

    def __init__(self, config: CheckpointConfig, folder: Callable[[], Path]) -> None:
        self._config = config
        self._folder = folder
        self._saved_step = 0
        self._metric_names: set[str] = set()
        self._before_step: dict[str, Tensor] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._before_step = dict(trainer.callback_metrics)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if not trainer.enable_validation and is_validation_step(trainer):
            self._save(trainer)
        # Check `monitor` once all metrics have been seen. The default, val_loss, is excused without validation data.
        if self._metric_names or not (trainer.enable_validation or self._config.monitor == CheckpointConfig.monitor):
            self._require_monitored(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            return
        self._metric_names.update(trainer.callback_metrics)
        if not trainer.sanity_checking:
            self._save(trainer)
            self._require_monitored(trainer)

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
        ranking = final_model_ranking(trainer, self._config)
        options = InBackground(lambda: prune(folder, self._config, ranking), _others_may_change_weights(trainer))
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

    def _require_monitored(self, trainer: Trainer) -> None:
        monitor = self._config.monitor
        known = self._metric_names | trainer.callback_metrics.keys()
        if monitor not in known:
            self._save(trainer)
            raise IsotronError(
                f"exp_manager.checkpoint_callback_params.monitor is {monitor!r}, which is not a metric."
                f"{did_you_mean(monitor, known)} The step is saved: mend the key and run again."
            )


class BestStepOnly(Checkpointing):
    """In a run without checkpoints, saves the best step for early stopping to go back to, and nothing else."""

    def __init__(self, config: CheckpointConfig, folder: Callable[[], Path]) -> None:
        super().__init__(replace(config, save_top_k=0, save_last_k=1), folder)
        self._best = math.inf

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._best = math.inf

    def _save(self, trainer: Trainer) -> None:
        if (ranking := final_model_ranking(trainer, self._config)) is None:
            return
        score = float(trainer.callback_metrics.get(ranking.monitor, math.nan)) * (1 if ranking.mode == "min" else -1)
        if runtime_of(trainer.lightning_module).strategy.any_rank(score < self._best):
            self._best = score
            super()._save(trainer)

    def _require_monitored(self, trainer: Trainer) -> None:
        """The monitor of the checkpoints is not used."""
