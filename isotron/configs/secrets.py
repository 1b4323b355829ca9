"""Takes the secrets out of the arguments of trackers and callbacks, before a config is saved, logged or listed."""

import os
import re
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

_ARGUMENT_GROUPS = {"exp_manager": ("wandb_logger_kwargs", "mlflow_logger_kwargs"), "trainer": ("callbacks",)}
_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")
_REFERENCE = re.compile(r"\$\{oc\.env:\w+\}")
_TOKENIZERS_OWN = "".join(f"(?<!{name}_)" for name in ("bos", "eos", "pad", "unk", "sep", "cls", "mask", "stop"))
_SECRET_NAME = re.compile(
    rf"(passw(or)?d|secret|(api|access|private|secret)_?key|{_TOKENIZERS_OWN}token|credentials?|authorization"
    r"|webhook(_?url)?|signature|(?<![a-z])(auth|pwd|sig))$"
)
_URL_USER = re.compile(r"://[^/\s]*[^/\s:]@")
_URL_PARAMETER = re.compile(r"[?&;]([\w-]+)=[^&;]")


class FromEnvironment(str):
    """Text in OmegaConf's syntax, with `${oc.env:NAME}` in place of a secret."""

    __slots__ = ()


def without_secrets(values: Mapping[str, Any], config: Mapping[Any, Any]) -> dict[str, Any]:
    """Copy the resolved `values` of `config`, with references to the environment in place of secrets.

    What came from the environment refers to its own variable again. A secret that was written out, as its key or a
    URL shows, refers to a variable that is named after its key.
    """
    unresolved = OmegaConf.to_container(config) if isinstance(config, DictConfig) else {}
    shared = dict(values)
    for section, groups in _ARGUMENT_GROUPS.items():
        given = values.get(section) or {}
        for group in given.keys() & groups:
            written = _child(_child(unresolved, section), group)
            shared[section] = {**shared[section], group: _hidden(given[group], written, (group,))}
    return shared


def _hidden(value: Any, written: Any, path: tuple[str, ...]) -> Any:
    if isinstance(value, Mapping):
        return {key: _hidden(item, _child(written, key), (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hidden(item, _child(written, index), (*path, str(index))) for index, item in enumerate(value)]
    if not isinstance(value, str) or not value:
        return value
    text = _with_references(value, _VARIABLE.findall(str(written)))
    if _is_secret(_REFERENCE.sub("", text), path, is_written_out=not _REFERENCE.search(text)):
        variable = re.sub(r"\W", "_", "_".join(("isotron", *path)), flags=re.ASCII).upper()
        return FromEnvironment(f"${{oc.env:{variable}}}")
    return text


def _child(written: Any, key: Any) -> Any:
    """Give an item of an unresolved group. A group that is one interpolation stands for each of its items."""
    if isinstance(written, dict):
        return written.get(key)
    return written[key] if isinstance(written, list) else written


def _with_references(value: str, variables: list[str]) -> str:
    """Put the variables' names back where their values stand."""
    names = {os.environ[name]: name for name in variables if os.environ.get(name) and os.environ[name] in value}
    if not names:
        return value
    parts = re.split(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})", value)
    texts = (f"${{oc.env:{names[part]}}}" if part in names else part.replace("${", r"\${") for part in parts)
    return FromEnvironment("".join(texts))


def _is_secret(text: str, path: tuple[str, ...], is_written_out: bool) -> bool:
    """Tell whether the part of a value that does not come from the environment holds a secret."""
    key = next(name for name in reversed(path) if not name.isdecimal())
    names = [*([key] if is_written_out else []), *(_URL_PARAMETER.findall(text) if "://" in text else [])]
    return bool(_URL_USER.search(text)) or any(_SECRET_NAME.search(name.lower().replace("-", "_")) for name in names)
