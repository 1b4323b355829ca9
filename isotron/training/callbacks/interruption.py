"""Ends a run early, at a step that all ranks agree on, so that it can be saved and resumed."""

import signal
import threading
import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from isotron.engine.strategy import MegatronStrategy
from isotron.training.callbacks.checkpoints import is_validation_step


class Interruption(Callback):
    """On SIGTERM, on a first Ctrl-C, or once `max_seconds` have passed since the trainer was built."""

    def __init__(self, max_seconds: float | None) -> None:
        self._deadline = time.monotonic() + (float("inf") if max_seconds is None else max_seconds)
        self.was_signalled = False
        self.happened = False

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # In place of Lightning's handler, which starts a collective in the middle of whatever is running.
        # Lightning puts the host's handlers back afterwards.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_signal)
            signal.signal(signal.SIGINT, self._on_signal)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        assert isinstance(trainer.strategy, MegatronStrategy)
        wanted = trainer.strategy.any_rank(self.was_signalled or time.monotonic() >= self._deadline)
        if wanted and not trainer.should_stop:
            self.happened = trainer.should_stop = True
            if not is_validation_step(trainer):
                trainer.limit_val_batches = 0  # Lightning validates on stopping, and there may be no time.

    def _on_signal(self, number: int, frame: object) -> None:
        self.was_signalled = True
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
