"""Loggers for Weights & Biases and MLflow. A resumed run continues the same run in the tracker."""

import inspect
import os
import secrets
import sys
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib.util import find_spec
from itertools import dropwhile
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

from lightning.pytorch.loggers import Logger, MLFlowLogger, WandbLogger

from isotron.atomic import written_aside
from isotron.configs.job import Job
from isotron.configs.secrets import STAND_IN
from isotron.configs.trainer import ExperimentConfig
from isotron.errors import IsotronError, did_you_mean
from isotron.redaction import url_credentials
from isotron.training.loggers.outages import is_missing
from isotron.training.loggers.spool import Row

_DEFAULT_PROJECT = "isotron"
WANDB_FINISH_SECONDS = 10.0


def check_trackers(config: ExperimentConfig) -> None:
    """Check the trackers' packages and arguments. This needs no connection, so it comes before data and weights."""
    for name, arguments in config.trackers().items():
        if find_spec(name) is None:
            raise IsotronError(f"exp_manager.create_{name}_logger needs {name}. Install isotron[{name}].")
        known = _known_arguments(name)
        if unknown := sorted(arguments.keys() - known):
            key = f"exp_manager.{name}_logger_kwargs.{unknown[0]}"
            raise IsotronError(f"{key} is not a known key.{did_you_mean(unknown[0], known)}")


def make_trackers(job: Job, folder: Path, resumes: bool, only: Collection[str] | None = None) -> list[Logger]:
    """Make the config's trackers, without connecting. With `resumes`, each continues the folder's earlier run."""
    loggers: list[Logger] = []
    for name, arguments in job.exp_manager.trackers().items():
        if only is not None and name not in only:
            continue
        id_file = folder / f".{name}-run"
        if not resumes:
            id_file.unlink(missing_ok=True)
        # wandb uploads the command line, which may contain a secret.
        command_line = sys.argv[:1] if STAND_IN.search(str(job.public_values)) else sys.argv
        loggers.append(
            _WandbRun(arguments, id_file, command_line) if name == "wandb" else _MLflowRun(arguments, id_file)
        )
    return loggers


class Tracker:
    """The interface between an outbox and a tracker. Reading `experiment` opens it, as with any Lightning logger."""

    service: str
    advice: str
    is_worth_waiting_for = False
    """True if opening waits only for this machine or for the user, and so needs no timeout."""
    confirms_only_at_the_end = False
    """True if a row that the library has accepted may still be lost until `finalize` returns."""

    def missing(self, rows: list[Row]) -> list[Row]:
        """Return those of an earlier process's unconfirmed rows that the service does not have."""
        return rows

    def release(self) -> None:
        """Release the library's process-wide state, even if the run could not be finalized."""


class _WandbRun(Tracker, WandbLogger):
    service = "wandb"
    advice = "Check exp_manager.wandb_logger_kwargs. With offline=true it needs no account."
    _opening = threading.Lock()
    _latest_run: ClassVar[Any] = None

    def __init__(self, arguments: Mapping[str, Any], id_file: Path, command_line: list[str]) -> None:
        folder = id_file.parent
        defaults = {
            "project": os.environ.get("WANDB_PROJECT", _DEFAULT_PROJECT),
            "name": os.environ.get("WANDB_NAME", folder.resolve().name),
            "id": os.environ.get("WANDB_RUN_ID", _read_id(id_file) or secrets.token_hex(6)),
            "save_dir": os.environ.get("WANDB_DIR", folder),
        }
        options: dict[str, Any] = defaults | dict(arguments)
        if options.pop("offline", False):  # For this, Lightning would set a variable of the whole process.
            options["mode"] = "offline"
        if "dir" in options:  # Lightning prefers save_dir.
            options["save_dir"] = options.pop("dir")
        # By default wandb waits for its server for ever, both in `finish` and when the process exits.
        timeout = os.environ.get("WANDB_FINISH_TIMEOUT", WANDB_FINISH_SECONDS)
        options["settings"] = {"finish_timeout": timeout, **options.get("settings", {}), "finish_timeout_raises": True}
        super().__init__(**options)
        _write_id(id_file, self.version)
        self.is_worth_waiting_for = not _logs_in_unattended(options)
        self._command_line = command_line
        self._is_ours = self._has_failed_to_finish = False

    @property
    def experiment(self) -> Any:
        import wandb

        if self._experiment is None:
            with self._opening, patch.object(sys, "argv", self._command_line):
                if wandb.run is not None and wandb.run is _WandbRun._latest_run:
                    raise TimeoutError("the run of the job before has yet to finish")
                self._is_ours = wandb.run is None  # Lightning logs into a caller's run, which is not ours to end.
                try:
                    run: Any = super().experiment
                except Exception:
                    wandb.teardown()  # Or its service would refuse the next try, since the run's id is in use.
                    raise
                if self._is_ours:
                    _WandbRun._latest_run = run
                    self.confirms_only_at_the_end = not (run.offline or run.disabled)
        return self._experiment

    def missing(self, rows: list[Row]) -> list[Row]:
        with suppress(Exception):  # Sending a row twice does no harm.
            last_step = self.experiment.summary["trainer/global_step"]  # A resumed run starts with the server's.
            return list(dropwhile(lambda row: (row.step or 0) < last_step, rows))
        return rows

    def finalize(self, status: str) -> None:
        """Finish the run. Lightning leaves it open, and the next job of a sweep would log into it."""
        import wandb

        if self._is_ours and self._experiment is not None and not self._has_failed_to_finish:
            try:
                self._experiment.finish(exit_code=int(status == "failed"))
            except Exception:  # A second call would return at once, as if all were well.
                self._has_failed_to_finish = True
                if wandb.run is self._experiment:  # Its service has crashed. The next job must not wait for this run.
                    wandb.run = None
        if self._has_failed_to_finish:
            raise TimeoutError("its upload did not finish")

    def release(self) -> None:
        with suppress(TimeoutError):
            self.finalize("failed")


