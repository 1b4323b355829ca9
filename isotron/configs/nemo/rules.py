"""The kinds of rule that `keys.py` has for NeMo's keys."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any


class Only:
    """Accepts only the given values, because any other would change the result."""

    def __init__(self, *values: Any, advice: str = "") -> None:
        self.values = values
        self.advice = advice


class Not(Only):
    """Refuses the given values, with advice. Any other value is left to the schema."""


@dataclass(frozen=True)
class Respelled:
    spellings: Mapping[Any, Any] = field(default_factory=dict)

    def respell(self, value: Any) -> Any:
        return self.spellings.get(value, value) if isinstance(value, Hashable) else value


class MetricName(Respelled):
    """Translates a metric's name. NeMo logs `validation_NAME`, and Isotron drops a function's module from the name."""

    def respell(self, value: Any) -> Any:
        found = re.fullmatch(r"validation_(?:(loss|exact_string_match|rouge|token_f1)|.+\.(\w+))", str(value))
        return f"val_{found[1] or found[2]}" if found else value


@dataclass(frozen=True)
class Renamed:
    """Moves a value to another key. A value that is null, or is respelled as None, sets nothing."""

    key: str
    spellings: Mapping[Any, Any] = field(default_factory=dict)
    wins: bool = False
    """True if this key overrides `key`, as it does in NeMo. Otherwise the two must agree."""
    must_agree: bool = False
    """True if the two must agree even when `key` has only a recipe's default, which this key never contradicts."""


@dataclass(frozen=True)
class SameAs:
    key: str


@dataclass(frozen=True)
class Converted:
    """Replaces a key by the settings that a function of `conversions.py` returns. A ValueError says why it cannot."""

    convert: Callable[[str, Any, Mapping[str, Any]], Mapping[str, Any]]


NO_EFFECT = None
KeyRule = Converted | Only | Respelled | Renamed | SameAs | None
Condition = Callable[[Mapping[str, Any]], bool]
"""A test of the whole config, flattened to dotted keys."""
