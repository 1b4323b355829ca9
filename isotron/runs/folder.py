"""A run's folder: its lock, the check that a job may use it, and the files written at each start."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from filelock import BaseFileLock, Timeout

from isotron import locks
from isotron.configs.job import Job
from isotron.configs.model import ModelConfig
from isotron.configs.paths import TRAINED_KEY
from isotron.errors import IsotronError
from isotron.runs.earlier_run import EarlierRun, inputs_record
from isotron.runs.identity import Identity, training_settings
from isotron.runs.search import new_folder, training_folder
from isotron.runs.stored_run import (
    CHOSEN_FILE,
    CONFIG_FILE,
    IDENTITY_FILE,
    INPUTS_FILE,
    JOB_FILE,
    METRICS_FILE,
    SCORED_FILE,
    STARTED_FILE,
    changed_settings,
    model_dependent_values,
    started_job,
    write_job,
    write_record,
)

_LOGS = (CONFIG_FILE, METRICS_FILE)
_PERMISSIONS = ("resume_on_changed_data", "resume_on_changed_objective")
_LOCK_PATIENCE_SECONDS = 3  # The ranks of a run that was just killed need a moment to exit.
ELSEWHERE = "Name another folder in exp_manager.explicit_log_dir."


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
            raise IsotronError(f"Another run is using {self.path}. {ELSEWHERE}") from None
        except OSError as error:
            raise IsotronError(f"Cannot create the run folder {self.path}: {error.strerror}. {ELSEWHERE}") from error

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def require_claim(self) -> None:
        if self._lock is not None and locks.was_taken_over(self._lock):
            raise IsotronError(f"Another run took over {self.path} while this one was suspended, so this one stops.")

    def require_usable(self, has_checkpoints: bool) -> None:
        """Refuse the folder, unless the run can resume from its checkpoints or never got as far as one."""
        if (self.path / SCORED_FILE).exists():  # The logs of an earlier `isotron validate` move to a subfolder.
            aside = Path(tempfile.mkdtemp(prefix="scored-", dir=self.path))
            for pattern in (*_LOGS, "events.out.*", CHOSEN_FILE, STARTED_FILE, SCORED_FILE):
                for path in list(self.path.glob(pattern)):
                    path.rename(aside / path.name)
        if not (self.path / JOB_FILE).exists() and not has_checkpoints:
            if taken := [name for name in (*_LOGS, "model") if (self.path / name).exists()]:
                raise IsotronError(f"{self.path} already has a {taken[0]} that this run would replace. {ELSEWHERE}")
        elif not self._job.exp_manager.resume_if_exists:
            raise IsotronError(f"{self.path} holds a run, and exp_manager.resume_if_exists is false. {ELSEWHERE}")
        elif not has_checkpoints:
            is_same = EarlierRun(self.path).has_settings_of(self._job)
            if self.model.exists():
                kind = FinishedRunError if is_same else IsotronError
                raise kind(f"{self.path} holds a finished run with no checkpoint to resume from. {ELSEWHERE}")
            if not is_same:
                raise IsotronError(f"{self.path} holds a run of another config. {ELSEWHERE}")

    def write_config(self, resolved: ModelConfig) -> None:
        if not self.is_training and self._has_logs_of_others():
            raise IsotronError(f"{self.path} has a config.yaml or metrics.jsonl that is not Isotron's. {ELSEWHERE}")
        if self.is_training:
            write_record(self.path / JOB_FILE, training_settings(self._job))
        else:
            write_record(self.path / SCORED_FILE, {})
        write_record(self.path / CHOSEN_FILE, model_dependent_values(resolved))
        # The permission to resume on one change should not extend to the next.
        write_job(self.path, self._job, switched_off=_PERMISSIONS)

    def write_identity(self, identity: Identity) -> None:
        write_record(self.path / IDENTITY_FILE, identity)

    def write_inputs(self, config: ModelConfig, places: Mapping[str, str]) -> None:
        write_record(self.path / INPUTS_FILE, inputs_record(self.path, config, places))

    def changed_keys(self) -> list[str]:
        """List the keys that have changed since the run was last started."""
        stored = started_job(self.path)
        changed = changed_settings(self._job, stored) if stored else []
        changed = [key for key in changed if not TRAINED_KEY.fullmatch(key)]  # Files are compared by their content.
        return [key for key in changed if key.rpartition(".")[2] not in (*_PERMISSIONS, "config_version")]

    def _has_logs_of_others(self) -> bool:
        """Tell whether the folder has a training run's logs, or the user's own files of those names."""
        names = (*_LOGS, JOB_FILE)
        return not (self.path / SCORED_FILE).exists() and any((self.path / name).exists() for name in names)
