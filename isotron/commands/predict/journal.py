"""Keeps the predictions of an unfinished run in a folder beside its output, so that the run can resume."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from isotron.atomic import explained_errors
from isotron.configs.saved_config import read_record
from isotron.errors import IsotronError, first_few
from isotron.locks import acquire
from isotron.runs.stored_run import write_record

Prediction = dict[str, Any]
"""A row's `prediction` and the values that go with it, or else its `error`."""

UNFINISHED = ".unfinished"
_IDENTITY_FILE = "identity.json"
_PREDICTIONS_FILE = "windows.jsonl"
_LOCK_FILE = "lock"


class Journal:
    """The predictions so far. Each line holds a whole window's, and only a line that a kill cut short is lost."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self.folder = output.with_name(output.name + UNFINISHED)
        self._path = self.folder / _PREDICTIONS_FILE
        self.num_rows = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other commands out. The folder is removed afterwards, unless it has predictions."""
        with explained_errors(self.output):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock = acquire(self.folder / _LOCK_FILE, 0)
            except Timeout:
                raise IsotronError(f"Another `isotron predict` is writing {self.output}.") from None
        try:
            yield
        finally:
            with suppress(OSError):
                if not self._path.exists():  # Once the lock is released, these files may be another command's.
                    for name in (_IDENTITY_FILE, _LOCK_FILE):
                        (self.folder / name).unlink(missing_ok=True)
            lock.release()
            with suppress(OSError):
                self.folder.rmdir()

    def resume(self, identity: Mapping[str, Any]) -> None:
        """Take up the stored predictions, if any. `identity` names all that they depend on, in words for an error."""
        identity = json.loads(json.dumps(identity))
        with explained_errors(self.output):
            size = 0
            for line, window in self._windows():
                size += len(line)
                self.num_rows += len(window)
            if not self.num_rows:
                self.discard()
                write_record(self.folder / _IDENTITY_FILE, identity)
                return
            before = read_record(self.folder / _IDENTITY_FILE)
            if changed := [name for name in identity | before if identity.get(name) != before.get(name)]:
                raise IsotronError(
                    f"{self.folder} holds {self.num_rows:,} predictions of an earlier command, but "
                    f"{first_few(changed)} changed since.\nFinish that command, or add --restart to discard them."
                )
            os.truncate(self._path, size)

    def append(self, window: Sequence[Prediction]) -> None:
        with explained_errors(self.output), self._path.open("a", encoding="ascii") as file:
            file.write(json.dumps(window) + "\n")
        self.num_rows += len(window)

    def predictions(self) -> Iterator[Prediction]:
        return (prediction for _, window in self._windows() for prediction in window)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
        self.num_rows = 0

    def _windows(self) -> Iterator[tuple[bytes, list[Prediction]]]:
        """Yield each line with its predictions, up to the first line that is not whole."""
        with suppress(FileNotFoundError, ValueError), self._path.open("rb") as file:
            yield from ((line, json.loads(line)) for line in file if line.endswith(b"\n"))
