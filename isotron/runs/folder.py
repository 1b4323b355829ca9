"""Where a run lives, and the claim that keeps other runs out of it."""

import json
import tempfile
from pathlib import Path

from filelock import BaseFileLock, Timeout

from isotron import locks
from isotron.atomic import written_aside
from isotron.configs.job import Job
from isotron.configs.model import ModelConfig
from isotron.configs.paths import TRAINED_KEY
from isotron.errors import IsotronError
from isotron.runs.earlier_run import IDENTITY_FILE, TRAINING_ID_FILE, training_marker
from isotron.runs.identity import Identity, job_id, training_id
from isotron.runs.search import new_folder, training_folder
from isotron.runs.stored_run import (
    CHOSEN_FILE,
    CONFIG_FILE,
    JOB_FILE,
    METRICS_FILE,
    SCORED_FILE,
    STARTED_FILE,
    changed_settings,
    model_dependent_values,
    started_job,
    write_job,
)

_LOGS = (CONFIG_FILE, METRICS_FILE)
_PERMISSIONS = ("resume_on_changed_data", "resume_on_changed_objective")
_LOCK_PATIENCE_SECONDS = 3  # The ranks of a run that was just killed need a moment to go.


class FinishedRunError(IsotronError):
    """The folder holds this very run, which is finished and has no checkpoint."""


class RunFolder:
    def __init__(self, job: Job, stage: str, path: Path | None = None) -> None:
        """`path` is the folder of a training run that has been looked for already."""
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
        """Where early stopping keeps the best step while a run without checkpoints lasts."""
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

    def require_usable(self, has_checkpoints: bool) -> None:
        """A run may go on from its checkpoints, or start again if it never got as far as one. Nothing else."""
        marker = self.path / JOB_FILE
        if (self.path / SCORED_FILE).exists():  # The logs of an earlier `isotron validate` move to a subfolder.
            aside = Path(tempfile.mkdtemp(prefix="scored-", dir=self.path))
            for pattern in (*_LOGS, "events.out.*", CHOSEN_FILE, STARTED_FILE, SCORED_FILE):
                for path in list(self.path.glob(pattern)):
                    path.rename(aside / path.name)
        if not marker.exists() and not has_checkpoints:
            if taken := [name for name in (*_LOGS, "model") if (self.path / name).exists()]:
                raise IsotronError(f"{self.path} already has a {taken[0]} that this run would replace. {_ELSEWHERE}")
        elif not self._job.exp_manager.resume_if_exists:
            raise IsotronError(f"{self.path} holds a run, and exp_manager.resume_if_exists is false. {_ELSEWHERE}")
        elif not has_checkpoints and self.model.exists():
            kind = FinishedRunError if self._trains_the_same() else IsotronError
            raise kind(f"{self.path} holds a finished run with no checkpoint to go on from. {_ELSEWHERE}")
        elif not has_checkpoints and marker.read_text() != job_id(self._job) and not self._trains_the_same():
            raise IsotronError(f"{self.path} holds a run of another config. {_ELSEWHERE}")

    def write_config(self, resolved: ModelConfig) -> None:
        if not self.is_training and self._has_logs_of_others():
            raise IsotronError(f"{self.path} has a config.yaml or metrics.jsonl that is not Isotron's. {_ELSEWHERE}")
        with written_aside(self.path / (JOB_FILE if self.is_training else SCORED_FILE)) as draft:
            draft.write_text(job_id(self._job))
        if self.is_training:
            with written_aside(self.path / TRAINING_ID_FILE) as draft:
                draft.write_text(training_marker(self._job))
        with written_aside(self.path / CHOSEN_FILE) as draft:
            draft.write_text(json.dumps(model_dependent_values(resolved)))
        # The permission to resume on one change should not extend to the next.
        write_job(self.path, self._job, switched_off=_PERMISSIONS)

    def write_identity(self, identity: Identity) -> None:
        with written_aside(self.path / IDENTITY_FILE) as draft:
            draft.write_text(json.dumps(identity))

    def changed_keys(self) -> list[str]:
        """List the keys that have changed since the run was last started."""
        stored = started_job(self.path)
        changed = changed_settings(self._job, stored) if stored else []
        changed = [key for key in changed if not TRAINED_KEY.fullmatch(key)]  # Files are compared by their content.
        return [key for key in changed if key.rpartition(".")[2] not in (*_PERMISSIONS, "config_version")]

    def _trains_the_same(self) -> bool:
        stored = started_job(self.path)
        return stored is not None and training_id(stored) == training_id(self._job)

    def _has_logs_of_others(self) -> bool:
        """A training run's, or the user's own files of those names."""
        names = (*_LOGS, JOB_FILE)
        return not (self.path / SCORED_FILE).exists() and any((self.path / name).exists() for name in names)


_ELSEWHERE = "Name another folder in exp_manager.explicit_log_dir."
