"""Reads records from the user's files. Every complaint names the file and the line."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from isotron.data.records import BadRecords, Number, Record
from isotron.errors import IsotronError

_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number)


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


def read_records(path: Path, bad: BadRecords) -> Iterator[Record]:
    """From JSONL or one JSON array."""
    lines = ((number, line) for number, line in read_lines(path) if line.strip())
    for number, line in lines:
        is_array = line.lstrip().startswith("[")
        try:
            values = _DECODER.decode("\n".join(text for _, text in chain([(0, line)], lines)) if is_array else line)
        except json.JSONDecodeError as error:
            bad.add(f"{path}:{number}", f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}).")
            continue
        for index, value in enumerate(values if is_array else [values]):
            origin = f"{path} record {index + 1}" if is_array else f"{path}:{number}"
            if isinstance(value, dict):
                yield Record(origin, value)
            else:
                bad.add(origin, "a record must be one JSON object, in braces.")
