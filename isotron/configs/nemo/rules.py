"""The ways in which a key of NeMo's can be dealt with."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any


class Only:
    """Any other value would change the result, and is refused."""

    def __init__(self, *values: Any, advice: str = "") -> None:
        self.values = values
        self.advice = advice


@dataclass(frozen=True)
class Respelled:
    spellings: Mapping[Any, Any] = field(default_factory=dict)

    def respell(self, value: Any) -> Any:
        return self.spellings.get(value, value) if isinstance(value, Hashable) else value


class MetricName(Respelled):
    """NeMo logs `validation_NAME`. A user's `module.function` is logged without its module."""

    def respell(self, value: Any) -> Any:
        found = re.fullmatch(r"validation_(?:(loss|exact_string_match|rouge|token_f1)|.+\.(\w+))", str(value))
        return f"val_{found[1] or found[2]}" if found else value


@dataclass(frozen=True)
class Renamed:
    """A value that is null, or is respelt as None, sets nothing."""

    key: str
    spellings: Mapping[Any, Any] = field(default_factory=dict)
    wins: bool = False
    """Over the key that it stands for, as it does in NeMo. Otherwise the two must agree."""
    must_agree: bool = False
    """Even with a recipe, whose default it never contradicts."""


@dataclass(frozen=True)
class SameAs:
    key: str


NO_EFFECT = None
KeyRule = Only | Respelled | Renamed | SameAs | None
Condition = Callable[[Mapping[str, Any]], bool]
"""Is given the whole config, by dotted key."""
