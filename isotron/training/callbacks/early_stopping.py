"""Early stopping whose state survives a restart."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from isotron.configs.trainer import EarlyStoppingConfig
from isotron.training.runtime import runtime_of

_OTHER_REASONS = {
    EarlyStoppingReason.STOPPING_THRESHOLD: "reached the stopping threshold",
    EarlyStoppingReason.DIVERGENCE_THRESHOLD: "passed the divergence threshold",
    EarlyStoppingReason.NON_FINITE_METRIC: "is not finite",
}


class ConfiguredEarlyStopping(EarlyStopping):
    _is_comparable = True

    def __init__(self, config: EarlyStoppingConfig) -> None:
        super().__init__(
            monitor=config.monitor,
            mode=config.direction,
            min_delta=config.min_delta,
            patience=config.patience,
            strict=False,  # `RequireMonitored` checks the monitor, after the step is saved.
            check_on_train_epoch_end=False,
        )

    @property
    def state_key(self) -> str:
        """Use the key of Lightning's own class, under which checkpoints store the state."""
        return super().state_key.replace(type(self).__qualname__, EarlyStopping.__qualname__)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        validation = runtime_of(pl_module).data.evaluation("validation")
        self._is_comparable = validation is None or validation.fingerprint == checkpoint["scored_on"]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the state but keep the config's patience, so that raising it lets a stopped run continue."""
        if self._is_comparable:  # A score on other validation data cannot be compared with new ones.
            super().load_state_dict(state_dict | {"patience": self.patience, "stopping_reason": 0})


def has_stopped_early(trainer: Trainer, checkpoint: Mapping[str, Any]) -> bool:
    """Tell whether one of the trainer's callbacks, with its current settings, has ended the run in `checkpoint`."""
    final_reasons = {reason.value for reason in EarlyStoppingReason} - {
        EarlyStoppingReason.NOT_STOPPED.value,
        EarlyStoppingReason.PATIENCE_EXHAUSTED.value,
    }
    for callback in trainer.early_stopping_callbacks:
        state = checkpoint.get("callbacks", {}).get(callback.state_key)
        if state and (state["wait_count"] >= callback.patience or state.get("stopping_reason") in final_reasons):
            return True
    return False


def reason_for_stopping(trainer: Trainer) -> str | None:
    """Say why an early stopping callback has ended the run, if one has."""
    for callback in trainer.early_stopping_callbacks:
        if callback.stopping_reason is EarlyStoppingReason.PATIENCE_EXHAUSTED:
            margin = f" by more than {abs(callback.min_delta):g}" if callback.min_delta else ""
            span = "validation" if callback.wait_count == 1 else f"{callback.wait_count} validations"
            return f"{callback.monitor} did not improve{margin} in the last {span}"
        if callback.stopping_reason in _OTHER_REASONS:
            return f"{callback.monitor} {_OTHER_REASONS[callback.stopping_reason]}"
    return None


def forget_scores(trainer: Trainer) -> None:
    """Reset the early stopping callbacks of a trainer that begins another run."""
    for callback in trainer.early_stopping_callbacks:
        callback.best_score = torch.tensor(torch.inf if callback.mode == "min" else -torch.inf)
        callback.wait_count = 0
        callback.stopping_reason = EarlyStoppingReason.NOT_STOPPED
