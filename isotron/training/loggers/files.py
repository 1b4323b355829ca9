"""Writes a run's own logs, metrics.jsonl and TensorBoard's events. A failed write never ends the run."""

import json
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat import tf
from torch.utils.tensorboard.summary import hparams

from isotron.atomic import written_aside
from isotron.runs.stored_run import METRICS_FILE, read_metrics


class LogFile:
    """An append-only file whose writes never raise."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten = bytearray()
        self._has_warned = False
        self._lock = threading.Lock()  # TensorBoard writes on one thread and flushes on another.

    def write(self, data: bytes) -> None:
        """Append `data` now. Bytes that cannot be written stay in memory, and the next call tries them first."""
        try:
            with self._lock:
                self._unwritten += data
                while self._unwritten:
                    with self.path.open("ab", buffering=0) as file:
                        del self._unwritten[: file.write(self._unwritten)]
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logging.getLogger("isotron").warning(
                    f"Cannot write {self.path}: {error.strerror}. Training goes on, and keeps trying to write it."
                )

    def flush(self) -> None:
        self.write(b"")

    close = flush


class MetricsFile(Logger):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._file = LogFile(folder / METRICS_FILE)

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self._file.path.parent)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # Lightning converts counts to floats.
        row = {name: int(value) if float(value).is_integer() else float(value) for name, value in metrics.items()}
        row = {name: value for name, value in row.items() if math.isfinite(value)}  # JSON has no infinity.
        self._file.write(json.dumps({"global_step": step, **row}).encode() + b"\n")

    def finalize(self, status: str) -> None:
        self._file.flush()

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since config.yaml has the settings."""


def forget_after(folder: Path, step: int) -> None:
    """Drop the steps that a resumed run is about to repeat."""
    _rewrite(folder, [row for row in read_metrics(folder) if row["global_step"] <= step])


def forget_validation(folder: Path, step: int) -> None:
    """Drop a step's validation metrics. The run was killed before it saved them, and will validate again."""

    def is_earlier(row: dict[str, Any]) -> bool:
        return row["global_step"] < step or not any(name.startswith("val_") for name in row)

    _rewrite(folder, list(takewhile(is_earlier, read_metrics(folder))))


def _rewrite(folder: Path, kept: list[dict[str, Any]]) -> None:
    with written_aside(folder / METRICS_FILE) as draft:
        draft.write_text("".join(json.dumps(row) + "\n" for row in kept))


class TensorBoardFile(TensorBoardLogger):
    def __init__(self, folder: Path, purge_step: int | None) -> None:
        """Log to `folder`. TensorBoard discards what earlier files hold from `purge_step` on."""
        super().__init__(folder, "", "", default_hp_metric=False, purge_step=purge_step)

    @property
    def experiment(self) -> Any:
        if self._experiment is not None:
            return self._experiment
        # TensorBoard reads files in order of name, and its own names can sort wrongly within one second.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.{nanoseconds:09d}.{socket.gethostname()}.{os.getpid()}"
        # One failed write ends the writer's thread for good, so it gets a file that never fails.
        with patch.object(tf.io.gfile, "GFile", lambda path, mode: LogFile(Path(path).with_name(name))):
            return super().experiment

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics(metrics, step)
        self.experiment.flush()  # A killed run must not lose steps that its checkpoint has.

    @rank_zero_only
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Write the settings alone. Lightning would add a made-up value of some metric."""
        values = {key: value if isinstance(value, int | float) else str(value) for key, value in params.items()}
        try:
            summaries = hparams(values, dict.fromkeys(("val_loss", "reduced_train_loss")))
        except (ValueError, OverflowError) as error:  # A file name that is not UTF-8, for example.
            logging.getLogger("isotron").warning(f"TensorBoard did not take the run's settings: {error}")
            return
        for summary in summaries:
            self.experiment.file_writer.add_summary(summary)

    def finalize(self, status: str) -> None:
        super().finalize(status)
        # A closed writer would reopen by itself, with an ordinary file.
        self._experiment, self._kwargs = None, {}

    def save(self) -> None:
        with suppress(OSError):  # This only adds an empty hparams.yaml.
            super().save()
