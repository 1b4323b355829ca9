"""Takes the secrets out of the arguments of trackers and callbacks, before a config is saved, logged or listed."""

import re
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from isotron.configs.section import nemo_resolvers

ARGUMENT_GROUPS = (
    ("exp_manager", "wandb_logger_kwargs"),
    ("exp_manager", "mlflow_logger_kwargs"),
    ("trainer", "callbacks"),
)
STAND_IN = re.compile(r"\$\{oc\.env:(ISOTRON_\w+)\}")
"""Matches the `${oc.env:ISOTRON_...}` reference that replaces a literal secret, and captures the variable's name."""

# An interpolation may give a secret if it reads the environment or another of these arguments.
_PRIVATE = r"\s*(?:oc\.env\b|\.|trainer\.callbacks\b|exp_manager\.\w+_logger_kwargs\b)"
_PRIVATE_INTERPOLATION = re.compile(rf"(?<!\\)\$\{{{_PRIVATE}")
_OTHER_INTERPOLATION = re.compile(rf"(?<!\\)\$\{{(?!{_PRIVATE})[^${{}}]*\}}")
_SECRET_NAME = re.compile(
    r"(passw(or)?d|secret|(api|access|private|secret)_?key|credential|authorization|webhook(_?url)?|signature"
    r"|(?<![a-z])(auth|pwd|sig))s?$"
)
_ACCESS_TOKEN = re.compile(r"[^<\[]{8,}")  # A token of a vocabulary is short, or in brackets.
_URL_USER = re.compile(r"://([^/\s]+|[^/\s]*:(?!\d+/)\S*)@")
_URL_PARAMETER = re.compile(r"[?&;]([\w-]+)=[^&;]")
_UNKNOWN = object()
"""Marks an item that has no unresolved text of its own, because one interpolation gives its whole group."""


class Unresolved(str):
    """Text in OmegaConf's syntax, which has an interpolation in place of a secret."""

    __slots__ = ()


def without_secrets(values: Mapping[str, Any], config: Mapping[Any, Any]) -> dict[str, Any]:
    """Copy the resolved `values` of `config`, with interpolations in place of secrets.

    An argument that reads the environment stays as it was written. A secret that was written out, as its key or a URL
    shows, is replaced by a variable that is named after its key.
    """
    unresolved = OmegaConf.to_container(config) if isinstance(config, DictConfig) else {}
    public = dict(values)
    for section, group in ARGUMENT_GROUPS:
        if group in (values.get(section) or {}):
            written = _child(_child(unresolved, section), group)
            public[section] = {**public[section], group: _hidden(values[section][group], written, (group,), config)}
    return public


def _hidden(value: Any, written: Any, path: tuple[str, ...], config: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _hidden(item, _child(written, key), (*path, str(key)), config) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hidden(item, _child(written, i), (*path, str(i)), config) for i, item in enumerate(value)]
    if value in (None, "") or isinstance(value, bool) or path[-1] == "_target_":
        return value
    keys = path[2:] if path[0] == "callbacks" else path[1:]  # A callback's own name says nothing.
    if _is_private(written):
        text = _with_others_resolved(written, config)
        # The text itself may hold a secret too: as a variable's default, or in the rest of a URL.
        spelt_out = re.sub(r"(?<=://)[^/@]*\$\{[^@]*\}@|\$\{.*?\}+", "", text)
        if not _has_secret_in_url(spelt_out) and not (str(value) in text and _is_secret(keys, value)):
            return Unresolved(text)
    elif written is not _UNKNOWN and not _is_secret(keys, value):
        return value
    variable = re.sub(r"\W", "_", "_".join(("isotron", *path)), flags=re.ASCII).upper()
    stand_in = f"${{oc.env:{variable}}}"
    return Unresolved(stand_in if isinstance(value, str) else f"${{oc.decode:{stand_in}}}")


def _child(written: Any, key: Any) -> Any:
    """Return the unresolved form of an item in a dict or a list."""
    if isinstance(written, dict):
        return written.get(key)
    if isinstance(written, list):
        return written[key]
    return _UNKNOWN if written is _UNKNOWN or _is_private(written) else None


def _is_private(written: Any) -> bool:
    return isinstance(written, str) and bool(_PRIVATE_INTERPOLATION.search(written))


def _with_others_resolved(written: str, config: DictConfig) -> str:
    """Resolve the interpolations that hold no secret, since a saved config may lack what they refer to."""

    def resolved(match: re.Match[str]) -> str:
        return str(OmegaConf.create({"value": match[0]}, parent=config).value).replace("${", r"\${")

    with nemo_resolvers():
        return _OTHER_INTERPOLATION.sub(resolved, written)


def _is_secret(keys: tuple[str, ...], value: Any) -> bool:
    names = [_plain_name(key) for key in keys]
    text = value if isinstance(value, str) else ""
    if names and names[-1].endswith("token") and _ACCESS_TOKEN.fullmatch(text):
        return True
    return any(map(_SECRET_NAME.search, names)) or _has_secret_in_url(text)


def _has_secret_in_url(text: str) -> bool:
    names = map(_plain_name, _URL_PARAMETER.findall(text) if "://" in text else ())
    has_secret_parameter = any(_SECRET_NAME.search(name) or name.endswith(("token", "key")) for name in names)
    return has_secret_parameter or bool(_URL_USER.search(text))


def _plain_name(name: str) -> str:
    return name.lower().replace("-", "_")
