"""Rewrites an override, as people type it, into Hydra's grammar, which needs quotes around most text."""

import json
import re
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser, create_functions
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from isotron.errors import IsotronError
from isotron.redaction import conceal_arguments

_KEYS_THAT_NEMO_LACKS = ("device_memory_gib", "plan_file", "recipe", "split", "write_sample_losses")
_KEYS_WITH_COMMAS = (".splits_string",)
_KEY_AND_COLON = re.compile(r"(\+*[A-Za-z_][\w.]*)\s*:(?!//)\s*(.*)", re.DOTALL)
_LIST = re.compile(r"\[([^\[\]{}]*)\]")
_START_OF_A_GROUP = re.compile(r"""\{\s*["']?[\w.-]+["']?\s*:""")
_SWEEP = re.compile(r"[^\s,{(][^,{(]*(,[^\s,{(][^,{(]*)+")
"""Values with commas between them. In prose, a comma has a space after it, or nothing."""
_ITEM = re.compile(r"""(?:^|,)\s*("[^"]*"\s*(?=,|$)|'[^']*'\s*(?=,|$)|[^,]*)""")


def hydra_override(override: str) -> str:
    """Return the override in a form that Hydra reads as it was meant. Raise if its meaning is not clear."""
    key, equals, value = override.partition("=")
    key, value = key.strip(), value.lstrip(" \t")  # A prompt may end with a space or a newline.
    if (match := _KEY_AND_COLON.fullmatch(override)) and len(match[1]) < len(key):
        conceal_arguments([meant := f"{match[1]}={match[2]}"])
        raise IsotronError(f"An override has = after its key, not a colon: {meant}")
    if not equals and not key.startswith("~"):
        raise IsotronError(f"{override!r} is not an override. Write key=value, as in model.optim.lr=1e-4.")
    conceal_arguments([f"{key}={value}"])
    key = re.sub(r"\[(\d+)\]", r".\1", key)
    if not key.strip("~+") or not _parses(f"{key}=0"):
        raise IsotronError(f"{key!r} is not a key. A key is names joined by dots, as in model.optim.lr=1e-4.")
    return allow_unknown_key(f"{key}={_hydra_value(key, value)}") if equals else key


def allow_unknown_key(override: str) -> str:
    """Rewrite an override as `++key=`, so that the schema reports unknown keys. Hydra would stop at the first.

    Hydra also refuses `+key=` for a known key, which would break a command as soon as a recipe gains that key.
    """
    key, equals, value = override.removeprefix("+").partition("=")
    is_nested = "." in key and key[:6] != "hydra." and all(part.isidentifier() for part in key.split("."))
    return f"++{key}={value}" if equals and (is_nested or key in _KEYS_THAT_NEMO_LACKS) else override


def spelled(value: Any) -> str:
    """Write a value in Hydra's grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(spelled, value)) + "]"
    if isinstance(value, str):
        return QuotedString(value, Quote.double).with_quotes()
    return "null" if value is None else str(value)


def _hydra_value(key: str, value: str) -> str:
    if key.endswith(_KEYS_WITH_COMMAS) and re.fullmatch(r"[\d., ]+", value):
        return spelled(value)
    if value.startswith("glob(") and "." in key:  # Hydra would find no config group, and silently run no job.
        raise IsotronError(f"glob() sweeps only over a config group. List the values of {key}, with commas between.")
    if _parses(f"key={value}"):
        return value
    start = f"Cannot read the override {key}={value}."
    if (call := re.match(r"(\w+)\(", value)) and call[1] in create_functions().functions:
        raise IsotronError(f"{start} A sweep is written as {key}=1,2,3 or '{key}=range(1,4)', with --multirun.")
    if value.startswith(("'", '"')):
        raise IsotronError(f"{start} Its quotes do not pair up around the whole value.")
    if items := _LIST.fullmatch(value.rstrip()):
        return f"[{_quoted_items(items[1])}]"
    if value.startswith("[") or _START_OF_A_GROUP.match(value):
        with suppress(ValueError, RecursionError):
            if _parses(f"key={(from_json := spelled(json.loads(value)))}"):
                return from_json
        example = '["a","b"]' if value.startswith("[") else '{a: 1, b: "text"}'
        raise IsotronError(
            f"{start} Close its brackets, and quote the text inside them: '{key}={example}'\n"
            f"If the whole value is text, quote it: '{key}={spelled(value)}'"
        )
    return _quoted_items(value) if _SWEEP.fullmatch(value) else spelled(value)


def _quoted_items(text: str) -> str:
    items = filter(None, (item.strip() for item in _ITEM.findall(text)))
    return ",".join(item if _parses(f"key=[{item}]") else spelled(item) for item in items)


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_override(override)
    except (HydraException, RecursionError):
        return False
    return True
