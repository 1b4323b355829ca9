"""Builds the two forms in which a config leaves the process: one to run again, and one to log, list and compare."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from isotron.configs.files import read_json_value
from isotron.configs.secrets import (
    OBJECTIVE,
    STAND_IN,
    Keys,
    escaped,
    leaves,
    mapped,
    reads_a_secret,
    unescaped,
    variables_in,
    with_stand_ins,
)
from isotron.configs.section import nemo_resolvers
from isotron.redaction import HIDDEN, masked

ENVIRONMENT_FILE = ".environment"
"""The file in a run folder that records the values of the environment interpolations that hold no secret."""

# The first two alternatives skip escapes. The last is an innermost interpolation other than `oc.env`.
_REFERENCE = re.compile(r"\\\\|\\\$\{|\$\{\s*(?!\s|oc\.env\b)([^${}]*?)\s*\}")


@dataclass(frozen=True)
class SavedConfig:
    written: dict[str, Any]
    """The content of `config.yaml`. Environment interpolations stay unresolved, and variables replace secrets."""
    public: dict[str, Any]
    """The resolved values. A value that has a secret is left unresolved."""
    environment: dict[str, Any]
    """The content of `ENVIRONMENT_FILE`."""
    secret_keys: tuple[Keys, ...]

    def problems(self) -> list[str]:
        """Describe each secret under a key that a saved model stores, such as its template or the path of its base."""
        return [
            f"{'.'.join(keys)} has a secret, going by its name, its variable's name or its URL. Saved models keep such "
            "keys, so leave the secret out. Download a private file first, or for the Hub, set HF_TOKEN."
            for keys in self.secret_keys
            if keys[0] == "model" and keys[:2] != OBJECTIVE
        ]


def saved_config(values: dict[str, Any], config: Mapping[Any, Any]) -> SavedConfig:
    """Build both forms. `values` are those of `config`, resolved and with NeMo's keys translated."""
    with nemo_resolvers():
        texts = _environment_texts(values, config) if isinstance(config, DictConfig) else {}
    is_users_objective = not str(_child(values, *OBJECTIVE, "_target_")).startswith("isotron.")
    environment: dict[str, Any] = {}
    secret_keys = []

    def split(value: Any, keys: Keys) -> tuple[Any, Any]:
        if keys not in texts and isinstance(value, Mapping):
            pairs = {key: split(item, (*keys, str(key))) for key, item in value.items()}
            return {key: pair[0] for key, pair in pairs.items()}, {key: pair[1] for key, pair in pairs.items()}
        if keys not in texts and isinstance(value, list | tuple):
            items = [split(item, (*keys, str(i))) for i, item in enumerate(value)]
            return [pair[0] for pair in items], [pair[1] for pair in items]
        text, stand_ins = with_stand_ins(keys, texts.get(keys, escaped(value)))
        is_in_group = any(with_stand_ins(inner, escaped(item))[1] for inner, item in leaves(value, keys))
        if stand_ins or is_in_group or reads_a_secret(keys, text, is_users_objective):
            secret_keys.append(keys)
            if not isinstance(value, Mapping | list):
                return text, unescaped(text)
            value = mapped(_hidden_in_group, value, keys)
        if keys in texts:
            environment[text] = value
        return text, value

    written, public = split(values, ())
    return SavedConfig(written, public, environment, tuple(secret_keys))


def read_record(path: Path) -> dict[str, Any]:
    """Read one of a run folder's hidden JSON files. A missing or damaged one counts as empty."""
    with suppress(OSError, ValueError, TypeError):
        return dict(read_json_value(path))
    return {}


def fill_unset(config: DictConfig, folder: Path) -> None:
    """Replace each interpolation of an unset variable by the value that the run in `folder` recorded for it."""
    environment = read_record(folder / ENVIRONMENT_FILE)
    for keys, text in leaves(OmegaConf.to_container(config)) if environment else ():
        if variables_in(text) and text in environment and HIDDEN not in str(environment[text]):
            try:
                with nemo_resolvers():
                    OmegaConf.select(config, ".".join(keys))
            except OmegaConfBaseException:
                set_leaf(config, keys, mapped(lambda _, value: escaped(value), environment[text]))


def set_leaf(config: Any, keys: Keys, value: Any) -> None:
    """Set one of the `leaves` of a config. Its keys may have dots in them."""
    key = next(key for key in config if str(key) == keys[0]) if isinstance(config, DictConfig) else int(keys[0])
    if keys[1:]:
        set_leaf(config[key], keys[1:], value)
    else:
        config[key] = value


def restored(written: Any, environment: Mapping[str, Any]) -> Any:
    """Turn a `SavedConfig`'s `written` into its `public`. Nothing is resolved, because a resolver is code."""
    return mapped(lambda _, text: environment.get(text, unescaped(text)) if isinstance(text, str) else text, written)


def _environment_texts(values: dict[str, Any], config: DictConfig) -> dict[Keys, str]:
    """Return the unresolved text of each key that reads the environment, directly or through other keys."""
    written = dict(leaves(OmegaConf.to_container(config)))
    if not any("oc.env" in str(with_stand_ins(keys, text)[0]) for keys, text in written.items()):
        return {}  # Following the references is slow, and none of them can lead to a variable or a secret.

    def inlined(keys: Keys) -> Any:
        """Replace the references to other keys, which the saved config may lack."""

        def replacement(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0]
            name = match[1].lstrip(".")
            parents = keys[: len(name) - len(match[1])] if name != match[1] else ()
            target = (*parents, *re.findall(r"[^.\[\]]+", name))
            if target in written and variables_in(text := with_stand_ins(target, inlined(target))[0]):
                return text
            value = OmegaConf.create({"value": f"${{{'.'.join((*parents, name))}}}"}, parent=config).value
            return match[0] if OmegaConf.is_config(value) else escaped(str(value))

        with suppress(OmegaConfBaseException):
            if isinstance(written[keys], str) and "${" in written[keys]:
                return _REFERENCE.sub(replacement, written[keys])
        return written[keys]

    texts = {}
    by_value = {}
    for keys in written:
        if STAND_IN.search(str(text := inlined(keys))):
            texts[keys] = text
        elif variables_in(text):
            with suppress(OmegaConfBaseException):
                value = OmegaConf.to_container(OmegaConf.create([text], parent=config), resolve=True)[0]  # type: ignore[index]
                by_value[repr(value)] = text
                if value == _child(values, *keys):
                    texts[keys] = text
    # These values have another key in `config`: one of NeMo's, or that of a group which they refer to.
    moved = {keys: repr(value) for keys, value in leaves(values) if isinstance(value, str) and keys not in texts}
    return texts | {
        keys: by_value[shown] for keys, shown in moved.items() if shown in by_value and written.get(keys) is None
    }


def _hidden_in_group(keys: Keys, value: Any) -> Any:
    """Hide the text in a group that one interpolation gives, since any of it may be the secret."""
    return HIDDEN if isinstance(value, str) and keys[-1] != "_target_" else masked(value, *keys)


def _child(value: Any, *keys: str) -> Any:
    for key in keys:
        items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list) else ()
        value = next((item for name, item in items if str(name) == key), None)
    return value
