"""Ends a run early, at a point that all ranks agree on, so that it can be saved and resumed."""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from isotron.parallel.watchdog import is_lost_contact
from isotron.training import signals
from isotron.training.runtime import runtime_of
from isotron.training.world import World

_OWES_VALIDATION = "owes_validation"
_SECONDS_TO_EXIT = 5


class AbandonedValidationError(Exception):
    """Raised on all ranks together, to leave a validation before it has logged anything."""


class Interruption(Callback):
    """Stops a run on SIGTERM, on a first Ctrl-C, or once `max_seconds` have passed since the trainer was built.

    Before training starts there is nothing to save, so a signal exits at once. After that, a signal sets a flag.
    """

    def __init__(self, max_seconds: float | None, world: World) -> None:
        self._world = world
        self._deadline = time.monotonic() + (math.inf if max_seconds is None else max_seconds)
        self._signals: set[int] = set()
        self._is_starting = True
        self._is_training = self._has_stepped = False
        self.happened = False
        """True once the run has been told to stop before its end."""
        self.owes_validation = False
        """True if the current step's validation has been postponed until the run resumes."""

    @property
    def was_signalled(self) -> bool:
        return bool(self._signals)

    def is_wanted(self) -> bool:
        """Tell whether this rank wants training to stop. The time limit always allows at least one step."""
        return self._is_training and (self.was_signalled or (self._has_stepped and time.monotonic() >= self._deadline))

    @contextmanager
    def catching_signals(self, trainer: Trainer) -> Iterator[None]:
        """Catch signals for the whole of `trainer.fit`."""
        strategy = trainer.strategy
        self._signals.clear()
        self._is_starting = True
        self._has_stepped = self.happened = self.owes_validation = False
        requeue = signals.requeue_signal()
        numbers = {signal.SIGTERM, signal.SIGINT, *([requeue] if requeue else [])}

        def notice(ended: threading.Event) -> None:
            self._world.watchdog.hurry()
            for child in getattr(strategy.launcher, "procs", ()):  # The ranks that Lightning started for a script.
                child.terminate()
            if self._is_starting and not ended.wait(_SECONDS_TO_EXIT) and not self._has_stepped:
                os._exit(0)  # This rank is stuck waiting for others that have exited.

        listening = signals.noticed_at_once(numbers, notice) if self._world.cluster.world_size > 1 else nullcontext()
        try:
            with signals.handled(numbers, self._on_signal), listening:
                yield
        except BaseException as error:
            has_nothing_to_save = self._is_starting or (not self._has_stepped and is_lost_contact(error))
            if not (self.was_signalled and has_nothing_to_save):
                raise
            if strategy.is_global_zero:
                logging.getLogger("isotron").info("Stopped before training began. Run the same command to go on.")
            raise SystemExit(0) from None
        finally:
            self._is_training = False
            if requeue in self._signals and (self.happened or self._is_starting):
                signal.raise_signal(requeue)  # Now that the run is saved, submitit may requeue the job and exit.

    def stop_if_wanted(self, trainer: Trainer) -> bool:
        """Stop the run if any rank wants to, and tell whether it is stopping. All ranks call this together."""
        if not self.happened and runtime_of(trainer.lightning_module).any_rank(self.is_wanted()):
            self.happened = trainer.should_stop = True
        return self.happened

    def abandon_if_wanted(self, trainer: Trainer) -> None:
        """Leave the validation of a training run if any rank wants to stop. All ranks call this together."""
        self._world.barrier()  # This has no timeout, and one rank may generate for much longer than another.
        self.on_validation_batch_start(trainer)

    def postpone_validation(self, is_postponed: bool) -> None:
        self.owes_validation = is_postponed

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.was_signalled:  # Something caught the handler's exception.
            raise SystemExit(0)
        self._is_starting, self._is_training = False, True

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        self._has_stepped = True
        if runtime_of(trainer.lightning_module).any_rank(self.is_wanted()) and not trainer.should_stop:
            self.happened = trainer.should_stop = True

    def on_validation_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._is_training and self.stop_if_wanted(trainer):
            raise AbandonedValidationError

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_OWES_VALIDATION] = self.owes_validation

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.owes_validation = trainer.state.fn == "fit" and trainer.enable_validation and owes_validation(checkpoint)

    def _on_signal(self, number: int, frame: object) -> None:
        is_first = not self._signals
        self._signals.add(number)
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if is_first and self._is_starting:
            raise SystemExit(0)


def owes_validation(checkpoint: Mapping[str, Any]) -> bool:
    """Tell whether the run stopped at this checkpoint before the step's validation was done."""
    return checkpoint.get(_OWES_VALIDATION, False)
