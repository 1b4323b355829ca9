"""Records which validation data scored which steps of a run, since scores on different data cannot be compared."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from isotron.atomic import written_aside
from isotron.configs.files import read_json_value

_HISTORY_FILE = ".validated"
"""For each change of the data, it has the first step that the new data scored, and that data's fingerprint."""


def record_validation_data(folder: Path, last_scored: int, before: str, now: str) -> None:
    """Note the fingerprints of the validation data up to `last_scored` and after it. An empty one means no data."""
    stored = _history(folder)
    history = {first: data for first, data in stored.items() if first <= last_scored} or {0: before}
    if now and now != history[max(history)]:
        history[last_scored + 1] = now
    if history != stored:
        with written_aside(folder / _HISTORY_FILE) as draft:
            draft.write_text(json.dumps(history))


def comparable(folder: Path, rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Remove from a run's `rows` of metrics the scores on other validation data than the latest scores are on."""
    history = _history(folder)

    def data_of(row: dict[str, Any]) -> str | None:
        return history.get(max((first for first in history if first <= row["global_step"]), default=0))

    rows = list(rows)
    latest = next((data_of(row) for row in reversed(rows) if "val_loss" in row), None)
    return [
        row if data_of(row) == latest else {name: value for name, value in row.items() if not name.startswith("val_")}
        for row in rows
    ]


def _history(folder: Path) -> dict[int, str]:
    with suppress(OSError, ValueError, AttributeError):
        return {int(first): data for first, data in read_json_value(folder / _HISTORY_FILE).items()}
    return {}
