"""Resolves an entry of `file_names` to local files, files on the Hub, or a data set of the `datasets` library."""

import glob
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from isotron.configs.data import SPLITS
from isotron.data.records.annotations import with_span_field
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.columns import advice_on_fields
from isotron.data.records.readers import read_records, with_own_names
from isotron.data.records.readers.hf_datasets import (
    HubName,
    dataset_rows,
    from_folder,
    from_hub,
    hub_files,
    is_saved_dataset,
)
from isotron.data.records.reading import ReadOptions, with_column_map
from isotron.data.records.record import Record, require_file
from isotron.errors import IsotronError, printable
from isotron.hashing import file_digest, file_version
from isotron.seeding import derive_seed

_COPY_OF_RECORDS = re.compile(r"/records/[0-9a-f]{16}/(train|validation|test)(\.jsonl)?$")
"""Matches the paths that `stored_records` gives to a program's records."""


@dataclass(frozen=True)
class RecordSource:
    """One file of records."""

    name: str
    paths: list[Path]

    def content(self) -> list[Any]:
        """Return a cache key. Sources with equal keys have equal records."""
        (path,) = self.paths
        return [file_digest(path), path.suffixes[-2:]]

    def version(self) -> list[str]:
        """Return a stamp that changes whenever a file is written to."""
        return [file_version(path.stat()) for path in self.paths]

    def records(self, bad: BadRecords, options: ReadOptions) -> Iterator[Record]:
        bad.advise_on_missing_fields(partial(advice_on_fields, options))
        records = self._read(bad, options)
        if options.column_map:
            records = with_column_map(records, options.column_map)
        if (words := options.need("words")) and (tags := options.need("tags")):
            records = with_span_field(records, next(iter(words.chosen), None), next(iter(tags.chosen), None))
        return records

    def _read(self, bad: BadRecords, options: ReadOptions) -> Iterator[Record]:
        return read_records(self.paths[0], bad, options)


@dataclass(frozen=True)
class _LibrarySource(RecordSource):
    """One split of a data set, in any number of Arrow files. Row numbers stand in for line numbers."""

    dataset: Any
    selection: str | None = None
    """The split's name, which may select a slice of the rows."""

    def content(self) -> list[Any]:
        return [list(map(file_digest, self.paths)), self.selection, repr(self.dataset.features)]

    def _read(self, bad: BadRecords, options: ReadOptions) -> Iterator[Record]:
        rows = enumerate(dataset_rows(self.name, self.dataset), start=1)
        return with_own_names((Record(f"{self.name}:{number}", row) for number, row in rows), options)


@dataclass(frozen=True)
class ListedRecords(RecordSource):
    """Records in memory, such as the built-in ones."""

    items: Sequence[Record]

    def content(self) -> list[Any]:
        return [derive_seed(0, *(record.fields for record in self.items))]

    def _read(self, bad: BadRecords, options: ReadOptions) -> Iterator[Record]:
        return with_own_names((Record(record.origin, record.fields) for record in self.items), options)


@dataclass(frozen=True)
class _GivenRecords(RecordSource):
    """The copy of a program's records. Each is named by its index there, since the user never saw the copy."""

    copy: RecordSource

    def content(self) -> list[Any]:
        return [*self.copy.content(), "by index"]

    def _read(self, bad: BadRecords, options: ReadOptions) -> Iterator[Record]:
        for record in self.copy._read(bad, options):
            yield replace(record, origin=f"{self.name}[{int(record.origin.rpartition(':')[2]) - 1}]")


def matching_names(pattern: str, key: str) -> list[str]:
    """Expand a pattern, unless a file has exactly that name. With no match, return the pattern for the error."""
    if HubName.parse(pattern, key):
        return hub_files(pattern, key) or [pattern]
    path = Path(pattern).expanduser()
    return [pattern] if path.exists() else sorted(glob.glob(str(path), recursive=True)) or [pattern]  # noqa: PTH207


def require_local_records(name: str, key: str) -> None:
    """Check that a local name is that of a readable file, or of a saved data set."""
    if not is_saved_dataset(path := Path(name).expanduser()):
        require_file(path, key)


def open_records(name: str, key: str) -> RecordSource:
    """Open the records that the config key `key` names. The key also chooses the default split of a data set."""
    source = _open_records(name, key)
    given = _COPY_OF_RECORDS.search(name)
    return _GivenRecords(f"{given[1]} records", source.paths, source) if given else source


def _open_records(name: str, key: str) -> RecordSource:
    split = next((each for each in SPLITS if f".{each}_" in f"{key}_"), "train")
    parts = HubName.parse(name, key)
    if parts and parts.pattern is None:
        return _library_source(*from_hub(name, parts, split, key), parts.split)
    first, *others = hub_files(name, key) or [name]
    if others:
        raise IsotronError(f"{key} takes one file, but {printable(name)} matches {len(others) + 1}.")
    path = Path(first).expanduser()
    if is_saved_dataset(path):
        return _library_source(*from_folder(path, split, key))
    require_file(path, key)
    return RecordSource(printable(path), [path])


def _library_source(name: str, dataset: Any, selection: str | None = None) -> RecordSource:
    paths = [Path(each["filename"]) for each in dataset.cache_files]
    return _LibrarySource(printable(name), paths, dataset, selection)
