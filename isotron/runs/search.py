"""Which folder a job belongs in. A run that is there already is found by what it trains, whatever its folder's name.

A job continues a run that has its settings, and either its paths or the content behind them. Where only the paths
agree, the check on resuming names what has changed.
"""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from isotron.configs.job import Job
from isotron.configs.model import ModelConfig
from isotron.configs.paths import FOLDER_KEYS, SAMPLES_KEY, START, TRAINED_KEY, WEIGHTS_KEY, paths_of
from isotron.configs.secrets import STAND_IN
from isotron.configs.section import flatten
from isotron.errors import IsotronError
from isotron.runs.data_module import DataModule
from isotron.runs.earlier_run import EarlierRun, latest_identity, training_marker
from isotron.runs.identity import (
    Identity,
    changed_entries,
    changed_objective,
    id_without_data,
    job_id,
    short_hash,
    training_id,
)
from isotron.runs.stored_run import (
    CONFIG_FILE,
    DEFAULT_ROOT,
    changed_settings,
    is_from_0_1,
    public_settings,
    started_job,
)

_SUFFIX = r"(-[0-9a-f]{6})?"
"""It follows the name of a folder if another run had that name."""
_FILE_KEY = re.compile(f"{WEIGHTS_KEY.pattern}|{SAMPLES_KEY.pattern}")


def new_folder(job: Job, stage: str) -> Path:
    manager = job.exp_manager
    number = [str(job.sweep.number)] if job.sweep else []
    if manager.explicit_log_dir is not None:
        return _home(job) or Path(manager.explicit_log_dir, *number).expanduser()
    name = [manager.name or job.recipe, *number, *([] if stage == "fit" else [stage]), job_id(job)]
    return Path(manager.exp_dir or DEFAULT_ROOT).expanduser() / "-".join(name)


def training_folder(job: Job, data: DataModule | None = None) -> Path:
    """Find the run that `job` continues, or name a new folder. Without `data`, runs are known only by their paths."""
    search = RunSearch(job, data.given_config if data else job.model, data)
    if run := search.continued_run():
        return run.folder
    folder = own = search.own
    while (folder / CONFIG_FILE).exists():
        folder = own.with_name(f"{own.name}-{short_hash([folder.name, search.swept])[:6]}")
    return folder


def resuming_command(folder: Path) -> str:
    return f"isotron train --config-path {shlex.quote(str(folder))} --config-name config"


