"""Names a rank that has stalled, and ends the job instead of letting it wait for ever.

Each rank has a thread that writes a heartbeat to the process group's store, however busy the rank is. Rank 0 listens
to all ranks and publishes the verdict. The others listen to rank 0.
"""

import linecache
import logging
import os
import re
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

import psutil
import torch.distributed as dist

from isotron.errors import IsotronError, first_few
from isotron.parallel.cluster import RENDEZVOUS_FILE
from isotron.parallel.groups import all_gather_objects

P = ParamSpec("P")
T = TypeVar("T")

_MOST_SECONDS_BETWEEN_BEATS = 2.0
_SECONDS_AFTER_A_SIGNAL = 60.0
_LEAST_SECONDS_ON_DISK = 1800.0
_BEATS_AFTER_A_FAILURE = 5
"""The time that ranks have, after a collective has failed, to show that they are not the cause."""
_VERDICT = "verdict"
_WORKING, _WAITING, _FAILED = "working", "waiting", "failed"
_GLOO_FAILURE = re.compile(r"gloo/transport/|timeout caused pair closure")


class StalledRankError(IsotronError):
    """Another rank has stalled or gone, so this one cannot go on."""


@dataclass(frozen=True)
class _Process:
    host: str
    pid: int
    created: float

    @classmethod
    def of(cls, pid: int) -> "_Process":
        return cls(socket.gethostname(), pid, psutil.Process(pid).create_time())


