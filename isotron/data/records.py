"""Reads records from the user's files. Every complaint names the file and the line."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotron.errors import IsotronError, did_you_mean

_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Record:
    origin: str
    fields: Mapping[str, str]


class _BadRecordError(Exception):
    pass


def require_file(path: Path, key: str) -> None:
    if path.is_dir():
        raise IsotronError(f"{key}: {path} is a folder. Name the files in it.")
    if not path.exists():
        siblings = map(str, path.parent.glob(f"*{path.suffix}"))
        raise IsotronError(f"{key}: {path} does not exist.{did_you_mean(str(path), siblings)}")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines. Only a line feed ends one, so Unicode's other separators stay in the text."""
    try:
        with path.open("rb") as file:
            for number, raw in enumerate(file, start=1):
                try:
                    yield number, raw.decode("utf-8-sig" if number == 1 else "utf-8").rstrip("\r\n")
                except UnicodeDecodeError as error:
                    raise IsotronError(f"{path}:{number} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise IsotronError(f"Cannot read {path}: {error.strerror}.") from error


def read_jsonl(path: Path, field_names: Sequence[str], wanted_by: str) -> Iterator[Record]:
    """The named fields of each line. Bad lines are reported together, after the last line."""
    problems, bad_lines = [], 0
    for number, line in read_lines(path):
        if not line.strip():
            continue
        try:
            values = _parse(line)
            yield Record(f"{path}:{number}", {name: _text(values, name, wanted_by) for name in field_names})
        except _BadRecordError as problem:
            bad_lines += 1
            if bad_lines <= _PROBLEMS_SHOWN:
                problems.append(f"{path}:{number}: {problem}")
    if bad_lines > _PROBLEMS_SHOWN:
        problems.append(f"... and {bad_lines - _PROBLEMS_SHOWN} more bad lines.")
    if problems:
        raise IsotronError("\n".join(problems))


def _parse(line: str) -> dict[str, Any]:
    try:
        # A number is trained on as it was written: 1.50 stays 1.50.
        values = json.loads(line, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise _BadRecordError(
            f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). "
            "Each line must be one JSON object."
        ) from error
    except RecursionError as error:
        raise _BadRecordError("the JSON is nested too deeply.") from error
    if not isinstance(values, dict):
        raise _BadRecordError("each line must be one JSON object, in braces.")
    return values


def _text(values: dict[str, Any], name: str, wanted_by: str) -> str:
    if name not in values:
        raise _BadRecordError(
            f"no field {name!r}, which {wanted_by} asks for. The line has: {', '.join(map(repr, values))}."
        )
    value = values[name]
    if not isinstance(value, str):
        raise _BadRecordError(f"the field {name!r} is {json.dumps(value)[:40]}, but should be text.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise _BadRecordError(f"the field {name!r} has half of a surrogate pair, which is not text.") from error
    return value
