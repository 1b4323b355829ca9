"""The cache folder, where runs and ranks share tokenized data and other results of preprocessing."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path

import numpy as np

import isotron
from isotron.atomic import written_aside
from isotron.errors import IsotronError
from isotron.hashing import cache_home
from isotron.locks import in_turn


def cache_path(folder: str | None, key: object) -> Path:
    """Return the path of the entry for `key`, without a suffix."""
    name = hashlib.sha256(json.dumps([_code_version(), key]).encode()).hexdigest()[:32]
    return writable_folder(folder) / name


def locked(entry: Path) -> AbstractContextManager[None]:
    """Lock an entry, so that only one process builds it."""
    return in_turn(entry.with_suffix(".lock"))


def cached_arrays(folder: str | None, key: object, compute: Callable[[], Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
    """Compute some arrays, or load those that another rank or run computed for `key`."""
    entry = cache_path(folder, key).with_suffix(".npz")  # Unlike .npy, it has a checksum.
    with locked(entry):
        with suppress(Exception), np.load(entry) as stored:  # A damaged archive raises errors of many kinds.
            return list(stored.values())
        arrays = compute()
        with written_aside(entry) as draft, draft.open("wb") as file:
            np.savez_compressed(file, *arrays)
    return arrays


def writable_folder(configured: str | None) -> Path:
    default = cache_home()
    fallback = Path(tempfile.gettempdir()) / f"isotron-cache-{os.getuid()}"
    for folder in [Path(configured)] if configured else [default, fallback]:
        with suppress(OSError, RuntimeError):
            folder.expanduser().mkdir(0o700 if folder is fallback else 0o777, parents=True, exist_ok=True)
            is_trusted = folder is not fallback or folder.stat().st_uid == os.getuid()
            if is_trusted and os.access(folder.expanduser(), os.W_OK):
                return folder.expanduser()
    raise IsotronError(f"Cannot write the token cache in {configured or default}. Set model.data.index_mapping_dir.")


@cache
def _code_version() -> str:
    """Hash the source of the whole package, so that changed code never reads stale tokens."""
    sources = sorted(Path(isotron.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