class Watchdog:
    """Watches the ranks for one stage of the trainer, from `start` to the end of `watching`."""

    supervisor: Callable[[str], None] | None = None
    """A launcher's function that takes the verdict, reports it once, and kills the stalled rank itself."""

    def __init__(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()
        self._interval = min(_MOST_SECONDS_BETWEEN_BEATS, self._timeout / 10)
        self._threads: list[threading.Thread] = []
        self._ended = threading.Event()
        self._is_hurried = self._has_failed = False
        self._beat_number = 0
        self._on_disk_since: int | None = None
        self._beats: dict[int, str] = {}
        self._verdict = ""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Turn a collective that fails in the block into an error that names the rank at fault."""
        try:
            yield
        except RuntimeError as error:
            if not self._threads or not is_lost_contact(error):
                raise
            self._has_failed = True
            self._threads[0].join()
            raise StalledRankError(self._verdict) from None
        finally:
            self._ended.set()
            for thread in self._threads:
                thread.join(self._interval)

    def start(self, group: dist.ProcessGroup) -> None:
        """Start the heartbeats. All ranks call this together, on the thread that trains."""
        self._rank = group.rank()
        self._thread_id = threading.get_ident()
        # A connection of its own, since the training thread blocks the group's while it waits there.
        own: Any = dist.distributed_c10d._get_default_store()
        self._store: Any = dist.PrefixStore("watchdog", own.clone())
        for key in (str(self._rank), _VERDICT):
            self._store.set(key, "")
        self._processes: list[_Process] = all_gather_objects(_Process.of(os.getpid()), group)
        self._heard = range(group.size()) if self._rank == 0 else [0, self._rank]
        for target in (self._judge, self._beat):
            self._threads.append(threading.Thread(target=target, name="isotron-watchdog", daemon=True))
            self._threads[-1].start()

    def hurry(self) -> None:
        """Shorten the timeout, because the job has been told to stop."""
        self._is_hurried = True

    def on_disk(self, action: Callable[P, T]) -> Callable[P, T]:
        """Wrap one of a checkpoint's file operations. A rank whose disk hangs would otherwise seem merely busy."""

        def timed(*args: P.args, **kwargs: P.kwargs) -> T:
            self._on_disk_since = self._beat_number
            try:
                return action(*args, **kwargs)
            finally:
                self._on_disk_since = None

        return timed

    def _beat(self) -> None:
        """Write and read heartbeats. This may block for ever, if the stalled rank hosts the store."""
        with suppress(RuntimeError):  # The store has gone, which `_judge` notices as silence.
            while True:
                self._beat_number += 1
                self._store.set(str(self._rank), f"{self._beat_number} {self._activity()}")
                if own := self._verdict or self._verdict_on_disk():
                    self._store.compare_set(_VERDICT, "", own)
                verdict, *beats = (each.decode() for each in self._store.multi_get([_VERDICT, *map(str, self._heard)]))
                self._beats = dict(zip(self._heard, beats, strict=True))
                if verdict:
                    self._verdict = verdict
                if self._ended.wait(self._interval):
                    return

    def _verdict_on_disk(self) -> str:
        since = self._on_disk_since
        patience = max(self._timeout, _LEAST_SECONDS_ON_DISK)
        is_stuck = since is not None and (self._beat_number - since) * self._interval > patience
        return self._explain([self._rank], "got no answer from the disk in a checkpoint") if is_stuck else ""

    def _activity(self) -> str:
        """Tell whether the training thread is in a collective. torch and megatron-core wait with `wait()`."""
        if self._has_failed:
            return _FAILED
        frame = sys._current_frames()[self._thread_id]
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)  # Some jumps have no line number.
        return _WAITING if ".wait()" in line else _WORKING

    def _judge(self) -> None:
        """Decide which rank has stalled. It counts missed beats, not seconds, so suspending the whole job is safe."""
        missed = dict.fromkeys(self._heard, 0)
        before: dict[int, str] = {}
        since_failure = 0
        named: list[int] = []
        while not self._verdict:
            if self._ended.wait(self._interval):
                return
            beats = self._beats
            missed = {rank: missed[rank] + 1 if beats.get(rank) == before.get(rank) else 0 for rank in missed}
            before = beats
            since_failure += self._has_failed or any(beat.endswith(_FAILED) for beat in beats.values())
            patience = min(self._timeout, _SECONDS_AFTER_A_SIGNAL) if self._is_hurried else self._timeout
            limit = _BEATS_AFTER_A_FAILURE if since_failure else patience / self._interval
            if silent := [rank for rank in missed if missed[rank] >= limit]:
                self._verdict = self._explain(self._at_fault(silent), "stopped responding")
            elif self._rank == 0 and since_failure > 2 * _BEATS_AFTER_A_FAILURE:
                late = [rank for rank, beat in beats.items() if beat.endswith(_WORKING)]
                self._verdict = self._explain(late, "kept the others waiting for too long")
            elif not since_failure and (quiet := [rank for rank in missed if missed[rank] >= limit / 4]) != named:
                named = quiet
                if suspects := self._at_fault(quiet):
                    logging.getLogger("isotron").warning(f"{self._names(suspects)} stopped responding. Still waiting.")
        self._end()

    def _at_fault(self, silent: list[int]) -> list[int]:
        """Choose the ranks to blame. A rank that cannot hear itself has lost the store, which only rank 0 may host."""
        if self._rank not in silent:
            return silent
        has_other_host = RENDEZVOUS_FILE in os.environ or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return [] if has_other_host or self._rank == 0 else [0]

    def _explain(self, ranks: Sequence[int], fault: str) -> str:
        unknown = f"The ranks lost contact with each other, or with their store on {self._processes[0].host}"
        cause = f"{self._names(ranks)} {fault}" if ranks else unknown
        return (
            f"{cause}, so the job was ended. Run the same command to resume from the last whole checkpoint. "
            "If that was no fault, raise trainer.distributed_timeout_minutes."
        )

    def _names(self, ranks: Sequence[int]) -> str:
        processes = self._processes
        names = [f"{rank} (host {processes[rank].host}, pid {processes[rank].pid})" for rank in ranks]
        return f"Rank{'s' * (len(ranks) > 1)} {first_few(names)}"

    def _end(self) -> None:
        """Report the verdict and exit the process, because nothing can wake a thread that waits in a collective."""
        self._ended.wait(3 * self._interval)  # The others must read the verdict before this rank goes silent.
        if Watchdog.supervisor is not None:
            Watchdog.supervisor(self._verdict)
            os._exit(1)
        must_exit = not self._has_failed  # Otherwise the training thread is there to raise the verdict.
        if must_exit:
            print(f"Error: {self._verdict}", file=sys.stderr, flush=True)
        for process in self._processes:
            _kill_if_stopped(process)
        if must_exit:
            os._exit(1)


def is_lost_contact(error: BaseException) -> bool:
    """Tell whether an error says only that another rank did not answer."""
    is_from_gloo = isinstance(error, RuntimeError) and _GLOO_FAILURE.search(str(error)) is not None
    return is_from_gloo or isinstance(error, StalledRankError | dist.DistNetworkError | dist.DistStoreError)


def _kill_if_stopped(process: _Process) -> None:
    """Kill a stopped rank on this host. It cannot exit by itself, and srun would wait for it until the time limit."""
    with suppress(psutil.Error):
        if _Process.of(process.pid) == process and psutil.Process(process.pid).status() == psutil.STATUS_STOPPED:
            psutil.Process(process.pid).kill()
