"""Estimates the work of a template's operators, filters and methods before they run.

Work is counted in steps. A step is one node of the template, one item of a list, or 16 characters of text.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, MappingView, Sized
from string import Formatter
from types import MappingProxyType
from typing import Any

CHARACTERS_PER_STEP = 16
CALL_STEPS = 8

# These take constant time, whatever the size of their subject.
_CONSTANT_TIME = {"length", "default", "d", "first", "last", "get", "keys", "values", "items", "startswith", "endswith"}
# These iterate without looking inside the items. The filters and tests that they call count their own work.
_FORWARDING_ITEMS = {"list", "reverse", "map", "select", "reject", "selectattr", "rejectattr"}
_READING_ITEMS = {"join", "sort", "unique", "min", "max", "groupby", "dict", "fromkeys", "urlencode"}
# These loop in Python, even over the characters of a text.
_ITEM_BY_ITEM = _FORWARDING_ITEMS | _READING_ITEMS | {"batch", "slice", "title", "wordcount"}
_QUADRATIC = {"wordwrap", "urlize", "striptags", "pprint", "sum", "encode", "decode"}
# These may compare each character with the whole of their argument.
_SEARCHING = {"trim", "strip", "lstrip", "rstrip", "rfind", "rindex", "rsplit", "rpartition"}
_PADDING = {"center", "ljust", "rjust", "zfill", "to_bytes"}
_FLAT = (str, int, bytes, range)
_CONTAINERS: tuple[type[Any], ...] = (dict, list, tuple, set, MappingView, MappingProxyType)


class Costs:
    """Measures values during one rendering."""

    def __init__(self) -> None:
        self._measured: dict[int, tuple[float, Any]] = {}  # Holding each value keeps its id from being reused.

    def of_reading(self, value: Any) -> float:
        """Count the steps to print or compare a value. A list that holds one list twice counts it twice."""
        if isinstance(value, _FLAT):
            return of_copying(value)
        if not isinstance(value, _CONTAINERS):
            return self.of_reading(value.__self__) if hasattr(type(value), "__self__") else 0
        if id(value) not in self._measured:
            items: Any = [*value, *value.values()] if isinstance(value, dict | MappingProxyType) else value
            self._measured[id(value)] = (len(items) + sum(map(self.of_reading, items)), value)
        return self._measured[id(value)][0]

    def of_operator(self, symbol: str, left: Any, right: Any) -> float:
        """Count the steps of `*`, `**` or `%`, whose results can be far larger than their operands."""
        if symbol == "%" and isinstance(left, str | bytes):
            return self._of_format(_percent_fields(left), left, right)
        steps = of_copying(left) + of_copying(right)
        if symbol == "**" and isinstance(left, int) and isinstance(right, int):
            return steps + _of_number(left.bit_length() * max(right, 0))
        if symbol == "*" and isinstance(left, Sized) != isinstance(right, Sized):
            sequence, times = (left, right) if isinstance(left, Sized) else (right, left)
            return steps + of_copying(sequence) * _largest([times])
        return steps

    def of_call(self, name: str, subject: Any, arguments: list[Any], is_filter: bool) -> Iterator[float]:
        """Count the steps of a filter, a test or a method that is applied to `subject`.

        The cost of reading the inputs comes first. Spend it before asking for the rest, which reads the inputs.
        """
        given = sum(map(self.of_reading, arguments))
        own = 0 if name in _CONSTANT_TIME or name in _FORWARDING_ITEMS else self.of_reading(subject)
        yield CALL_STEPS + own + given
        if name in _ITEM_BY_ITEM:
            if not is_filter and arguments:  # As in `", ".join(items)`.
                subject, given = arguments[0], own
            yield _length(subject) * (1 + given) + (_largest(arguments) if name in ("batch", "slice") else 0)
        elif name in _QUADRATIC:
            yield (own + given) ** 2
        elif name in _SEARCHING:
            yield own * given / CHARACTERS_PER_STEP
        elif name in ("format", "format_map"):
            yield self._of_format(_percent_fields(subject) if is_filter else _brace_fields(subject), subject, arguments)
        elif name in _GROWTH:
            yield _GROWTH[name](subject, arguments) / CHARACTERS_PER_STEP

    def _of_format(self, fields: list[str], text: Any, values: Any) -> float:
        """Count the steps to format text with the specs in `fields`. A width taken from a value is unbounded."""
        if any("*" in field or "{" in field for field in fields):
            return math.inf
        widths = sum(float(number) for field in fields for number in re.findall(r"\d+", field))
        return of_copying(text) + len(fields) * (1 + self.of_reading(values)) + widths / CHARACTERS_PER_STEP


def measurable(name: str, value: Any, arguments: Iterable[Any] = ()) -> Any:
    """Turn a generator into a list, unless the filter or method `name` does little with each item that it takes."""
    if not isinstance(value, Iterator):
        return value
    is_costly = name in _READING_ITEMS or name == "sum" or any(of_copying(each) > 8 for each in arguments)
    return list(value) if is_costly else value


def of_copying(value: Any) -> float:
    """Count the steps to copy a value, but not the values inside it."""
    if isinstance(value, (str, bytes)):
        return len(value) / CHARACTERS_PER_STEP
    return _of_number(value.bit_length()) if isinstance(value, int) else _length(value)


def _of_number(bits: int) -> float:
    """Count the steps to divide or print a long integer, which takes quadratic time."""
    return (min(bits, 2**64) / 32) ** 2


def _length(value: Any) -> int:
    return len(value) if isinstance(value, Sized) else 0


def _largest(arguments: list[Any]) -> int:
    """Return the largest width among the arguments, counting a text as its length."""
    return max((min(abs(each), 2**64) if isinstance(each, int) else _length(each) for each in arguments), default=0)


def _percent_fields(text: Any) -> list[str]:
    text = str(text).replace("%%", "")
    start = "[%)]" if "%(" in text else "%"  # A field's name may hold brackets of its own.
    return re.findall(start + r"[-#+ 0]*([\d*.]*)", text)


def _brace_fields(text: str) -> list[str]:
    return [spec.lstrip("*") for _, _, spec, _ in Formatter().parse(text) if spec is not None]


def _replaced(text: Any, arguments: list[Any]) -> float:
    text = text if isinstance(text, bytes) else str(text)
    old, new = (each if isinstance(each, bytes) else str(each) for each in arguments[:2])
    return text.count(old) * len(new)


def _json_layout(value: Any, arguments: list[Any]) -> float:
    """Count the characters of indentation and separators."""
    separators = [part for each in arguments if isinstance(each, list | tuple) for part in each]
    width = _largest([each for each in [*arguments, *separators] if each is not True])
    level, characters, depth = [value], 0, 0
    while width and level:
        depth += 1
        groups = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, _CONTAINERS))
        level = [item for group in groups for item in group]
        characters += len(level) * depth * width
    return characters


_GROWTH: dict[str, Callable[[Any, list[Any]], float]] = {
    **dict.fromkeys(_PADDING, lambda _, arguments: _largest(arguments)),
    "indent": lambda text, arguments: (len(str(text).splitlines()) + 1) * (_largest(arguments) + CHARACTERS_PER_STEP),
    "expandtabs": lambda text, arguments: len(text) * _largest(arguments),
    "translate": lambda text, arguments: len(text) * len(str(arguments)),
    "round": lambda _, arguments: _largest(arguments) ** 2,
    "replace": _replaced,
    "tojson": _json_layout,
}
"""Functions that bound the number of characters that each filter or method adds to its subject."""
