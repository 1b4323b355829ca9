"""A run's checkpoints: when one is written, which are kept, and which one to resume from."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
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


def _manifests(folder: Path) -> dict[Path, Manifest]:
    """Read the manifests that are whole, the newest first."""
    manifests = {}
    for path in list_checkpoints(folder):
        with suppress(DamagedCheckpointError):
            manifests[path] = Manifest.read(path)
    return manifests


def _rankings(manifests: Mapping[Path, Manifest], config: CheckpointConfig) -> list[list[Path]]:
    """Rank the checkpoints of each validation set apart, starting with the set of the newest checkpoint."""
    scores: dict[str, dict[Path, float]] = {manifest.scored_on: {} for manifest in manifests.values()}
    for path, manifest in manifests.items():
        if not math.isnan(score := manifest.metrics.get(config.monitor, math.nan)):
            scores[manifest.scored_on][path] = score
    return [sorted(each, key=each.__getitem__, reverse=config.mode == "max") for each in scores.values()]


def best_first(folder: Path, config: CheckpointConfig) -> list[Path]:
    """Rank the checkpoints on disk that were scored on the current validation data."""
    return next(iter(_rankings(_manifests(folder), config)), [])


def final_model_ranking(trainer: Trainer, config: CheckpointConfig) -> CheckpointConfig | None:
    """Give the metric whose best step becomes the run's model, or None if the last step does."""
    if config.save_best_model:
        return config
    stopping = trainer.early_stopping_callback
    if config.save_best_model is None and stopping is not None:
        return replace(config, monitor=stopping.monitor, mode="max" if stopping.mode == "max" else "min")
    return None


def prune(
    folder: Path, config: CheckpointConfig, final_ranking: CheckpointConfig | None = None, resumed_step: int = 0
) -> None:
    """Delete the checkpoints that are neither among the latest nor possibly the best.

    Scores on different validation data cannot be compared, so each validation set keeps its own best. A checkpoint from
    before the monitor was changed may be the best too, as may one that is damaged.
    """
    set_aside(with_damaged_manifest(folder))
    manifests = _manifests(folder)
    kept = set(list(manifests)[: config.save_last_k])
    wanted = [(config, config.save_top_k), *([(final_ranking, 1)] if final_ranking else [])]
    for ranked_by, top_k in wanted:
        kept.update(path for ranking in _rankings(manifests, ranked_by) for path in ranking[:top_k])
        if top_k != 0:
            kept.update(_validated_before(ranked_by.monitor, manifests, resumed_step))
    for path in manifests.keys() - kept:
        atomic.retire(path)


def _validated_before(monitor: str, manifests: Mapping[Path, Manifest], resumed_step: int) -> Iterator[Path]:
    """Find the validated checkpoints that earlier starts wrote before any checkpoint had the metric `monitor`."""
    for path, manifest in reversed(list(manifests.items())):
        if monitor in manifest.metrics or manifest.global_step > resumed_step:
            return
        if "val_loss" in manifest.metrics:
            yield path


def _others_may_change_weights(trainer: Trainer) -> bool:
    """A callback or a subclass of the user's might, as one that swaps in an average of the weights does."""
    others = [each for each in [trainer.lightning_module, *trainer.callbacks] if not isinstance(each, _HARMLESS)]  # type: ignore[attr-defined]
    return any(not type(each).__module__.startswith("isotron.") for each in others)


class Checkpointing(Callback):
    """Saves at each validation, or as often if there is nothing to validate on, and at the end."""

    def __init__(self, config: CheckpointConfig, folder: Callable[[], Path]) -> None:
        self._config = config
        self._folder = folder
        self._resumed_step = self._saved_step = 0
        self._metric_names: set[str] = set()
        self._before_step: dict[str, Tensor] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._resumed_step = self._saved_step = trainer.global_step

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
        # A mistyped monitor ranks nothing, and must not cost the run its best checkpoint.
        may_prune = self._config.monitor in {CheckpointConfig.monitor, *self._known_metrics(trainer)}
        pruning = partial(prune, folder, self._config, ranking, self._resumed_step)
        options = InBackground(pruning if may_prune else lambda: None, _others_may_change_weights(trainer))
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

    def _known_metrics(self, trainer: Trainer) -> set[str]:
        return self._metric_names | trainer.callback_metrics.keys()

    def _require_monitored(self, trainer: Trainer) -> None:
        monitor = self._config.monitor
        known = self._known_metrics(trainer)
        if monitor not in known:
            self._save(trainer)
            raise IsotronError(
                f"exp_manager.checkpoint_callback_params.monitor is {monitor!r}, which is not a metric."
                f"{did_you_mean(monitor, known)} The step is saved: mend the key and run again."
            )


class BestStepOnly(Checkpointing):
    """In a run without checkpoints, saves the best step for early stopping to go back to, and nothing else."""

    def __init__(self, config: CheckpointConfig, folder: Callable[[], Path]) -> None:
        monitor = config.monitor if config.save_best_model else CheckpointConfig.monitor
        super().__init__(replace(config, monitor=monitor, save_top_k=0, save_last_k=1), folder)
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
