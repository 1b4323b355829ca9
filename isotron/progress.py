"""Shows progress as a bar in a terminal, and as an occasional plain line in a log file."""

import io
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from rich.text import Text

from isotron.errors import printable, printable_lines

SECONDS_BETWEEN_LINES = 30


class PlainConsole(Console):
    """A console that prints users' text and file names literally, never as markup or terminal codes."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable_lines(text), **options)


console = PlainConsole(stderr=True)
logger = logging.getLogger("isotron")


_is_hidden = ContextVar("is_hidden", default=False)


@contextmanager
def progress_of(description: str, total: int, delay: float = 1) -> Iterator[Callable[[int], None]]:
    """Yield a function for reporting how much is done. Work that ends within `delay` seconds shows nothing."""
    if _is_hidden.get():
        yield lambda done: None
        return
    bar = Progress(console=console, transient=True)
    started = time.monotonic()
    task = bar.add_task(escape(description), total=total)
    last_line = started

    def report(done: int) -> None:
        nonlocal last_line
        bar.update(task, completed=done)
        if console.is_terminal:
            if time.monotonic() - started >= delay:
                bar.start()
        elif time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            logger.info(f"{description}: {done / max(total, 1):.0%}")

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()


@contextmanager
def overall_progress_of(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show progress from the first report on, and hide that of the work's parts, such as reading a file."""
    with progress_of(description, total, delay=0) as report:
        token = _is_hidden.set(True)
        try:
            yield report
        finally:
            _is_hidden.reset(token)


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """Open a file in binary mode, and show how far it has been read."""
    with progress_of(f"Reading {printable(path.name)}", path.stat().st_size) as report:

        class Watched(io.FileIO):
            def readinto(self, buffer: Any) -> int | None:
                report(self.tell())
                return super().readinto(buffer)

        with io.BufferedReader(Watched(path), 2**18) as file:
            yield file
