"""Before training: one process decodes and hashes a set's pictures, and the others take its word."""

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

Pictures = Callable[[], Iterable[tuple[str, str]]]
"""Gives each picture's name after its record's origin, and can be asked again."""


class _Result(NamedTuple):
    check: str
    """New each time that a process has looked at the files."""
    versions: str
    content: str


def check_pictures(images: ImageFolder, pictures: Pictures, fingerprint: str, context: DataContext) -> str:
    """Raises if one cannot be read, and else gives a digest of their content. `fingerprint` covers their names."""
    key = [str(images.folder.absolute()), fingerprint]
    entry = cache_path(context.cache_folder, key).with_suffix(".pictures")
    before_waiting = _read(entry)
    with locked(entry):
        stored = _read(entry)
        if stored and stored != before_waiting:  # Another rank has looked while this one waited for it.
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
    """None if it is missing or damaged."""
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
    """How many there are, and a digest that any write to one of them changes."""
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
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # The error says it better.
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
