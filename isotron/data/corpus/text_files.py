"""Finds the text files and record files behind an entry of `data_prefix`, and says which ones it leaves out."""

import glob
import gzip
import json
import os
import re
import zlib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE, BOM_UTF32_BE
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from isotron.atomic import written_aside
from isotron.configs.data import CorpusData
from isotron.data.cache_folder import cache_path, locked
from isotron.data.corpus.documents import TEXT_SUFFIXES, has_records, read_options
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.readers.hf_datasets import HubName, is_saved_dataset
from isotron.data.records.readers.sources import RecordSource, matching_names, open_records
from isotron.data.records.readers.text import first_bytes, suffix_of
from isotron.errors import IsotronError, did_you_mean, first_few, printable
from isotron.hashing import outlast_tick
from isotron.seeding import derive_seed

_MAY_BE_METADATA = (".json", ".csv", ".tsv")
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
        return [
            f"{self.name}: left out {len(names):,} {reason} ({first_few(names)})."
            for reason, names in self.skipped.items()
        ]

    def require_unchanged(self) -> None:
        if [each.version() for each in self.sources] != self.version:
            raise IsotronError(f"{self.name} changed while it was being read. Run the command again.")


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
    skipped: dict[str, list[str]] = {}
    on_hub = HubName.parse(name, key)
    if not on_hub:
        require_text(name, key)
    names = matching_names(name, key)
    is_named = names == [name] and not Path(name).expanduser().is_dir()
    if not is_named:
        names = list(map(str, _walk([Path(each).expanduser() for each in names], set(), skipped)))
    sources = [open_records(each, key) for each in names]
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
            skipped.setdefault(reason, []).append(source.name)
    files = TextFiles(printable(name), [sources[i] for i in kept], digest, [version[i] for i in kept], skipped)
    if not kept:
        raise IsotronError("\n".join([f"{key}: there is no text in {files.name}.", *files.warnings()]))
    if is_named and not has_records(sources[0]) and _is_binary(sources[0].paths[0], config.encoding):
        raise IsotronError(f"{key}: {files.name} is not text. Give text, JSONL, JSON, CSV, TSV or Parquet.")
    return files


def _walk(paths: Sequence[Path], seen: set[Path], skipped: dict[str, list[str]]) -> Iterator[Path]:
    """Yield each file and saved data set among `paths` and below them, once. Add the rest to `skipped`."""

    def skip(reason: str, path: Path) -> None:
        skipped.setdefault(reason, []).append(printable(path))

    for path in paths:
        if (place := Path(os.path.realpath(path))) in seen:
            continue
        seen.add(place)
        if path.is_file() or is_saved_dataset(path):
            yield path
        elif not path.is_dir():
            skip("broken link(s) or special file(s)", path)
        elif (path / ".job").exists():  # Reading a run's own logs would change its data.
            skip("run folder(s)", path)
        else:
            try:
                children = sorted(path.iterdir())
            except OSError as error:
                raise IsotronError(f"Cannot read {printable(path)}: {error.strerror}.") from error
            for child in children:
                if child.name.startswith("."):
                    skip("hidden file(s) or folder(s)", child)
                else:
                    yield from _walk([child], seen, skipped)


def _reason_to_skip(source: RecordSource, config: CorpusData) -> str | None:
    """Say why a file that the user did not name by itself is no part of the corpus, or return None if it is one."""
    if not has_records(source):
        if suffix_of(source.paths[0]) in (".bin", ".idx"):
            return ".bin or .idx file(s), which are read only if their prefix is named"
        return "file(s) that are not text" if _is_binary(source.paths[0], config.encoding) else None
    if suffix_of(source.paths[0]) not in _MAY_BE_METADATA:
        return None
    with suppress(IsotronError):
        if any(record.column_for(config.text_field) for record in source.records(BadRecords(), read_options(config))):
            return None
    return f"JSON file(s) or table(s) without the field {config.text_field!r}, which model.data.text_key names"


def _is_binary(path: Path, encoding: str | None) -> bool:
    """Tell whether a file is not text. A text in an unknown encoding is one, so that reading it names the cause."""
    start = b""
    is_gzipped = first_bytes(path).startswith(b"\x1f\x8b")
    with suppress(OSError, EOFError, zlib.error), gzip.open(path) if is_gzipped else path.open("rb") as file:
        start = file.read(4096)
    if suffix_of(path) in TEXT_SUFFIXES or start.startswith((BOM_UTF16_LE, BOM_UTF16_BE, BOM_UTF32_BE)):
        return False
    return bool(_BINARY.search(start.decode(encoding, "replace").encode() if encoding else start))
