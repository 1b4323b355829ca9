"""Parses lists and dicts as Python and NumPy print them, which is how pandas and datasets write them into tables.

`ast.literal_eval` cannot do it: NumPy prints no commas, so it would join `['a' 'b']` into one string.
"""

import ast
import re
from collections.abc import Callable, Iterator
from typing import Any

from isotron.data.records.limits import MAX_NESTING, MAX_VALUES, TOO_DEEP, too_many

_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<dtype>(?:dtype|shape)=(?:'[^']*'|\([^)]*\)|[\w.]+))
        | u?(?P<string>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")
        | (?P<number>[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]+)?+)(?![\w.+-])
        | (?P<call>(?:np\.\w+|numpy\.\w+|array|list|set)\()
        | (?P<constant>(?i:(?:np\.)?(?:true|false|nan)_?|none|null|<NA>))(?!\w)
        | (?P<symbol>\.\.\.|\S)
    )""",
    re.VERBOSE,
)
_CLOSERS = {"[": "]", "(": ")", "{": "}"}


class ShortenedError(ValueError):
    """NumPy has printed `...` in place of the middle of a long array."""


class LimitError(ValueError):
    """The value is too deep or too large. The caller puts a subject before the message."""


def parse_literal(text: str, number: Callable[[str], Any]) -> Any:
    """Parse `text`, or raise ValueError. Tuples, sets and arrays become lists, and NaN becomes None.

    `number` converts the text of each number.
    """
    tokens = _tokens(text)
    try:
        value = _value(next(tokens), tokens, number, 0)
    except StopIteration as error:
        raise ValueError("a bracket is not closed") from error
    if next(tokens, None):
        raise ValueError("there is more after the closing bracket")
    return value


def _tokens(text: str) -> Iterator[re.Match[str]]:
    values = 0
    for match in _TOKEN.finditer(text.strip()):
        values += match["symbol"] not in (",", ":", "]", ")", "}")
        if values > MAX_VALUES:
            raise LimitError(too_many("values", MAX_VALUES))
        if not match["dtype"]:
            yield match


def _value(token: re.Match[str], rest: Iterator[re.Match[str]], number: Callable[[str], Any], depth: int) -> Any:
    if quoted := token["string"]:
        try:
            return ast.literal_eval(quoted) if "\\" in quoted else quoted[1:-1]
        except SyntaxError as error:
            raise ValueError("a string has a bad escape") from error
    if digits := token["number"]:
        return number(re.sub(r"\.(?![0-9])", ".0", digits))  # NumPy prints 1.0 as "1.".
    if name := token["constant"]:
        return {"true": True, "false": False}.get(name.lower().removeprefix("np.").rstrip("_"))
    closer = ")" if token["call"] else _CLOSERS.get(token["symbol"])
    if closer is None:
        raise ValueError(f"{token[0].strip()!r} is unexpected")
    if depth >= MAX_NESTING:
        raise LimitError(TOO_DEEP)

    items: list[Any] = []
    colons = []
    while (inner := next(rest))["symbol"] != closer:
        if inner["symbol"] == "..." and items:
            raise ShortenedError
        if inner["symbol"] == ":" and closer == "}":
            colons.append(len(items))
        elif inner["symbol"] != ",":
            items.append(_value(inner, rest, number, depth + 1))
    if token["call"] and len(items) == 1:  # Such as np.int64(1) or array([1, 2]).
        return items[0]
    if closer != "}" or (items and not colons):
        return items
    keys, values = items[::2], items[1::2]
    if colons != list(range(1, len(items), 2)) or not all(isinstance(key, str | int | float) for key in keys):
        raise ValueError("a dict has something other than keys and values")
    return dict(zip(keys, values, strict=True))
