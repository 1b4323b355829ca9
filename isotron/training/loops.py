"""Lightning's loops, changed so that a stop cuts a validation short and the resumed run makes up for it."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loops import _EvaluationLoop, _FitLoop
from lightning.pytorch.trainer.states import RunningStage, TrainerFn

from isotron.models.base import runtime_of
from isotron.training.callbacks.checkpoints import is_validation_step
from isotron.training.callbacks.interruption import AbandonedValidationError, Interruption


class InterruptibleFitLoop(_FitLoop):
    """Begins with the validation that the resumed checkpoint owes, even if no step is left."""

    def __init__(self, trainer: Trainer, interruption: Interruption) -> None:
        super().__init__(trainer, trainer.min_epochs, trainer.max_epochs)
        self._interruption = interruption
        self.epoch_loop.val_loop = _ValidationLoop(trainer, interruption)

    @property
    def skip(self) -> bool:
        return super().skip and not self._interruption.owes_validation

    def on_run_start(self) -> None:
        super().on_run_start()
        trainer = self.trainer
        if self._interruption.owes_validation:
            # Callbacks see the step's training metrics, as they would have in an unbroken run.
            metrics = runtime_of(trainer.lightning_module).strategy.latest_metrics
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
            interruption.owes_validation = is_validation_step(trainer)
            return []
        interruption.owes_validation = False
        metrics_before = dict(trainer.callback_metrics)
        try:
            outputs = super().run()
        except AbandonedValidationError:
            interruption.owes_validation = True
            self._on_evaluation_model_train()
            self._results.clear()
            trainer.callback_metrics.clear()
            trainer.callback_metrics.update(metrics_before)
            return []
        if not trainer.should_stop:  # The step has just been saved, so there is no need to take another.
            interruption.stop_if_wanted(trainer)
        return outputs
