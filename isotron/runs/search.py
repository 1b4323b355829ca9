"""Chooses a job's folder: that of the run which it resumes, whatever that is called, or else a new one.

A job resumes a run that has its settings, and either its paths or the content behind them. If only the paths agree,
the check on resuming names what has changed.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from isotron.checkpoint.retention import list_checkpoints, whole_manifests
from isotron.configs import migration
from isotron.configs.data import RecordData
from isotron.configs.job import Job
from isotron.configs.model import ModelConfig
from isotron.configs.paths import FOLDER_KEYS, SAMPLES_KEY, START, TRAINED_KEY, WEIGHTS_KEY, paths_of, real_path
from isotron.configs.saved_config import read_record
from isotron.configs.secrets import STAND_IN
from isotron.configs.section import flatten
from isotron.convert.spares import spare_folder
from isotron.errors import IsotronError
from isotron.runs import identity, stored_run
from isotron.runs.identity import Identity, changed_objective, short_hash
from isotron.runs.stored_run import CONFIG_FILE, DEFAULT_ROOT, IDENTITY_FILE, stored_job

if TYPE_CHECKING:  # Commands look for a run before they import torch.
    from isotron.runs.data_module import DataModule

_HASH = r"-[0-9a-f]{10}"
_SUFFIX = r"(-[0-9a-f]{6})?"
"""The end of a folder's name, if another run already had the name without it."""
_MODEL_AND_DATA = re.compile(f"{WEIGHTS_KEY.pattern}|{SAMPLES_KEY.pattern}")


class Input(NamedTuple):
    """A path in a run's config."""

    name: str
    moved: str
    """The file's place now, if it has moved together with the run."""
    original: str


