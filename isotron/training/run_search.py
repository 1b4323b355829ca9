"""Which folder a job belongs in. A run that is there already is found by what it trains, whatever its folder's name."""

import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from isotron.configs.files import read_json_value
from isotron.configs.job import Job
from isotron.configs.secrets import STAND_IN
from isotron.configs.section import flatten
from isotron.models.identity import (
    Identity,
    changed_objective,
    defaults_id,
    id_without_data,
    job_id,
    short_hash,
    training_id,
)
from isotron.training.stored_run import (
    CONFIG_FILE,
    DEFAULT_ROOT,
    changed_settings,
    is_from_0_1,
    public_settings,
    stored_job,
)

TRAINING_ID_FILE = ".training"
"""It saves parsing the config of each other run in the same root."""
IDENTITY_FILE = ".identity"
"""The identity with which the run was last started. Its checkpoints may be from before a change that was allowed."""

_INPUT_KEYS = re.compile(r"(.*\.)?(restore_from_path|from_pretrained|peft_scheme)|data\.(train_ds.file_names|data_p.*)")


def training_marker(job: Job) -> str:
    return f"{defaults_id(job)} {training_id(job)}"


def latest_identity(folder: Path) -> Identity:
    with suppress(OSError, ValueError, TypeError):
        return dict(read_json_value(folder / IDENTITY_FILE))
    return {}


def new_folder(job: Job, stage: str) -> Path:
    manager = job.exp_manager
    number = [str(job.sweep.number)] if job.sweep else []
    if manager.explicit_log_dir is not None:
        return Path(manager.explicit_log_dir, *number).expanduser()
    name = [manager.name or job.recipe, *number, *([] if stage == "fit" else [stage]), job_id(job)]
    return Path(manager.exp_dir or DEFAULT_ROOT).expanduser() / "-".join(name)


def training_folder(job: Job, objective: Identity | None = None) -> Path:
    """Find the run that `job` continues, or name a new folder. `objective` has what the config does not say of that.

    The jobs of a sweep differ on purpose, so each only continues a run that has its values for the swept keys.
    """
    own = new_folder(job, "fit")
    manager = job.exp_manager
    is_explicit = manager.explicit_log_dir is not None
    if job.sweep is None and is_explicit:
        return _place_in_old_sweep(job, own) or own
    is_taken = not is_explicit and _holds_another_run(own, job, objective)
    if job.sweep is None and own.exists() and not is_taken:
        return own
    swept = _swept(job, flatten(job.values))
    if job.sweep is not None or manager.resume_if_exists:
        runs = _runs_in(_candidates(job, own), job, own)
        same = {folder: theirs for folder, theirs in runs if is_explicit or training_id(theirs) == training_id(job)}
        if found := _nearest(same, job, objective) or _nearest(_reading_differently(job, own), job, objective):
            return found
    if is_taken:
        return own.with_name(f"{own.name}-{short_hash([swept, training_marker(job), objective])[:6]}")
    if job.sweep is not None and stored_job(own) is not None:
        return own.with_name(f"{own.name}-{short_hash(swept)[:6]}")
    return own


def similar_runs(job: Job, objective: Identity) -> Iterator[str]:
    """Describe the runs that a user may have expected a new job to continue, and say how to do that."""
    own = new_folder(job, "fit")
    for folder in _named_alike(job, own) if job.exp_manager.explicit_log_dir is None else ():
        config = folder / CONFIG_FILE
        is_old = config.is_file() and b"config_version: 2" not in config.read_bytes()  # Parsing each would be slow.
        if not is_old and not _has_another_objective(folder, objective):
            continue
        theirs = stored_job(folder)
        if theirs is None or not any(folder.glob("checkpoints/step-*")):
            continue
        if not is_old and training_id(theirs) == training_id(job):
            yield (
                f"This is a new run, because the one in {folder} has another objective. To continue that one with this "
                f"objective, set exp_manager.explicit_log_dir={folder} exp_manager.resume_on_changed_objective=true."
            )
        elif is_old and is_from_0_1(theirs) and _inputs(theirs) == _inputs(job):
            yield (
                f"This is a new run. Isotron 0.1 began one on the same model and data in {folder}, with other settings "
                f"or defaults. To resume that one: {resuming_command(folder)}"
            )


def resuming_command(folder: Path) -> str:
    return f"isotron train --config-path {shlex.quote(str(folder))} --config-name config"


def _runs_in(folders: Iterable[Path], job: Job, own: Path) -> Iterator[tuple[Path, Job]]:
    """Read the config of each run that has the job's values for the swept keys, starting with the job's own folder."""
    for folder in sorted(folders, key=lambda folder: folder != own):
        theirs = stored_job(folder)
        if theirs and _may_take_up(job, theirs, folder) and _has_swept_values(job, theirs, folder == own):
            yield folder, theirs


