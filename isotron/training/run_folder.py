"""Where a run lives, and the claim that keeps other runs out of it."""

import hashlib
import json
import tempfile
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from isotron.atomic import written_aside
from isotron.configs.job import Job
from isotron.configs.model import Layout
from isotron.configs.section import flatten
from isotron.errors import IsotronError

_DEFAULT_ROOT = "isotron_experiments"
_JOB_FILE, _SCORED_FILE = ".job", ".scored"
_LOGS = ("config.yaml", "metrics.jsonl")
_LOCK_PATIENCE_SECONDS = 3  # The ranks of a run that was just killed need a moment to go.


class RunFolder:
    def __init__(self, job: Job, stage: str) -> None:
        self._job, self.is_training = job, stage == "fit"
        manager = job.exp_manager
        if manager.explicit_log_dir is None:
            name = "-".join([manager.name or job.recipe, *([] if self.is_training else [stage]), job_id(job)])
            self.path = Path(manager.exp_dir or _DEFAULT_ROOT).expanduser() / name
        else:
            self.path = Path(manager.explicit_log_dir).expanduser()
            if not self.is_training and self._has_logs_of_others():
                self.path /= stage
        self._lock = FileLock(self.path / ".lock", thread_local=False)

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model"

    def claim(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=_LOCK_PATIENCE_SECONDS)
        except Timeout:
            raise IsotronError(f"Another run is using {self.path}. {_ELSEWHERE}") from None
        except OSError as error:
            raise IsotronError(f"Cannot create the run folder {self.path}: {error.strerror}. {_ELSEWHERE}") from error

    def release(self) -> None:
        self._lock.release(force=True)

    def require_usable(self, has_checkpoints: bool) -> None:
        """A run may go on from its checkpoints, or start again if it never got as far as one. Nothing else."""
        marker = self.path / _JOB_FILE
        if (self.path / _SCORED_FILE).exists():  # Scores from before the training make way.
            aside = Path(tempfile.mkdtemp(prefix="scored-", dir=self.path))
            for pattern in (*_LOGS, "events.out.*", _SCORED_FILE):
                for path in list(self.path.glob(pattern)):
                    path.rename(aside / path.name)
        if not marker.exists() and not has_checkpoints:
            if taken := [name for name in (*_LOGS, "model") if (self.path / name).exists()]:
                raise IsotronError(f"{self.path} already has a {taken[0]} that this run would replace. {_ELSEWHERE}")
        elif not self._job.exp_manager.resume_if_exists:
            raise IsotronError(f"{self.path} holds a run, and exp_manager.resume_if_exists is false. {_ELSEWHERE}")
        elif not has_checkpoints and self.model.exists():
            raise IsotronError(f"{self.path} holds a finished run with no checkpoint to go on from. {_ELSEWHERE}")
        elif not has_checkpoints and marker.read_text() != job_id(self._job):
            raise IsotronError(f"{self.path} holds a run of another config. {_ELSEWHERE}")

    def write_config(self) -> None:
        if not self.is_training and self._has_logs_of_others():
            raise IsotronError(f"{self.path} has a config.yaml or metrics.jsonl that is not Isotron's. {_ELSEWHERE}")
        with written_aside(self.path / (_JOB_FILE if self.is_training else _SCORED_FILE)) as draft:
            draft.write_text(job_id(self._job))
        with written_aside(self.path / "config.yaml") as draft:
            draft.write_text(yaml.safe_dump(_escaped(self._job.values), sort_keys=False, allow_unicode=True), "utf-8")

    def changed_keys(self) -> list[str]:
        """Since the config was last written here."""
        try:
            before = flatten(yaml.safe_load((self.path / "config.yaml").read_text("utf-8")))
        except (OSError, yaml.YAMLError, AttributeError):
            return []
        return [key for key, value in flatten(_escaped(self._job.values)).items() if before.get(key, value) != value]

    def _has_logs_of_others(self) -> bool:
        """A training run's, or the user's own files of those names."""
        names = (*_LOGS, _JOB_FILE)
        return not (self.path / _SCORED_FILE).exists() and any((self.path / name).exists() for name in names)


_ELSEWHERE = "Name another folder in exp_manager.explicit_log_dir."


def job_id(job: Job) -> str:
    """Follows from what is trained, and not from how fast or for how long."""
    model = asdict(job.model)
    for speed_key in fields(Layout):
        if speed_key.name != "micro_batch_size" or job.model.loss.reduction != "micro_batch_mean":
            del model[speed_key.name]
    del model["data"]["packed_sequence"], model["data"]["on_empty_mask"], model["data"]["index_mapping_dir"]
    del model["optim"]["name"]
    # Only what differs from the defaults, so that a release that adds a key still finds the folder.
    defaults = asdict(type(job.model)(data=type(job.model.data)(), options=type(job.model.options)()))
    identity = [job.recipe, _changes(model, defaults), str(job.trainer.precision), job.trainer.gradient_clip_val]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]


def _changes(values: Any, defaults: Any) -> Any:
    if not isinstance(values, dict) or not isinstance(defaults, dict):
        return values
    changed = {key: _changes(value, defaults.get(key)) for key, value in values.items() if value != defaults.get(key)}
    return {key: value for key, value in changed.items() if value != {}}


def _escaped(value: Any) -> Any:
    """The config is resolved, so a `${` that is left in it is text. It must stay text when read again."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value
