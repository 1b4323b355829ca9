"""Locks after a kill, behind a live holder and behind a suspended one, with and without flock."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import Timeout

from isotron import IsotronError, locks
from isotron.data.cache_folder import locked
from tests.support.resuming import At, crash, runner, steps_kept

LEASE_SECONDS = 1.0
OTHER_HOST = """
import errno, fcntl, socket, sys
from contextlib import ExitStack
from pathlib import Path
from isotron import locks

def flock(*arguments):
    raise OSError(errno.ENOSYS, "no flock")

if sys.argv[1] == "without flock":
    fcntl.flock = flock
socket.gethostname = lambda: "another-host"
locks.LEASE_SECONDS = float(sys.argv[2])
with ExitStack() as stack:
    for name in sys.argv[3:]:
        stack.enter_context(locks.in_turn(Path(name)))
    print("held", flush=True)
    sys.stdin.read()
"""


@contextmanager
def held_on_another_host(*paths, how="without flock"):
    command = [sys.executable, "-c", OTHER_HOST, how, str(LEASE_SECONDS), *map(str, paths)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline() == b"held\n"
            yield holder
        finally:
            holder.kill()


def without_flock(monkeypatch, code=errno.ENOSYS, lease_seconds=LEASE_SECONDS):
    def flock(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", lease_seconds)


def test_a_job_killed_on_another_host_blocks_neither_its_run_folder_nor_the_token_cache(monkeypatch):
    run, cache = runner(), "model.data.index_mapping_dir=cache"
    crash(run, "run", 3, cache)
    paths = [Path("run/.lock"), *Path("cache").glob("*.lock")]
    assert len(paths) > 1
    for path in paths:  # The marker that Isotron 0.2 left when it was killed.
        path.write_text("4242\nanother-host\n")
    with held_on_another_host(*paths):
        assert len(list(Path().rglob("*.lease"))) == len(paths)
    without_flock(monkeypatch)
    run("run", cache)
    assert steps_kept("run")[-1] == 9
    assert not list(Path().rglob("*.lease"))


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_the_lock_is_a_lease(monkeypatch, code):
    without_flock(monkeypatch, code)
    with locks.in_turn(Path("a.lock")):
        assert Path("a.lock.lease").exists()
    assert not Path("a.lock.lease").exists()


def test_a_live_holder_keeps_others_out_for_longer_than_its_lease(monkeypatch):
    without_flock(monkeypatch, lease_seconds=2.0)
    lock = locks.acquire(Path("a.lock"), 0)
    with pytest.raises(Timeout):
        locks.acquire(Path("a.lock"), 0.5)
    assert not locks.was_taken_over(lock)
    lock.release()
    locks.acquire(Path("a.lock"), 0).release()


def test_a_run_whose_lease_was_broken_stops_writing(monkeypatch):
    def take_over():
        Path("successor").write_text("4242\nanother-host\n")
        Path("successor").replace("run/.lock.lease")
        for thread in threading.enumerate():  # The heartbeat ends once it has noticed.
            if thread.name.startswith("filelock-lease"):
                thread.join(60)

    without_flock(monkeypatch)
    with pytest.raises(IsotronError, match="Another run took over run"):
        runner()("run", callbacks=[At(3, take_over)])
    assert steps_kept("run") == [2]
    assert Path("run/.lock.lease").exists()


def test_the_cache_waits_for_a_holder_that_works_but_not_for_one_that_is_suspended(monkeypatch):
    monkeypatch.setattr(locks, "SILENCE_SECONDS", 1.0)
    acquire, waits, is_held, has_waited = locks.acquire, [], threading.Event(), threading.Event()

    def counted(*arguments):
        waits.append(arguments)
        if len(waits) == 3:
            has_waited.set()
        return acquire(*arguments)

    def work():
        with locked(Path("entry")):
            is_held.set()
            has_waited.wait(60)

    monkeypatch.setattr(locks, "acquire", counted)
    threading.Thread(target=work).start()
    is_held.wait(60)
    with locked(Path("entry")):
        assert has_waited.is_set()

    with held_on_another_host("entry.lock", how="with flock") as holder:
        holder.send_signal(signal.SIGSTOP)
        with pytest.raises(IsotronError, match=r"holds entry\.lock has not run.*suspended"), locked(Path("entry")):
            pass


def test_a_lock_that_fails_otherwise_names_its_file(monkeypatch):
    without_flock(monkeypatch, errno.EIO)
    with pytest.raises(IsotronError, match=r"Cannot lock entry\.lock: Input/output error"), locked(Path("entry")):
        pass
