"""Reads a checkpoint's trainer state, and writes checkpoints in the background, one at a time."""

import io
import logging
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from isotron.checkpoint.save_load import CheckpointWrite, check_checkpoint, require_optimizer_state
from isotron.checkpoint.trainer_state import IN_MANIFEST, TRAINER_STATE, explained, load_state, read_trainer_state
from isotron.convert.checkpoint.manifest import Manifest
from isotron.training.runtime import Runtime, runtime_of
from isotron.training.world import World


@dataclass(frozen=True)
class InBackground:
    """The `storage_options` of `trainer.save_checkpoint` that let training continue while the files are written."""

    afterwards: Callable[[], None] = lambda: None
    """Called on rank 0 once the checkpoint is complete."""
    weights_may_change: bool = False
    """True if something other than the optimizer may write to the weights in the meantime."""


class Checkpointer:
    def __init__(self, world: World) -> None:
        self._world = world
        self._write: CheckpointWrite | None = None

    def read(self, folder: Path, trainer: Trainer) -> dict[str, Any]:
        """Verify every file of a checkpoint, and return the trainer's state with the key `folder` added."""
        check_checkpoint(folder, self._world.waiting)
        if trainer.state.fn == "fit":
            require_optimizer_state(folder, runtime_of(trainer.lightning_module).config.optim)
        return read_trainer_state(folder, _user_modules(trainer)) | {"folder": folder}

    def write(self, folder: Path, state: dict[str, Any], runtime: Runtime, options: InBackground | None) -> None:
        """Write the trainer's state and the model's tensors. Without `options`, return once they are on disk."""
        assert runtime.optimizer is not None
        torch.save(state, buffer := io.BytesIO())  # Serialize now, before the callbacks' states change.
        if self._write is None and runtime.trainer.is_global_zero:
            _warn_if_unreadable(buffer.getvalue(), runtime.trainer)
        description, tokenizer = runtime.spec.description, runtime.spec.tokenizer.backend

        def write_other_files(draft: Path) -> None:
            (draft / TRAINER_STATE).write_bytes(buffer.getvalue())
            description.write(draft, tokenizer)  # With these, a checkpoint also opens as a model.

        about = {key: state[key] for key in IN_MANIFEST}
        manifest = Manifest(optimizer_updates=runtime.optimizer.updates, files={}, **about)
        afterwards = (options or InBackground()).afterwards
        self.finish()
        self._write = CheckpointWrite(
            folder, runtime.engine, runtime.optimizer, manifest, write_other_files, afterwards, self._world.watchdog
        )
        if options is None:
            self.finish()
        elif options.weights_may_change:
            self.wait_for_tensors()

    def wait_for_tensors(self) -> None:
        """Wait until the pending write no longer reads the weights or the optimizer's state."""
        if self._write is not None:
            self._write.wait_for_tensors()

    def finish(self) -> None:
        """Wait for the pending write, and raise its error if it failed."""
        if self._write is not None:
            self._write.finish()


def _warn_if_unreadable(serialized: bytes, trainer: Trainer) -> None:
    """Report a state that cannot be loaded at the first save, rather than when the run has to resume."""
    try:
        load_state(io.BytesIO(serialized), _user_modules(trainer))
    except pickle.UnpicklingError as error:
        logging.getLogger("isotron").warning(f"This run's checkpoints will not resume as they are: {explained(error)}")


def _user_modules(trainer: Any) -> set[str]:
    """List the modules of the user's own model and callbacks, whose classes a checkpoint may name."""
    names = {type(each).__module__ for each in [trainer.lightning_module, *trainer.callbacks]}
    return {name for name in names if not name.startswith(("isotron.", "lightning."))}
