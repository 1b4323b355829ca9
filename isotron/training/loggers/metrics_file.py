"""Writes metrics.jsonl, which has one JSON object on each line."""

import json
import math
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from isotron.atomic import written_aside
from isotron.runs.stored_run import METRICS_FILE, read_metrics
from isotron.training.loggers.log_file import LogFile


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
