"""Reads records from the user's files, in any supported format. Every error names the file and the line."""

from collections.abc import Collection, Iterator
from pathlib import Path

from isotron.data.records.readers.json_records import read_json_records
from isotron.data.records.readers.parquet import read_parquet
from isotron.data.records.readers.tables import read_delimited
from isotron.data.records.readers.text import first_bytes, open_text, suffix_of
from isotron.data.records.record import BadRecords, Record
from isotron.errors import printable

TABLE_SUFFIXES = (".csv", ".tsv", ".tab")


def read_records(
    path: Path, bad: BadRecords, field_names: Collection[str] = (), encoding: str | None = None
) -> Iterator[Record]:
    """Read a file's records. `field_names`, the fields in use, tell a table's header from a title above it."""
    if first_bytes(path).startswith(b"PAR1"):
        yield from read_parquet(path)
        return
    with open_text(path, encoding) as file:
        start = file.read(4096).lstrip()
        file.seek(0)
        if suffix_of(path) in TABLE_SUFFIXES or (suffix_of(path) == ".txt" and not start.startswith(("{", "["))):
            yield from read_delimited(file, printable(path), bad, field_names)
        else:
            yield from read_json_records(file, printable(path), bad)
