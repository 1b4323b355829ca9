"""Checks that a job continues the run in its folder, and finds the checkpoint to resume from."""

import json
import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from isotron.checkpoint.retention import list_checkpoints, set_aside, with_damaged_manifest
from isotron.checkpoint.save_load import finish_replacing
from isotron.configs.model import ModelConfig
from isotron.configs.section import flatten
from isotron.convert.checkpoint.manifest import DamagedCheckpointError, Manifest
from isotron.errors import IsotronError, raise_problems
from isotron.parallel.groups import on_first_rank
from isotron.runs.earlier_run import EarlierRun, latest_identity, record_inputs
from isotron.runs.folder import RunFolder
from isotron.runs.identity import (
    Identity,
    changed_data,
    changed_objective,
    describe_changes,
    trained_keys,
    without_paths,
)
from isotron.runs.search import RunSearch, resuming_command
from isotron.runs.spare_bases import keep_spares, unkept_bases
from isotron.runs.stored_run import JOB_FILE, is_from_0_1, stored_job
from isotron.training.runtime import Runtime

logger = logging.getLogger("isotron")


def prepare_data(folder: RunFolder, runtime: Runtime, stage: str) -> None:
    """Read the data, against the labels of the run that the folder holds, if it holds one."""
    has_other_labels = False
    for checkpoint in list_checkpoints(folder.checkpoints) if folder.is_training else ():
        with suppress(DamagedCheckpointError):  # A damaged checkpoint is reported on resuming.
            has_other_labels = runtime.take_labels_from(Manifest.read(checkpoint).identity)
            break
    try:
        runtime.data.prepare(stage)
    except IsotronError as error:
        if not has_other_labels:
            raise
        raise IsotronError(
            f"{error}\nThe run in {folder.path} keeps the labels that it began with. "
            "For others, start a new run in another exp_manager.explicit_log_dir."
        ) from error
    runtime.choose_budget(stage)


def claim(folder: RunFolder, runtime: Runtime) -> None:
    """Lock the folder, and refuse it if it holds another run."""
    folder.claim()
    if not folder.is_training:
        return
    finish_replacing(folder.checkpoints)
    checkpoints = list_checkpoints(folder.checkpoints)
    folder.require_usable(has_checkpoints=bool(checkpoints))
    if checkpoints:
        _require_settings_of_0_1(folder.path, runtime)
    else:
        _require_fresh_start(folder.path, runtime)
    for checkpoint in checkpoints:
        with suppress(DamagedCheckpointError):
            _require_same_run(folder, runtime, Manifest.read(checkpoint).identity, checkpoint)
            break


def resume(folder: RunFolder, trainer: Trainer, runtime: Runtime) -> dict[str, Any] | None:
    """Point Lightning at the newest whole checkpoint, and return its state. None is a fresh start."""
    world = runtime.strategy.waiting
    damaged: list[Path] = []
    for checkpoint in on_first_rank(lambda: list_checkpoints(folder.checkpoints), world):
        try:
            trainer._checkpoint_connector.resume_start(checkpoint)
        except DamagedCheckpointError as error:
            runtime.warn(f"{error} It is skipped.")
            damaged.append(checkpoint)
            continue
        state = trainer._checkpoint_connector._loaded_checkpoint
        on_first_rank(partial(_require_same_run, folder, runtime, state["identity"], checkpoint), world)
        on_first_rank(lambda: set_aside(damaged), world)
        earlier = on_first_rank(lambda: with_damaged_manifest(folder.checkpoints), world)
        for path in earlier:
            runtime.warn(f"{path} is damaged, and is set aside. It no longer counts among the best.")
        on_first_rank(partial(set_aside, earlier), world)
        runtime.strategy.resumes_from = checkpoint
        if trainer.is_global_zero:
            logger.info(f"Resuming from {checkpoint}.")
        return state
    if damaged:
        raise IsotronError(f"No checkpoint in {folder.checkpoints} is whole. Remove them to start again.")
    return None


