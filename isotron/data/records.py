"""A record from one of the user's files, and what can be wrong with one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotron.errors import IsotronError, did_you_mean, first_few

_PROBLEMS_SHOWN = 5


class BadRecordError(Exception):
    """Whoever goes through the records adds the file and the line."""


class Number(str):
    """A number as it was written, so that 1.50 is trained on as 1.50."""


@dataclass(frozen=True)
class Record:
    origin: str
    fields: Mapping[str, Any]

    def get(self, name: str) -> Any:
        return self.fields.get(name)

    def require(self, name: str, wanted_by: str) -> Any:
        if name not in self.fields:
            present = first_few([repr(each) for each in self.fields], 20)
            raise BadRecordError(f"no field {name!r}, which {wanted_by} asks for. The record has: {present}.")
        return self.fields[name]

    def text(self, name: str, wanted_by: str) -> str:
        return as_text(self.require(name, wanted_by), f"the field {name!r}")


def as_text(value: Any, what: str) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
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

    def __init__(self, shown: int = _PROBLEMS_SHOWN) -> None:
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
        siblings = map(str, path.parent.glob(f"*{path.suffix}"))
        raise IsotronError(f"{key}: {path} does not exist.{did_you_mean(str(path), siblings)}")
