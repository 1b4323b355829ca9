"""CSV and TSV."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal, TextIO

from isotron.data.records import notes
from isotron.data.records.readers.text import MAX_RECORD_CHARACTERS, NOT_UNICODE, is_undecoded, lines_of
from isotron.data.records.record import BadRecords, Cell, Record, plain_name
from isotron.errors import IsotronError

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_LONGEST_NAME = 200
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')

_Quoting = Literal["csv", "plain", "either"]


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    is_quoted: bool = False


def read_delimited(file: TextIO, path: str, bad: BadRecords, field_names: Collection[str]) -> Iterator[Record]:
    def lines_after(number: int) -> Iterator[str]:
        file.seek(0)
        return (line for _, line in islice(lines_of(file, path), number, None))

    with _long_cells():
        if (header := _find_header(list(islice(lines_after(0), _LINES_ABOVE_HEADER + 1)), field_names)) is None:
            return
        names = [name.strip() for name in header.names]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise IsotronError(f"{path}:{header.line}: two columns are called {twice[0]!r}.")
        quoting = _tsv_quoting(header, lines_after(header.line))
        rows = _rows(lines_after(header.line), header, quoting != "csv", path, bad)
        records = _records(rows, names, header.delimiter, path, bad)
        yield from map(_noting_quotes, records) if quoting == "either" else records


def _noting_quotes(record: Record) -> Record:
    """Where a cell in quotes could be meant either way, its text is kept whole, and the user is told."""
    if any(cell.startswith('"') and cell != '""' for cell in record.fields.values()):
        record.notes.add(notes.QUOTES_KEPT)
    return replace(record, fields={name: Cell("") if cell == '""' else cell for name, cell in record.fields.items()})


def _tsv_quoting(header: _Header, lines: Iterable[str]) -> _Quoting:
    """Its quotes are text if each line is a whole row, and some cell opens a quote that CSV's rules cannot close."""
    if header.delimiter != "\t" or header.is_quoted:
        return "csv"
    is_broken = has_escapes = False
    for line in filter(str.strip, lines):
        cells = line.removesuffix("\n").split("\t")
        if len(cells) != len(header.names):
            return "csv"
        for cell in (cell for cell in cells if cell.startswith('"')):
            is_whole = bool(_QUOTED_CELL.fullmatch(cell))
            is_broken |= not is_whole
            has_escapes |= is_whole and '"' in cell[1:-1]
    return "plain" if is_broken else "csv" if has_escapes else "either"


def _rows(
    lines: Iterable[str], header: _Header, is_plain: bool, path: str, bad: BadRecords
) -> Iterator[tuple[int, list[str]]]:
    """Each with the number of its first line."""
    is_spaced = len(header.names) > 1 and all(name.startswith(" ") for name in header.names[1:])
    quoting: Any = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
    rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=is_spaced, strict=True, quoting=quoting)
    while True:
        number = header.line + rows.line_num + 1
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            advice = 'A cell with a quote must be in quotes itself, with "" for each of its own.'
            bad.add(f"{path}:{number}", f"{error}. {advice}")
            continue
        if "".join(cells).strip():
            yield number, cells


def _records(
    rows: Iterable[tuple[int, list[str]]], names: list[str], delimiter: str, path: str, bad: BadRecords
) -> Iterator[Record]:
    plain_names = list(map(plain_name, names))
    held: Record | None = None  # Until the next row is known, since a skipped one is noted on its neighbour.
    skipped: set[notes.Note] = set()
    for number, cells in rows:
        origin = f"{path}:{number}"
        stripped = [cell[:_LONGEST_NAME].strip("\ufeff").strip() for cell in cells]
        spelt = list(map(plain_name, stripped))
        if stripped == names:  # Two files were joined here.
            skipped.add(notes.repeated_header(number))
        elif spelt != plain_names and sorted(spelt) == sorted(plain_names):
            bad.add(origin, "it is the header again, in another order. Keep the two tables in two files.")
        elif problem := _problem(cells, names, delimiter):
            bad.add(origin, problem)
        else:
            if held:
                yield held
            fields = {name: Cell(cell) for name, cell in zip(names, cells, strict=False) if name}
            held = Record(origin, fields, skipped | ({notes.LIKE_THE_HEADER} if spelt == plain_names else set()))
            skipped = set()
    if held:
        held.notes.update(skipped)
        yield held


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
    wanted = set(map(plain_name, field_names))
    candidates = []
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
    if best is None:
        return None
    names = [name.replace('"', "").removeprefix("\ufeff") for name in best.names]
    return _Header(best.line, best.delimiter, names, '"' in top[best.line - 1])


@contextmanager
def _long_cells() -> Iterator[None]:
    hosts_limit = csv.field_size_limit(MAX_RECORD_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(hosts_limit)
