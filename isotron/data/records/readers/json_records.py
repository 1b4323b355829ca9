"""Streams records from JSONL files and JSON arrays."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any, TextIO

from isotron.data.records import limits
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.loss_marks import WEIGHT_FIELDS
from isotron.data.records.readers.text import NOT_UNICODE, is_undecoded, lines_of
from isotron.data.records.record import BadRecordError, Record, RepeatedKeys, plain_name, shared_number
from isotron.errors import IsotronError

_TABLE_ROW = re.compile(r"[^{#/][^{]*?[,;\t|]")
_SPACE = re.compile(r"[\s\ufeff]*")


def _as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    has_conflict = len(fields) < len(pairs) and any(fields[key] != value for key, value in pairs)
    return RepeatedKeys(fields) if has_conflict else fields


_DECODER = json.JSONDecoder(
    parse_int=shared_number, parse_float=shared_number, parse_constant=lambda _: None, object_pairs_hook=_as_dict
)


def _with_non_finite_weights(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object in which NaN and Infinity are null, except as weights, where null would silently mean 1."""

    def nulled(value: Any) -> Any:
        return list(map(nulled, value)) if isinstance(value, list) else None if isinstance(value, float) else value

    return _as_dict([(key, value if plain_name(key) in WEIGHT_FIELDS else nulled(value)) for key, value in pairs])


_WEIGHT_DECODER = json.JSONDecoder(
    parse_int=shared_number, parse_float=shared_number, parse_constant=float, object_pairs_hook=_with_non_finite_weights
)


def decode_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadRecordError(f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}).") from error
    except RecursionError as error:
        raise BadRecordError(f"it {limits.TOO_DEEP}") from error


def read_json_records(file: TextIO, path: str, bad: BadRecords, has_annotated_texts: bool = False) -> Iterator[Record]:
    """Read a file's objects. With `has_annotated_texts`, a record may be spaCy's pair of a text and an object."""
    start = file.read(4096).removeprefix("\ufeff").lstrip()
    file.seek(0)
    is_array = start.startswith("[") and not (has_annotated_texts and start.startswith('["'))
    spans_lines = is_array or re.match(r"\{[ \t]*\n", start)
    for origin, text, value in _stream(file, path, bad) if spans_lines else _lines(file, path, bad):
        may_be_too_large = len(text) > limits.MAX_VALUES or text.count("[") + text.count("{") > limits.MAX_NESTING
        if has_annotated_texts and isinstance(value, list) and list(map(type, value)) == [str, dict]:
            value = {"text": value[0], **value[1]}
        if is_undecoded(text):
            bad.add(origin, NOT_UNICODE)
        elif not isinstance(value, dict):
            bad.add(origin, "a record must be one JSON object, in braces.")
        elif isinstance(value, RepeatedKeys):
            bad.add(origin, "it has a field twice, with different values.")
        elif len(value) > limits.MAX_FIELDS:
            bad.add(origin, f"it {limits.too_many('fields', limits.MAX_FIELDS)}")
        elif may_be_too_large and (problem := limits.size_problem(value)):
            bad.add(origin, f"it {problem}")
        else:
            yield Record(origin, _WEIGHT_DECODER.decode(text) if "NaN" in text or "Infinity" in text else value)


def _lines(file: TextIO, path: str, bad: BadRecords) -> Iterator[tuple[str, str, Any]]:
    for number, text in _texts(file, path):
        try:
            yield f"{path}:{number}", text, decode_json(text)
        except BadRecordError as problem:
            if number == 1 and _TABLE_ROW.match(text):
                problem.advice = "If it is a table, end its name in .csv or .tsv, or set model.data.column_names."
            bad.add(f"{path}:{number}", NOT_UNICODE if is_undecoded(text) else problem)


def _texts(file: TextIO, path: str) -> Iterator[tuple[int, str]]:
    """Yield the number of each record's first line, and its text. A record may span several lines."""
    held: list[str] = []
    first = size = 0
    for number, line in lines_of(file, path):
        text = line.removeprefix("\ufeff").rstrip()  # Concatenated files keep their byte order marks.
        if not text:
            continue
        if held and not _continues(held, text.lstrip()[0]):
            yield first, "\n".join(held)
            held = []
        if not held:
            first, size = number, 0
        held.append(text)
        size += len(text)
        if size > limits.MAX_RECORD_CHARACTERS:
            raise IsotronError(f"{path}:{first} {limits.TOO_LARGE}")
    if held:
        yield first, "\n".join(held)


def _continues(lines: list[str], start: str) -> bool:
    """Tell whether a line that begins with the character `start` belongs to the record in `lines`."""
    end = lines[-1][-1]
    if (start == "{" and end not in "[,:") or (end == "}" and start not in ",]}"):
        return False
    if len(lines) > 1:
        return True
    try:  # A first line that is complete, or that has a mistake, must not swallow the next record.
        _DECODER.raw_decode(text := lines[0].lstrip() + "{" * (start == "{"))
    except json.JSONDecodeError as error:
        return error.pos == len(text) or (start != "{" and error.msg.startswith("Unterminated"))
    except RecursionError:
        pass
    return False


def _stream(file: TextIO, path: str, bad: BadRecords) -> Iterator[tuple[str, str, Any]]:
    """Yield the items of an array, or consecutive indented objects. Stop at the first syntax error."""
    window = _Window(file)
    last_line = 0
    in_array = window.take("[")
    try:
        for number in count(1):
            if window.take("]") if in_array else not window.peek():
                break
            if in_array and number > 1 and not window.take(","):
                raise BadRecordError("not valid JSON (a comma or the array's closing bracket is missing).")
            if in_array and window.take("]"):
                break
            line = window.line
            text, value = window.decode()
            origin = f"{path}:{line} (record {number})" if line == last_line else f"{path}:{line}"
            yield origin, text, value
            last_line = line
        if window.peek():
            raise BadRecordError("there is more after the array's end. A record must be one JSON object, in braces.")
    except BadRecordError as problem:
        bad.add(f"{path}:{window.line}", problem)


class _Window:
    """A sliding buffer for `raw_decode`. Streaming parsers refuse NaN, respell numbers and name no lines."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text = ""
        self._position = 0
        self.line = 1

    def peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._position)
            self._move_to(space.end() if space else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._position += is_next
        return is_next

    def decode(self) -> tuple[str, Any]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if may_be_cut and len(self._text) - self._position > limits.MAX_RECORD_CHARACTERS:
                    raise BadRecordError(f"it {limits.TOO_LARGE}") from error
                if not (may_be_cut and self._read_more()):
                    self._move_to(error.pos)
                    raise BadRecordError(f"not valid JSON ({error.msg.removesuffix(' at')}).") from error
            except RecursionError as error:
                raise BadRecordError(f"it {limits.TOO_DEEP}") from error
            else:
                text = self._text[self._position : end]
                self._move_to(end)
                return text, value

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        held = len(self._text) - self._position
        if more := self._file.read(min(max(2**20, held), limits.MAX_RECORD_CHARACTERS + 1 - held)):
            self._text = self._text[self._position :] + more
            self._position = 0
        return bool(more)
