"""Writes records as JSONL or CSV, with their values as the input had them."""

import base64
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from isotron.atomic import written_aside
from isotron.data.records.record import Number
from isotron.errors import IsotronError, printable_json

Row = Mapping[str, Any]

_SIGN = r"[-=+@\uff0b\uff0d\uff1d\uff20]"
_NEGATIVE_NUMBER = r" *+-([0-9]++([.,][0-9]++)*+\.?|\.[0-9]++)([eE][-+]?[0-9]++)?%? *+"
_LIST_ITEM = r" *+[-+] [^\W\d][\w ,.:'?]*+"
_FORMULA = re.compile(rf"(?!{_NEGATIVE_NUMBER}\Z)([\t\r]|[\s\0\ufeff]*+{_SIGN})")
"""Matches a cell that may be run as a formula. Some spreadsheets trim a cell first, or accept the full-width signs."""
_INNER_FORMULA = re.compile(
    rf"""(?<=[;\t\r\n])
    (?!(?-x:{_NEGATIVE_NUMBER}|{_LIST_ITEM})([;\t\r\n]|\Z))
    (?=([^\S\t\r\n]|["\0\ufeff])*+{_SIGN})""",
    re.VERBOSE,
)
"""Matches before a formula inside a cell. A spreadsheet that splits only at semicolons or tabs overlooks the quotes
around the cell, and so starts a new one at each of those and at each line break."""
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
"""Spreadsheets may also split at semicolons and tabs, which the csv module leaves unquoted."""
_quoted = json.JSONEncoder(ensure_ascii=False).encode


def is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def require_output(path: Path, inputs: Sequence[Path], overwrite: bool) -> None:
    """Refuse a path that has the wrong suffix, or at which writing would destroy something."""
    if path.suffix.lower() not in (".jsonl", ".csv"):
        raise IsotronError(f"OUTPUT is {path}, but should end in .jsonl or .csv, which chooses its format.")
    if not os.path.lexists(path):
        return
    if path.exists() and any(map(path.samefile, inputs)):
        raise IsotronError(f"OUTPUT is {path}, which is the input too. Name a new file.")
    if not path.is_file():
        raise IsotronError(f"OUTPUT is {path}, which exists and is not a regular file. Name a new file.")
    if not overwrite:
        raise IsotronError(f"{path} exists, so it is left alone. Name a new file, or add --overwrite.")


def write_rows(path: Path, rows: Iterable[Row], columns: Sequence[str]) -> None:
    """Write the file, which appears only once it is whole. `columns` are the names of all fields, for a CSV."""
    # Excel needs the byte order mark to read UTF-8. Half of a surrogate pair is written as JSON escapes it.
    encoding = "utf-8-sig" if is_csv(path) else "utf-8"
    with (
        written_aside(path) as draft,
        draft.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        if is_csv(path):
            file.write(_csv_line(columns))
            file.writelines(_csv_line(map(row.get, columns)) for row in rows)
        else:
            file.writelines(printable_json(_json_text(row)) + "\n" for row in rows)


def _json_text(value: Any) -> str:
    """Write a value as JSON. A number keeps the spelling that it was read with, and NaN becomes null."""
    if _is_missing(value):
        return "null"
    if isinstance(value, Number | Decimal | float):
        return str(value)
    if isinstance(value, str | int):
        return _quoted(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_quoted(str(key))}: {_json_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_json_text, value)) + "]"
    return _quoted(_text(value))


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def _text(value: Any) -> str:
    """Write a text, or one of the values of Parquet that JSON has no type for, such as a date or bytes."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _csv_line(values: Iterable[Any]) -> str:
    return ",".join(map(_cell, values)) + "\r\n"


def _cell(value: Any) -> str:
    """Write a cell. An apostrophe goes before text that a spreadsheet would run as a formula."""
    if _is_missing(value):
        return ""
    text = _json_text(value) if isinstance(value, Mapping | list | tuple | int) else _text(value)
    text = ("'" if _FORMULA.match(text) else "") + _INNER_FORMULA.sub("'", text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
