"""CSV, TSV and Parquet."""

import csv
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from isotron.data.readers.text import MAX_RECORD_CHARACTERS, NOT_UNICODE, is_undecoded, lines_of
from isotron.data.records import BadRecords, Cell, Record, plain_name
from isotron.errors import IsotronError
from isotron.progress import reading

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER, _LONGEST_NAME = 20, 200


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
        plain_names = list(map(plain_name, names))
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
            spelt = [plain_name(cell.strip("\ufeff")) for cell in cells if len(cell) < _LONGEST_NAME]
            if not "".join(cells).strip() or (spelt == plain_names and len(spelt) == len(cells)):
                continue  # A blank row, or the header again where two files were joined.
            if sorted(spelt) == sorted(plain_names) and len(spelt) == len(cells):
                bad.add(origin, "it is the header again, in another order. Keep the two tables in two files.")
            elif problem := _problem(cells, names, header.delimiter):
                bad.add(origin, problem)
            else:
                yield Record(origin, {name: Cell(cell) for name, cell in zip(names, cells, strict=False) if name})


def _problem(cells: list[str], names: list[str], delimiter: str) -> str | None:
    if any(map(is_undecoded, cells)):
        return NOT_UNICODE
    if any(names[len(cells) :]) or any(cells[len(names) :]) or (not names[-1] and any(cells[len(names) - 1 :])):
        advice = f"A cell with a {delimiter!r} or a line break must be in quotes."
        return f"it has {len(cells)} cells, but the header names {sum(map(bool, names))}. {advice}"
    lines = delimiter.join(cells).split("\n")
    if delimiter == "\t" and len(lines) > 1 and all(line.count("\t") == len(names) - 1 for line in lines):
        return (
            f"a quote joins {len(lines)} lines that each look like a row. Quote the cell itself, and double its quotes."
        )
    return None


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
            for number, row in enumerate(chain.from_iterable(map(_rows, batches)), start=1):
                yield Record(f"{path}:{number}", row)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise IsotronError(f"Cannot read {path} as Parquet: {error}") from error


def _rows(batch: Any) -> list[dict[str, Any]]:
    """fp32 goes by way of text, or 0.1 would become 0.10000000149011612."""
    columns = [each.cast("string").cast("double") if each.type == pa.float32() else each for each in batch.columns]
    return pa.RecordBatch.from_arrays(columns, batch.schema.names).to_pylist()
