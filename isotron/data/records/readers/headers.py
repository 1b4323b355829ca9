"""Finds a table's header and its delimiter, or names the columns of a table that has no header."""

import csv
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from isotron.data.records.bad_records import BadRecords
from isotron.data.records.columns import Column
from isotron.data.records.limits import MAX_FIELDS, too_many
from isotron.data.records.notes import Note
from isotron.data.records.readers.first_rows import (
    certain_names,
    likely_names,
    may_start_with_names,
    starts_with_data,
    starts_with_names,
)
from isotron.data.records.reading import COLUMN_MAP, ReadOptions
from isotron.data.records.record import plain_name
from isotron.errors import IsotronError, first_few

LONGEST_NAME = 200
COLUMN_NAMES = "model.data.column_names"

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_MAX_COLUMNS_SUGGESTED = 50
_EXCEL_DELIMITER = re.compile(r'"?sep=(.)', re.IGNORECASE)
_HEADER_AS_DATA = Note(
    "from a first row that looks like a header, but is used as data",
    advice=f"If it is a header, leave out {COLUMN_NAMES}, and choose among its names with {COLUMN_MAP}.",
)


@dataclass(frozen=True)
class Header:
    line: int
    """The number of the last line before the rows."""
    delimiter: str
    names: list[str]
    is_quoted: bool = False
    is_spaced: bool = False
    """True if a space follows each delimiter."""
    given_by: str = "the header names"
    """The words that come before the number of columns in an error."""
    notes: frozenset[Note] = frozenset()
    """The notes that every row gets."""
    first_notes: frozenset[Note] = frozenset()
    """The notes that only the first row gets."""

    @cached_property
    def width(self) -> int:
        """The number of columns up to the last one with a name. Spreadsheets write empty ones after it."""
        return max((number for number, name in enumerate(self.names, start=1) if name), default=0)

    @cached_property
    def num_named(self) -> int:
        return sum(map(bool, self.names))


def header_of(top: Sequence[str], path: str, bad: BadRecords, options: ReadOptions) -> Header | None:
    """Name the columns of the table that starts with the lines `top`. An empty table has no header."""
    if options.column_names:
        return _as_given(top, path, options.column_names)
    if (header := find_header(top, options.field_names)) is None:
        return None
    if len(header.names) > MAX_FIELDS:
        raise IsotronError(f"{path}:{header.line}: the header {too_many('columns', MAX_FIELDS)}")
    wanted = set(map(plain_name, options.field_names))
    found = wanted.intersection(map(plain_name, header.names))
    if options.needs and (not found or (len(found) == 1 and _is_a_class(found.pop(), header, top, path))):
        header = _in_doubt(header, top, path, bad, options)
    if twice := [name for name, count in Counter(header.names).items() if name and count > 1]:
        raise IsotronError(f"{path}:{header.line}: two columns are called {twice[0][:LONGEST_NAME]!r}.")
    above = _split(top[: max(header.line - 1, 0)], header.delimiter)
    if header.num_named > 1 and any(sum(map(bool, cells)) == header.num_named for cells in above):
        advice = f"If the file has no header, name its columns in {COLUMN_NAMES}."
        note = Note(f"after the header on line {header.line}, above which rows are skipped", advice=advice)
        return replace(header, first_notes=frozenset([note]))
    return header


def _as_given(top: Sequence[str], path: str, names: Sequence[str]) -> Header:
    """Use the user's names. Skip a first line that has them, and warn if it seems to have other names."""
    header, rows = _by_place(top, path, names)
    if not rows:
        return header
    same = [plain_name(cell) == plain_name(name) for cell, name in zip(rows[0], names, strict=True)]
    if all(same) and _split(top[header.line :][:1], header.delimiter)[0][: len(names)] == rows[0]:
        return replace(header, line=header.line + 1)
    is_doubtful = any(same) or (len(names) <= _MAX_COLUMNS_SUGGESTED and may_start_with_names(rows))
    return replace(header, first_notes=frozenset([_HEADER_AS_DATA] * is_doubtful))


def unused_name(name: str, taken: Collection[str]) -> str:
    """Add underscores to a column's name until it is not taken."""
    while name in taken:
        name += "_"
    return name


def _is_a_class(name: str, header: Header, top: Sequence[str], path: str) -> bool:
    """Tell whether a field's name in `header`, such as pos or question, is only a label that other texts have too."""
    rows = list(dict.fromkeys(map(tuple, _by_place(top, path, None)[1])))  # A repeated header counts once.
    if not rows or not len(rows[0]) == len(header.names) <= _MAX_COLUMNS_SUGGESTED:
        return False
    columns = [Column.of("", cells) for cells in zip(*rows, strict=True)]
    own = columns[list(map(plain_name, header.names)).index(name)]
    is_repeated = own.is_label and list(map(plain_name, own.values)).count(name) > 1
    return is_repeated and any(each.is_text for each in columns)


