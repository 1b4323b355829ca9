"""Hashes large files with SHA-256. One process computes each digest, and caches it for the others."""

import hashlib
import logging
import os
import time
import zlib
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from isotron.errors import IsotronError
from isotron.locks import in_turn

_SMALL_BYTES = 2**16
_ANNOUNCED_BYTES = 2**33


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "isotron"


def file_digest(path: Path, is_remembered_beside: bool = False) -> str:
    """Hash a file. Ranks take turns, so all but the first read the cached digest, which holds until the file changes.

    With `is_remembered_beside`, the digest is also cached in the file's own folder, where other machines find it.
    """
    status = path.stat()
    if status.st_size <= _SMALL_BYTES:
        return _computed(path)
    version = file_version(status)
    versions = {}
    if is_remembered_beside:  # Machines may give one file different inode numbers, so that part is left out.
        versions[path.with_name(f".{path.name}.sha256")] = version.partition(" ")[2]
    with suppress(OSError, RuntimeError):
        versions[_cache_entry(path)] = version
    if digest := _cached_digest(versions):
        return digest
    with ExitStack() as locks:
        for entry in versions:
            with suppress(IsotronError):  # With no folder to write to, each process hashes for itself.
                locks.enter_context(in_turn(entry.with_suffix(".lock")))
        if digest := _cached_digest(versions):
            return digest
        outlast_tick(status)
        digest = _computed(path)
        for entry, version in versions.items():
            with suppress(OSError):
                entry.write_text(_line(digest, version))
        return digest


def file_version(status: os.stat_result) -> str:
    """Return a stamp that any write changes, even one that restores the size and the modification time."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def outlast_tick(status: os.stat_result) -> None:
    """Wait if the file was just written, since a second write in the same clock tick would not change its version."""
    tick = 2 if status.st_ctime_ns % 10**9 == 0 else 0.02
    if (left := status.st_ctime + tick - time.time()) > 0:
        time.sleep(min(left, tick))


def _cache_entry(path: Path) -> Path:
    folder = cache_home().expanduser() / "digests"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


def _cached_digest(versions: Mapping[Path, str]) -> str | None:
    """Return the digest from the first cache entry that is intact and matches the file's current version."""
    for entry, version in versions.items():
        with suppress(OSError):
            line = entry.read_text("latin-1")
            if line == _line(line[:64], version):
                return line[:64]
    return None


def _line(digest: str, version: str) -> str:
    return f"{digest} {version} {zlib.crc32(digest.encode())}\n"


def _computed(path: Path) -> str:
    if (size := path.stat().st_size) > _ANNOUNCED_BYTES:
        logging.getLogger("isotron").info(f"Hashing {path} ({size / 2**30:,.0f} GiB), to notice later if it changes.")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
