"""Builds the callbacks that `trainer.callbacks` names."""

from collections import UserString
from typing import Any

from hydra.errors import HydraException
from hydra.utils import instantiate
from lightning.pytorch import Callback

from isotron.configs.trainer import TrainerConfig
from isotron.errors import IsotronError


def configured_callbacks(config: TrainerConfig) -> list[Callback]:
    return [_build(key, entry) for key, entry in config.callback_entries().items()]


def _build(key: str, entry: dict[str, Any]) -> Callback:
    target = entry["_target_"]
    try:
        callback = instantiate(_with_text_kept(entry), _convert_="all")
    except HydraException as error:
        reason = str(error.__cause__ or error).splitlines()[0].rstrip(":.")
        advice = " Is its module on PYTHONPATH?" if isinstance(error.__cause__, ImportError) else ""
        raise IsotronError(f"{key} cannot be built from {target}: {reason}.{advice}") from error
    if not isinstance(callback, Callback):
        raise IsotronError(f"{key} is a {type(callback).__name__}, but should be a lightning.pytorch.Callback.")
    return callback


def _with_text_kept(value: Any) -> Any:
    """The config is resolved, so a `${` in it is text. Hydra would resolve it again, even if it were escaped."""
    if isinstance(value, dict):
        return {key: _with_text_kept(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_text_kept, value))
    is_at_risk = isinstance(value, str) and "${" in value
    return {"_target_": "builtins.str", "_args_": [UserString(value)]} if is_at_risk else value
