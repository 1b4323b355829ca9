"""The SHA-256 of a large file, computed by one process and remembered for the others."""

import hashlib
import os
import time
import zlib
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

_SMALL_BYTES = 2**16


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "isotron"


def file_digest(path: Path) -> str:
    """Ranks take turns, and all but the first find it in the cache. Any write to the file makes it count as new."""
    status = path.stat()
    if status.st_size > _SMALL_BYTES:
        with suppress(OSError, RuntimeError):  # With no cache to write to, each process hashes for itself.
            return _remembered(path, status)
    return _computed(path)


def file_version(status: os.stat_result) -> str:
    """Any write changes it, even one that puts the size and the modification time back."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def outlast_tick(status: os.stat_result) -> None:
    """Waits if the file was just written: a second write within one tick of its clock would keep its version."""
    tick = 2 if status.st_ctime_ns % 10**9 == 0 else 0.02
    if (left := status.st_ctime + tick - time.time()) > 0:
        time.sleep(min(left, tick))


def _remembered(path: Path, status: os.stat_result) -> str:
    folder = cache_home().expanduser() / "digests"
    folder.mkdir(parents=True, exist_ok=True)
    entry = folder / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
    version = file_version(status)
    with FileLock(entry.with_suffix(".lock")):
        stored = entry.read_text("latin-1") if entry.exists() else ""
        digest = stored[:64]
        if stored == _line(digest, version):
            return digest
        outlast_tick(status)
        digest = _computed(path)
        entry.write_text(_line(digest, version))
        return digest


def _line(digest: str, version: str) -> str:
    return f"{digest} {version} {zlib.crc32(digest.encode())}\n"


def _computed(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
