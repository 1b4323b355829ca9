"""Applies a dict of overrides to a config. Its values are Python's, so Hydra's grammar plays no part."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from isotron.configs.secrets import escaped
from isotron.errors import IsotronError

_RECORDS_GO_ELSEWHERE = "A config names files. Give records in memory to the trainer: trainer.fit(model, records)."


def dotted(overrides: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested keys into dotted ones, except the labels of class weights, which may have dots themselves."""
    flat = {}
    for name, value in overrides.items():
        key = f"{prefix}.{name}" if prefix else str(name).lstrip("+")
        is_group = isinstance(value, Mapping) and key != "model.loss.class_weights"
        flat.update(dotted(value, key) if is_group else {key: value})
    return flat


def apply_overrides(config: DictConfig, overrides: Mapping[str, Any]) -> None:
    """Set each dotted key. An unknown one is added, so that the schema reports it with all others."""
    for key, value in overrides.items():
        try:
            OmegaConf.update(config, key, _config_value(key, value), merge=False, force_add=True)
        except (OmegaConfBaseException, LookupError, TypeError, ValueError) as error:
            raise IsotronError(f"Cannot set {key}: {str(error).splitlines()[0]}") from error


def _config_value(key: str, value: Any) -> Any:
    """Convert a value to the types that a config holds. Text stays as it is, even if it has `${`."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return escaped(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_config_value(key, item) for item in value]
    is_data = key.startswith("model.data.") and not key.startswith("model.data.chat_template_kwargs")
    if isinstance(value, Mapping) and not is_data:
        return {_config_value(key, name): _config_value(key, item) for name, item in value.items()}
    advice = _RECORDS_GO_ELSEWHERE if is_data else "Give text, a path, a number, a bool, None, a list or a dict."
    raise IsotronError(f"{key} cannot hold a value of the type {type(value).__name__}. {advice}")
