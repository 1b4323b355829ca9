"""Which folder a job belongs in. A run that is there already is found by what it trains, whatever its folder's name."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from isotron.configs.job import Job
from isotron.configs.section import flatten
from isotron.models.identity import job_id, short_hash, training_id
from isotron.training.stored_run import DEFAULT_ROOT, stored_job

TRAINING_ID_FILE = ".training"
"""It saves parsing the config of each other run in the same root."""


def new_folder(job: Job, stage: str) -> Path:
    manager = job.exp_manager
    number = [str(job.sweep.number)] if job.sweep else []
    if manager.explicit_log_dir is not None:
        return Path(manager.explicit_log_dir, *number).expanduser()
    name = [manager.name or job.recipe, *number, *([] if stage == "fit" else [stage]), job_id(job)]
    return Path(manager.exp_dir or DEFAULT_ROOT).expanduser() / "-".join(name)


def training_folder(job: Job) -> Path:
    """The jobs of a sweep differ on purpose, so each only takes up a run that has its values for the swept keys."""
    own = new_folder(job, "fit")
    is_explicit = job.exp_manager.explicit_log_dir is not None
    if job.sweep is None and (is_explicit or own.exists() or not job.exp_manager.resume_if_exists):
        return own
    values = flatten(job.values)
    swept = _swept(job, values)
    differences = {}
    for folder in sorted(_candidates(job, own), key=lambda folder: folder != own):
        theirs = stored_job(folder)
        if theirs and (is_explicit or _may_take_up(job, theirs, folder)):
            other = flatten(theirs.values)
            if _swept(job, other) == swept:
                differences[folder] = sum(other.get(key, value) != value for key, value in values.items())
    if differences:
        return min(differences, key=differences.__getitem__)
    is_taken = job.sweep is not None and stored_job(own) is not None
    return own.with_name(f"{own.name}-{short_hash(swept)[:6]}") if is_taken else own


def _candidates(job: Job, own: Path) -> Iterable[Path]:
    manager = job.exp_manager
    name = re.escape(_name(job))
    pattern = r"\d+" if manager.explicit_log_dir is not None else rf"{name}(-\d+)?-[0-9a-f]{{10}}"
    wanted = training_id(job)
    for folder in sorted(own.parent.glob("*")):
        marker = folder / TRAINING_ID_FILE
        is_other = manager.explicit_log_dir is None and marker.is_file() and marker.read_text("latin-1") != wanted
        if re.fullmatch(pattern + "(-[0-9a-f]{6})?", folder.name) and not is_other:
            yield folder


def _may_take_up(job: Job, theirs: Job, folder: Path) -> bool:
    if job.sweep is None and re.search(r"-\d+-[0-9a-f]{10}(-[0-9a-f]{6})?$", folder.name[len(_name(job)) :]):
        # A lone job does not train on in a sweep's folder. And a number that a user added by hand means another run.
        is_as_long = (theirs.trainer.max_steps, theirs.trainer.max_epochs) == (
            job.trainer.max_steps,
            job.trainer.max_epochs,
        )
        if not is_as_long or job.exp_manager.name not in (None, theirs.exp_manager.name):
            return False
    return training_id(theirs) == training_id(job)


def _name(job: Job) -> str:
    return Path(job.exp_manager.name or job.recipe).name


def _swept(job: Job, values: dict[str, Any]) -> dict[str, Any]:
    keys = job.sweep.keys if job.sweep else ()
    return {key: value for key, value in values.items() if any(f"{key}.".startswith(f"{each}.") for each in keys)}
