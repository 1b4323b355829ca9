"""A record from one of the user's files, the readers of its values, and its errors."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from isotron.data.records.limits import MAX_ITEMS, size_problem, too_many
from isotron.data.records.literals import LimitError, ShortenedError, parse_literal
from isotron.data.records.notes import Note
from isotron.errors import IsotronError, did_you_mean, first_few, printable

_TRUTH = {"true": "1", "false": "0"}
_LIST_START = re.compile(r"""\s*(\[|\(\s*['")]|\([^,()]*,|\{\s*[^\s}]|array\(|set\()""")
_TEXTS_START = re.compile(r"""\s*((array\()?\[\s*(['"{\]]|np\.str_)|\(\s*['"].*['"]\s*,)""")
_THREE_BRACKETS = re.compile(r"(\s*+[\[{]){3}")
"""Matches three opening brackets, which never start a list of texts or of passages."""
_LIST_OF_STRINGS = re.compile(r"""\s*\[\s*['"].*['"]\s*\]\s*""", re.DOTALL)


class BadRecordError(Exception):
    """A problem with one record. The code that iterates over the records adds the file and the line."""

    advice = ""
    """A remedy for the whole file. It is shown once, after the list of bad records."""


class EmptyTextError(BadRecordError):
    advice = "Fill in or delete the rows that have no text."


class SettingsError(BadRecordError):
    """A problem that one setting solves for a whole file, so that its records are reported as one."""


class MissingFieldError(BadRecordError):
    """A record lacks a field. Usually all records of its file do, so they are reported as one."""

    def __init__(self, record: "Record", name: str, problem: str) -> None:
        present = first_few([repr(each)[:60] for each in record.fields], 20)
        super().__init__(f"{problem} The record has: {present}.")
        self.record = record
        self.name = name


@contextmanager
def errors_at(origin: str) -> Iterator[None]:
    """Turn a `BadRecordError` into an `IsotronError` that names `origin`."""
    try:
        yield
    except BadRecordError as problem:
        raise IsotronError(f"{origin}: {problem}") from problem


def require_few(count: int, things: str, limit: int = MAX_ITEMS, what: str = "it") -> None:
    if count > limit:
        raise BadRecordError(f"{what} {too_many(things, limit)}")


def within_limits(value: Any, what: str = "it") -> Any:
    """Return a parsed value, or raise an error if it is too deep or too large to traverse safely."""
    if problem := size_problem(value):
        raise BadRecordError(f"{what} {problem}")
    return value


class Number(str):
    """A number that keeps its spelling, so that 1.50 is trained on as 1.50."""

    __slots__ = ()


shared_number = lru_cache(maxsize=2**15)(Number)
"""Interns numbers, so that a long list of repeated ones costs little more than its pointers."""


class RepeatedKeys(dict[str, Any]):
    """A JSON object that has a key twice with different values. Plain parsing would silently keep the last."""


class Cell(str):
    """The text of a table cell, which may spell a list."""

    __slots__ = ()


class ClassNumber(int):
    """A value of a column that the datasets library declares as a `ClassLabel`."""

    names: tuple[str, ...]
    """The name of each class, by its number."""


@dataclass(frozen=True)
class Record:
    """One row of a data file. Fields are looked up by normalized name, and reads are tracked."""

    origin: str
    fields: Mapping[str, Any]
    notes: set[Note] = field(default_factory=set)
    used: set[str] = field(default_factory=set)
    """The keys that `get`, `require` or `text` has read. The other methods do not mark a key as used."""
    column_map: Mapping[str, str] = field(default_factory=dict)
    """The file's own name for each field that the user has mapped. Only `require` finds a column by that name."""

    def get(self, name: str) -> Any:
        return None if self._key(name) is None else self.require(name, "")

    def require(self, name: str, wanted_by: str) -> Any:
        if (key := self._key(name)) is None and (key := self._own_key(name)) is None:
            raise MissingFieldError(self, name, f"no field {name!r}, which {wanted_by} asks for.")
        self.used.add(key)
        return self.fields[key]

    def text(self, name: str, wanted_by: str) -> str:
        return as_text(self.require(name, wanted_by), f"the field {name!r}")

    def peek(self, name: str) -> Any:
        key = self._key(name)
        return None if key is None else self.fields[key]

    def is_present(self, name: str) -> bool:
        """Tell whether the record has that field, even if it is null."""
        return self._key(name) is not None

    def has(self, name: str) -> bool:
        """Tell whether that field is present and not empty."""
        value = self.peek(name)
        if isinstance(value, str):
            return value not in ("", "[]")
        return value is not None and not (isinstance(value, list | tuple | Mapping) and not value)

    def first_of(self, *names: str) -> str | None:
        """Return the first of those fields that is present and not null. Those that the user has mapped come first."""
        if self.column_map:
            names = tuple(sorted(names, key=lambda name: plain_name(name) not in self.column_map))
        return next((name for name in names if self.peek(name) is not None), None)

    def unused_among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if (key := self._key(name)) is not None and key not in self.used]

    def without(self, names: Iterable[str]) -> "Record":
        unwanted = set(map(plain_name, names))
        kept = {key: value for key, value in self.fields.items() if plain_name(key) not in unwanted}
        return Record(self.origin, kept, self.notes, column_map=self.column_map)

    def column_for(self, name: str) -> str | None:
        """Return the key that holds a field, or None if no key does or several might."""
        with suppress(BadRecordError):
            return self._key(name)
        return None

    def _key(self, name: str) -> str | None:
        if not self.column_map:
            return self._own_key(name)
        if (column := self.column_map.get(plain_name(name))) and (key := self._own_key(column)):
            return key
        return None if plain_name(name) in map(plain_name, self.column_map.values()) else self._own_key(name)

    def _own_key(self, name: str) -> str | None:
        if name in self.fields:
            return name
        keys = self._keys_by_plain_name.get(plain_name(name), ())
        if len(keys) > 1:
            raise BadRecordError(f"both {keys[0]!r} and {keys[1]!r} could be the field {name!r}.")
        return keys[0] if keys else None

    @cached_property
    def _keys_by_plain_name(self) -> dict[str, list[str]]:
        keys: dict[str, list[str]] = {}
        for key in self.fields:
            keys.setdefault(plain_name(key), []).append(key)
        return keys


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Normalize a field name's letter case and word separators."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def as_list(value: Any, what: str) -> Any:
    """Read text that spells a list as JSON, Python or NumPy print it. Any other value is returned as it is."""
    if not isinstance(value, str) or not _LIST_START.match(value):
        return list(value) if isinstance(value, tuple) else value
    if value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            items = json.loads(value, parse_int=shared_number, parse_float=shared_number, parse_constant=lambda _: None)
            return within_limits(items, what)
    try:
        items = parse_literal(value, shared_number)
    except LimitError as error:
        if value.rstrip().endswith(("]", ")", "}")):
            raise BadRecordError(f"{what} {error}") from error
        return value
    except ShortenedError as error:
        raise BadRecordError(
            f"{what} is a list that NumPy shortened with '...', so the file lacks some of its items. "
            "Write the data as JSONL or Parquet."
        ) from error
    except ValueError as error:
        if _LIST_OF_STRINGS.fullmatch(value):
            raise BadRecordError(f"{what} looks like a list, but cannot be read as one: {error}.") from error
        return value
    return items if isinstance(items, list) else value


def as_texts(value: Any, what: str) -> list[Any]:
    """Return the items of a field that holds one text or a list of them. A cell such as `[1]` is one text."""
    if isinstance(value, Cell) and _TEXTS_START.match(value) and not _THREE_BRACKETS.match(value):
        value = as_list(value, what)
    items = list(value) if isinstance(value, list | tuple) else [value]
    require_few(len(items), "items", what=what)
    return items


def as_numbers(value: Any, what: str) -> float | list[float]:
    """Read a number or a list of numbers, which may be written as text. True and false are 1 and 0."""
    value = as_list(value, what)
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
    """Read a value as text. A class of a `ClassLabel` is its name."""
    if isinstance(value, ClassNumber) and value >= 0:
        if value >= len(value.names):
            raise BadRecordError(f"{what} is {value}, but its ClassLabel has only {len(value.names)} names.")
        return value.names[value]
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | Decimal) and value == value:  # Not NaN.
        return str(value)
    if not isinstance(value, str):
        raise BadRecordError(f"{what} is {json.dumps(value, default=str)[:40]}, but should be text.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRecordError(f"{what} has half of a surrogate pair, which is not text.") from error
    return str(value)


def as_json(value: Any, what: str) -> Any:
    """Convert a value to plain JSON data for a chat template. A `Number` becomes a real number again."""
    if isinstance(value, Number):
        try:
            return json.loads(value)
        except ValueError as error:
            raise BadRecordError(f"{what} has a number with too many digits.") from error
    if isinstance(value, Mapping):
        return {as_text(key, what): as_json(item, what) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, what) for item in value]
    return value if value is None or isinstance(value, int | float) else as_text(value, f"a value in {what}")


def given_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a turn's or a part's values by normalized key, without the nulls that tables add for missing keys."""
    if isinstance(values, RepeatedKeys):
        raise BadRecordError("a turn or a part has a key twice, with different values.")
    return {plain_name(key): value for key, value in values.items() if value is not None}


def require_file(path: Path, key: str) -> None:
    name = printable(path)
    if path.is_dir():
        raise IsotronError(f"{key}: {name} is a folder. Name the files in it.")
    if not path.exists():
        siblings = [printable(each) for each in path.parent.glob("*") if each.suffix == path.suffix]
        raise IsotronError(f"{key}: {name} does not exist.{did_you_mean(name, siblings)}")
    if not path.is_file() or not os.access(path, os.R_OK):
        raise IsotronError(f"{key}: {name} cannot be read, or is not a regular file.")
