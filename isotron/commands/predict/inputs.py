"""Reads the input of `isotron predict` as a stream of records, as often as it is needed."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from isotron.commands.generate import RECORDS_START
from isotron.commands.predict.journal import UNFINISHED
from isotron.commands.predict.request import Request, in_own_words
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.readers import conll, read_records
from isotron.data.records.readers.sources import RecordSource, matching_names, open_records, require_local_records
from isotron.data.records.readers.text import (
    NOT_UNICODE,
    first_bytes,
    first_lines,
    is_undecoded,
    lines_of,
    open_text,
    suffix_of,
)
from isotron.data.records.reading import ReadOptions
from isotron.data.records.record import Record, plain_name
from isotron.data.text.tokenizer import HUB_SCHEME
from isotron.errors import IsotronError, printable

LINE_FIELD = "text"

_KEY = "INPUT"
_TEXT_SUFFIXES = (".txt", ".text", "")
_DELIMITER = re.compile(r"\t|[,;|](?! )")
"""Splits a header. A comma in a sentence has a space after it, and one in a header seldom has."""

Reader = Callable[[BadRecords], Iterator[Record]]


def require_input(name: str) -> list[Path]:
    """Check the input's name, and return its local files. A name on the Hub is checked when it is opened."""
    if name.startswith(HUB_SCHEME):
        return []
    names = _matching_files(name)
    for each in names:
        require_local_records(each, _KEY)
    return [Path(each).expanduser() for each in names]


def _matching_files(pattern: str) -> list[str]:
    """Expand a glob, which may also match the folder that this command keeps beside its output."""
    return [name for name in matching_names(pattern, _KEY) if not name.endswith(UNFINISHED)] or [pattern]


class Input:
    def __init__(
        self, request: Request, wanted: ReadOptions, names_without_header: Callable[[RecordSource], list[str] | None]
    ) -> None:
        """Open the files. `wanted` has the columns that the model may read, which tell a header from other lines."""
        self._request = request
        self._options = replace(wanted, encoding=request.encoding, column_names=request.column_names, is_verbatim=True)
        self._names_without_header = names_without_header
        self._sources = [open_records(name, _KEY) for name in _matching_files(request.input)]
        self._versions = [source.version() for source in self._sources]
        self.name = self._sources[0].name if len(self._sources) == 1 else printable(request.input)
        self._readers = list(map(self._reader, self._sources))

    def content(self) -> list[Any]:
        """Return a value that changes whenever the records do."""
        return [source.content() for source in self._sources]

    def records(self) -> Iterator[Record]:
        """Yield every record. If some rows cannot be read, list them in an error at the end."""
        bad = BadRecords()
        try:
            for read in self._readers:
                yield from read(bad)
            self.require_unchanged()
            bad.raise_any()
        except IsotronError as error:
            raise IsotronError(in_own_words(str(error))) from error

    def require_unchanged(self) -> None:
        try:
            is_unchanged = [source.version() for source in self._sources] == self._versions
        except OSError:
            is_unchanged = False
        if not is_unchanged:
            raise IsotronError(f"{self.name} changed while it was being read. Run the command again.")

    def _reader(self, source: RecordSource) -> Reader:
        options = self._options
        if type(source) is not RecordSource or first_bytes(source.paths[0]).startswith(b"PAR1"):
            if self._request.text or options.column_names:
                raise IsotronError(f"{source.name} names its own columns. Leave out --text and --column-names.")
            return partial(source.records, options=replace(options, needs=()))
        (path,) = source.paths
        if self._request.text:
            return partial(_read_lines, path, options.encoding)
        if not options.column_names and (names := self._names_without_header(source)):
            logging.getLogger("isotron").info(f"{source.name} has no header. Its columns are {', '.join(names)}.")
            options = replace(options, column_names=names)
        if not options.column_names and "text_key" not in self._request.options:
            with open_text(path, options.encoding) as file:
                top = [line.removeprefix("\ufeff").rstrip("\n") for line in first_lines(file, source.name)]
            if options.need("words") and _has_a_word_on_each_line(path, top):
                return partial(_read_words, path, options.encoding)
            if suffix_of(path) in _TEXT_SUFFIXES and _is_plain_text(top, options):
                return partial(_read_lines, path, options.encoding)
        return partial(read_records, path, options=options)


def _is_plain_text(top: Sequence[str], options: ReadOptions) -> bool:
    """Tell texts from the JSON, the tables and the tagged words that may also be in a .txt file."""
    lines = list(filter(str.strip, top))
    if not lines:
        return True
    cells = set(map(plain_name, _DELIMITER.split(lines[0].replace('"', ""))))
    is_header = not cells.isdisjoint(map(plain_name, options.field_names if len(cells) > 1 else [LINE_FIELD]))
    is_tabbed = len(lines) > 1 and all("\t" in line.strip() for line in lines)
    layout = conll.Layout.of(top) if options.need("words") else None
    is_conll = layout is not None and (layout.has_tabs or bool(layout.entity_columns()))
    return not (is_header or is_tabbed or is_conll or RECORDS_START.match("\n".join(lines)))


def _has_a_word_on_each_line(path: Path, top: Sequence[str]) -> bool:
    """Recognize CoNLL's layout without a column of tags."""
    has_sentences = suffix_of(path) in _TEXT_SUFFIXES and "\n\n" in "\n".join(top).strip()
    return (has_sentences or suffix_of(path).startswith(".conll")) and all(len(line.split()) <= 1 for line in top)


def _read_lines(path: Path, encoding: str | None, bad: BadRecords) -> Iterator[Record]:
    """Make a record of each line, so that the output's rows match the lines. Blank lines at the end are left out."""
    name = printable(path)
    last = 0
    with open_text(path, encoding) as file:
        for number, line in lines_of(file, name):
            if not (text := line.removeprefix("\ufeff").removesuffix("\n")).strip():
                continue
            yield from (Record(f"{name}:{blank}", {LINE_FIELD: ""}) for blank in range(last + 1, number))
            last = number
            if is_undecoded(text):
                bad.add(f"{name}:{number}", NOT_UNICODE)
            else:
                yield Record(f"{name}:{number}", {LINE_FIELD: text})


def _read_words(path: Path, encoding: str | None, bad: BadRecords) -> Iterator[Record]:
    """Make a record of the words between each two blank lines."""
    for is_sentence, lines in groupby(_read_lines(path, encoding, bad), lambda line: line.has(LINE_FIELD)):
        if is_sentence:
            sentence = list(lines)
            yield Record(sentence[0].origin, {"tokens": [line.get(LINE_FIELD).strip() for line in sentence]})
