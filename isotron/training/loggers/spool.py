"""Keeps a logger's unsent metrics in a file, so that they outlive the process."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from isotron.atomic import written_aside
from isotron.training.loggers.files import LogFile

_SENT = b"sent"


class Row(NamedTuple):
    metrics: dict[str, Any]
    step: int | None


class Spool:
    """A file with a line for each row, and a line `sent` each time the oldest row has arrived.

    The file exists until its logger has been told that the run has ended.
    """

    def __init__(self, path: Path, last_step: float) -> None:
        """Load the rows that an earlier process left, up to `last_step`. Later steps are about to be repeated."""
        self.backlog = [row for row in _unsent(path) if (row.step or 0) <= last_step]
        self._count = len(self.backlog)
        with written_aside(path) as draft:
            draft.write_bytes(b"".join(map(_line, self.backlog)))
        self._file = LogFile(path)

    def add(self, row: Row) -> None:
        self._count += 1
        self._file.write(_line(row))

    def mark_sent(self) -> None:
        self._count -= 1
        self._file.write(_SENT + b"\n")
        if not self._count:
            with suppress(OSError):
                os.truncate(self._file.path, 0)
                self._file = LogFile(self._file.path)

    def remove(self) -> None:
        with suppress(OSError):
            self._file.path.unlink()


def _line(row: Row) -> bytes:
    """Encode a row's numbers and strings. Images and other objects can be sent only by this process."""
    plain = {str(name): value for name, value in row.metrics.items() if isinstance(value, int | float | str)}
    return json.dumps([plain, row.step]).encode() + b"\n"


def _unsent(path: Path) -> list[Row]:
    lines = path.read_bytes().replace(b"\0", b"\n").splitlines() if path.exists() else []
    rows = []
    for line in lines:
        with suppress(ValueError, TypeError):  # A kill may have cut it short.
            metrics, step = json.loads(line)
            rows.append(Row(dict(metrics), None if step is None else int(step)))
    return rows[lines.count(_SENT) :]
