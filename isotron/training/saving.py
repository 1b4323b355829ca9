"""Saves a run: its checkpoints, in the background and one at a time, and then its final model."""

import io
import logging
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from isotron.checkpoint.retention import best_of_each_validation_set
from isotron.checkpoint.save_load import CheckpointWrite, check_checkpoint, load_weights, require_optimizer_state
from isotron.checkpoint.trainer_state import IN_MANIFEST, TRAINER_STATE, explained, load_state, read_trainer_state
from isotron.configs.trainer import MonitorConfig
from isotron.convert.checkpoint.manifest import Manifest
from isotron.convert.spares import keep_earlier_model
from isotron.runs.folder import RunFolder
from isotron.runs.training_summary import TrainingSummary
from isotron.training.callbacks.interruption import Interruption
from isotron.training.metrics import Evaluation
from isotron.training.runtime import Runtime, runtime_of
from isotron.training.start import Start
from isotron.training.world import World


@dataclass(frozen=True)
class InBackground:
    """The `storage_options` of `trainer.save_checkpoint` that let training continue while the files are written."""

    afterwards: Callable[[], None]
    """Called on rank 0 once the checkpoint is complete."""
    weights_may_change: bool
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

    def write(self, folder: Path, state: dict[str, Any], runtime: Runtime, options: object) -> None:
        """Write the trainer's state and the tensors. Wait for the files, unless `options` are `InBackground`."""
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
        afterwards = options.afterwards if isinstance(options, InBackground) else lambda: None
        self.finish()
        self._write = CheckpointWrite(
            folder, runtime.engine, runtime.optimizer, manifest, write_other_files, afterwards, self._world.watchdog
        )
        if not isinstance(options, InBackground):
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


@dataclass(frozen=True)
class KeptStep:
    """The best step of a run, and its score."""

    step: int
    monitor: str
    value: float


def may_have_lost_best_step(folder: RunFolder) -> bool:
    """Tell whether the run's model may be better than all of its checkpoints, because one of them was damaged."""
    return folder.model.exists() and any(folder.checkpoints.glob("damaged-*"))


def restore_best_step(
    folder: RunFolder, runtime: Runtime, world: World, ranking: MonitorConfig, interruption: Interruption
) -> KeptStep | None:
    """Load the best of the run's checkpoints, if any has a score. All ranks call this together.

    The best step on earlier validation data is scored again on the current data, so that it can compete.
    """
    monitor, current = ranking.monitor, runtime.data.validation_fingerprint
    saved = folder.checkpoints if runtime.job.exp_manager.create_checkpoint_callback else folder.best_step
    stored: dict[Path, KeptStep] = {}
    scores: dict[Path, KeptStep] = {}
    for path in world.on_first_rank(lambda: best_of_each_validation_set(saved, ranking)):
        manifest = check_checkpoint(path, world.waiting)
        kept = stored[path] = KeptStep(manifest.global_step, monitor, manifest.metrics[monitor])
        if manifest.scored_on == current or monitor.startswith(("train_", "reduced_")):
            scores[path] = kept
        elif math.isnan(value := _score_again(runtime, path, monitor, interruption)):
            runtime.warn(f"{path} is the best on other validation data, and has not been compared with the rest.")
        else:
            scores[path] = replace(kept, value=value)
            runtime.inform(f"On the current validation data, step {kept.step} has {monitor} {value:.4f}.")
    if not stored:
        return None
    scores = scores or dict([next(iter(stored.items()))])  # If none is comparable, take the best on the latest data.
    best = (max if ranking.direction == "max" else min)(scores, key=lambda path: scores[path].value)
    load_weights(best, runtime.engine, runtime.optimizer)
    if scores[best].step != runtime.trainer.global_step:
        runtime.inform(f"Restored the weights of step {scores[best].step}, the best by {monitor}.")
    return scores[best]


def write_final_model(folder: Path, runtime: Runtime, world: World, start: Start, kept: KeptStep | None) -> None:
    """Write the current weights to `folder`, and keep any different model that is there under another name."""
    has_model = world.on_first_rank(folder.exists)
    is_from_earlier_start = (kept.step if kept else runtime.trainer.global_step) <= start.step
    is_same = has_model and is_from_earlier_start and runtime.is_saved_in(folder)
    if has_model and not is_same:
        earlier = world.on_first_rank(lambda: keep_earlier_model(folder))
        runtime.inform(f"The run's earlier model is kept as {earlier}.")
    # A finished run may still lack its model after a kill. An identical one stays, since adapters know it by its files.
    if start.has_work or not is_same:
        model: Any = runtime.trainer.lightning_module
        model.save_to(folder)  # A user's subclass may override this.
        about = runtime.job, runtime.spec, runtime.data.training.mixture, folder.parent
        step = kept.step if kept else runtime.trainer.global_step
        world.on_first_rank(lambda: TrainingSummary.of_training(*about, step).write(folder))


def _score_again(runtime: Runtime, checkpoint: Path, monitor: str, interruption: Interruption) -> float:
    """Score a checkpoint on the current data. Return NaN after a signal, or for a generated or user-defined metric."""
    task, validation = runtime.spec.task, runtime.data.evaluation("validation")
    names = tuple(f"val_{name}" for name in task.validation_metric_names(runtime.spec.architecture))
    if validation is None or not monitor.startswith(names):
        return math.nan

    load_weights(checkpoint, runtime.engine, runtime.optimizer)
    evaluation = Evaluation(task, "val", validation.dropped)
    for batch in map(validation.batch, validation.indices()):
        if runtime.any_rank(interruption.was_signalled):
            return math.nan
        evaluation.add(batch.dataset_name, runtime.evaluate(task.make_batch(runtime.engine, batch, None)))
    return evaluation.metrics().get(monitor, math.nan)
