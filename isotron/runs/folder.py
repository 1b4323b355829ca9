"""A run's folder: its lock, the check that a job may use it, and the files written at each start."""

import json
import tempfile
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, Timeout

from isotron import locks
from isotron.checkpoint.retention import finish_replacing, list_checkpoints, whole_manifests
from isotron.configs.job import Job
from isotron.configs.model import ModelConfig
from isotron.configs.paths import TRAINED_KEY
from isotron.configs.saved_config import read_record
from isotron.configs.section import flatten
from isotron.errors import IsotronError, raise_problems
from isotron.runs import identity, stored_run
from isotron.runs.data_module import DataModule
from isotron.runs.lost_inputs import keep_spares, unkept_bases
from isotron.runs.search import EarlierRun, RunSearch, inputs_record, new_folder, resuming_command, training_folder
from isotron.runs.stored_run import CHOSEN_FILE, IDENTITY_FILE, JOB_FILE, SCORED_FILE, write_record
from isotron.specs.base import ModelSpec

_LOGS = (stored_run.CONFIG_FILE, stored_run.METRICS_FILE)
_PERMISSIONS = ("resume_on_changed_data", "resume_on_changed_objective")
_LOCK_PATIENCE_SECONDS = 3  # The ranks of a run that was just killed need a moment to exit.
_ELSEWHERE = "Name another folder in exp_manager.explicit_log_dir."


class FinishedRunError(IsotronError):
    """The folder holds this very run, which is finished and has no checkpoint."""


