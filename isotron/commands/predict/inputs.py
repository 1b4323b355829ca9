"""Reads the input of `isotron predict` as a stream of records, as often as it is needed."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from isotron.commands.generate import RECORDS_START
from isotron.commands.predict.request import Request
from isotron.data.records.readers.sources import RecordSource, matching_names, open_records, require_local_records
from isotron.data.records.readers.text import NOT_UNICODE, first_bytes, is_undecoded, lines_of, open_text, suffix_of
from isotron.data.records.reading import ReadOptions
from isotron.data.records.record import BadRecords, Record, plain_name
from isotron.data.text.tokenizer import HUB_SCHEME
from isotron.errors import IsotronError, printable

LINE_FIELD = "text"

_KEY = "INPUT"
_TEXT_SUFFIXES = (".txt", ".text", "")


def require_input(name: str) -> list[Path]:
    """Check the input's name, and return its local files. A name on the Hub is checked when it is opened."""
    if name.startswith(HUB_SCHEME):
        return []
    names = matching_names(name, _KEY)
    for each in names:
        require_local_records(each, _KEY)
    return [Path(each).expanduser() for each in names]


class Input:
    def __init__(self, request: Request, field_names: Collection[str]) -> None:
        """Open the files. `field_names`, the columns that the model may read, tell a header from other lines."""
        self._request = request
        self._field_names = field_names
        self._sources = [open_records(name, _KEY) for name in matching_names(request.input, _KEY)]
        self._versions = [source.version() for source in self._sources]
        self.name = self._sources[0].name if len(self._sources) == 1 else printable(request.input)
        if request.text and any(type(source) is not RecordSource for source in self._sources):
            raise IsotronError(f"--text is for text files, and {self.name} is a data set.")

    def content(self) -> list[Any]:
        """Return a value that changes whenever the records do."""
        return [source.content() for source in self._sources]

    def records(self) -> Iterator[Record]:
        """Yield every record. If some rows cannot be read, list them in an error at the end."""
        bad = BadRecords()
        encoding = self._request.encoding
        for source in self._sources:
            if self._has_a_text_on_each_line(source):
                yield from _read_lines(source.paths[0], bad, encoding)
            else:
                yield from source.records(bad, ReadOptions(field_names=list(self._field_names), encoding=encoding))
        self.require_unchanged()
        bad.raise_any()

    def require_unchanged(self) -> None:
        try:
            is_unchanged = [source.version() for source in self._sources] == self._versions
        except OSError:
            is_unchanged = False
        if not is_unchanged:
            raise IsotronError(f"{self.name} changed while it was being read. Run the command again.")

    def _has_a_text_on_each_line(self, source: RecordSource) -> bool:
        """Tell plain text from the JSON and the tables that may also be in a .txt file."""
        if self._request.text:
            return True
        if type(source) is not RecordSource or suffix_of(path := source.paths[0]) not in _TEXT_SUFFIXES:
            return False
        if first_bytes(path).startswith(b"PAR1") or "text_key" in self._request.options:
            return False
        with open_text(path, self._request.encoding) as file:
            start = file.read(4096).removeprefix("\ufeff").lstrip()
        # A comma in a sentence has a space after it, and one in a header seldom has.
        cells = re.split(r"\t|[,;|](?! )", start.partition("\n")[0].replace('"', ""))
        is_header = len(cells) > 1 and not set(map(plain_name, self._field_names)).isdisjoint(map(plain_name, cells))
        return not (is_header or RECORDS_START.match(start))


def _read_lines(path: Path, bad: BadRecords, encoding: str | None) -> Iterator[Record]:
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
