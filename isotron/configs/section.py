"""Parses a mapping into a typed section, with a message that names the key for each problem."""

import copy
import dataclasses
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, TypeVar, get_args

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, MissingMandatoryValue, OmegaConfBaseException
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from isotron.configs.files import bounded_omegaconf, multiply
from isotron.configs.other_names import key_meant_by
from isotron.configs.secrets import conceal_secrets, escaped, mapped, unset_variables
from isotron.errors import IsotronError, did_you_mean, first_line, raise_problems

Count = Annotated[int, Field(strict=True, ge=1)]
NonNegativeInt = Annotated[int, Field(strict=True, ge=0)]
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Probability = Annotated[float, Field(strict=True, ge=0, lt=1)]
Share = Annotated[float, Field(strict=True, gt=0, le=1)]

_INTERPOLATION_PROBLEMS = {
    r"Interpolation key '(.*)' not found": (
        "it refers to ${{{0}}}, which the config does not have. An environment variable is written ${{oc.env:NAME}}."
    ),
    r"(?i)recursi|parent node": "its ${{...}} leads back to itself. Give one key of that circle a value.",
    r"Unsupported interpolation type (\S*)": "there is no ${{{0}:...}}. A config can use oc.env, multiply and sum.",
    r"Missing mandatory value: (\S*)": "it refers to {0}, which the config leaves as ???. Set that key.",
    r"Environment variable '(.*)' not found": "set the environment variable {0}.",
    r"trying to access (\S*): node `(.*)` is not a container": "it refers to ${{{0}}}, but {1} is not a group of keys.",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Section:
    """A group of config keys. Subclasses are frozen dataclasses in which every field has a default."""

    __pydantic_config__ = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    def problems(self) -> Iterator[str]:
        """Yield the conflicts between keys that are each valid alone."""
        return iter(())


S = TypeVar("S", bound=Section)
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def parse_section(schema: type[S], values: Any, prefix: str, problems: list[str], known_keys: Iterable[str] = ()) -> S:
    """Build `schema` from `values`. A bad key is added to `problems` and left at its default."""
    values = copy.deepcopy(as_mapping(values, prefix, problems))
    try:
        return _adapter(schema).validate_python(values)
    except ValidationError as error:
        failures: dict[tuple[str, ...], list[Any]] = {}
        for failure in error.errors():
            failures.setdefault(_key_path(schema, failure["loc"]), []).append(failure)
    for path, reasons in failures.items():
        key = ".".join(filter(None, (prefix, *map(str, path))))
        parent = values
        for name in path[:-1]:
            parent = parent[name]
        value = parent.pop(path[-1])
        if reasons[0]["type"] in ("unexpected_keyword_argument", "invalid_key"):
            problems.append(unknown_key(key, [*keys_of(schema, prefix), *known_keys]))
        else:
            problems.append(f"{key} is {value!r}, but should be {_expectation(reasons)}.")
    return _adapter(schema).validate_python(values)


def as_mapping(values: Any, key: str, problems: list[str]) -> dict[str, Any]:
    if values is not None and not isinstance(values, Mapping):
        hint = f" Did you mean {meant}?" if (meant := key_meant_by(key)) else ""
        problems.append(f"{key} is {values!r}, but should be a group of keys.{hint}")
        return {}
    return dict(values or {})


def unknown_key(key: str, known_keys: Iterable[str]) -> str:
    known_keys = list(known_keys)
    meant = likeliest_key(key, known_keys)
    return f"{key} is not a known key." + (f" Did you mean {meant}?" if meant else did_you_mean(key, known_keys))


def likeliest_key(key: str, known_keys: Sequence[str]) -> str | None:
    """Find the key that another trainer calls `key`, or that has its name in another group, preferably training's."""
    if (meant := key_meant_by(key)) in known_keys:
        return meant
    misplaced = [known for known in known_keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
    return min(misplaced, key=lambda known: (not known.endswith(key), ".test_ds." in known, len(known)), default=None)


def keys_of(schema: type, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every key and group of keys in `schema`."""
    for field in dataclasses.fields(schema):
        key = f"{prefix}.{field.name}" if prefix else field.name
        yield key
        if nested := _nested_section(field):
            yield from keys_of(nested, key)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested keys into dotted ones."""
    flat = {}
    for name, value in values.items():
        key = f"{prefix}.{name}" if prefix else name
        flat.update(flatten(value, key) if isinstance(value, Mapping) else {key: value})
    return flat


@contextmanager
def nemo_resolvers() -> Iterator[None]:
    """Register the resolvers that NeMo's files need, unless the program has its own, and enforce the size limits."""
    operations = {"multiply": multiply, "sum": operator.add}
    missing = [name for name in operations if not OmegaConf.has_resolver(name)]
    for name in missing:
        OmegaConf.register_new_resolver(name, operations[name])
    try:
        with bounded_omegaconf():
            yield
    finally:
        for name in missing:
            OmegaConf.clear_resolver(name)


def plain(config: Mapping[Any, Any]) -> dict[str, Any]:
    """Convert `config` to ordinary dicts and lists, with its interpolations resolved. Conceal its secrets first."""
    if not isinstance(config, DictConfig):
        conceal_secrets(mapped(lambda _, value: escaped(value), config))
        return dict(config)
    written = OmegaConf.to_container(config._get_root())
    conceal_secrets(written)
    try:
        with nemo_resolvers():
            resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        if "Environment variable" in str(error):
            heading = "Set these environment variables. Each takes the place of its ${oc.env:...} in the config"
            raise_problems(heading, unset_variables(written))
        raise IsotronError(interpolation_problem(error)) from None
    return resolved


def interpolation_problem(error: OmegaConfBaseException, key: str | None = None) -> str:
    """Explain why OmegaConf cannot work out a key's value."""
    start = f"{key or error.full_key or 'A key'} has no value"
    message = first_line(error)
    if isinstance(error, GrammarParseError):
        return f"{start}: its ${{...}} is incomplete. Write ${{other.key}}, or \\${{ for the characters themselves."
    if isinstance(error, MissingMandatoryValue):
        return f"{start}: the config leaves it as ???. Set it, as in {error.full_key}=VALUE."
    for pattern, explanation in _INTERPOLATION_PROBLEMS.items():
        if match := re.search(pattern, message):
            return f"{start}: {explanation.format(*match.groups())}"
    reason = message.partition("while resolving interpolation: ")[2] or "its ${...} cannot be worked out."
    return f"{start}: {reason}"


def _nested_section(field: dataclasses.Field[Any]) -> type | None:
    options = (field.type, *get_args(field.type))
    return next((kind for kind in options if isinstance(kind, type) and issubclass(kind, Section)), None)


def _key_path(schema: type | None, location: tuple[Any, ...]) -> tuple[str, ...]:
    """Take the keys from an error's location, which also names list items and the members of unions."""
    if schema is None or not location:
        return ()
    nested = {field.name: _nested_section(field) for field in dataclasses.fields(schema)}
    return (location[0], *_key_path(nested.get(location[0]), location[1:]))


def _expectation(reasons: list[Any]) -> str:
    phrases = [
        "a group of keys"
        if reason["type"] == "dataclass_type"
        else reason["msg"].removeprefix("Input should be ").removeprefix("Value error, ")
        for reason in reasons
    ]
    return ", or ".join(dict.fromkeys(phrases))
