"""Manages a run's loggers during one stage: its own files, the config's trackers and the user's loggers."""

import time
from collections import Counter
from collections.abc import Callable
from math import inf
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger
from lightning.pytorch.loggers.logger import DummyLogger

from isotron.configs.job import Job
from isotron.errors import IsotronError
from isotron.runs.stored_run import public_settings, read_chosen, stored_job
from isotron.training.loggers.files import MetricsFile, TensorBoardFile
from isotron.training.loggers.outages import reason_of
from isotron.training.loggers.outbox import Outbox, divert
from isotron.training.loggers.spool import Spool
from isotron.training.loggers.trackers import Tracker, make_trackers

ENDING_SECONDS = 60.0
"""The longest wait at the end of a run for services that are still receiving its metrics."""
HURRIED_SECONDS = 3.0
"""The longest wait after a signal, since a scheduler soon follows it with a kill."""

_SPOOL_PREFIX = ".unsent-"


class _Placeholder(DummyLogger):
    """Stands in until the run has a folder, since some callbacks refuse in `setup` a trainer without a logger."""

    def __init__(self, save_dir: str) -> None:
        super().__init__()
        self._save_dir = save_dir

    @property
    def save_dir(self) -> str:
        return self._save_dir  # Lightning reads `trainer.log_dir` from here.


class RunLoggers:
    def __init__(self, job: Job, is_in_a_hurry: Callable[[], bool]) -> None:
        self._job = job
        self._is_in_a_hurry = is_in_a_hurry
        self._own: list[Logger] = []
        self._outboxes: list[Outbox] = []
        self._ending_seconds = ENDING_SECONDS

    def take_over(self, trainer: Trainer) -> None:
        """Divert the user's loggers, before Lightning opens them on the training thread."""
        trainer.loggers = [each for each in trainer.loggers if each not in self._own]
        diverted = [outbox.logger for outbox in self._outboxes]
        self._outboxes += [divert(each) for each in trainer.loggers if each not in diverted]
        self._own, self._ending_seconds = [], ENDING_SECONDS
        if not trainer.loggers:
            self._add(trainer, [_Placeholder(trainer.default_root_dir)])

    def add_files(self, trainer: Trainer, folder: Path, resumed_step: int | None) -> None:
        """Add metrics.jsonl and TensorBoard, on every rank."""
        files: list[Logger] = [MetricsFile(folder)]
        if self._job.exp_manager.create_tensorboard_logger:
            files.append(TensorBoardFile(folder, purge_step=resumed_step and resumed_step + 1))
        trainer.loggers = [each for each in trainer.loggers if not isinstance(each, _Placeholder)]
        self._add(trainer, files)
        if not trainer.is_global_zero:
            for outbox in self._outboxes:
                outbox.open()
                outbox.start(None)

    def start(self, trainer: Trainer, folder: Path, last_step: float | None) -> None:
        """Open the trackers and log the settings, on the first rank alone.

        Earlier metrics in the folder count up to `last_step`. With None, the run starts afresh.
        """
        self._add_trackers(trainer, make_trackers(self._job, folder, resumes=last_step is not None))
        settings = _settings_of(self._job, read_chosen(folder))
        for logger in self._own:
            if isinstance(logger, TensorBoardFile):
                logger.log_hyperparams(settings)
        for outbox, path in self._spool_paths(folder):
            _send_from(outbox, path, -inf if last_step is None else last_step, settings)

    def send_backlog(self, trainer: Trainer, folder: Path) -> None:
        """Send a finished run's unsent metrics, on the first rank. Trackers that are up to date are not opened."""
        behind = [path.name.removeprefix(_SPOOL_PREFIX) for path in folder.glob(f"{_SPOOL_PREFIX}*")]
        self._add_trackers(trainer, make_trackers(self._job, folder, resumes=True, only=behind))
        self._ending_seconds = inf
        for outbox, path in self._spool_paths(folder):
            if path.exists():
                _send_from(outbox, path, inf, _settings_of(stored_job(folder) or self._job, read_chosen(folder)))

    def end(self, status: str) -> None:
        """Wait for the services to receive the remaining writes, but not for one that is down."""
        outboxes, self._outboxes = self._outboxes, []
        began = time.monotonic()
        try:
            for outbox in outboxes:
                outbox.end(status)
            while any(outbox.is_making_progress for outbox in outboxes):
                if time.monotonic() - began > (HURRIED_SECONDS if self._is_in_a_hurry() else self._ending_seconds):
                    break
                time.sleep(0.01)
        finally:
            for outbox in outboxes:
                outbox.close()

    def _add(self, trainer: Trainer, loggers: list[Logger]) -> None:
        self._own += loggers
        trainer.loggers = [*trainer.loggers, *loggers]

    def _add_trackers(self, trainer: Trainer, trackers: list[Logger]) -> None:
        self._add(trainer, trackers)
        self._outboxes += map(divert, trackers)

    def _spool_paths(self, folder: Path) -> list[tuple[Outbox, Path]]:
        """Name each spool after its service or its logger's class, with a number if several share one."""
        seen: Counter[str] = Counter()
        paths = []
        for outbox in self._outboxes:
            number = f"-{seen[outbox.name] + 1}" if seen[outbox.name] else ""
            seen[outbox.name] += 1
            paths.append((outbox, folder / f"{_SPOOL_PREFIX}{outbox.name}{number}"))
        return paths


def _send_from(outbox: Outbox, spool: Path, last_step: float, settings: dict[str, Any]) -> None:
    outbox.open()
    if error := outbox.mistake:
        advice = outbox.logger.advice if isinstance(outbox.logger, Tracker) else "Check that logger's arguments."
        # Drop the cause, since its traceback would show the credentials in a URL.
        raise IsotronError(f"Cannot start {outbox.name}: {reason_of(error)}.\n{advice}") from None
    outbox.put(lambda: _log_settings(outbox.logger, settings))
    outbox.start(Spool(spool, last_step))


def _settings_of(job: Job, chosen: dict[str, Any]) -> dict[str, Any]:
    """Return the settings under their dotted keys, with the `chosen` values of those left to the model.

    The trackers' own arguments are left out, since they say only where the metrics go.
    """
    return {key: value for key, value in public_settings(job).items() if "_logger_kwargs" not in key} | chosen


def _log_settings(logger: Logger, settings: dict[str, Any]) -> None:
    logger.log_hyperparams(_new_to_mlflow(logger, settings) if isinstance(logger, MLFlowLogger) else dict(settings))


def _new_to_mlflow(logger: MLFlowLogger, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that MLflow lacks. Its parameters cannot change, so a changed one is stored as a tag."""
    client = logger.experiment
    run_id = logger.run_id
    assert run_id is not None
    stored = client.get_run(run_id).data
    for key in settings.keys() & stored.params.keys():
        tag = f"changed.{key}"
        value = str(settings[key])[:250]  # Lightning truncates parameters to this length.
        if value != stored.tags.get(tag, stored.params[key]):
            client.set_tag(run_id, tag, value)
    return {key: value for key, value in settings.items() if key not in stored.params}
