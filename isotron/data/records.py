"""A record from one of the user's files, and what can be wrong with one."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

from isotron.errors import IsotronError, did_you_mean, first_few

PROBLEMS_SHOWN = 5
_TRUTH = {"true": "1", "false": "0"}


class BadRecordError(Exception):
    """Whoever goes through the records adds the file and the line."""


class Number(str):
    """A number as it was written, so that 1.50 is trained on as 1.50."""


class Cell(str):
    """Text from a table, which has no other way to hold a list."""


@dataclass(frozen=True)
class Record:
    origin: str
    fields: Mapping[str, Any]

    def get(self, name: str) -> Any:
        key = self._key(name)
        return None if key is None else self.fields[key]

    def require(self, name: str, wanted_by: str) -> Any:
        if (key := self._key(name)) is None:
            present = first_few([repr(each)[:60] for each in self.fields], 20)
            raise BadRecordError(f"no field {name!r}, which {wanted_by} asks for. The record has: {present}.")
        return self.fields[key]

    def text(self, name: str, wanted_by: str) -> str:
        return as_text(self.require(name, wanted_by), f"the field {name!r}")

    def _key(self, name: str) -> str | None:
        if name in self.fields:
            return name
        keys = [key for key in self.fields if plain_name(key) == plain_name(name)]
        if len(keys) > 1:
            raise BadRecordError(f"both {keys[0]!r} and {keys[1]!r} could be the field {name!r}.")
        return keys[0] if keys else None


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Letter case, and the kind of gap between words, do not tell two fields apart."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def as_numbers(value: Any, what: str) -> float | list[float]:
    """True and false are 1 and 0. A table's cell may hold a list, written as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = [item for item in value.strip()[1:-1].split(",") if item.strip()]
    items = [str(item).strip().lower() for item in (value if isinstance(value, list) else [value])]
    try:
        numbers = [float(_TRUTH.get(item, item)) for item in items]
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise BadRecordError(
            f"{what} is {json.dumps(value, default=str)[:40]}, but should be a number or a list of them."
        )
    return numbers if isinstance(value, list) else numbers[0]


def as_text(value: Any, what: str) -> str:
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool) and value == value:  # Not NaN.
        return str(value)
    if not isinstance(value, str):
        raise BadRecordError(f"{what} is {json.dumps(value, default=str)[:40]}, but should be text.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRecordError(f"{what} has half of a surrogate pair, which is not text.") from error
    return str(value)


class BadRecords:
    """Gathers the problems of a file's records, so that they are reported together."""

    def __init__(self, shown: int = PROBLEMS_SHOWN) -> None:
        self._shown, self._count = shown, 0
        self._messages: list[str] = []

    def add(self, origin: str, problem: object) -> None:
        self._count += 1
        if self._count <= self._shown:
            self._messages.append(f"{origin}: {problem}")

    def raise_any(self) -> None:
        if self._count:
            hidden = self._count - len(self._messages)
            rest = [f"... and {hidden:,} more bad records."] if hidden else []
            raise IsotronError("\n".join([*self._messages, *rest]))


def require_file(path: Path, key: str) -> None:
    if path.is_dir():
        raise IsotronError(f"{key}: {path} is a folder. Name the files in it.")
    if not path.exists():
        siblings = [str(each) for each in path.parent.glob("*") if each.suffix == path.suffix]
        raise IsotronError(f"{key}: {path} does not exist.{did_you_mean(str(path), siblings)}")
    if not path.is_file() or not os.access(path, os.R_OK):
        raise IsotronError(f"{key}: {path} cannot be read, or is not a regular file.")
