"""Controls what the process prints: takes out secrets, and silences noisy libraries such as megatron-core."""

import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from isotron.errors import printable_text
from isotron.redaction import redacted


def redact_output() -> None:
    """Take secrets out of all that this process prints from now on, whichever library prints it.

    The streams stay the same objects, because logging handlers hold on to them. A second call also covers a
    library that has wrapped them since.
    """
    streams: list[Any] = [sys.stdout, sys.stderr]
    for stream in streams:
        if hasattr(stream, "__dict__") and getattr(stream.write, "func", None) is not _write_redacted:
            vars(stream).setdefault("write_exactly", stream.write)
            stream.write = partial(_write_redacted, stream.write)
    sys.excepthook = _print_traceback


def print_exactly(text: str, end: str = "\n") -> None:
    """Print a command's result, such as a model's answer, even if a part of it looks like a secret."""
    getattr(sys.stdout, "write_exactly", sys.stdout.write)(text + end)
    sys.stdout.flush()


def _write_redacted(write: Callable[[str], int], text: str) -> int:
    write(redacted(text) if isinstance(text, str) else text)
    return len(text)


def _print_traceback(*exception: Any) -> None:
    print(printable_text(redacted("".join(traceback.format_exception(*exception)))), end="", file=sys.stderr)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide warnings and log lines in the block, and undo its changes to warning filters and root log handlers."""
    disabled = logging.root.manager.disable
    handlers = list(logging.root.handlers)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
        logging.root.handlers[:] = handlers
