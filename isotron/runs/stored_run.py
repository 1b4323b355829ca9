"""Reads what a run left in its folder. It needs no torch, so that `isotron runs` answers at once."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from isotron.atomic import written_aside
from isotron.configs.data import CorpusData
from isotron.configs.files import read_json_value, read_yaml
from isotron.configs.job import Job, parse_job
from isotron.configs.model import ModelConfig
from isotron.configs.saved_config import ENVIRONMENT_FILE, read_environment, restored
from isotron.configs.secrets import STAND_IN, escaped, leaves, mapped, variables_in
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
STARTED_FILE = ".started"
"""The config with which the run was last started. A user may have edited config.yaml since, to run that."""
_HISTORY_FILE = ".validated"
"""For each change of the data, it has the first step that the new data scored, and that data's fingerprint."""
_COUNTS_OR_SHARES = ("trainer.val_check_interval", "trainer.limit_val_batches", "trainer.limit_test_batches")


def model_dependent_values(config: ModelConfig) -> dict[str, Any]:
    """Give the values of the keys that may be left to the model."""
    values = {"hidden_dropout": config.hidden_dropout, "attention_dropout": config.attention_dropout}
    window = {"data.seq_length": config.data.seq_length} if isinstance(config.data, CorpusData) else {}
    return flatten({**values, **window, "optim.lr": config.optim.lr}, "model")


def read_chosen(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(read_json_value(folder / CHOSEN_FILE))
    return {}


def stored_job(folder: Path, name: str = CONFIG_FILE) -> Job | None:
    """Read a run's config as plain YAML. What it took from the environment has the value that it had in the run."""
    with suppress(OSError, TypeError, ValueError, yaml.YAMLError, IsotronError):
        written = read_yaml(folder / name)
        environment = read_environment(folder)
        with suppress(IsotronError):
            return parse_job(dict(restored(written, environment)))
        # A copy may lack the hidden files. The keys that it then has no value for get their defaults.
        return parse_job(dict(restored(_without_unknown(written, environment), environment)))
    return None


def started_job(folder: Path) -> Job | None:
    """Read the config with which a run was last started. A run of Isotron 0.1 has only its config.yaml."""
    return stored_job(folder, STARTED_FILE) or stored_job(folder)


def write_job(folder: Path, job: Job, switched_off: Iterable[str] = ()) -> None:
    """Write a run's config, with the `switched_off` keys of `exp_manager` set to false."""
    before: dict[tuple[str, ...], Any] = {}
    with suppress(OSError, ValueError, yaml.YAMLError, IsotronError):
        before = dict(leaves(read_yaml(folder / CONFIG_FILE)))
    given = dict(leaves(job.values))

    def kept(keys: tuple[str, ...], text: Any) -> Any:
        """Leave a secret that the file already has. The job may be run from this file, which is its only copy."""
        is_there = STAND_IN.search(str(text)) and keys in given and before.get(keys) == escaped(given[keys])
        return before[keys] if is_there else text

    started = {"config_version": job.config_version} | job.saved.written
    values = mapped(kept, started)
    for key in switched_off:
        if key in (values.get("exp_manager") or {}):
            values["exp_manager"][key] = False
    if job.saved.environment:  # First, and with the earlier entries, so that it fits whichever config a kill leaves.
        with written_aside(folder / ENVIRONMENT_FILE) as draft:
            draft.write_text(json.dumps(read_environment(folder) | job.saved.environment))
    _write_yaml(folder / CONFIG_FILE, values)
    _write_yaml(folder / STARTED_FILE, started)


def stand_ins(folder: Path) -> list[str]:
    """List the variables that a run's config has in place of secrets that were typed out."""
    return list(dict.fromkeys(STAND_IN.findall((folder / CONFIG_FILE).read_text("utf-8"))))


def public_settings(job: Job) -> dict[str, Any]:
    """Give a job's values under dotted keys, without its secrets, as they will be read from its run folder."""
    return flatten(job.public_values)


def is_same_setting(key: str, one: Any, other: Any) -> bool:
    """Compare two values of a key. Where it takes a count or a share, 1 is not 1.0."""
    return bool(one == other) and (key not in _COUNTS_OR_SHARES or type(one) is type(other))


def changed_settings(job: Job, stored: Job) -> list[str]:
    """List the keys to which a run's own config gives another value. Secrets that it lacks cannot be compared."""
    before, public = flatten(stored.values), public_settings(job)
    return [
        key
        for key, value in flatten(job.values).items()
        if not any(is_same_setting(key, before.get(key, value), now) for now in (value, public.get(key, value)))
    ]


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


def record_validation_data(folder: Path, last_scored: int, before: str, now: str) -> None:
    """Note the fingerprints of the validation data up to `last_scored` and after it. An empty one means no data."""
    stored = _history(folder)
    history = {first: data for first, data in stored.items() if first <= last_scored} or {0: before}
    if now and now != history[max(history)]:
        history[last_scored + 1] = now
    if history != stored:
        with written_aside(folder / _HISTORY_FILE) as draft:
            draft.write_text(json.dumps(history))


def comparable(folder: Path, rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Remove from a run's `rows` of metrics the scores on other validation data than the latest scores are on."""
    history = _history(folder)

    def data_of(row: dict[str, Any]) -> str | None:
        return history.get(max((first for first in history if first <= row["global_step"]), default=0))

    rows = list(rows)
    latest = next((data_of(row) for row in reversed(rows) if "val_loss" in row), None)
    return [
        row if data_of(row) == latest else {name: value for name, value in row.items() if not name.startswith("val_")}
        for row in rows
    ]


def _history(folder: Path) -> dict[int, str]:
    with suppress(OSError, ValueError, AttributeError):
        return {int(first): data for first, data in read_json_value(folder / _HISTORY_FILE).items()}
    return {}


def _write_yaml(path: Path, values: Any) -> None:
    with written_aside(path) as draft:
        draft.write_text(yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True), "utf-8")


def _without_unknown(written: Any, environment: Mapping[str, Any]) -> Any:
    if not isinstance(written, dict):
        return written
    known = {key: item for key, item in written.items() if not variables_in(item) or item in environment}
    return {key: _without_unknown(item, environment) for key, item in known.items()}


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote text that OmegaConf would take for a number, such as 1e3, or that has unusual line breaks."""
        needs_quotes = not text.isprintable() or re.fullmatch(r"[-+]?[\d_.]+[eE][-+]?\d+", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if needs_quotes else None)


_Dumper.add_representer(str, _Dumper.represent_text)
