"""All uses of the private parts of Lightning's loops: their counters, and a validation that can be interrupted."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loops import _EvaluationLoop, _FitLoop
from lightning.pytorch.trainer.states import RunningStage, TrainerFn

from isotron.training.callbacks.interruption import AbandonedValidationError, Interruption
from isotron.training.metrics import MetricLog


def is_validation_step(trainer: Trainer) -> bool:
    assert trainer.val_check_batch is not None
    return trainer.global_step % trainer.val_check_batch == 0


def set_max_steps(trainer: Trainer, steps: int) -> None:
    trainer.fit_loop.epoch_loop.max_steps = steps


def set_counters(trainer: Trainer, steps: int, epochs: int) -> None:
    """Set Lightning's counters as if it had just taken `steps` steps itself."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for progress, count in (
        (epoch_loop.manual_optimization.optim_step_progress, steps),
        (epoch_loop.batch_progress, steps),
        (trainer.fit_loop.epoch_progress, epochs),
    ):
        for tracker in (progress.total, progress.current):
            tracker.load_state_dict(dict.fromkeys(tracker.state_dict(), count))
    epoch_loop._batches_that_stepped = steps


def open_checkpoint(trainer: Trainer, path: Path) -> dict[str, Any]:
    """Make Lightning resume from `path` as if the user had passed it as `ckpt_path`, and return its state."""
    trainer._checkpoint_connector.resume_start(path)
    return trainer._checkpoint_connector._loaded_checkpoint


def adapt_training_loop(trainer: Trainer) -> None:
    """Remove Lightning's device sync before each step, and log callbacks' metrics under the step just taken."""
    # The sync spreads a SIGTERM between the ranks, which `Interruption` does on the host.
    vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = lambda: None
    connector = trainer._logger_connector

    def log_metrics(metrics: Any, step: int | None = None) -> None:
        if metrics and step is None and "step" not in metrics and trainer.state.fn == TrainerFn.FITTING:
            metrics = {"epoch": trainer.current_epoch, **metrics}
            step = trainer.global_step
        type(connector).log_metrics(connector, metrics, step)

    vars(connector)["log_metrics"] = log_metrics


class InterruptibleFitLoop(_FitLoop):
    """Begins with the validation that an interruption postponed, even if no step is left."""

    def __init__(self, trainer: Trainer, interruption: Interruption, metrics: MetricLog) -> None:
        super().__init__(trainer, trainer.min_epochs, trainer.max_epochs)
        self._metrics = metrics
        self._interruption = interruption
        self.epoch_loop.val_loop = _ValidationLoop(trainer, interruption)

    @property
    def skip(self) -> bool:
        return super().skip and not self._interruption.owes_validation

    def on_run_start(self) -> None:
        super().on_run_start()
        trainer = self.trainer
        if self._interruption.owes_validation:
            # Callbacks see the step's training metrics, as they would have in an uninterrupted run.
            metrics = self._metrics.latest
            values = {name: torch.tensor(value, dtype=torch.float64) for name, value in metrics.items()}
            values.pop("global_step", None)
            trainer.callback_metrics.update(values)
            trainer.validating = True
            self.epoch_loop.val_loop.run()
            trainer.training = True


class _ValidationLoop(_EvaluationLoop):
    def __init__(self, trainer: Trainer, interruption: Interruption) -> None:
        super().__init__(trainer, TrainerFn.FITTING, RunningStage.VALIDATING, verbose=False, inference_mode=False)
        self._interruption = interruption

    def run(self) -> list[Any]:
        trainer, interruption = self.trainer, self._interruption
        if trainer.sanity_checking:
            return super().run()
        if interruption.happened:  # Lightning validates whenever a run stops, whether or not that is due.
            interruption.postpone_validation(is_validation_step(trainer))
            return []
        interruption.postpone_validation(False)
        metrics_before = dict(trainer.callback_metrics)
        try:
            outputs = super().run()
        except AbandonedValidationError:
            interruption.postpone_validation(True)
            self._on_evaluation_model_train()
            self._results.clear()
            trainer.callback_metrics.clear()
            trainer.callback_metrics.update(metrics_before)
            return []
        if not trainer.should_stop:  # The step has just been saved, so there is no need to take another.
            interruption.stop_if_wanted(trainer)
        return outputs
