"""Checks a dataset's images before training. One process decodes and hashes them, and the others reuse that."""

import hashlib
import uuid
import warnings
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from isotron.atomic import written_aside
from isotron.data.cache_folder import cache_path, locked
from isotron.data.chunking import in_batches
from isotron.data.context import DataContext
from isotron.data.records.record import BadRecordError, BadRecords
from isotron.data.vision.images import ImageFolder, short_name
from isotron.hashing import file_version, outlast_tick
from isotron.progress import progress_of

ImageNames = Callable[[], Iterable[tuple[str, str]]]
"""A function that yields the record's origin and the name of each image. It may be called repeatedly."""


class _Result(NamedTuple):
    check: str
    """A random id that changes each time a process checks the files."""
    versions: str
    content: str


def check_pictures(images: ImageFolder, pictures: ImageNames, fingerprint: str, context: DataContext) -> str:
    """Hash the images' content, or raise an error if one is unreadable. `fingerprint` covers their names."""
    key = [str(images.folder.absolute()), fingerprint]
    entry = cache_path(context.cache_folder, key).with_suffix(".pictures")
    before_waiting = _read(entry)
    with locked(entry):
        stored = _read(entry)
        if stored and stored != before_waiting:  # Another rank ran the check while this one waited.
            return stored.content
        count, versions = _versions(images.folder, pictures())
        if stored and stored.versions == versions:
            content = stored.content
        else:
            content = _decode_and_hash(images, pictures(), count, BadRecords(context.problems_shown))
        with written_aside(entry) as draft:
            draft.write_text(_line(_Result(uuid.uuid4().hex, versions, content)))
        return content


def _read(entry: Path) -> _Result | None:
    """Read a cached result, or return None if it is missing or damaged."""
    with suppress(OSError, TypeError):
        text = entry.read_text("latin-1")
        result = _Result(*text.split()[:-1])
        if text == _line(result):
            return result
    return None


def _line(result: _Result) -> str:
    text = " ".join(result)
    return f"{text} {zlib.crc32(text.encode())}\n"


def _versions(folder: Path, pictures: Iterable[tuple[str, str]]) -> tuple[int, str]:
    """Return the number of images, and a digest that changes if any of their files is modified."""
    digest = hashlib.sha256()
    count = 0
    newest = None
    for _, name in pictures:
        count += 1
        with suppress(OSError, ValueError):  # It is missing, or the record holds it.
            status = (folder / short_name(name)).stat()
            if newest is None or status.st_ctime_ns > newest.st_ctime_ns:
                newest = status
            digest.update(f"{count} {file_version(status)}\n".encode())
    if newest is not None:
        outlast_tick(newest)
    return count, digest.hexdigest()


def _decode_and_hash(images: ImageFolder, pictures: Iterable[tuple[str, str]], count: int, bad: BadRecords) -> str:
    digest = hashlib.sha256()
    done = 0
    with ThreadPoolExecutor() as pool, progress_of("Checking pictures", count) as report, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Isotron's own error is clearer.
        for batch in in_batches(pictures, 256, lambda picture: len(picture[1]), 2**26):
            report(done)
            for origin, future in [(origin, pool.submit(images.checked_digest, name)) for origin, name in batch]:
                try:
                    digest.update(future.result())
                except BadRecordError as problem:
                    bad.add(origin, problem)
            done += len(batch)
    bad.raise_any()
    return digest.hexdigest()