class RunFolder:
    def __init__(self, job: Job, stage: str, path: Path | None = None) -> None:
        """Use `path` if the training run has been searched for already, and otherwise choose the folder."""
        self._job = job
        self.is_training = stage == "fit"
        self.path = path or (training_folder(job) if self.is_training else new_folder(job, stage))
        if not self.is_training and job.exp_manager.explicit_log_dir is not None and self._has_logs_of_others():
            self.path /= stage
        self._lock: BaseFileLock | None = None

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def best_step(self) -> Path:
        """The folder in which a run without checkpoints keeps its best step until it ends."""
        return self.path / ".best"

    @property
    def model(self) -> Path:
        return self.path / "model"

    def claim(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = self._lock or locks.acquire(self.path / ".lock", _LOCK_PATIENCE_SECONDS)
        except Timeout:
            raise IsotronError(f"Another run is using {self.path}. {_ELSEWHERE}") from None
        except OSError as error:
            raise IsotronError(f"Cannot create the run folder {self.path}: {error.strerror}. {_ELSEWHERE}") from error

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def require_claim(self) -> None:
        if self._lock is not None and locks.was_taken_over(self._lock):
            raise IsotronError(f"Another run took over {self.path} while this one was suspended, so this one stops.")

    def claim_for(self, spec: ModelSpec[Any], data: DataModule) -> None:
        """Lock the folder, and refuse to train in it unless it is free or holds this very run."""
        self.claim()
        if not self.is_training:
            return
        finish_replacing(self.checkpoints)
        self._move_scores_aside()
        has_checkpoints = bool(list_checkpoints(self.checkpoints))
        run = EarlierRun(self.path) if has_checkpoints or (self.path / JOB_FILE).exists() else None
        if run and not self._job.exp_manager.resume_if_exists:
            raise IsotronError(f"{self.path} holds a run, and exp_manager.resume_if_exists is false. {_ELSEWHERE}")
        if run and has_checkpoints:
            _require_same_defaults(run, self._job, spec)
            if newest := next(whole_manifests(self.checkpoints), None):
                self.require_resumable(newest[0], newest[1].identity, data)
        else:
            self._require_fresh_start(run, spec, data)

    def require_resumable(self, checkpoint: Path, stored: identity.Identity, data: DataModule) -> None:
        """Check a checkpoint's identity. A change that was allowed at the last start stays allowed without its key."""
        manager, latest, now = self._job.exp_manager, read_record(self.path / IDENTITY_FILE), data.identity
        had_data = bool(latest) and not identity.changed_data(latest, now)
        had_objective = bool(latest) and not identity.changed_objective(latest, now)
        allowed = manager.resume_on_changed_data or had_data, manager.resume_on_changed_objective or had_objective
        identity.require_same_run(stored, now, checkpoint, *allowed)

    def secure_inputs(self, spec: ModelSpec[Any], has_work: bool) -> None:
        """Record where the run's files are, and keep spares of the weights that it or its neighbours need."""
        keep_spares(source.as_base() for source in spec.needed_sources)
        if list_checkpoints(self.checkpoints):
            keep_spares(unkept_bases(self.path))
        if has_work:
            record = inputs_record(self.path, spec.given_config, spec.found.places)
            write_record(self.path / stored_run.INPUTS_FILE, record)

    def write_config(self, resolved: ModelConfig) -> None:
        if not self.is_training and self._has_logs_of_others():
            raise IsotronError(f"{self.path} has a config.yaml or metrics.jsonl that is not Isotron's. {_ELSEWHERE}")
        if self.is_training:
            write_record(self.path / JOB_FILE, identity.training_settings(self._job))
        else:
            write_record(self.path / SCORED_FILE, {})
        write_record(self.path / CHOSEN_FILE, stored_run.model_dependent_values(resolved))
        # The permission to resume on one change should not extend to the next.
        stored_run.write_job(self.path, self._job, switched_off=_PERMISSIONS)

    def write_identity(self, current: identity.Identity) -> None:
        write_record(self.path / IDENTITY_FILE, current)

    def changed_keys(self) -> list[str]:
        """List the keys that have changed since the run was last started."""
        stored = stored_run.started_job(self.path)
        changed = stored_run.changed_settings(self._job, stored) if stored else []
        changed = [key for key in changed if not TRAINED_KEY.fullmatch(key)]  # Files are compared by their content.
        return [key for key in changed if key.rpartition(".")[2] not in (*_PERMISSIONS, "config_version")]

    def _move_scores_aside(self) -> None:
        """Move the logs of an earlier `isotron validate` to a subfolder."""
        if (self.path / SCORED_FILE).exists():
            aside = Path(tempfile.mkdtemp(prefix="scored-", dir=self.path))
            for pattern in (*_LOGS, "events.out.*", "report.html", CHOSEN_FILE, stored_run.STARTED_FILE, SCORED_FILE):
                for path in list(self.path.glob(pattern)):
                    path.rename(aside / path.name)

    def _require_fresh_start(self, run: EarlierRun | None, spec: ModelSpec[Any], data: DataModule) -> None:
        """Start at step 0 only in a free folder, or in that of the same run if it never got as far as a checkpoint."""
        if run is None:
            if taken := [name for name in (*_LOGS, "model") if (self.path / name).exists()]:
                raise IsotronError(f"{self.path} already has a {taken[0]} that this run would replace. {_ELSEWHERE}")
        elif self.model.exists():
            kind = FinishedRunError if run.has_settings_of(self._job) else IsotronError
            raise kind(f"{self.path} holds a finished run with no checkpoint to resume from. {_ELSEWHERE}")
        elif not run.has_settings_of(self._job) or (
            run.inputs and not RunSearch(self._job, spec.given_config, data).has_inputs_of(run)
        ):
            raise IsotronError(f"{self.path} holds a run of another config. {_ELSEWHERE}")
        if other := spec.found.only_for:
            raise IsotronError(
                f"This is a new run, but the model was built on the earlier weights of the one in {other}. "
                "To start from the weights that the config names, give this run another exp_manager.name."
            )

    def _has_logs_of_others(self) -> bool:
        """Tell whether the folder has a training run's logs, or the user's own files of those names."""
        names = (*_LOGS, JOB_FILE)
        return not (self.path / SCORED_FILE).exists() and any((self.path / name).exists() for name in names)


def _require_same_defaults(run: EarlierRun, job: Job, spec: ModelSpec[Any]) -> None:
    """Refuse to resume a run with a recipe whose defaults have changed since it began.

    Changes to the data and the sizes are left to the checkpoint's identity, which compares their content.
    """
    if job.is_migrated or (stored := run.job) is None or not run.has_old_defaults:
        return
    before, now = (_flat_settings(each) for each in (stored.model, spec.network_config))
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
        if stored.is_migrated:
            changes.append(f"Or resume it from its own config, which takes overrides: {resuming_command(run.folder)}")
        raise_problems(f"Some defaults have changed since the run in {run.folder} began", changes)


def _flat_settings(config: ModelConfig) -> dict[str, Any]:
    keys = identity.without_paths(identity.trained_keys(config))
    keys |= keys.pop("options")
    return flatten({key: keys[key] for key in keys if key not in ("data", "architecture", "left_to_model")}, "model")
