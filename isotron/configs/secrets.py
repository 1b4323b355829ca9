"""Finds the secrets in an unresolved config, and replaces literal ones with environment variables."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from isotron.redaction import (
    HIDDEN,
    conceal,
    conceal_credentials,
    conceal_environment,
    is_secret,
    is_word,
    url_credentials,
)

Keys = tuple[str, ...]

STAND_IN = re.compile(r"\$\{oc\.env:(ISOTRON_SECRET_\w+)\}")
"""Matches the interpolation that replaces a literal secret, and captures the variable's name."""
OBJECTIVE = ("model", "objective")

_ARGUMENT_GROUPS = (
    *(("exp_manager", "wandb_logger_kwargs"), ("exp_manager", "mlflow_logger_kwargs")),
    *(("trainer", "callbacks"), OBJECTIVE),
)
_VARIABLE = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?(\w*)""")
_NO_DEFAULT = re.compile(_VARIABLE.pattern + r"""['"]?\s*\}""")
_DEFAULT = re.compile(r"""\$\{\s*oc\.env\s*:\s*(\w+)\s*,\s*(['"]?)([^${}]{6,}?)\2\s*\}""")
_INNERMOST = re.compile(r"\$\{[^{}]*\}")
_SETTING = re.compile(r"(?i)[-+]?(\d{1,10}|\d*\.\d+)(e[-+]?\d+)?|true|false|null")


def leaves(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yield each value that is neither a group nor a list, with the keys that lead to it."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, (*keys, str(key)))
    else:
        yield keys, value


def mapped(change: Callable[[Keys, Any], Any], value: Any, keys: Keys = ()) -> Any:
    """Copy nested values, with `change` applied to each of their `leaves`."""
    if isinstance(value, Mapping):
        return {key: mapped(change, item, (*keys, str(key))) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mapped(change, item, (*keys, str(i))) for i, item in enumerate(value)]
    return change(keys, value)


def escaped(value: Any) -> Any:
    """Escape a resolved value so that OmegaConf reads it literally. Only backslashes before a `${` are special."""
    is_text = isinstance(value, str) and "${" in value
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value) if is_text else value


def unescaped(value: Any) -> Any:
    """Undo `escaped`, without resolving anything."""
    is_text = isinstance(value, str) and "${" in value
    return re.sub(r"(?<!\\)(\\+)\$\{", lambda match: "\\" * (len(match[1]) // 2) + "${", value) if is_text else value


def variables_in(written: Any) -> list[str]:
    """List the environment variables that an unresolved value reads."""
    return _VARIABLE.findall(_without_escapes(written)) if isinstance(written, str) else []


def unset_variables(written: Any) -> list[str]:
    """Describe each value of an unresolved config that needs unset environment variables."""
    lines = []
    for keys, value in leaves(written):
        needed = _NO_DEFAULT.findall(_without_escapes(value)) if isinstance(value, str) else []
        if names := [name for name in dict.fromkeys(needed) if name not in os.environ]:
            for start, end in reversed(_literal_secrets(keys, value)):
                value = value[:start] + HIDDEN + value[end:]
            lines.append(f"{' and '.join(names)}, for {'.'.join(keys)}: {value}")
    return lines


def with_stand_ins(keys: Keys, written: Any, suffix: str = "") -> tuple[Any, dict[str, str]]:
    """Replace the literal secrets in an unresolved value. Also return the variables that must hold them."""
    name = re.sub(r"\W", "_", "_".join(("isotron_secret", *(keys[1:] or keys))), flags=re.ASCII).upper() + suffix
    if not isinstance(written, str):
        is_password = is_secret(_names(keys), written)
        return (f"${{oc.decode:${{oc.env:{name}}}}}", {name: str(written)}) if is_password else (written, {})
    variables = {}
    for number, (start, end) in reversed(list(enumerate(_literal_secrets(keys, written), start=1))):
        variable = name if number == 1 else f"{name}_PART{number}"
        variables[variable] = unescaped(written[start:end])
        written = f"{written[:start]}${{oc.env:{variable}}}{written[end:]}"
    return written, variables


def reads_a_secret(keys: Keys, written: Any, has_free_arguments: bool = True) -> bool:
    """Tell whether what an unresolved value takes from the environment must be left out of all files.

    Any argument of a callback or a tracker may be a secret, and so may the text that a user's objective is given.
    """
    variables = variables_in(written) if keys[-1] != "_target_" else []
    if any(_is_certain(keys, written, name) for name in variables):
        return True
    if keys[:2] == OBJECTIVE:
        return has_free_arguments and any(_may_be_secret(os.environ.get(name, "")) for name in variables)
    return bool(variables) and keys[:2] in _ARGUMENT_GROUPS


def conceal_secrets(written: Any) -> None:
    """Keep the secrets of an unresolved config, and of the environment, out of all messages."""
    conceal_environment()
    possible: list[str] = []
    settings: list[str] = []
    for keys, value in leaves(written):
        for secret in with_stand_ins(keys, value)[1].values():
            conceal(secret)
        conceal_credentials(value if isinstance(value, str) and _may_have_url(keys, value) else "")
        is_argument = keys[:2] in _ARGUMENT_GROUPS
        settings += [] if is_argument else [str(value)]
        for name in filter(os.environ.__contains__, variables_in(value)):
            if not _is_certain(keys, value, name):
                (possible if is_argument else settings).append(os.environ[name])
            elif not url_credentials(os.environ[name]) or is_secret(_names(keys), os.environ[name]):
                conceal(os.environ[name])
    for text in possible:  # A word stays readable, and so does a project's name if the run folder is named after it.
        if _may_be_secret(text) and not is_word(text) and not any(text in setting for setting in settings):
            conceal(text, is_certain=False)


def _literal_secrets(keys: Keys, written: str) -> list[tuple[int, int]]:
    if keys[-1:] == ("_target_",) or written == "???":
        return []
    # A stored run's config is not resolved, so its stand-ins arrive here escaped.
    is_literal = "${" not in _without_escapes(written) and "${oc." not in written
    if is_literal and is_secret(_names(keys), written):
        return [(0, len(written))]
    spans = []
    for default in _DEFAULT.finditer(_without_escapes(written)):
        if is_secret(_names(keys), default[3]) or is_secret([default[1]], default[3]):
            spans.append(default.span(3))
        elif _may_have_url(keys, default[3]):
            spans += [(default.start(3) + start, default.start(3) + end) for start, end in url_credentials(default[3])]
    literal = written if is_literal else _without_interpolations(written)
    for start, end in url_credentials(literal) if _may_have_url(keys, literal) else ():
        first = start + literal[start:end].find(":") + 1 if "\0" in literal[start:end] else start  # The password alone.
        spans += [(first, end)] if first < end and "\0" not in literal[first:end] else []
    return sorted(spans)


def _is_certain(keys: Keys, written: str, variable: str) -> bool:
    """Tell whether the key, the variable's name or its place in a URL shows that it holds a secret."""
    value = os.environ.get(variable, "")
    if variable in STAND_IN.findall(written) or is_secret(_names(keys), value) or is_secret([variable], value):
        return True
    literal = _without_interpolations(written)
    in_url = "".join(written[start:end] for start, end in url_credentials(literal) if _may_have_url(keys, literal))
    return variable in variables_in(in_url) or (_may_have_url(keys, value) and bool(url_credentials(value)))


def _may_be_secret(text: str) -> bool:
    return bool(text) and not _SETTING.fullmatch(text) and not os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111


def _may_have_url(keys: Keys, text: str) -> bool:
    """Tell whether to look for credentials in `text`. A URL that a prompt template mentions is text to train on."""
    return "://" in text and (keys[:2] in _ARGUMENT_GROUPS or re.fullmatch(r"[\w+.-]+://[^\s{}]+", text) is not None)


def _names(keys: Keys) -> Keys:
    """Drop a callback's own name from its keys, since it says nothing about the arguments."""
    return keys[3:] if keys[:2] == ("trainer", "callbacks") else keys


def _without_escapes(written: str) -> str:
    """Blank out each escaped backslash and `${`, and keep all positions."""
    return re.sub(r"\\\\|\\\$\{", lambda match: "_" * len(match[0]), written)


def _without_interpolations(written: str) -> str:
    """Put a NUL in place of each character of an interpolation."""
    while (blanked := _INNERMOST.sub(lambda match: "\0" * len(match[0]), written)) != written:
        written = blanked
    return written