def _has_swept_values(job: Job, theirs: Job, is_own_folder: bool) -> bool:
    stored, swept, public = _swept(job, flatten(theirs.values)), _swept(job, flatten(job.values)), public_settings(job)
    # The stand-in for a secret is the same for any value, so only the folder can tell that it was this job's.
    saved_as = {key: value for key, value in public.items() if is_own_folder or not STAND_IN.search(str(value))}
    return stored.keys() == swept.keys() and all(
        stored[key] in (value, saved_as.get(key, value)) for key, value in swept.items()
    )


def _reading_differently(job: Job, own: Path) -> dict[Path, Job]:
    """Find the runs that differ from the job only in how they read the same files.

    A job continues one if it allows changed data. So does a config from Isotron 0.1, which may need a key such as
    `ignored_fields` to read its files today, if the run is unfinished.
    """
    allows = job.exp_manager.resume_on_changed_data
    if job.sweep is not None or not (allows or job.config_version == 1):
        return {}
    return {
        folder: theirs
        for folder, theirs in _runs_in(_named_alike(job, own), job, own)
        if _inputs(theirs) == _inputs(job) and id_without_data(theirs) == id_without_data(job)
        if allows or not (folder / "model").exists()
    }


def _nearest(runs: dict[Path, Job], job: Job, objective: Identity | None) -> Path | None:
    """Choose the run whose config differs least. One with another objective comes last, if it may be chosen at all."""
    manager = job.exp_manager
    distances = {}
    for folder, theirs in runs.items():
        is_other_loss = manager.explicit_log_dir is None and _has_another_objective(folder, objective)
        if manager.resume_on_changed_objective or not is_other_loss:
            distances[folder] = is_other_loss, len(changed_settings(job, theirs))
    return min(distances, key=distances.__getitem__, default=None)


def _inputs(job: Job) -> dict[str, Any]:
    return {key: value for key, value in flatten(asdict(job.model)).items() if _INPUT_KEYS.fullmatch(key)}


def _holds_another_run(folder: Path, job: Job, objective: Identity | None) -> bool:
    """A folder's name leaves out the objective's code, and the defaults, which may have changed since."""
    if not (folder / CONFIG_FILE).exists():
        return False
    if _has_another_objective(folder, objective):
        return True
    if _marker(folder) == training_marker(job):
        return False
    theirs = stored_job(folder)
    return theirs is None or training_id(theirs) != training_id(job)


def _has_another_objective(folder: Path, objective: Identity | None) -> bool:
    return objective is not None and bool(changed_objective(latest_identity(folder), objective))


def _place_in_old_sweep(job: Job, root: Path) -> Path | None:
    """The config.yaml of a job in one of 0.1's sweeps names the sweep's folder, and not the job's."""
    if job.config_version != 1 or (root / CONFIG_FILE).exists():
        return None
    jobs = {folder: theirs for folder in _named_alike(job, root / "0") if (theirs := stored_job(folder))}
    alike = [folder for folder, theirs in jobs.items() if training_id(theirs) == training_id(job)]
    return min(alike, key=lambda folder: jobs[folder].trainer != job.trainer, default=None)


def _named_alike(job: Job, own: Path) -> list[Path]:
    name = re.escape(_name(job))
    pattern = r"\d+" if job.exp_manager.explicit_log_dir is not None else rf"{name}(-\d+)?-[0-9a-f]{{10}}"
    return [each for each in sorted(own.parent.glob("*")) if re.fullmatch(pattern + "(-[0-9a-f]{6})?", each.name)]


def _candidates(job: Job, own: Path) -> Iterator[Path]:
    """A marker that was written under other defaults says nothing."""
    wanted = training_marker(job)
    defaults = defaults_id(job)
    for folder in _named_alike(job, own):
        marker = _marker(folder)
        if job.exp_manager.explicit_log_dir is not None or marker == wanted or not marker.startswith(f"{defaults} "):
            yield folder


def _marker(folder: Path) -> str:
    path = folder / TRAINING_ID_FILE
    return path.read_text("latin-1") if path.is_file() else ""


def _may_take_up(job: Job, theirs: Job, folder: Path) -> bool:
    """A lone job does not train on in a sweep's folder. And a number that a user added by hand means another run."""
    if job.sweep is None and re.search(r"-\d+-[0-9a-f]{10}(-[0-9a-f]{6})?$", folder.name[len(_name(job)) :]):
        return _length(theirs) == _length(job) and job.exp_manager.name in (None, theirs.exp_manager.name)
    return True


def _length(job: Job) -> tuple[int | None, int | None]:
    return job.trainer.max_steps, job.trainer.epoch_limit


def _name(job: Job) -> str:
    return Path(job.exp_manager.name or job.recipe).name


def _swept(job: Job, values: dict[str, Any]) -> dict[str, Any]:
    keys = job.sweep.keys if job.sweep else ()
    return {key: value for key, value in values.items() if any(f"{key}.".startswith(f"{each}.") for each in keys)}
