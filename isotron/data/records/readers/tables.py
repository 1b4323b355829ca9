"""Reads the rows of CSV and TSV files."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any, Literal, TextIO

from isotron.data.records import notes
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.limits import MAX_FIELDS, MAX_RECORD_CHARACTERS, TOO_LARGE, too_many
from isotron.data.records.readers.headers import LONGEST_NAME, Header, header_of, unused_name
from isotron.data.records.readers.text import NOT_UNICODE, first_lines, is_undecoded, lines_of
from isotron.data.records.reading import ReadOptions
from isotron.data.records.record import Cell, Record, SettingsError, plain_name
from isotron.errors import IsotronError

_QUOTING_ADVICE = 'A cell with a quote must be in quotes itself, with "" for each of its own.'
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')

_Quoting = Literal["csv", "plain", "either"]


def read_delimited(file: TextIO, path: str, bad: BadRecords, options: ReadOptions) -> Iterator[Record]:
    def lines_after(number: int) -> Iterator[str]:
        file.seek(0)
        return (line for _, line in islice(lines_of(file, path), number, None))

    with _long_cells():
        if (header := header_of(first_lines(file, path), path, bad, options)) is None:
            return
        quoting = _tsv_quoting(header, lines_after(header.line))
        rows = _rows(lines_after(header.line), header, quoting != "csv", path, bad)
        records = (_verbatim_records if options.is_verbatim else _records)(rows, header, path, bad)
        yield from map(_noting_quotes, records) if quoting == "either" else records


def _noting_quotes(record: Record) -> Record:
    """Keep the quotes of cells that could be read either way, and add a note for the user."""
    if any(cell.startswith('"') and cell != '""' for cell in record.fields.values()):
        record.notes.add(notes.QUOTES_KEPT)
    return replace(record, fields={name: Cell("") if cell == '""' else cell for name, cell in record.fields.items()})


def _tsv_quoting(header: Header, lines: Iterable[str]) -> _Quoting:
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
    lines: Iterable[str], header: Header, is_plain: bool, path: str, bad: BadRecords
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
        else:
            yield number, cells


def _verbatim_records(
    rows: Iterable[tuple[int, list[str]]], header: Header, path: str, bad: BadRecords
) -> Iterator[Record]:
    """Make a record of every row, but not of the blank ones that spreadsheets write at the end.

    An empty line is a row only in a table of one column. Unnamed columns after the first get the names of pandas.
    """
    names = [
        name or (unused_name(f"Unnamed: {place}", header.names) if place else "")
        for place, name in enumerate(header.names)
    ]
    blank = dict.fromkeys(names[: header.width], Cell(""))
    first_blank = num_blanks = 0
    for number, cells in rows:
        is_empty_line = len(cells) <= 1 and not "".join(cells).strip()
        if is_empty_line and header.width > 1:
            continue
        if not cells or (len(cells) > 1 and not "".join(cells).strip()):
            first_blank, num_blanks = first_blank if num_blanks else number, num_blanks + 1
            continue
        yield from (Record(f"{path}:{first_blank + each}", blank) for each in range(num_blanks))
        num_blanks = 0
        if problem := _problem(cells, header):
            bad.add(f"{path}:{number}", problem)
        else:
            fields = {name: Cell(cell) for name, cell in zip(names, cells, strict=False) if cell or name in blank}
            yield Record(f"{path}:{number}", fields, set(header.notes))


def _records(rows: Iterable[tuple[int, list[str]]], header: Header, path: str, bad: BadRecords) -> Iterator[Record]:
    names = header.names
    plain_names = list(map(plain_name, names))
    sorted_names = sorted(plain_names)
    held: Record | None = None  # Yielded one row late, so that it can take the note on a skipped last row.
    pending = set(header.first_notes)  # The notes for the next row.
    for number, cells in rows:
        if not "".join(cells).strip():
            continue
        origin = f"{path}:{number}"
        stripped = [cell[:LONGEST_NAME].strip("\ufeff").strip() for cell in cells]
        spelt = list(map(plain_name, stripped))
        if stripped == names:  # Two files were joined here.
            pending.add(notes.repeated_header(number))
        elif spelt != plain_names and sorted(spelt) == sorted_names:
            bad.add(origin, "it is the header again, in another order. Keep the two tables in two files.")
        elif problem := _problem(cells, header):
            bad.add(origin, problem)
        else:
            if held:
                yield held
            fields = {name: Cell(cell) for name, cell in zip(names, cells, strict=False) if name}
            held = Record(origin, fields, {*pending, *header.notes, *[notes.LIKE_THE_HEADER] * (spelt == plain_names)})
            pending = set()
    if held:
        held.notes.update(pending)
        yield held


def _problem(cells: list[str], header: Header) -> str | SettingsError | None:
    names, delimiter = header.names, header.delimiter
    if any(map(is_undecoded, cells)):
        return NOT_UNICODE
    if len(cells) < header.width or any(cells[len(names) if names[-1] else len(names) - 1 :]):
        advice = f"A cell with a {delimiter!r} or a line break must be in quotes."
        return f"it has {len(cells)} cells, but {header.given_by} {header.num_named}. {advice}"
    lines = delimiter.join(cells).split("\n")
    if delimiter == "\t" and len(lines) > 1 and all(line.count("\t") == len(names) - 1 for line in lines):
        return (
            f"a quote joins {len(lines)} lines that each look like a row. Quote the cell itself, and double its quotes."
        )
    return None


@contextmanager
def _long_cells() -> Iterator[None]:
    previous = csv.field_size_limit(MAX_RECORD_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous)
