"""An append-only file whose write errors never end a run."""

import logging
import threading
from pathlib import Path


class LogFile:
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