def _logs_in_unattended(options: Mapping[str, Any]) -> bool:
    """Tell whether wandb has a key and will contact a server. Otherwise it works offline, or prompts for a key."""
    from requests.utils import get_netrc_auth

    def setting(name: str) -> Any:
        return options.get(name) or options["settings"].get(name) or os.environ.get(f"WANDB_{name.upper()}")

    has_key = setting("api_key") or setting("identity_token_file")
    has_key = has_key or get_netrc_auth(setting("base_url") or "https://api.wandb.ai")
    return bool(has_key) and setting("mode") not in ("offline", "dryrun", "disabled")


class _MLflowRun(Tracker, MLFlowLogger):
    service = "mlflow"
    advice = "Check exp_manager.mlflow_logger_kwargs, and MLflow's variables in the environment."

    def __init__(self, arguments: Mapping[str, Any], id_file: Path) -> None:
        """Store the options. Lightning's `__init__` connects to a database, so `experiment` calls it later."""
        import mlflow.tracking  # noqa: F401  The slow import must not count as waiting for the server.

        # Lightning's default is a store of plain files, which MLflow has retired.
        database = Path(arguments.get("save_dir", "."), "mlflow.db").expanduser().absolute()
        from_environment = None if "save_dir" in arguments else os.environ.get("MLFLOW_TRACKING_URI")
        defaults = {
            "experiment_name": os.environ.get("MLFLOW_EXPERIMENT_NAME", _DEFAULT_PROJECT),
            "run_name": id_file.parent.resolve().name,
            "tracking_uri": from_environment or f"sqlite:///{database}",
        }
        self._options: dict[str, Any] = defaults | dict(arguments)
        self._options["tags"] = {key: str(value) for key, value in self._options.get("tags", {}).items()}
        self._id_file = id_file
        self._tracking_uri = str(self._options["tracking_uri"])
        self._run_id = self._experiment_id = None
        self._initialized = self._is_running = False
        self.is_worth_waiting_for = self._tracking_uri.startswith(("sqlite:", "file:"))
        if url_credentials(self._tracking_uri):  # MLflow would print them, in its link to the run.
            os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"

    @property
    def experiment(self) -> Any:
        if not self._is_running:
            earlier = _read_id(self._id_file)
            try:
                self._join_run(earlier)
            except Exception as error:
                if earlier is None or not is_missing(error):
                    raise
                self._join_run(None)  # That run was deleted, or is on another server.
            self._is_running = True
        return self._mlflow_client

    def _join_run(self, run_id: str | None) -> None:
        super().__init__(**{"run_id": run_id, **self._options})
        client = super().experiment
        _write_id(self._id_file, self._run_id)
        client.update_run(self._run_id, status="RUNNING")


def _read_id(path: Path) -> str | None:
    return path.read_text("latin-1") if path.is_file() else None


def _write_id(path: Path, run_id: object) -> None:
    with written_aside(path) as draft:
        draft.write_text(str(run_id))


def _known_arguments(name: str) -> set[str]:
    if name == "mlflow":
        return set(inspect.signature(MLFlowLogger).parameters)
    import wandb

    return {*inspect.signature(WandbLogger).parameters, *inspect.signature(wandb.init).parameters} - {"kwargs"}
