"""Keeps the work of a run without checkpoints when it is stopped before its end."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from isotron.models.base import runtime_of
from isotron.training.callbacks.interruption import Interruption

_IS_TEMPORARY = "is_temporary"


class StopCheckpoint(Callback):
    """Writes one checkpoint when the run is interrupted, and deletes it once a later one or the model is written."""

    def __init__(self, interruption: Interruption, folder: Callable[[], Path]) -> None:
        self._interruption = interruption
        self._folder = folder
        self._earlier: Path | None = None

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if (
            trainer.state.fn == "fit"
            and checkpoint.get(_IS_TEMPORARY)
            and checkpoint["folder"].parent == self._folder()
        ):
            self._earlier = checkpoint["folder"]

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_IS_TEMPORARY] = self._interruption.happened

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._interruption.happened:
            runtime_of(pl_module).require_sound_weights()
            path = self._folder() / f"step-{trainer.global_step:08d}"
            trainer.save_checkpoint(path, weights_only=False)
            if path == self._earlier:
                self._earlier = None

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._earlier is not None:
            trainer.strategy.remove_checkpoint(self._earlier)
            self._earlier = None
