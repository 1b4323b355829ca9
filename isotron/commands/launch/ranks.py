"""Starts a command's local ranks and supervises them, so that they all end together."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest.mock import patch

from isotron.commands.console import explained_failures
from isotron.errors import IsotronError
from isotron.redaction import conceal, known_secrets
from isotron.training.signals import handled

_GRACE_SECONDS = 2  # Time for the other ranks to report their own failures.
_SECONDS_TO_FOLLOW = 30  # After a signal. Ranks leave the trainer together, so all is saved once one has exited.


def warm_up() -> None:
    """Start the fork server for CPU ranks. It does their imports once, in parallel with the caller's."""
    forkserver.set_forkserver_preload(["isotron.commands.launch.preload"])
    with patch.dict(os.environ, PYTHONSAFEPATH="1", PYTHONPATH=os.pathsep.join(filter(None, sys.path))):
        forkserver.ensure_running()


def warm_up_for(devices: int) -> None:
    """Start the fork server early if CPU ranks seem likely. torch is not imported yet, and a wrong guess is cheap."""
    has_launcher = {"RANK", "SLURM_PROCID"} & os.environ.keys()
    if devices > 1 and not has_launcher and not Path("/dev/nvidiactl").exists():
        warm_up()


def process_context() -> Any:
    """Return the multiprocessing context for local processes: the fork server, or a fresh Python if there are GPUs."""
    import torch

    if torch.cuda.is_available():  # The imports touch CUDA, which does not survive a fork.
        return multiprocessing.get_context("spawn")
    warm_up()
    return multiprocessing.get_context("forkserver")


def follow_supervisor(environment: dict[str, str], secrets: dict[str, bool]) -> None:
    """Set up a new process, which takes its supervisor's environment, leaves Ctrl-C to it, and never outlives it."""

    def exit_with_the_supervisor() -> None:
        supervisor = multiprocessing.parent_process()
        assert supervisor is not None
        supervisor.join()
        os._exit(1)

    threading.Thread(target=exit_with_the_supervisor, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor gets a Ctrl-C too, and ends its processes.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, signal.SIGINT})
    os.environ.clear()
    os.environ.update(environment)
    for secret, is_certain in secrets.items():
        conceal(secret, is_certain)


def run_on_ranks(function: Callable[..., None], count: int, *arguments: Any) -> bool:
    """Call a module-level function in each of `count` new processes. Return whether a signal arrived."""
    from isotron.parallel.cluster import RENDEZVOUS_FILE

    context = process_context()
    with tempfile.TemporaryDirectory(prefix="isotron-") as scratch:
        folder = Path(scratch)
        ranks = []
        secrets = known_secrets()
        pickled = pickle.dumps(function)  # A rank sets up its signals and environment before it imports the function.
        shared = {RENDEZVOUS_FILE: str(folder / "store"), "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        for rank in range(count):
            environment = {**os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank), "NODE_RANK": "0"}
            ranks.append(context.Process(target=_run_rank, args=(folder, environment, secrets, pickled, arguments)))
        asked_to_stop = threading.Event()
        if failed := _supervise(ranks, asked_to_stop):
            raise IsotronError(_explain(failed, folder))
    return asked_to_stop.is_set()


def _supervise(ranks: list[BaseProcess], asked_to_stop: threading.Event) -> dict[int, int]:
    """Start the ranks and wait. Return the exit codes of those that failed on their own, the earliest first."""
    started: list[BaseProcess] = []

    def ask_to_stop(number: int, frame: object) -> None:
        asked_to_stop.set()
        for process in ranks:
            process.terminate()
        if number == signal.SIGINT:  # A second Ctrl-C does not wait for a checkpoint. SIGTERM often comes twice.
            signal.signal(number, signal.default_int_handler)

    try:
        for process in ranks:
            process.start()
            started.append(process)
        with handled((signal.SIGTERM, signal.SIGINT), ask_to_stop):
            return _wait_for(ranks, asked_to_stop)
    finally:
        for process in started:
            process.kill()
            process.join()


def _wait_for(ranks: list[BaseProcess], asked_to_stop: threading.Event) -> dict[int, int]:
    failed: dict[int, int] = {}
    deadline = float("inf")
    while True:
        codes = [process.exitcode for process in ranks]
        # SIGTERM ends a rank only before or after its trainer runs, when there is nothing to lose.
        clean = (0, -signal.SIGTERM) if asked_to_stop.is_set() else (0,)
        failed |= {rank: code for rank, code in enumerate(codes) if code is not None and code not in clean}
        if failed:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        elif asked_to_stop.is_set() and any(code in clean for code in codes):
            deadline = min(deadline, time.monotonic() + _SECONDS_TO_FOLLOW)
        if None not in codes or time.monotonic() > deadline:
            return failed
        time.sleep(0.05)


def _explain(failed: dict[int, int], folder: Path) -> str:
    """Describe the first failure, and not the broken connections that followed from it."""
    for rank, code in failed.items():
        if code < 0:
            hint = " Perhaps it ran out of memory." if -code == signal.SIGKILL else ""
            return f"Rank {rank} was killed by {signal.Signals(-code).name}, so all ranks were stopped.{hint}"
    if mistakes := sorted(folder.glob("mistake-*")):
        return mistakes[0].read_text("utf-8")
    if crashes := sorted(folder.glob("crash-*"), key=lambda path: path.stat().st_mtime_ns):
        rank_name = crashes[0].name.removeprefix("crash-")
        report = crashes[0].read_text("utf-8")
        return f"Rank {rank_name} failed, so all were stopped.\n{report}"
    if verdicts := sorted(folder.glob("stall-*")):
        return verdicts[0].read_text("utf-8")
    rank, code = next(iter(failed.items()))
    return f"Rank {rank} exited with code {code}, so all ranks were stopped."


def _run_rank(
    folder: Path, environment: dict[str, str], secrets: dict[str, bool], function: bytes, arguments: Any
) -> None:
    follow_supervisor(environment, secrets)
    from isotron.parallel.watchdog import Watchdog

    def report(kind: str, text: str) -> None:
        (folder / f"{kind}-{os.environ['RANK']}").write_text(text, "utf-8", "backslashreplace")

    Watchdog.supervisor = partial(report, "stall")
    try:
        with explained_failures():
            pickle.loads(function)(*arguments)
    except Exception as error:
        is_mistake = isinstance(error, IsotronError)
        report(*(("mistake", str(error)) if is_mistake else ("crash", traceback.format_exc())))
        os._exit(1)  # A clean exit would wait for the other ranks.
