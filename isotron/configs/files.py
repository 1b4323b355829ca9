"""Reads YAML and JSON configs, and rejects those that are too large or too deep, or that expand too far."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any

import yaml
from omegaconf import Container, _utils
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import InterpolationResolutionError

from isotron.configs.limits import MAX_LABELS, check_hugging_face_counts
from isotron.errors import IsotronError

MAX_BYTES = 64 * 2**20
MAX_YAML_VALUES = MAX_LABELS + 100_000  # A saved classifier lists its labels.
MAX_DEPTH = 32
# Aliases and interpolations may produce MAX_EXPANSION values for each written one, plus SPARE_VALUES.
MAX_EXPANSION = 10
SPARE_VALUES = 10_000

_LONG_NUMBER = re.compile(r"[-+\d_:.]{1001,}")  # PyYAML takes quadratic time for a number in base 60.


def read_yaml(path: Path) -> Any:
    """Read a YAML file. Like `yaml.safe_load`, it raises OSError, ValueError or YAMLError for a damaged one."""
    return parse_yaml(read_bounded(path), str(path))


def parse_yaml(content: bytes, name: str) -> Any:
    return _BoundedLoader(content, name).get_single_data()


def read_json_value(path: Path) -> Any:
    """Read a JSON file. Like `json.loads`, it raises OSError or ValueError for a damaged one."""
    try:
        value = json.loads(read_bounded(path))
    except RecursionError:
        raise _too_deep(str(path)) from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        groups = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for group in groups for item in group]
    if level:
        raise _too_deep(str(path))
    return value


def check_tokenizer_settings(name: str) -> None:
    """Apply the limits to the settings that transformers reads with a tokenizer, from a folder or the Hub."""
    from transformers.utils import cached_file

    for file in ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"):
        with suppress(OSError, ValueError):  # transformers reports a file that is damaged, or needed and missing.
            if path := cached_file(name, file, _raise_exceptions_for_missing_entries=False):
                values = read_json_value(Path(path))
                if file.endswith("config.json"):  # The keys of added_tokens.json are tokens, and its numbers are ids.
                    check_hugging_face_counts(values, path)


def require_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise IsotronError(f"{name} is larger than the limit of {MAX_BYTES // 2**20} MiB.")


def read_bounded(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)  # A pipe or a device states no size.
    require_size(len(content), str(path))
    return content


def _too_deep(name: str) -> IsotronError:
    return IsotronError(f"{name} is nested more deeply than the limit of {MAX_DEPTH} levels.")


def _excess(written: int, values: int, characters: int) -> str | None:
    """Describe the expansion limit that a config exceeds, if any."""
    if values > MAX_EXPANSION * written + SPARE_VALUES:
        return f"the limit of {MAX_EXPANSION} values for each that is written, plus {SPARE_VALUES:,}"
    return f"the limit of {MAX_BYTES // 2**20} MiB" if characters > MAX_BYTES else None


class _BoundedLoader(yaml.SafeLoader):
    """Measures a document as it is parsed, counting each alias as a copy of what it names."""

    def __init__(self, stream: Any, name: str = "A config") -> None:
        self._name = getattr(stream, "name", name)
        content = stream.read(MAX_BYTES + 1) if hasattr(stream, "read") else stream
        require_size(len(content), self._name)
        super().__init__(content)
        self.name = self._name  # PyYAML's own errors cite it.
        self._written = self._values = self._characters = self._depth = self._deepest = 0
        self._anchored: dict[str, tuple[int, int, int]] = {}  # Each anchor's values, characters and levels.

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if event.anchor not in self._anchored:
                raise IsotronError(f"{self._name} has the alias *{event.anchor} inside the value that it names.")
            self._count(*self._anchored[event.anchor])
            return node

        values, characters, deepest = self._values, self._characters, self._deepest
        text = getattr(event, "value", "")
        if _LONG_NUMBER.fullmatch(text):
            raise IsotronError(f"{self._name} has a number that is longer than the limit of 1,000 characters.")
        self._deepest = 0
        self._count(1, len(text), 0)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            levels = self._deepest - self._depth
            self._anchored[event.anchor] = (self._values - values, self._characters - characters, levels)
        self._deepest = max(self._deepest, deepest)
        return node

    def _count(self, values: int, characters: int, levels: int) -> None:
        self._written += 1
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, self._depth + levels)
        if self._deepest > MAX_DEPTH:
            raise _too_deep(self._name)
        if self._values > MAX_YAML_VALUES:
            raise IsotronError(f"{self._name} has more than the limit of {MAX_YAML_VALUES:,} keys and values.")
        if excess := _excess(self._written, self._values, self._characters):
            raise IsotronError(f"The aliases in {self._name} expand past {excess}.")


class _ExpansionError(InterpolationResolutionError):
    """An error type that OmegaConf propagates, after adding the key to it."""


@dataclass
class _Expansion:
    """Counts the values and characters that resolving one config has produced so far."""

    written: int = 0
    values: int = 0
    characters: int = 0
    groups: set[int] = field(default_factory=set)

    def add_result(self, result: Any) -> None:
        self.values += 1
        self.characters += len(str(result))

    def add_group(self, group: Any) -> None:
        if isinstance(content := group._value(), dict | list):
            self.values += len(content)
            if id(group) not in self.groups:
                self.groups.add(id(group))
                self.written += len(content)

    def check(self, node: Any) -> None:
        if excess := _excess(self.written, self.values, self.characters):
            error = _ExpansionError(f"interpolations expand the config past {excess}.")
            error.full_key = node._get_full_key(None)
            raise error


_expansion: ContextVar[_Expansion | None] = ContextVar("expansion", default=None)


def _measured(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def measured(node: Any, /, *arguments: Any, **options: Any) -> Any:
        expansion = _expansion.get() or _Expansion()
        outer = _expansion.set(expansion)
        try:
            if method.__name__ == "_to_content":
                expansion.add_group(node)
            result = method(node, *arguments, **options)
            if method.__name__ not in ("_to_content", "resolve_parse_tree"):
                expansion.add_result(result)
            expansion.check(node)
            return result
        finally:
            _expansion.reset(outer)

    return measured


@contextmanager
def bounded_omegaconf() -> Iterator[None]:
    """Apply the limits to every file that OmegaConf or Hydra loads in this block, and to every interpolation.

    Neither library has a hook for this, so the few functions that do the work are wrapped until the block ends.
    """
    with ExitStack() as stack:

        def replace(owner: Any, name: str, value: Any) -> None:
            stack.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, value)

        if not hasattr(Container.resolve_parse_tree, "__wrapped__"):
            own_loader = _utils.get_yaml_loader
            replace(_utils, "get_yaml_loader", lambda: type("Loader", (own_loader(), _BoundedLoader), {}))
            replace(BaseContainer, "_to_content", staticmethod(_measured(BaseContainer._to_content)))
            for name in ("resolve_parse_tree", "_resolve_node_interpolation", "_evaluate_custom_resolver"):
                replace(Container, name, _measured(getattr(Container, name)))
        try:
            yield
        except _ExpansionError as error:
            raise IsotronError(f"At {error.full_key or 'its top'}, {str(error).splitlines()[0]}") from error


def multiply(left: float, right: float) -> float:
    """Resolve NeMo's `${multiply:a,b}`. It takes only numbers, since a text or a list would repeat without limit."""
    if not all(isinstance(factor, int | float) and abs(factor) < 2**64 for factor in (left, right)):
        raise ValueError("multiply takes two numbers below 2**64.")
    return left * right
