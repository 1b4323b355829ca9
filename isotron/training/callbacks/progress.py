"""Shows a run's progress, with its loss and the time left."""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from isotron.configs.predictions import prediction_configs
from isotron.progress import SECONDS_BETWEEN_LINES, console
from isotron.training.runtime import runtime_of


class RunProgress(ProgressBar):
    def __init__(self) -> None:
        super().__init__()
        self._bars = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[loss]}"),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            speed_estimate_period=3600,
        )
        self._is_enabled = True
        self._training = self._scoring = TaskID(-1)
        self._last_line = 0.0

    def enable(self) -> None:
        self._is_enabled = True

    def disable(self) -> None:
        self._is_enabled = False

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self._is_enabled:
            console.print(*args)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training = self._add("Training", trainer.max_steps, trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        loss = f"loss {trainer.callback_metrics['reduced_train_loss']:.4f}"
        self._bars.update(self._training, completed=trainer.global_step, loss=loss)
        if not console.is_terminal and time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            seconds = next(task for task in self._bars.tasks if task.id == self._training).time_remaining
            left = f", {timedelta(seconds=seconds)} left" if seconds else ""
            self.print(f"Step {trainer.global_step}/{trainer.max_steps}: {loss}{left}")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bars.remove_task(self._training)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._scoring = self._add("Scoring", len(pl_module.val_dataloader()), 0)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._bars.advance(self._scoring)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bars.remove_task(self._scoring)
        metrics: Mapping[str, Any] = trainer.callback_metrics
        if trainer.state.fn == "fit":
            spec = runtime_of(pl_module).spec
            predicting = prediction_configs(spec.config.data)["validation"]
            names = ["val_loss", *(f"val_{name}" for name in spec.task.main_metrics), *predicting.main_values(metrics)]
            values = ", ".join(f"{name} {metrics[name]:.4f}" for name in names if name in metrics)
            self.print(f"Step {trainer.global_step}/{trainer.max_steps}: {values}")

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def _add(self, description: str, total: int, completed: int) -> TaskID:
        if self._is_enabled and console.is_terminal:
            self._bars.start()
        return self._bars.add_task(description, total=total, completed=completed, loss="")
