"""Starts a command's local ranks, and sees to it that they all end together.

The command's own process only supervises. Run as a module, this file is one of the ranks.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from isotron.errors import IsotronError

_GRACE_SECONDS = 2  # For the other ranks to say why they failed too.


def run_on_ranks(function: Callable[..., None], count: int, *arguments: Any) -> None:
    """Call a module-level function in each of `count` new processes. The arguments travel as JSON."""
    from isotron.engine.cluster import RENDEZVOUS_FILE

    with tempfile.TemporaryDirectory(prefix="isotron-") as scratch:
        folder = Path(scratch)
        (folder / "call.json").write_text(json.dumps([function.__module__, function.__name__, arguments]))
        shared = {RENDEZVOUS_FILE: str(folder / "store"), "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        ranks = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, scratch],
                env={**os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank), "NODE_RANK": "0"},
                stdin=subprocess.PIPE,
            )
            for rank in range(count)
        ]
        if failed := _supervise(ranks):
            raise IsotronError(_explain(failed, folder))


def _supervise(ranks: list[subprocess.Popen[bytes]]) -> dict[int, int]:
    """Wait for the ranks. Returns the exit codes of those that failed by themselves, the earliest first."""

    def ask_to_stop(number: int, frame: object) -> None:
        for process in ranks:
            process.terminate()
        signal.signal(number, signal.default_int_handler)  # Asked again, stop without waiting for a checkpoint.

    handlers = {number: signal.signal(number, ask_to_stop) for number in (signal.SIGTERM, signal.SIGINT)}
    failed: dict[int, int] = {}
    deadline = float("inf")
    try:
        while True:
            codes = [process.poll() for process in ranks]
            failed |= {rank: code for rank, code in enumerate(codes) if code}
            if failed:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if None not in codes or time.monotonic() > deadline:
                return failed
            time.sleep(0.05)
    finally:
        for process in ranks:
            process.kill()
            process.communicate()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _explain(failed: dict[int, int], folder: Path) -> str:
    """The first cause, and not the broken connections that followed from it."""
    if mistakes := sorted(folder.glob("mistake-*")):
        return mistakes[0].read_text()
    for rank, code in failed.items():
        if code < 0:
            hint = " Perhaps it ran out of memory." if -code == signal.SIGKILL else ""
            return f"Rank {rank} was killed by {signal.Signals(-code).name}, so all ranks were stopped.{hint}"
    if crashes := sorted(folder.glob("crash-*"), key=lambda path: path.stat().st_mtime_ns):
        return f"Rank {crashes[0].name.removeprefix('crash-')} failed, so all were stopped.\n{crashes[0].read_text()}"
    rank, code = next(iter(failed.items()))
    return f"Rank {rank} exited with code {code}, so all ranks were stopped."


def _be_a_rank(folder: Path) -> None:
    def leave_with_the_supervisor() -> None:
        os.read(0, 1)  # Returns when the supervisor's end of the pipe closes, however it died.
        os._exit(1)

    threading.Thread(target=leave_with_the_supervisor, daemon=True).start()
    module, name, arguments = json.loads((folder / "call.json").read_text())
    try:
        getattr(import_module(module), name)(*arguments)
    except Exception as error:
        is_mistake = isinstance(error, IsotronError)
        report = folder / f"{'mistake' if is_mistake else 'crash'}-{os.environ['RANK']}"
        report.write_text(str(error) if is_mistake else traceback.format_exc())
        os._exit(1)  # A clean exit would wait for the other ranks.


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]))
