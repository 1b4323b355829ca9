"""Writes files and folders atomically: as a draft first, which is then renamed."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from isotron.errors import IsotronError


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Copy a file or a folder, with hard links where possible. Symbolic links are kept as links."""
    if Path(source).is_dir() and not Path(source).is_symlink():
        shutil.copytree(source, target, symlinks=True, copy_function=link_or_copy)
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # The file system has no hard links, or the file is another user's.
        shutil.copyfile(source, target, follow_symlinks=False)
        with suppress(OSError):
            shutil.copystat(source, target, follow_symlinks=False)


def publish(draft: Path, path: Path) -> None:
    """Flush `draft` to disk and rename it to `path`. The previous content is deleted last."""
    for written in (*draft.rglob("*"), draft):
        if not written.is_symlink():
            _flush(written)
    replaced = _replaced_of(path)
    if path.is_dir() and draft.is_dir():  # A rename cannot replace a folder, and a file never should.
        remove(replaced)
        path.rename(replaced)
    try:
        draft.replace(path)
    finally:
        put_back(path)
    _flush(path.parent)
    remove(replaced)


def put_back(path: Path) -> None:
    """Restore a folder that `publish` had moved aside when it failed or was killed."""
    if _replaced_of(path).exists() and not path.exists():
        _replaced_of(path).rename(path)


def retire(path: Path) -> None:
    """Delete a folder without ever leaving half of it under its name."""
    draft = draft_of(path)
    remove(draft)
    remove(path.rename(draft))


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder to, which becomes `path` if the block succeeds."""
    if Path.cwd().is_relative_to(path.resolve()):
        raise IsotronError(f"Writing {path} would replace the working directory. Name a folder inside it.")
    draft = draft_of(path)
    try:
        with explained_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            remove(draft)
            yield draft
            publish(draft, path)
    finally:
        if draft.exists():
            remove(draft)


@contextmanager
def explained_errors(path: Path) -> Iterator[None]:
    """Report a failed file operation in the block as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise IsotronError(f"Cannot write {path}: {error.strerror or error}.") from error


def _replaced_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.replaced")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some mounted shares cannot flush a folder.
            raise
    finally:
        os.close(descriptor)