class RunSearch:
    def __init__(self, job: Job, config: ModelConfig, data: DataModule | None = None) -> None:
        """`config` is the model's, which differs from the job's if `restore_from` was given a path."""
        self._job = job
        self._paths = paths_of(config)
        self._data = data
        self._is_explicit = job.exp_manager.explicit_log_dir is not None
        self._marker = training_marker(job)
        self._home = _home(job)
        self.own = new_folder(job, "fit")
        self.swept = self._swept(job)

    def continued_run(self) -> EarlierRun | None:
        """Try the cheap ways of knowing a run first. With `explicit_log_dir`, a lone job has no choice."""
        job = self._job
        first = EarlierRun(self._home or self.own)
        if job.sweep is None and (self._is_explicit or self._is_plainly(first)):
            return first
        if self._is_explicit:
            return self._nearest([run for run in self._neighbours if self._has_swept_values(run)])
        alike = [run for run in self._neighbours if self._has_settings(run)]
        return (
            self._nearest([run for run in alike if self._has_paths(run) and self._may_take_up(run)])
            or self._nearest([run for run in alike if self._has_content(run) and self._may_take_up(run)])
            or self._nearest(list(self._reading_differently()))
        )

    def has_inputs_of(self, run: EarlierRun) -> bool:
        return self._has_paths(run) or self._has_content(run)

    def similar_runs(self) -> Iterator[str]:
        """Describe the runs that a user may have expected a new job to continue, and say how to do that."""
        for run in () if self._is_explicit else self._neighbours:
            folder = run.folder
            if not any(folder.glob("checkpoints/step-*")):
                continue
            if self._has_settings(run) and self._has_another_objective(run) and self.has_inputs_of(run):
                yield (
                    f"This is a new run, because the one in {folder} has another objective. To continue that one with "
                    f"this objective, set exp_manager.explicit_log_dir={folder} "
                    "exp_manager.resume_on_changed_objective=true."
                )
            elif self._has_paths(run, _FILE_KEY) and self._is_from_0_1_with_same_peft(run):
                yield (
                    f"This is a new run. Isotron 0.1 began one on the same model and data in {folder}, with other "
                    f"settings or defaults. To resume that one: {resuming_command(folder)}"
                )

    @cached_property
    def _neighbours(self) -> list[EarlierRun]:
        """List the runs that are named like the job's own folder, and the one whose config it runs."""
        job = self._job
        pattern = r"\d+" if self._is_explicit else rf"{re.escape(_name(job))}(-\d+)?-[0-9a-f]{{10}}"
        if job.sweep is None and not job.exp_manager.resume_if_exists:
            pattern = re.escape(self.own.name)
        folders = [each for each in sorted(self.own.parent.glob("*")) if re.fullmatch(pattern + _SUFFIX, each.name)]
        return [EarlierRun(each) for each in [self._home, *folders] if each and (each / CONFIG_FILE).exists()]

    def _nearest(self, runs: list[EarlierRun]) -> EarlierRun | None:
        """Choose the run whose config differs least. One with another objective comes last, if it may be chosen."""

        def distance(run: EarlierRun) -> tuple[bool, bool, int, bool]:
            changes = len(changed_settings(self._job, run.job)) if run.job else 0
            return self._has_another_objective(run), run.folder != self._home, changes, run.folder != self.own

        if not self._job.exp_manager.resume_on_changed_objective:
            runs = [run for run in runs if not self._has_another_objective(run)]
        return min(runs, key=distance, default=None)

    def _is_plainly(self, run: EarlierRun) -> bool:
        return self._has_settings(run) and self._has_paths(run) and not self._has_another_objective(run)

    def _has_settings(self, run: EarlierRun) -> bool:
        if (has_marker := run.has_marker(self._marker)) is not None:
            return has_marker
        return run.job is not None and training_id(run.job) == training_id(self._job)

    def _has_paths(self, run: EarlierRun, keys: re.Pattern[str] = TRAINED_KEY) -> bool:
        compared = set(filter(keys.fullmatch, self._paths.keys() | run.inputs.keys()))
        if self._job.model.restore_from_path is None and START not in run.inputs:
            compared.discard(START)  # Isotron 0.1 did not record the path that `restore_from` was given.
        return all(run.is_named(key, self._paths.get(key, [])) for key in compared)

    def _has_content(self, run: EarlierRun) -> bool:
        if not run.identity or not self._identity:
            return False
        return changed_entries(run.identity, self._identity) == changed_objective(run.identity, self._identity)

    @cached_property
    def _identity(self) -> Identity | None:
        with suppress(IsotronError):  # Bad data is reported once the folder is known.
            return self._data.identity if self._data else None
        return None

    def _has_another_objective(self, run: EarlierRun) -> bool:
        if self._data is None or self._is_explicit:
            return False
        return bool(changed_objective(latest_identity(run.folder), self._data.objective_identity))

    def _reading_differently(self) -> Iterator[EarlierRun]:
        """Find the runs that differ from the job only in how they read the same files.

        A job continues one if it allows changed data. So does a config from Isotron 0.1, which may need a key such as
        `ignored_fields` to read its files today, if the run is unfinished.
        """
        job = self._job
        allows = job.exp_manager.resume_on_changed_data
        if job.sweep is not None or not (allows or job.config_version == 1):
            return
        for run in self._neighbours:
            may_change = allows or not (run.folder / "model").exists()
            theirs = run.job if may_change and self._has_paths(run, _FILE_KEY) else None
            if theirs and id_without_data(theirs) == id_without_data(job) and self._may_take_up(run):
                yield run

    def _is_from_0_1_with_same_peft(self, run: EarlierRun) -> bool:
        if b"config_version: 2" in (run.folder / CONFIG_FILE).read_bytes():  # Parsing each would be slow.
            return False
        return bool(
            run.job and is_from_0_1(run.job) and bool(run.job.model.peft.lora) == bool(self._job.model.peft.lora)
        )

    def _may_take_up(self, run: EarlierRun) -> bool:
        """A lone job does not train on in a sweep's folder. And a number that a user added means another run."""
        job = self._job
        if job.sweep is not None:
            return self._has_swept_values(run)
        is_numbered = re.search(rf"-\d+-[0-9a-f]{{10}}{_SUFFIX}$", run.folder.name[len(_name(job)) :])
        if not is_numbered or run.folder == self._home:
            return True
        theirs = run.job
        return bool(
            theirs and _length(theirs) == _length(job) and job.exp_manager.name in (None, theirs.exp_manager.name)
        )

    def _has_swept_values(self, run: EarlierRun) -> bool:
        """The jobs of a sweep differ on purpose, so each continues only a run that has its values for those keys."""
        if run.job is None or (stored := self._swept(run.job)).keys() != self.swept.keys():
            return False
        public = public_settings(self._job)

        def is_same(key: str) -> bool:
            # The stand-in for a secret is the same for any value, so only the folder can tell that it was this job's.
            is_saved_so = stored[key] == public[key] and (
                run.folder == self.own or not STAND_IN.search(str(public[key]))
            )
            if stored[key] == self.swept[key] or is_saved_so:
                return True
            if key not in self._paths:
                return False
            return run.is_named(key, self._paths[key]) or (bool(TRAINED_KEY.fullmatch(key)) and self._has_content(run))

        return all(map(is_same, self.swept))

    def _swept(self, job: Job) -> dict[str, Any]:
        keys = self._job.sweep.keys if self._job.sweep else ()
        values = flatten(job.values)
        return {key: value for key, value in values.items() if any(f"{key}.".startswith(f"{each}.") for each in keys)}


def _home(job: Job) -> Path | None:
    """Give the run folder whose own config.yaml a lone job runs, unless the job has been sent elsewhere since."""
    if job.run_folder is None or job.sweep is not None or (stored := started_job(job.run_folder)) is None:
        return None
    is_sent_elsewhere = any(getattr(job.exp_manager, key) != getattr(stored.exp_manager, key) for key in FOLDER_KEYS)
    return None if is_sent_elsewhere else job.run_folder


def _length(job: Job) -> tuple[int | None, int | None]:
    return job.trainer.max_steps, job.trainer.epoch_limit


def _name(job: Job) -> str:
    return Path(job.exp_manager.name or job.recipe).name