class EarlierRun:
    """Reads each file on first use, since a search may look through thousands of runs.

    A hidden file may be missing. The config or the checkpoints then stand in for it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def job(self) -> Job | None:
        return stored_job(self.folder)

    @property
    def has_old_defaults(self) -> bool:
        return migration.has_old_defaults((self.folder / CONFIG_FILE).read_bytes())

    @cached_property
    def identity(self) -> Identity:
        stored = (manifest.identity for _, manifest in whole_manifests(self.folder / "checkpoints"))
        return read_record(self.folder / IDENTITY_FILE) or next(stored, {})

    @cached_property
    def inputs(self) -> dict[str, list[Input]]:
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            return self._inputs(**read_record(self.folder / stored_run.INPUTS_FILE))
        if self.job is None:
            return {}
        manager = self.job.exp_manager  # The config's relative paths are read from the working directory.
        folder = manager.explicit_log_dir or Path(manager.exp_dir or DEFAULT_ROOT, self.folder.name)
        return self._inputs(**inputs_record(Path(folder), self.job.model, {}))

    def has_settings_of(self, job: Job, *, ignore_data: bool = False) -> bool:
        settings = read_record(self.folder / stored_run.JOB_FILE) or (self.job and identity.training_settings(self.job))
        return identity.has_settings(job, settings, ignore_data=ignore_data) if settings else False

    def has_paths(self, key: str, names: list[str]) -> bool:
        """Tell whether `names` mean the files that the run had under `key`, whatever those hold now."""
        inputs = self.inputs.get(key, [])
        return len(names) == len(inputs) and all(self._is_input(key, *pair) for pair in zip(names, inputs, strict=True))

    def _is_input(self, key: str, name: str, recorded: Input) -> bool:
        place, original = Path(real_path(name)), Path(recorded.original)
        if name == recorded.name or place in (Path(recorded.moved), original):
            return True
        # The run that held the weights may have moved and then replaced them. Its spare copy identifies that run.
        fingerprint = self.identity.get(identity.fingerprint_key(key))
        if not fingerprint or place.name != original.name:
            return False
        return spare_folder(place, fingerprint).exists() and not spare_folder(original, fingerprint).exists()

    def _inputs(self, folder: str, paths: Mapping[str, list[tuple[str, str]]]) -> dict[str, list[Input]]:
        def moved(place: str) -> str:
            return place if "://" in place else real_path(self.folder / os.path.relpath(place, folder))

        return {key: [Input(name, moved(place), place) for name, place in each] for key, each in paths.items()}


def inputs_record(folder: Path, config: ModelConfig, places: Mapping[str, str]) -> dict[str, Any]:
    """Build the content of `INPUTS_FILE`. `places` gives the real location of each file that has moved."""
    paths = {
        key: [(name, places.get(name) or real_path(name)) for name in names]
        for key, names in paths_of(config).items()
        # Leave out the URLs that training does not open, since they have not been checked for credentials.
        if TRAINED_KEY.fullmatch(key) or "://" not in str(names)
    }
    return {"folder": real_path(folder), "paths": paths}


def new_folder(job: Job, stage: str) -> Path:
    manager = job.exp_manager
    number = [str(job.sweep.number)] if job.sweep else []
    if manager.explicit_log_dir is not None:
        return _home(job) or Path(manager.explicit_log_dir, *number).expanduser()
    name = [manager.name or job.recipe, *number, *([] if stage == "fit" else [stage]), identity.job_id(job)]
    return Path(manager.exp_dir or DEFAULT_ROOT).expanduser() / "-".join(name)


def training_folder(job: Job, data: "DataModule | None" = None) -> Path:
    """Find the run that `job` resumes, or name a new folder. Without `data`, runs are known only by their paths."""
    if run := RunSearch(job, data.given_config if data else job.model, data).continued_run():
        return run.folder
    folder = own = new_folder(job, "fit")
    while (folder / CONFIG_FILE).exists():
        folder = own.with_name(f"{own.name}-{short_hash([folder.name, _swept_values(job, job)])[:6]}")
    return folder


def resumable_run(job: Job, config: ModelConfig) -> EarlierRun | None:
    """Find the run that `job` continues, by its paths alone, if that run has a checkpoint."""
    run = RunSearch(job, config).continued_run()
    return run if run and list_checkpoints(run.folder / "checkpoints") else None


def resuming_command(folder: Path) -> str:
    return f"isotron train --config-path {shlex.quote(str(folder))} --config-name config"


class RunSearch:
    def __init__(self, job: Job, config: ModelConfig, data: "DataModule | None" = None) -> None:
        """Search with the model's `config`, which differs from the job's if `restore_from` was given a path."""
        self._job = job
        self._paths = paths_of(config)
        self._data = data
        self._is_explicit = job.exp_manager.explicit_log_dir is not None
        self._name = Path(job.exp_manager.name or job.recipe).name
        self._home = _home(job)
        self._own = new_folder(job, "fit")

    def continued_run(self) -> EarlierRun | None:
        """Find the run to resume, trying the cheapest comparisons first."""
        job, first = self._job, EarlierRun(self._home or self._own)
        if self._is_explicit:  # The folder is given, but the jobs of a sweep may have other numbers than before.
            return self._nearest(self._has_swept_values) if job.sweep else first
        is_first = not job.sweep and first.has_settings_of(job) and self._has_paths(first)
        if is_first and not self._has_other_objective(first):
            return first
        return (
            self._nearest(lambda run: run.has_settings_of(job) and self._has_paths(run) and self._may_resume(run))
            or self._nearest(lambda run: run.has_settings_of(job) and self._has_content(run) and self._may_resume(run))
            or self._nearest(lambda run: self._ignores_other_fields(run) and self._may_resume(run))
            or self._nearest(lambda run: self._reads_differently(run) and self._may_resume(run))
        )

    def has_inputs_of(self, run: EarlierRun) -> bool:
        return self._has_paths(run) or self._has_content(run)

    def similar_runs(self) -> Iterator[str]:
        """Describe the runs that a user may have expected this new job to resume, and say how to resume them."""
        job = self._job
        for run in () if self._is_explicit else self._candidates:
            folder = run.folder
            if not any(folder.glob("checkpoints/step-*")):
                continue
            if run.has_settings_of(job) and self._has_other_objective(run) and self.has_inputs_of(run):
                yield (
                    f"This is a new run, because the one in {folder} has another objective. To continue that one with "
                    f"this objective, set exp_manager.explicit_log_dir={folder} "
                    "exp_manager.resume_on_changed_objective=true."
                )
            elif self._has_paths(run, _MODEL_AND_DATA) and run.has_old_defaults and _has_same_peft(job, run.job):
                yield (
                    f"This is a new run. An earlier release began one on the same model and data in {folder}, with "
                    f"other settings or defaults. To resume that one: {resuming_command(folder)}"
                )

    @cached_property
    def _candidates(self) -> list[EarlierRun]:
        """List the run whose config.yaml the job runs, and the runs that are named like the job's own folder."""
        pattern = r"\d+" if self._is_explicit else rf"{re.escape(self._name)}(-\d+)?{_HASH}"
        if self._job.sweep is None and not self._job.exp_manager.resume_if_exists:
            pattern = re.escape(self._own.name)
        folders = [each for each in sorted(self._own.parent.glob("*")) if re.fullmatch(pattern + _SUFFIX, each.name)]
        return [EarlierRun(each) for each in [self._home, *folders] if each and (each / CONFIG_FILE).exists()]

    def _nearest(self, matches: Callable[[EarlierRun], bool]) -> EarlierRun | None:
        """Choose the matching run whose config differs least. Another objective ranks last, if it is allowed at all."""

        def distance(run: EarlierRun) -> tuple[bool, bool, int, bool]:
            changes = len(stored_run.changed_settings(self._job, run.job)) if run.job else 0
            return self._has_other_objective(run), run.folder != self._home, changes, run.folder != self._own

        may_change = self._job.exp_manager.resume_on_changed_objective
        runs = [run for run in self._candidates if matches(run) and (may_change or not self._has_other_objective(run))]
        return min(runs, key=distance, default=None)

    def _has_paths(self, run: EarlierRun, keys: re.Pattern[str] = TRAINED_KEY) -> bool:
        compared = set(filter(keys.fullmatch, self._paths.keys() | run.inputs.keys()))
        if self._job.model.restore_from_path is None and START not in run.inputs:
            compared.discard(START)  # A run's config does not have the path that `restore_from` was given.
        return all(run.has_paths(key, self._paths.get(key, [])) for key in compared)

    def _has_content(self, run: EarlierRun) -> bool:
        """Tell whether the run's identity is the job's, apart from the objective."""
        if not run.identity or not self._identity:
            return False
        return identity.changed_entries(run.identity, self._identity) == changed_objective(run.identity, self._identity)

    @cached_property
    def _identity(self) -> Identity | None:
        with suppress(IsotronError):  # Bad data is reported once the folder is known.
            return self._data.identity if self._data else None
        return None

    def _has_other_objective(self, run: EarlierRun) -> bool:
        if self._data is None or self._is_explicit:
            return False
        stored = read_record(run.folder / IDENTITY_FILE)
        # The weights of an objective's frozen models are left to the check on resuming, like all other weights.
        weights = {key: value for key, value in stored.items() if key.endswith(":fingerprint")}
        return bool(changed_objective(stored, weights | self._data.objective_identity))

    def _ignores_other_fields(self, run: EarlierRun) -> bool:
        """Tell whether the job differs from the run only in `ignored_fields`, which leaves it the same samples."""
        job = self._job
        if job.sweep or not isinstance(job.model.data, RecordData) or not self._has_content(run):
            return False
        before = run.job and run.job.model.data  # Parsing a config is slow, so it comes last.
        if not isinstance(before, RecordData):
            return False
        data = replace(job.model.data, ignored_fields=before.ignored_fields)
        return run.has_settings_of(replace(job, model=replace(job.model, data=data)))

    def _reads_differently(self, run: EarlierRun) -> bool:
        """Tell whether the job differs from the run only in how it reads the same files, and is allowed to.

        A migrated config may always differ while its run is unfinished, since its files may now need `ignored_fields`.
        """
        job = self._job
        allows = job.exp_manager.resume_on_changed_data or (job.is_migrated and not (run.folder / "model").exists())
        if job.sweep is not None or not allows:
            return False
        return self._has_paths(run, _MODEL_AND_DATA) and run.has_settings_of(job, ignore_data=True)

    def _may_resume(self, run: EarlierRun) -> bool:
        """Keep jobs that differ on purpose apart: those of a sweep, and those whose names a user has numbered."""
        if self._job.sweep is not None:
            return self._has_swept_values(run)
        is_numbered = re.search(rf"-\d+{_HASH}{_SUFFIX}$", run.folder.name[len(self._name) :])
        if not is_numbered or run.folder == self._home:
            return True
        if run.job is None or self._job.exp_manager.name not in (None, run.job.exp_manager.name):
            return False
        ours, theirs = self._job.trainer, run.job.trainer  # A lone job never extends a sweep's run.
        return (ours.max_steps, ours.epoch_limit) == (theirs.max_steps, theirs.epoch_limit)

    def _has_swept_values(self, run: EarlierRun) -> bool:
        """Tell whether the run has this job's value for every key that the sweep varies."""
        swept, public = _swept_values(self._job, self._job), flatten(self._job.public_values)
        if run.job is None or (stored := _swept_values(self._job, run.job)).keys() != swept.keys():
            return False

        def is_same(key: str) -> bool:
            # Every value of a secret has the same stand-in, so only the folder can tell that it was this job's.
            is_ambiguous = STAND_IN.search(str(public[key])) and run.folder != self._own
            if stored[key] == swept[key] or (stored[key] == public[key] and not is_ambiguous):
                return True
            if key not in self._paths:
                return False
            return run.has_paths(key, self._paths[key]) or (bool(TRAINED_KEY.fullmatch(key)) and self._has_content(run))

        return all(map(is_same, swept))


def _swept_values(job: Job, other: Job) -> dict[str, Any]:
    """Return `other`'s values for the keys that `job`'s sweep varies."""
    prefixes = tuple(f"{key}." for key in job.sweep.keys) if job.sweep else ()
    return {key: value for key, value in flatten(other.values).items() if f"{key}.".startswith(prefixes)}


def _has_same_peft(job: Job, other: Job | None) -> bool:
    return other is not None and other.model.peft.peft_scheme == job.model.peft.peft_scheme


def _home(job: Job) -> Path | None:
    """Return the run folder whose own config.yaml a lone job runs, unless the job has been sent elsewhere since."""
    if job.run_folder is None or job.sweep is not None or (stored := stored_run.started_job(job.run_folder)) is None:
        return None
    is_sent_elsewhere = any(getattr(job.exp_manager, key) != getattr(stored.exp_manager, key) for key in FOLDER_KEYS)
    return None if is_sent_elsewhere else job.run_folder
