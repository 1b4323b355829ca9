"""Reads and writes the files in a run folder. This module needs no torch, so that `isotron runs` starts at once."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from isotron.atomic import written_aside
from isotron.configs.corpus_data import CorpusData
from isotron.configs.files import read_yaml
from isotron.configs.job import Job, parse_job
from isotron.configs.model import ModelConfig
from isotron.configs.saved_config import ENVIRONMENT_FILE, read_record, restored
from isotron.configs.secrets import STAND_IN, escaped, leaves, mapped, variables_in
from isotron.configs.section import flatten
from isotron.errors import IsotronError

DEFAULT_ROOT = "isotron_experiments"
CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
JOB_FILE = ".job"
"""Marks the folder of a training run. It holds the run's settings, so that a search need not parse the config."""
SCORED_FILE = ".scored"
"""Marks the folder of an `isotron validate`."""
CHOSEN_FILE = ".chosen"
"""The values of the keys that the config leaves to the model, such as the learning rate."""
STARTED_FILE = ".started"
"""The config with which the run was last started. A user may since have edited config.yaml in order to rerun it."""
IDENTITY_FILE = ".identity"
"""The identity with which the run was last started. Its checkpoints may be from before a change that was allowed."""
INPUTS_FILE = ".inputs"
"""The absolute paths of the run folder and of each file in its config, when the run was last started."""
_VALIDATED_FILE = ".validated"
"""The fingerprint of each version of the validation data, by the first step that it scored."""
_COUNT_OR_FRACTION = ("trainer.val_check_interval", "trainer.limit_val_batches", "trainer.limit_test_batches")


def write_record(path: Path, values: Mapping[Any, Any]) -> None:
    with written_aside(path) as draft:
        draft.write_text(json.dumps(values))


def model_dependent_values(config: ModelConfig) -> dict[str, Any]:
    """Return the values of the keys that may be left to the model."""
    values = {"hidden_dropout": config.hidden_dropout, "attention_dropout": config.attention_dropout}
    if config.classifier_dropout is not None:
        values["classifier_dropout"] = config.classifier_dropout
    window = {"data.seq_length": config.data.seq_length} if isinstance(config.data, CorpusData) else {}
    return flatten({**values, **window, "optim.lr": config.optim.lr}, "model")


def read_chosen(folder: Path) -> dict[str, Any]:
    return read_record(folder / CHOSEN_FILE)


def stored_job(folder: Path, name: str = CONFIG_FILE) -> Job | None:
    """Read a run's config as plain YAML. Environment variables have the values that they had in the run."""
    with suppress(OSError, TypeError, ValueError, yaml.YAMLError, IsotronError):
        written = read_yaml(folder / name)
        environment = read_record(folder / ENVIRONMENT_FILE)
        with suppress(IsotronError):
            return parse_job(dict(restored(written, environment)))
        # A copy may lack the hidden files. The keys that it then has no value for get their defaults.
        return parse_job(dict(restored(_without_unset_variables(written, environment), environment)))
    return None


def started_job(folder: Path) -> Job | None:
    """Read the config with which a run was last started, or else its config.yaml."""
    return stored_job(folder, STARTED_FILE) or stored_job(folder)


def write_job(folder: Path, job: Job, switched_off: Iterable[str] = ()) -> None:
    """Write a run's config, with the `switched_off` keys of `exp_manager` set to false."""
    before: dict[tuple[str, ...], Any] = {}
    with suppress(OSError, ValueError, yaml.YAMLError, IsotronError):
        before = dict(leaves(read_yaml(folder / CONFIG_FILE)))
    given = dict(leaves(job.values))

    def kept(keys: tuple[str, ...], text: Any) -> Any:
        """Keep a secret that the file already has. The job may be run from this file, which is its only copy."""
        is_there = STAND_IN.search(str(text)) and keys in given and before.get(keys) == escaped(given[keys])
        return before[keys] if is_there else text

    started = {"config_version": job.config_version} | job.saved.written
    values = mapped(kept, started)
    for key in switched_off:
        if key in (values.get("exp_manager") or {}):
            values["exp_manager"][key] = False
    if job.saved.environment:  # Written first, and with its earlier entries, so it fits whichever config a kill leaves.
        write_record(folder / ENVIRONMENT_FILE, read_record(folder / ENVIRONMENT_FILE) | job.saved.environment)
    _write_yaml(folder / CONFIG_FILE, values)
    _write_yaml(folder / STARTED_FILE, started)


def stand_ins(folder: Path) -> list[str]:
    """List the variables that a run's config has in place of secrets that were typed out."""
    return list(dict.fromkeys(STAND_IN.findall((folder / CONFIG_FILE).read_text("utf-8"))))


def public_settings(job: Job) -> dict[str, Any]:
    """Return a job's values under dotted keys, without its secrets, as they will be read from its run folder."""
    return flatten(job.public_values)


def is_same_setting(key: str, one: Any, other: Any) -> bool:
    """Compare two values of a key. For a key that takes a count or a fraction, 1 is not 1.0."""
    return bool(one == other) and (key not in _COUNT_OR_FRACTION or type(one) is type(other))


def changed_settings(job: Job, stored: Job) -> list[str]:
    """List the keys to which a run's own config gives another value. Secrets that it lacks cannot be compared."""
    before, public = flatten(stored.values), public_settings(job)
    return [
        key
        for key, value in flatten(job.values).items()
        if not any(is_same_setting(key, before.get(key, value), now) for now in (value, public.get(key, value)))
    ]


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Read the rows of metrics, skipping lines that a kill cut short and the NUL bytes that a power cut leaves."""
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
    """Record the fingerprints of the validation data up to `last_scored` and after it. An empty one means no data."""
    stored = _validation_history(folder)
    history = {first: data for first, data in stored.items() if first <= last_scored} or {0: before}
    if now and now != history[max(history)]:
        history[last_scored + 1] = now
    if history != stored:
        write_record(folder / _VALIDATED_FILE, history)


def comparable(folder: Path, rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Drop from a run's `rows` the scores on earlier validation data, which cannot be compared with the latest."""
    history = _validation_history(folder)

    def data_of(row: dict[str, Any]) -> str | None:
        return history.get(max((first for first in history if first <= row["global_step"]), default=0))

    rows = list(rows)
    latest = next((data_of(row) for row in reversed(rows) if "val_loss" in row), None)
    return [
        row if data_of(row) == latest else {name: value for name, value in row.items() if not name.startswith("val_")}
        for row in rows
    ]


def _validation_history(folder: Path) -> dict[int, str]:
    with suppress(ValueError):
        return {int(first): data for first, data in read_record(folder / _VALIDATED_FILE).items()}
    return {}


def _write_yaml(path: Path, values: Any) -> None:
    with written_aside(path) as draft:
        draft.write_text(yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True), "utf-8")


def _without_unset_variables(written: Any, environment: Mapping[str, Any]) -> Any:
    if not isinstance(written, dict):
        return written
    known = {key: item for key, item in written.items() if not variables_in(item) or item in environment}
    return {key: _without_unset_variables(item, environment) for key, item in known.items()}


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote text that OmegaConf would take for a number, such as 1e3, or that has unusual line breaks."""
        needs_quotes = not text.isprintable() or re.fullmatch(r"[-+]?[\d_.]+[eE][-+]?\d+", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if needs_quotes else None)


_Dumper.add_representer(str, _Dumper.represent_text)
