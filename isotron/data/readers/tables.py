"""CSV, TSV and Parquet."""

import csv
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from isotron.data.readers.text import MAX_RECORD_CHARACTERS, NOT_UNICODE, is_undecoded, lines_of
from isotron.data.records import BadRecords, Record, plain_name
from isotron.errors import IsotronError
from isotron.progress import reading

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]


def read_delimited(file: TextIO, path: Path, bad: BadRecords, field_names: Collection[str]) -> Iterator[Record]:
    lines = (line for _, line in lines_of(file, path))
    top = list(islice(lines, _LINES_ABOVE_HEADER + 1))
    with _long_cells():
        if (header := _find_header(top, field_names)) is None:
            return
        names = [name.strip() for name in header.names]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise IsotronError(f"{path}:{header.line}: two columns are called {twice[0]!r}.")
        is_spaced = len(names) > 1 and all(name.startswith(" ") for name in header.names[1:])
        rows = csv.reader(
            chain(top[header.line :], lines), delimiter=header.delimiter, skipinitialspace=is_spaced, strict=True
        )
        while True:
            origin = f"{path}:{header.line + rows.line_num + 1}"
            try:
                cells = next(rows)
            except StopIteration:
                return
            except csv.Error as error:
                bad.add(origin, f'{error}. A cell with a quote must be in quotes itself, with "" for each of its own.')
                continue
            if not "".join(cells).strip() or [cell.strip("\ufeff ") for cell in cells] == names:
                continue  # A blank row, or the header again where two files were joined.
            if any(map(is_undecoded, cells)):
                bad.add(origin, NOT_UNICODE)
            elif (
                any(names[len(cells) :]) or any(cells[len(names) :]) or (not names[-1] and any(cells[len(names) - 1 :]))
            ):
                advice = f"A cell with a {header.delimiter!r} or a line break must be in quotes."
                bad.add(origin, f"it has {len(cells)} cells, but the header names {sum(map(bool, names))}. {advice}")
            else:
                yield Record(origin, {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _find_header(top: list[str], field_names: Collection[str]) -> _Header | None:
    """The line, and its delimiter, that has the most of `field_names`. Failing that, the first line."""
    wanted, candidates = set(map(plain_name, field_names)), []
    for number, line in enumerate(top, start=1):
        for delimiter in _DELIMITERS if line.strip(_DELIMITERS + " \n") else "":
            with suppress(csv.Error):
                candidates.append(_Header(number, delimiter, next(csv.reader([line], delimiter=delimiter))))

    def merit(header: _Header) -> tuple[int, int, int]:
        return (
            len(wanted.intersection(plain_name(name.strip(' "')) for name in header.names)),
            -header.line,
            len(header.names),
        )

    best = max(candidates, key=merit, default=None)
    return best and _Header(best.line, best.delimiter, [name.replace('"', "") for name in best.names])


@contextmanager
def _long_cells() -> Iterator[None]:
    hosts_limit = csv.field_size_limit(MAX_RECORD_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(hosts_limit)


def read_parquet(path: Path) -> Iterator[Record]:
    """Its rows count as lines."""
    try:
        with reading(path) as file:
            batches = ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(1024)
            for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1):
                yield Record(f"{path}:{number}", row)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise IsotronError(f"Cannot read {path} as Parquet: {error}") from error
