"""Changes the process's arguments, environment or output, for libraries that offer no other way in."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from isotron.errors import printable_text
from isotron.redaction import redacted


@contextmanager
def arguments_set(arguments: list[str]) -> Iterator[None]:
    before = sys.argv
    sys.argv = arguments
    try:
        yield
    finally:
        sys.argv = before


@contextmanager
def environment_set(**values: str) -> Iterator[None]:
    """Set environment variables for the block, then restore the whole environment, whatever the block changed."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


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