def _in_doubt(header: Header, top: Sequence[str], path: str, bad: BadRecords, options: ReadOptions) -> Header:
    """Decide what a first row is that has none of the recipe's fields. It is never dropped silently."""
    placed, rows = _by_place(top, path, None)
    if not rows or len(rows[0]) > _MAX_COLUMNS_SUGGESTED or starts_with_names(rows):
        return header
    if options.guesses_columns and (names := certain_names(rows)):
        advice = f"To choose the columns yourself, name them in {COLUMN_NAMES}."
        note = Note(f"from a table without a header, whose columns are read as {', '.join(names)}", advice=advice)
        return replace(placed, names=names, given_by="the other rows have", notes=frozenset([note]))
    example = shlex.quote(f"{COLUMN_NAMES}=[{','.join(likely_names(rows, options.needs))}]")
    if not starts_with_data(rows):
        bad.advise_on_missing_fields(lambda _: f"If the file has no header, name its columns in order: {example}")
        return header
    keys = " and ".join(dict.fromkeys(need.key or COLUMN_MAP for need in options.needs))
    raise IsotronError(
        f"{path}:{header.line}: the first row has no field that this recipe reads, so the file may have no header. "
        f"It has: {first_few([repr(cell[:60]) for cell in rows[0]], 20)}.\n"
        f"Name the columns in order, as in: {example}\n"
        f"If that row is a header, choose among its names with {keys}."
    )


def _by_place(top: Sequence[str], path: str, names: Sequence[str] | None) -> tuple[Header, list[list[str]]]:
    """Find the delimiter that gives the most rows a cell for each of `names`, or else one number of cells.

    Return a header that takes up no line, and those rows.
    """
    declared = _EXCEL_DELIMITER.match(top[0]) if top else None
    lines = [line.removeprefix("\ufeff") for line in top[bool(declared) :]]
    usual_first = _DELIMITERS if ".csv" in path.lower()[-7:] else "\t" + _DELIMITERS
    rows_by_delimiter = {}
    for delimiter in declared[1] if declared else dict.fromkeys(usual_first):
        rows = [cells for cells in _split(lines, delimiter) if "".join(cells).strip()]
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        width = len(names) if names else max(widths, key=widths.__getitem__, default=1)
        rows_by_delimiter[delimiter] = [cells for cells in rows if len(cells) == width or _ends_at(cells, width)]
    delimiter, rows = max(rows_by_delimiter.items(), key=lambda item: (_has_cells(item[1]), len(item[1])))
    if names and not rows:  # The error for the rows will then count their cells rightly.
        delimiter = _by_place(top, path, None)[0].delimiter
    is_quoted = delimiter == "\t" and all(line.startswith('"') for line in lines if line.strip())
    is_spaced = _has_cells(rows) and all(cell.startswith(" ") for cells in rows for cell in cells[1:] if cell)
    header = Header(int(bool(declared)), delimiter, list(names or ()), is_quoted, is_spaced, f"{COLUMN_NAMES} names")
    return header, [cells[: min(map(len, rows))] for cells in rows]


def _ends_at(cells: Sequence[str], width: int) -> bool:
    return len(cells) > width and not any(cells[width:])


def _has_cells(rows: Sequence[Sequence[str]]) -> bool:
    return any(len(cells) > 1 and any(cells[1:]) for cells in rows)


def _split(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    """Split lines into rows. If their quotes break CSV's rules, they are plain text."""
    with suppress(csv.Error, ValueError):
        return list(csv.reader(lines, delimiter=delimiter, strict=delimiter == "\t"))
    return [line.removesuffix("\n").split(delimiter) for line in lines]


def find_header(top: Sequence[str], field_names: Collection[str]) -> Header | None:
    """Find the line and the delimiter that give the most of `field_names`.

    If no line has any, choose the first one with several names, so that the error lists columns and not a title.
    """
    wanted = set(map(plain_name, field_names))

    def score(header: Header) -> tuple[int, bool, int, int]:
        found = len(wanted.intersection(map(plain_name, header.names)))
        return found, bool(wanted) and not found and header.num_named > 1, -header.line, len(header.names)

    return max(_possible_headers(top[: _LINES_ABOVE_HEADER + 1]), key=score, default=None)


def _possible_headers(top: Sequence[str]) -> Iterator[Header]:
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
                yield Header(number, delimiter, names, '"' in line, is_spaced)
