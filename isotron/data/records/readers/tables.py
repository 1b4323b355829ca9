"""Reads CSV and TSV files, finding their header, delimiter and quoting."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Literal, TextIO

from isotron.data.records import notes
from isotron.data.records.limits import MAX_FIELDS, MAX_RECORD_CHARACTERS, TOO_LARGE, too_many
from isotron.data.records.readers.text import NOT_UNICODE, is_undecoded, lines_of
from isotron.data.records.record import BadRecords, Cell, Record, plain_name
from isotron.errors import IsotronError

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_LONGEST_NAME = 200
_EXCEL_DELIMITER = re.compile(r'"?sep=(.)', re.IGNORECASE)
_QUOTING_ADVICE = 'A cell with a quote must be in quotes itself, with "" for each of its own.'
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')

_Quoting = Literal["csv", "plain", "either"]


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    is_quoted: bool = False
    is_spaced: bool = False
    """True if a space follows each delimiter."""

    @cached_property
    def width(self) -> int:
        """The number of columns up to the last one with a name. Spreadsheets write empty ones after it."""
        return max((number for number, name in enumerate(self.names, start=1) if name), default=0)

    @cached_property
    def num_named(self) -> int:
        return sum(map(bool, self.names))


def read_delimited(file: TextIO, path: str, bad: BadRecords, field_names: Collection[str]) -> Iterator[Record]:
    def lines_after(number: int) -> Iterator[str]:
        file.seek(0)
        return (line for _, line in islice(lines_of(file, path), number, None))

    with _long_cells():
        if (header := _find_header(islice(lines_after(0), _LINES_ABOVE_HEADER + 1), field_names)) is None:
            return
        if len(header.names) > MAX_FIELDS:
            raise IsotronError(f"{path}:{header.line}: the header {too_many('columns', MAX_FIELDS)}")
        if twice := [name for name, count in Counter(header.names).items() if name and count > 1]:
            raise IsotronError(f"{path}:{header.line}: two columns are called {twice[0][:_LONGEST_NAME]!r}.")
        quoting = _tsv_quoting(header, lines_after(header.line))
        rows = _rows(lines_after(header.line), header, quoting != "csv", path, bad)
        records = _records(rows, header, path, bad)
        yield from map(_noting_quotes, records) if quoting == "either" else records


def _noting_quotes(record: Record) -> Record:
    """Keep the quotes of cells that could be read either way, and add a note for the user."""
    if any(cell.startswith('"') and cell != '""' for cell in record.fields.values()):
        record.notes.add(notes.QUOTES_KEPT)
    return replace(record, fields={name: Cell("") if cell == '""' else cell for name, cell in record.fields.items()})


def _tsv_quoting(header: _Header, lines: Iterable[str]) -> _Quoting:
    """Detect a TSV's quoting. Quotes are plain text if every line is a whole row and some cell breaks CSV's rules."""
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
    """Yield the number of each row's first line, and its cells."""
    number = size = 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > MAX_RECORD_CHARACTERS:
                raise IsotronError(f"{path}:{number} {TOO_LARGE} {_QUOTING_ADVICE}")
            yield line

    quoting: Any = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
    rows = csv.reader(
        measured(), delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True, quoting=quoting
    )
    while True:
        number = header.line + rows.line_num + 1
        size = 0
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            bad.add(f"{path}:{number}", f"{error}. {_QUOTING_ADVICE}")
            continue
        if len(cells) > MAX_FIELDS:
            bad.add(f"{path}:{number}", f"it {too_many('cells', MAX_FIELDS)}")
        elif "".join(cells).strip():
            yield number, cells


def _records(rows: Iterable[tuple[int, list[str]]], header: _Header, path: str, bad: BadRecords) -> Iterator[Record]:
    names = header.names
    plain_names = list(map(plain_name, names))
    sorted_names = sorted(plain_names)
    held: Record | None = None  # Yielded one row late, so that it can take the note on a skipped last row.
    skipped: set[notes.Note] = set()
    for number, cells in rows:
        origin = f"{path}:{number}"
        stripped = [cell[:_LONGEST_NAME].strip("\ufeff").strip() for cell in cells]
        spelt = list(map(plain_name, stripped))
        if stripped == names:  # Two files were joined here.
            skipped.add(notes.repeated_header(number))
        elif spelt != plain_names and sorted(spelt) == sorted_names:
            bad.add(origin, "it is the header again, in another order. Keep the two tables in two files.")
        elif problem := _problem(cells, header):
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


def _problem(cells: list[str], header: _Header) -> str | None:
    names, delimiter = header.names, header.delimiter
    if any(map(is_undecoded, cells)):
        return NOT_UNICODE
    if len(cells) < header.width or any(cells[len(names) if names[-1] else len(names) - 1 :]):
        advice = f"A cell with a {delimiter!r} or a line break must be in quotes."
        return f"it has {len(cells)} cells, but the header names {header.num_named}. {advice}"
    lines = delimiter.join(cells).split("\n")
    if delimiter == "\t" and len(lines) > 1 and all(line.count("\t") == len(names) - 1 for line in lines):
        return (
            f"a quote joins {len(lines)} lines that each look like a row. Quote the cell itself, and double its quotes."
        )
    return None


def _find_header(top: Iterable[str], field_names: Collection[str]) -> _Header | None:
    """Find the line and the delimiter that give the most of `field_names`.

    If no line has any, choose the first one with several names, so that the error lists columns and not a title.
    """
    wanted = set(map(plain_name, field_names))

    def score(header: _Header) -> tuple[int, bool, int, int]:
        found = len(wanted.intersection(map(plain_name, header.names)))
        return found, bool(wanted) and not found and header.num_named > 1, -header.line, len(header.names)

    return max(_possible_headers(top), key=score, default=None)


def _possible_headers(top: Iterable[str]) -> Iterator[_Header]:
    delimiters = _DELIMITERS
    for number, line in enumerate(top, start=1):
        if number == 1 and (declared := _EXCEL_DELIMITER.match(line)):
            delimiters = "".join(dict.fromkeys(declared[1] + _DELIMITERS))
            continue
        for delimiter in delimiters if line.strip(delimiters + " \n") else "":
            with suppress(csv.Error, ValueError):
                cells = next(csv.reader([line], delimiter=delimiter))[: MAX_FIELDS + 1]
                names = [cell.replace('"', "").removeprefix("\ufeff").strip() for cell in cells]
                is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                yield _Header(number, delimiter, names, '"' in line, is_spaced)


@contextmanager
def _long_cells() -> Iterator[None]:
    previous = csv.field_size_limit(MAX_RECORD_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous)
