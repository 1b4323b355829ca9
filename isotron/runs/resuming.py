"""Checks that a job continues the run in its folder."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from isotron.checkpoint.retention import finish_replacing, list_checkpoints
from isotron.configs.job import Job
from isotron.configs.model import ModelConfig
from isotron.configs.section import flatten
from isotron.convert.checkpoint.manifest import DamagedCheckpointError, Manifest
from isotron.errors import IsotronError, raise_problems
from isotron.runs.data_module import DataModule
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
from isotron.specs.base import ModelSpec


def claim(folder: RunFolder, job: Job, spec: ModelSpec[Any], data: DataModule) -> None:
    """Lock the folder, and refuse it if it holds another run."""
    folder.claim()
    if not folder.is_training:
        return
    finish_replacing(folder.checkpoints)
    checkpoints = list_checkpoints(folder.checkpoints)
    folder.require_usable(has_checkpoints=bool(checkpoints))
    if checkpoints:
        _require_settings_of_0_1(folder.path, job, spec)
    else:
        _require_fresh_start(folder.path, job, spec, data)
    for checkpoint in checkpoints:
        with suppress(DamagedCheckpointError):
            require_resumable(folder, job, data, Manifest.read(checkpoint).identity, checkpoint)
            break


def allowed_changes(stored: Identity, data: DataModule) -> list[str]:
    """Describe how the data and the objective differ from those of the checkpoint that the run resumes from."""
    keys = [*changed_data(stored, data.identity), *changed_objective(stored, data.identity)]
    return describe_changes(keys, stored, data.identity)


def secure_inputs(folder: Path, spec: ModelSpec[Any], has_work: bool) -> None:
    """Before a run trains, record where its files are, and keep the weights that it or others cannot do without."""
    keep_spares(source.as_base() for source in spec.needed_sources)
    if list_checkpoints(folder / "checkpoints"):
        keep_spares(unkept_bases(folder))
    if has_work:
        record_inputs(folder, spec.given_config, spec.found.places)


def _require_fresh_start(folder: Path, job: Job, spec: ModelSpec[Any], data: DataModule) -> None:
    """Refuse to start over in a run on other files, or from weights that only stand in for another run's."""
    search = RunSearch(job, spec.given_config, data)
    if (folder / JOB_FILE).exists() and (run := EarlierRun(folder)).inputs and not search.has_inputs_of(run):
        raise IsotronError(
            f"{folder} holds a run of another config. Name another folder in exp_manager.explicit_log_dir."
        )
    if spec.found.only_for:
        raise IsotronError(
            f"This is a new run, but the model was built on the earlier weights of the one in {spec.found.only_for}. "
            "To start from the weights that the config names, give this run another exp_manager.name."
        )


def require_resumable(folder: RunFolder, job: Job, data: DataModule, stored: Identity, checkpoint: Path) -> None:
    """A change that an earlier start was allowed stays allowed, even if that start wrote no checkpoint."""
    manager = job.exp_manager
    latest, current = latest_identity(folder.path), data.identity
    other_data = manager.resume_on_changed_data or (bool(latest) and not changed_data(latest, current))
    other_objective = manager.resume_on_changed_objective or (bool(latest) and not changed_objective(latest, current))
    data.require_same_run(stored, checkpoint, other_data, other_objective)


def _require_settings_of_0_1(folder: Path, job: Job, spec: ModelSpec[Any]) -> None:
    """Refuse to continue a run of Isotron 0.1 with a recipe whose defaults have changed since.

    Changes to the data and the sizes are left to the checkpoint's identity, which compares their content.
    """
    stored = stored_job(folder)
    if stored is None or not is_from_0_1(stored) or job.config_version == 1:
        return
    before, now = (_settings(each) for each in (stored.model, spec.network_config))
    for key, value in stored.model.architecture.items():
        if isinstance(value, bool) and key not in job.model.architecture:
            before[f"model.{key}"], now[f"model.{key}"] = value, getattr(spec.architecture, key)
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
