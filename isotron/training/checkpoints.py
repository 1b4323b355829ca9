"""A run's checkpoints: when one is written, which are kept, and which one to resume from."""

import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from isotron import atomic
from isotron.configs.trainer import CheckpointConfig
from isotron.engine.checkpoint import DamagedCheckpointError, Manifest
from isotron.errors import IsotronError, did_you_mean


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
        if config.monitor in manifest.metrics and manifest.scored_on == scored_on
    }
    return sorted(scores, key=scores.__getitem__, reverse=config.mode == "max")


def prune(folder: Path, config: CheckpointConfig) -> None:
    """Keep the latest and the best."""
    checkpoints = list_checkpoints(folder)
    for path in set(checkpoints) - {
        *checkpoints[: config.save_last_k],
        *best_first(folder, config)[: config.save_top_k],
    }:
        atomic.retire(path)


class Checkpointing(Callback):
    """Saves at each validation, or as often if there is nothing to validate on, and at the end."""

    def __init__(self, config: CheckpointConfig, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._saved_step = 0
        self._metric_names: set[str] = set()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if not trainer.enable_validation and is_validation_step(trainer):
            self._save(trainer)
        # As soon as all metrics have been seen. The default may wait for a run that has validation data.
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

    def _save(self, trainer: Trainer) -> None:
        if trainer.global_step == self._saved_step:
            return
        trainer.save_checkpoint(self._folder / f"step-{trainer.global_step:08d}", weights_only=False)
        self._saved_step = trainer.global_step
        if trainer.is_global_zero:
            prune(self._folder, self._config)

    def _require_monitored(self, trainer: Trainer) -> None:
        monitor, known = self._config.monitor, self._metric_names | trainer.callback_metrics.keys()
        if monitor not in known:
            self._save(trainer)
            raise IsotronError(
                f"exp_manager.checkpoint_callback_params.monitor is {monitor!r}, which is not a metric."
                f"{did_you_mean(monitor, known)} The step is saved: mend the key and run again."
            )
