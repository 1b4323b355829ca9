"""Finds the text files and record files behind an entry of `data_prefix`, and says which ones it leaves out."""

import glob
import gzip
import json
import os
import re
import zlib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE, BOM_UTF32_BE
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from isotron.atomic import written_aside
from isotron.configs.corpus_data import CorpusData
from isotron.data.cache_folder import cache_path, locked, writable_folder
from isotron.data.corpus.documents import TEXT_SUFFIXES, has_records, records_of
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.readers.hf_datasets import HubName, is_saved_dataset
from isotron.data.records.readers.sources import RecordSource, matching_names, open_records
from isotron.data.records.readers.text import first_bytes, suffix_of
from isotron.errors import IsotronError, did_you_mean, first_few, printable
from isotron.hashing import cache_home, outlast_tick
from isotron.seeding import derive_seed

_MAY_BE_METADATA = (".json", ".csv", ".tsv")
_RUN_MARKS = (".job", ".scored")
_BINARY = re.compile(rb"\A(%PDF|BZh)|[\0-\6\x0e-\x19]")


@dataclass(frozen=True)
class TextFiles:
    """The files of one corpus, in the order of their paths."""

    name: str
    sources: Sequence[RecordSource]
    digest: int
    """A hash of the files' content, whatever their paths are."""
    version: Sequence[Sequence[str]]
    skipped: Mapping[str, Sequence[str]]
    """The names of the files that are not read, by the reason."""

    def warnings(self) -> list[str]:
        return [f"{self.name}: left out {reason}: {first_few(names)}." for reason, names in self.skipped.items()]

    def require_unchanged(self) -> None:
        if changed := [
            each.name for each, old in zip(self.sources, self.version, strict=True) if each.version() != old
        ]:
            raise IsotronError(
                f"{first_few(changed)} changed while {self.name} was being read. Run the command again. "
                "If a log is written there, move it away from the text."
            )


def is_indexed(name: str) -> bool:
    """Tell whether a name means a `.bin/.idx` pair, and not text."""
    path = Path(name).expanduser()
    has_pair = any(Path(f"{path}{suffix}").is_file() for suffix in (".idx", ".bin"))
    return has_pair or (path.suffix in (".idx", ".bin") and path.is_file())


def require_text(name: str, key: str) -> None:
    """Check that a local name leads to a file or a folder, or matches one."""
    path = Path(name).expanduser()
    if not path.exists() and not any(glob.iglob(str(path), recursive=True)):  # noqa: PTH207
        nearby = [printable(each).removesuffix(".idx") for each in path.parent.glob("*") if each.suffix != ".bin"]
        raise IsotronError(
            f"{key}: {printable(name)} does not exist, as a file, a folder or the prefix of a .bin/.idx pair."
            + did_you_mean(printable(path), nearby)
        )


def open_text_files(name: str, key: str, config: CorpusData) -> TextFiles:
    """Open a file, a folder, a pattern or a data set. One process reads the files, and the others only list them."""
    if not HubName.parse(name, key):
        require_text(name, key)
    names = matching_names(name, key)
    matches = [Path(name).expanduser()] if names == [name] else list(map(Path, names))
    is_named = names == [name] and not matches[0].is_dir()
    search = _Search(config)
    if is_named:
        sources = [open_records(name, key)]
    else:
        paths = search.files_among(matches, name)
        # A name such as ~$draft.docx must not be taken for a home folder.
        sources = [open_records(str(path.absolute() if str(path).startswith("~") else path), key) for path in paths]
    version = [each.version() for each in sources]

    listing = ["text files", [each.name for each in sources], version, is_named, config.text_settings]
    entry = cache_path(config.index_mapping_dir, listing).with_suffix(".json")
    with locked(entry):
        try:
            digest, reasons = json.loads(entry.read_text())
        except (OSError, ValueError):
            for path in (path for each in sources for path in each.paths):
                outlast_tick(path.stat())
            reasons = [None if is_named else _reason_to_skip(each, config) for each in sources]
            digest = derive_seed(
                0, *(each.content() for each, reason in zip(sources, reasons, strict=True) if not reason)
            )
            with written_aside(entry) as draft:
                draft.write_text(json.dumps([digest, reasons]))

    kept = [number for number, reason in enumerate(reasons) if not reason]
    for source, reason in zip(sources, reasons, strict=True):
        if reason:
            search.skipped[reason].append(source.name)
    files = TextFiles(printable(name), [sources[i] for i in kept], digest, [version[i] for i in kept], search.skipped)
    if not kept:
        raise IsotronError("\n".join([f"{key}: there is no text in {files.name}.", *files.warnings()]))
    if is_named and not has_records(sources[0]) and _is_binary(sources[0].paths[0], config.encoding):
        raise IsotronError(f"{key}: {files.name} is not text. Give text, JSONL, JSON, CSV, TSV or Parquet.")
    return files


