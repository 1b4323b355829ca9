"""Locks between processes. They work with or without flock, and are released when their holder is killed."""

import errno
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from isotron.errors import IsotronError

LEASE_SECONDS = 30.0
"""The time that a lease outlives a holder killed on another host. All processes must use the same value."""
SILENCE_SECONDS = 600.0
"""The longest wait for a lock whose holder sends no heartbeat."""

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


def acquire(path: Path, seconds: float) -> BaseFileLock:
    """Take the lock at `path`, or raise `Timeout` if a live process still holds it after `seconds`.

    Without flock, the lock is a lease in a second file, which its holder keeps renewing. filelock's own fallback is not
    used, because only the host that made its marker can break it.
    """
    lock: BaseFileLock = FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout=seconds)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        lease = path.with_name(f"{path.name}.lease")
        lock = SoftFileLease(
            lease, lease_duration=LEASE_SECONDS, heartbeat_interval=LEASE_SECONDS / 10, thread_local=False
        )
        lock.acquire(timeout=seconds + LEASE_SECONDS, poll_interval=LEASE_SECONDS / 100)
    return lock


def was_taken_over(lock: BaseFileLock) -> bool:
    """Tell whether another process has broken a lease, as it may while the holder is suspended."""
    loss = lock.compromise if isinstance(lock, SoftFileLease) else None
    return loss is not None and loss.reason != "refresh-failed"


@contextmanager
def in_turn(path: Path) -> Iterator[None]:
    """Hold the lock at `path`. Wait for it for as long as its current holder keeps running."""
    try:
        lock = _acquire_behind_live_holders(path)
    except OSError as error:
        raise IsotronError(f"Cannot lock {path}: {error.strerror}.") from error
    is_done = threading.Event()

    def send_heartbeats() -> None:
        while not is_done.wait(SILENCE_SECONDS / 20):
            with suppress(OSError):
                path.touch()

    try:
        threading.Thread(target=send_heartbeats, daemon=True).start()
        yield
    finally:
        is_done.set()
        lock.release()


def _acquire_behind_live_holders(path: Path) -> BaseFileLock:
    while True:
        heartbeat = _last_heartbeat(path)
        with suppress(Timeout):
            return acquire(path, SILENCE_SECONDS)
        if _last_heartbeat(path) == heartbeat:
            raise IsotronError(
                f"The process that holds {path} has not run for {SILENCE_SECONDS / 60:g} minutes. "
                "It may be suspended. Resume it or end it, and run this command again."
            )


def _last_heartbeat(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None