def allowed_changes(state: dict[str, Any], runtime: Runtime) -> list[str]:
    """Describe how the data and the objective differ from those of the checkpoint that the run resumes from."""
    stored, data = state["identity"], runtime.data
    keys = [*changed_data(stored, data.identity), *changed_objective(stored, data.identity)]
    return describe_changes(keys, stored, data.identity)


def secure_inputs(folder: Path, runtime: Runtime, has_work: bool) -> None:
    """Before a run trains, record where its files are, and keep the weights that it or others cannot do without."""
    spec = runtime.spec
    keep_spares(source.as_base() for source in spec.needed_sources)
    if list_checkpoints(folder / "checkpoints"):
        keep_spares(unkept_bases(folder))
    if has_work:
        record_inputs(folder, spec.given_config, spec.found.places)


def _require_fresh_start(folder: Path, runtime: Runtime) -> None:
    """Refuse to start over in a run on other files, or from weights that only stand in for another run's."""
    spec = runtime.spec
    search = RunSearch(runtime.strategy.job, spec.given_config, runtime.data)
    if (folder / JOB_FILE).exists() and (run := EarlierRun(folder)).inputs and not search.has_inputs_of(run):
        raise IsotronError(
            f"{folder} holds a run of another config. Name another folder in exp_manager.explicit_log_dir."
        )
    if spec.found.only_for:
        raise IsotronError(
            f"This is a new run, but the model was built on the earlier weights of the one in {spec.found.only_for}. "
            "To start from the weights that the config names, give this run another exp_manager.name."
        )


def _require_same_run(folder: RunFolder, runtime: Runtime, stored: Identity, checkpoint: Path) -> None:
    """A change that an earlier start was allowed stays allowed, even if that start wrote no checkpoint."""
    manager = runtime.strategy.job.exp_manager
    latest, current = latest_identity(folder.path), runtime.data.identity
    other_data = manager.resume_on_changed_data or (bool(latest) and not changed_data(latest, current))
    other_objective = manager.resume_on_changed_objective or (bool(latest) and not changed_objective(latest, current))
    runtime.data.require_same_run(stored, checkpoint, other_data, other_objective)


def _require_settings_of_0_1(folder: Path, runtime: Runtime) -> None:
    """Refuse to continue a run of Isotron 0.1 with a recipe whose defaults have changed since.

    Changes to the data and the sizes are left to the checkpoint's identity, which compares their content.
    """
    stored = stored_job(folder)
    job = runtime.strategy.job
    if stored is None or not is_from_0_1(stored) or job.config_version == 1:
        return
    before, now = (_settings(each) for each in (stored.model, runtime.spec.network_config))
    for key, value in stored.model.architecture.items():
        if isinstance(value, bool) and key not in job.model.architecture:
            before[f"model.{key}"], now[f"model.{key}"] = value, getattr(runtime.spec.architecture, key)
    if job.trainer.max_steps is None and job.trainer.max_epochs is None:
        before["trainer.default_epochs"] = stored.trainer.default_epochs
        now["trainer.default_epochs"] = job.trainer.default_epochs
    changes = [
        f"{key} was {json.dumps(value)} and is now {json.dumps(now.get(key))}."
        for key, value in before.items()
        if value is not None and value != now.get(key)
    ]
    if changes:
        changes.append("Set these keys to what they were.")
        if stored.config_version == 1:
            changes.append(f"Or resume it from its own config, which also takes overrides: {resuming_command(folder)}")
        raise_problems(f"Isotron 0.1 began the run in {folder}, and some defaults have changed since", changes)


def _settings(config: ModelConfig) -> dict[str, Any]:
    keys = without_paths(trained_keys(config))
    keys |= keys.pop("options")
    return flatten({key: keys[key] for key in keys if key not in ("data", "architecture", "left_to_model")}, "model")
