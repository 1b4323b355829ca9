"""Decides where training starts, from a run folder's checkpoints, and records that start."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from isotron import atomic
from isotron.checkpoint import retention
from isotron.convert.checkpoint.manifest import DamagedCheckpointError
from isotron.errors import IsotronError, first_few
from isotron.runs.data_module import DataOffset
from isotron.runs.folder import RunFolder
from isotron.runs.identity import allowed_changes
from isotron.runs.search import RunSearch
from isotron.runs.stored_run import record_validation_data, stand_ins, started_job
from isotron.training.callbacks.interruption import owes_validation
from isotron.training.callbacks.monitors import forget_scores, has_stopped_early
from isotron.training.interval import resumed_interval
from isotron.training.loggers.files import forget_after, forget_validation
from isotron.training.loggers.run_loggers import RunLoggers
from isotron.training.loops import open_checkpoint, set_counters
from isotron.training.runtime import Runtime
from isotron.training.world import World

_SIMILAR_RUNS_SHOWN = 3


@dataclass(frozen=True)
class Start:
    """The point at which training starts. The default is for a stage that resumes nothing."""

    checkpoint: Path | None = None
    step: int = 0
    last_step: int | None = None
    stopped_early: bool = False
    has_work: bool = True
    """False if the run has no step left to take and no validation to make up."""
    interval: int | None = None
    """The steps between validations that the run chose when it began, if it keeps them."""


def prepare_data(folder: RunFolder, runtime: Runtime, stage: str) -> None:
    """Read the data. A classifier that resumes a run reads it with that run's labels."""
    newest = next(retention.whole_manifests(folder.checkpoints), None) if folder.is_training else None
    has_other_shapes = newest is not None and runtime.take_shapes_from(newest[1].identity)
    try:
        runtime.data.prepare(stage)
    except IsotronError as error:
        if not has_other_shapes:
            raise
        raise IsotronError(
            f"{error}\nThe run in {folder.path} keeps the labels and the vocabulary that it began with. "
            "For others, start a new run in another exp_manager.explicit_log_dir."
        ) from error


def start_or_resume(folder: RunFolder, runtime: Runtime, world: World) -> Start:
    """Resume from the newest undamaged checkpoint in a claimed folder, or else start from step 0."""
    state = _open_newest_checkpoint(folder, runtime, world)
    start = _resume(state, folder, runtime, world) if state else _start_afresh(folder, runtime, world)
    world.on_first_rank(lambda: folder.secure_inputs(runtime.spec, start.has_work))
    return start


def record_start(start: Start, folder: RunFolder, runtime: Runtime, world: World, loggers: RunLoggers) -> None:
    """Write config.yaml, drop the logged metrics of the steps that training is about to repeat, and start logging."""
    trainer, path = runtime.trainer, folder.path
    trains = trainer.state.fn == "fit"
    if start.has_work:
        world.on_first_rank(lambda: folder.write_config(runtime.config))
        if variables := world.on_first_rank(lambda: stand_ins(path)):
            runtime.warn(f"config.yaml leaves out secrets. To run that file, set {', '.join(variables)}.")
    if trains:  # The config comes first, or a kill would leave logs that look like another program's.
        world.on_first_rank(lambda: forget_after(path, start.step or -1))
    loggers.add_files(trainer, path, start.step if trains else None)
    if start.has_work:
        kept_until: float | None = start.step or None  # Earlier metrics count up to the resumed step.
        if folder.is_training and not trains:  # A validation after a `fit` adds to all of that run's metrics.
            kept_until = math.inf
        world.on_first_rank(lambda: loggers.start(trainer, path, kept_until))
    else:
        world.on_first_rank(lambda: loggers.send_backlog(trainer, path))


def _open_newest_checkpoint(folder: RunFolder, runtime: Runtime, world: World) -> dict[str, Any] | None:
    """Give Lightning the newest undamaged checkpoint and return its state. Damaged ones are renamed."""
    damaged: list[Path] = []
    for checkpoint in world.on_first_rank(lambda: retention.list_checkpoints(folder.checkpoints)):
        try:
            state = open_checkpoint(runtime.trainer, checkpoint)
        except DamagedCheckpointError as error:
            runtime.warn(f"{error} It is skipped.")
            damaged.append(checkpoint)
            continue
        world.on_first_rank(partial(folder.require_resumable, checkpoint, state["identity"], runtime.data))
        world.on_first_rank(lambda: retention.set_aside(damaged))
        for path in world.on_first_rank(lambda: retention.set_aside_damaged(folder.checkpoints)):
            runtime.warn(f"{path} is damaged, and is set aside. It no longer counts among the best.")
        runtime.inform(f"Resuming from {checkpoint}.")
        return state
    if damaged:
        raise IsotronError(f"Every checkpoint in {folder.checkpoints} is damaged. Remove them to start again.")
    return None