class _Search:
    """Walks folders for files and saved data sets, and keeps the names of what it leaves out."""

    def __init__(self, config: CorpusData) -> None:
        self.skipped: defaultdict[str, list[str]] = defaultdict(list)
        self._seen: set[Path] = set()
        self._caches = {
            _place_of(each) for each in (cache_home().expanduser(), writable_folder(config.index_mapping_dir))
        }

    def files_among(self, matches: Sequence[Path], pattern: str) -> Iterator[Path]:
        """Yield each file among a pattern's matches and below them, once."""
        is_own = cache(self._is_own)
        named = Path(pattern).expanduser().parents  # These were chosen on purpose.
        for path in matches:
            own = next((each for each in path.parents if each not in named and is_own(each)), None)
            yield from self._walk(own or path)

    def _walk(self, path: Path) -> Iterator[Path]:
        if (place := _place_of(path)) in self._seen:
            return
        self._seen.add(place)
        if path.is_file() or is_saved_dataset(path):
            yield path
        elif not path.is_dir():
            self._skip("broken links and special files", path)
        elif self._is_own(path):
            self._skip("Isotron's run folders and cache", path)
        else:
            for child in _children(path):
                if child.name.startswith("."):
                    self._skip("hidden files and folders", child)
                elif child.is_symlink() and place.is_relative_to(_place_of(child)):
                    self._skip("links that lead back to an outer folder", child)
                else:
                    yield from self._walk(child)

    def _is_own(self, folder: Path) -> bool:
        """Tell whether Isotron writes to a folder. A run that read its own logs or cache would change its data."""
        return _place_of(folder) in self._caches or any(os.path.exists(folder / name) for name in _RUN_MARKS)  # noqa: PTH110

    def _skip(self, reason: str, path: Path) -> None:
        self.skipped[reason].append(printable(path))


def _place_of(path: Path) -> Path:
    """Resolve a path. Unlike `Path.resolve`, this accepts a link that leads to itself."""
    return Path(os.path.realpath(path))


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise IsotronError(f"Cannot read {printable(folder)}: {error.strerror}.") from error


def _reason_to_skip(source: RecordSource, config: CorpusData) -> str | None:
    """Say why a file that the user did not name by itself is no part of the corpus, or return None if it is one."""
    if not has_records(source):
        if suffix_of(source.paths[0]) in (".bin", ".idx"):
            return ".bin and .idx files, which are read only if their prefix is named"
        return "files that are not text" if _is_binary(source.paths[0], config.encoding) else None
    if suffix_of(source.paths[0]) not in _MAY_BE_METADATA:
        return None
    bad = BadRecords()
    try:
        if any(record.column_for(config.text_field) for record in records_of(source, config, bad)):
            return None
        bad.raise_any()
    except IsotronError:
        return "JSON files and tables that cannot be read (name one by itself to see why)"
    return f"JSON files and tables in which no record has the field {config.text_field!r} (model.data.text_key)"


def _is_binary(path: Path, encoding: str | None) -> bool:
    """Tell whether a file is not text. A text in an unknown encoding is one, so that reading it names the cause."""
    start = b""
    is_gzipped = first_bytes(path).startswith(b"\x1f\x8b")
    with suppress(OSError, EOFError, zlib.error), gzip.open(path) if is_gzipped else path.open("rb") as file:
        start = file.read(4096)
    if suffix_of(path) in TEXT_SUFFIXES or start.startswith((BOM_UTF16_LE, BOM_UTF16_BE, BOM_UTF32_BE)):
        return False
    return bool(_BINARY.search(start.decode(encoding, "replace").encode() if encoding else start))
