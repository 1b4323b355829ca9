"""The folder in which runs and ranks share what one of them has worked out about the data."""

import hashlib
import json
import os
import tempfile
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path

import isotron
from isotron.errors import IsotronError
from isotron.hashing import cache_home
from isotron.locks import in_turn


def cache_path(folder: str | None, key: object) -> Path:
    """Where the entry for `key` goes, without a suffix."""
    name = hashlib.sha256(json.dumps([_code_version(), key]).encode()).hexdigest()[:32]
    return _writable_folder(folder) / name


def locked(entry: Path) -> AbstractContextManager[None]:
    """Nobody else builds the entry while this is held."""
    return in_turn(entry.with_suffix(".lock"))


def _writable_folder(configured: str | None) -> Path:
    usual = cache_home()
    spare = Path(tempfile.gettempdir()) / f"isotron-cache-{os.getuid()}"
    for folder in [Path(configured)] if configured else [usual, spare]:
        with suppress(OSError, RuntimeError):
            folder.expanduser().mkdir(0o700 if folder is spare else 0o777, parents=True, exist_ok=True)
            if os.access(folder.expanduser(), os.W_OK) and (folder is not spare or folder.stat().st_uid == os.getuid()):
                return folder.expanduser()
    raise IsotronError(f"Cannot write the token cache in {configured or usual}. Set model.data.index_mapping_dir.")


@cache
def _code_version() -> str:
    """Of the source of the whole package, so that changed code never meets tokens from before."""
    sources = sorted(Path(isotron.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
