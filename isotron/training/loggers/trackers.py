"""Weights & Biases and MLflow. A resumed run goes on in the tracker's run that it began."""

import inspect
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, MLFlowLogger, WandbLogger

from isotron.atomic import written_aside
from isotron.configs.job import Job
from isotron.configs.secrets import STAND_IN
from isotron.configs.trainer import ExperimentConfig
from isotron.errors import IsotronError, did_you_mean
from isotron.process_state import arguments_set

_DEFAULT_PROJECT = "isotron"


def check_trackers(config: ExperimentConfig) -> None:
    """All that can be told without a connection, so before any data or weights are read."""
    for name, arguments in config.trackers().items():
        if find_spec(name) is None:
            raise IsotronError(f"exp_manager.create_{name}_logger needs {name}. Install isotron[{name}].")
        known = _known_arguments(name)
        if unknown := sorted(arguments.keys() - known):
            key = f"exp_manager.{name}_logger_kwargs.{unknown[0]}"
            raise IsotronError(f"{key} is not a known key.{did_you_mean(unknown[0], known)}")


def open_trackers(job: Job, folder: Path, goes_on: bool) -> list[Logger]:
    """On the first rank alone. `goes_on` is whether the folder's earlier metrics still count."""
    # wandb records the command line, which is where a secret that was written out may come from.
    command_line = sys.argv[:1] if STAND_IN.search(str(job.public_values)) else sys.argv
    loggers = []
    for name, arguments in job.exp_manager.trackers().items():
        id_file = folder / f".{name}-run"
        earlier = id_file.read_text("latin-1") if goes_on and id_file.is_file() else None
        with _explained(name), arguments_set(command_line):
            logger = (_open_wandb if name == "wandb" else _open_mlflow)(arguments, folder, earlier)
        loggers.append(logger)
        with written_aside(id_file) as draft:
            draft.write_text(str(logger.version))
    return loggers


class _WandbRun(WandbLogger):
    def finalize(self, status: str) -> None:
        """Lightning leaves the run open, and the next job of a sweep would log into it."""
        super().finalize(status)
        self.experiment.finish(exit_code=int(status == "failed"))


def _open_wandb(arguments: Mapping[str, Any], folder: Path, earlier: str | None) -> Logger:
    import wandb

    defaults = {
        "project": os.environ.get("WANDB_PROJECT", _DEFAULT_PROJECT),
        "name": os.environ.get("WANDB_NAME", folder.resolve().name),
        "id": os.environ.get("WANDB_RUN_ID", earlier or secrets.token_hex(6)),
        "save_dir": os.environ.get("WANDB_DIR", folder),
    }
    options: dict[str, Any] = defaults | dict(arguments)
    if options.pop("offline", False):  # For this, Lightning would set a variable of the whole process.
        options["mode"] = "offline"
    if "dir" in options:  # Lightning prefers save_dir.
        options["save_dir"] = options.pop("dir")
    is_callers_run = wandb.run is not None  # Lightning logs into that one, and it is not ours to end.
    logger = (WandbLogger if is_callers_run else _WandbRun)(**options)
    _ = logger.experiment
    return logger


def _open_mlflow(arguments: Mapping[str, Any], folder: Path, earlier: str | None) -> Logger:
    from mlflow.exceptions import MlflowException

    # Lightning's default is a store of plain files, which MLflow has retired.
    database = Path(arguments.get("save_dir", "."), "mlflow.db").expanduser().absolute()
    from_environment = None if "save_dir" in arguments else os.environ.get("MLFLOW_TRACKING_URI")
    defaults = {
        "experiment_name": os.environ.get("MLFLOW_EXPERIMENT_NAME", _DEFAULT_PROJECT),
        "run_name": folder.resolve().name,
        "tracking_uri": from_environment or f"sqlite:///{database}",
    }
    options: dict[str, Any] = defaults | dict(arguments)
    options["tags"] = {key: str(value) for key, value in options.get("tags", {}).items()}
    if earlier:
        resumed: dict[str, Any] = {"run_id": earlier, **options}
        with suppress(MlflowException):  # That run was deleted, or is on another server.
            return _running(MLFlowLogger(**resumed))
    return _running(MLFlowLogger(**options))


def _running(logger: MLFlowLogger) -> MLFlowLogger:
    run_id = logger.run_id
    assert run_id is not None
    logger.experiment.update_run(run_id, status="RUNNING")
    return logger


def _known_arguments(name: str) -> set[str]:
    if name == "mlflow":
        return set(inspect.signature(MLFlowLogger).parameters)
    import wandb

    return {*inspect.signature(WandbLogger).parameters, *inspect.signature(wandb.init).parameters} - {"kwargs"}


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A tracker's errors, its client's and its database's share no base.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        advice = " With offline=true it needs no account." if name == "wandb" else ""
        raise IsotronError(f"Cannot start {name}: {reason}\nCheck exp_manager.{name}_logger_kwargs.{advice}") from error