def _start_afresh(folder: RunFolder, runtime: Runtime, world: World) -> Start:
    job, trainer = runtime.job, runtime.trainer
    trainer.should_stop = False
    if trainer.global_step:  # The trainer has run before, with another objective.
        set_counters(trainer, 0, 0)
        trainer.num_sanity_val_steps = float("inf") if job.trainer.validate_at_start else 0
        forget_scores(trainer)
    if trainer.is_global_zero and job.sweep is None:
        search = RunSearch(job, runtime.spec.given_config, runtime.data)
        for notice in list(search.similar_runs())[-_SIMILAR_RUNS_SHOWN:]:
            runtime.warn(notice)
    last_step = runtime.data.total_steps(DataOffset())
    if last_step:
        world.on_first_rank(lambda: folder.write_identity(runtime.data.identity))
    world.on_first_rank(lambda: atomic.remove(folder.best_step))
    return Start(last_step=last_step, has_work=last_step > 0)


def _resume(state: Mapping[str, Any], folder: RunFolder, runtime: Runtime, world: World) -> Start:
    data, step = runtime.data, state["global_step"]
    stopped_early = runtime.trainer.should_stop = has_stopped_early(runtime.trainer, state)
    last_step = data.total_steps(data.offset_after(state))
    must_validate = owes_validation(state) and data.evaluation("validation") is not None
    if must_validate:
        world.on_first_rank(lambda: forget_validation(folder.path, step))
    has_work = must_validate or (step < last_step and not stopped_early)

    interval = resumed_interval(state, runtime, last_step)
    if changed := _changed_keys(folder, interval):
        effect = "apply from here on" if has_work else "have no effect on training, which is over"
        runtime.warn(f"Changes to {first_few(changed, 10)} {effect}.")
    changes = allowed_changes(state["identity"], data.identity)
    for change in changes:
        runtime.warn(f"{change} The run continues with that change." if has_work else change)
    if changes or has_work:
        world.on_first_rank(lambda: folder.write_identity(data.identity))
    if has_work:
        world.on_first_rank(lambda: _protect_earlier_results(state, folder, runtime))
    if runtime.job.exp_manager.create_checkpoint_callback:
        world.on_first_rank(lambda: _adopt_best_step(folder))
    return Start(state["folder"], step, last_step, stopped_early, has_work, interval)


def _changed_keys(folder: RunFolder, interval: int | None) -> list[str]:
    """List the changed keys. An interval that was written out, and is now kept by default, has not changed."""
    stored = started_job(folder.path) if interval else None
    is_kept = stored is not None and stored.trainer.val_check_interval == interval
    return [key for key in folder.changed_keys() if not (is_kept and key == "trainer.val_check_interval")]


def _protect_earlier_results(state: Mapping[str, Any], folder: RunFolder, runtime: Runtime) -> None:
    """Keep new retention settings and new validation data from deleting or outranking the run's checkpoints."""
    stored = started_job(folder.path)
    if pinned := stored and retention.pin_if_changed(folder.checkpoints, stored.exp_manager, runtime.job.exp_manager):
        names = first_few([path.name for path in pinned])
        file = folder.checkpoints / retention.PINNED_FILE
        runtime.inform(f"The earlier settings kept {names}. {file} now protects those.")
    last_scored = state["global_step"] - owes_validation(state)
    record_validation_data(folder.path, last_scored, state["scored_on"], runtime.data.validation_fingerprint)


def _adopt_best_step(folder: RunFolder) -> None:
    """Move the best step that the run saved while checkpoints were turned off into its checkpoint folder."""
    for best in retention.list_checkpoints(folder.best_step):
        if not (folder.checkpoints / best.name).exists():
            best.rename(folder.checkpoints / best.name)
