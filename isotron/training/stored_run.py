"""Reads what a run left in its folder. It needs no torch, so that `isotron runs` answers at once."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from isotron.configs.data import CorpusData
from isotron.configs.job import Job, parse_job
from isotron.configs.model import ModelConfig
from isotron.configs.secrets import Unresolved
from isotron.configs.section import flatten
from isotron.errors import IsotronError

DEFAULT_ROOT = "isotron_experiments"
CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
JOB_FILE = ".job"
"""It marks the folder of a training run."""
SCORED_FILE = ".scored"
"""It marks the folder of an `isotron validate`."""
CHOSEN_FILE = ".chosen"
"""The values of the keys that the config leaves to the model, such as the learning rate."""


def model_dependent_values(config: ModelConfig) -> dict[str, Any]:
    """Give the values of the keys that may be left to the model."""
    values = {"hidden_dropout": config.hidden_dropout, "attention_dropout": config.attention_dropout}
    window = {"data.seq_length": config.data.seq_length} if isinstance(config.data, CorpusData) else {}
    return flatten({**values, **window, "optim.lr": config.optim.lr}, "model")


def read_chosen(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / CHOSEN_FILE).read_bytes()))
    return {}


def stored_job(folder: Path) -> Job | None:
    with suppress(OSError, TypeError, ValueError, yaml.YAMLError, IsotronError):
        text = (folder / CONFIG_FILE).read_text("utf-8")
        return parse_job(dict(_unescaped(yaml.safe_load(text))))
    return None


def public_settings(job: Job) -> dict[str, Any]:
    """Give a job's values under dotted keys, without its secrets, as they will be read from its run folder."""
    return flatten(_unescaped(escaped(job.public_values)))


def changed_settings(job: Job, stored: Job) -> list[str]:
    """List the keys to which a run's own config gives another value. Secrets that it lacks cannot be compared."""
    before, public = flatten(stored.values), public_settings(job)
    return [key for key, value in flatten(job.values).items() if before.get(key, value) not in (value, public[key])]


def is_from_0_1(stored: Job) -> bool:
    """Tell whether a run's own config is from Isotron 0.1, which wrote no version."""
    return stored.values.get("config_version", 1) == 1


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Without what a kill cut short, and without the NUL bytes that a power cut leaves in place of lines."""
    path = folder / METRICS_FILE
    rows = []
    for line in path.read_bytes().replace(b"\0", b"\n").splitlines() if path.exists() else ():
        with suppress(ValueError):
            row = json.loads(line)
            if isinstance(row, dict) and isinstance(row.get("global_step"), int):
                rows.append(row)
    return rows


def logged_names(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def escaped(value: Any) -> Any:
    """The config is resolved, so a `${` that is left in it is text. It must stay text when read again."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item) for item in value]
    if isinstance(value, Unresolved):
        return str(value)
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _unescaped(value: Any) -> Any:
    """Undo `escaped`. A run's config is read as plain YAML, because a resolver is code."""
    if isinstance(value, dict):
        return {key: _unescaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unescaped(item) for item in value]
    return value.replace(r"\${", "${") if isinstance(value, str) else value
