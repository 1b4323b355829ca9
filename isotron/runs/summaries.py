"""Finds the runs under a folder, and summarises the settings and the best metrics of each."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from isotron.configs.job import Job
from isotron.configs.predictions import BUILT_IN_METRICS, prediction_configs
from isotron.configs.section import flatten
from isotron.errors import printable
from isotron.runs import stored_run

_INSIDE_A_RUN = ("checkpoints", "model", "wandb")
# These keys only say where a run's files and metrics go.
_NOT_COMPARED = ("exp_dir", "name", "explicit_log_dir", "wandb_logger_kwargs", "mlflow_logger_kwargs")


class Best(NamedTuple):
    value: float
    step: int
    mode: str
    """One of min and max, or last if nothing says which is better."""


@dataclass(frozen=True)
class RunSummary:
    folder: Path
    step: int | None
    settings: dict[str, Any]
    best: dict[str, Best]


def find_runs(root: Path, warn: Callable[[str], None]) -> list[RunSummary]:
    runs = []
    for parent, subfolders, files in os.walk(root, onerror=lambda error: warn(printable(error))):
        folder = Path(parent)
        is_marked = stored_run.JOB_FILE in files or stored_run.SCORED_FILE in files
        # A copy may lack the hidden files.
        job = stored_run.stored_job(folder) if is_marked or stored_run.METRICS_FILE in files else None
        if job is not None:
            try:
                runs.append(_summary(folder, job))
            except OSError as error:
                warn(f"{printable(folder)} is left out: {printable(error)}")
        elif is_marked:
            warn(f"{printable(folder)} is left out, because its {stored_run.CONFIG_FILE} cannot be read.")
        skipped = _INSIDE_A_RUN if job else ()
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name not in skipped)
        subfolders.sort(key=lambda name: int(name) if name.isdecimal() else -1)  # A sweep's jobs.
    return runs


def differing_keys(runs: Sequence[RunSummary]) -> list[str]:
    """List the keys in which runs differ, except those that only some can have, and those inherited from train_ds."""
    differing = []
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        recipes = {run.settings["recipe"] for run in runs if key in run.settings}
        settings = [run.settings for run in runs if run.settings["recipe"] in recipes]
        if key.startswith("model.peft.lora_tuning."):
            settings = [each for each in settings if key in each]
        inherited = key.replace(".validation_ds.", ".train_ds.").replace(".test_ds.", ".train_ds.")
        is_inherited = inherited != key and not key.endswith(".file_names")
        if is_inherited and all(inherited in each and each.get(key) == each[inherited] for each in settings):
            continue
        if not all(stored_run.is_same_setting(key, each.get(key), settings[0].get(key)) for each in settings):
            differing.append(key)
    return differing


def _summary(folder: Path, job: Job) -> RunSummary:
    rows = stored_run.comparable(folder, stored_run.read_metrics(folder))
    best = {}
    for name, mode in _modes(job, rows).items():
        scores = [Best(row[name], row["global_step"], mode) for row in rows if isinstance(row.get(name), int | float)]
        if scores:
            pick = min if mode == "min" else max
            best[name] = scores[-1] if mode == "last" else pick(scores, key=lambda score: score.value)
    step = max((row["global_step"] for row in rows), default=None)
    return RunSummary(folder, step, _settings(job, stored_run.read_chosen(folder)), best)


def _modes(job: Job, rows: Sequence[dict[str, Any]]) -> dict[str, str]:
    """Choose the metrics that get a column, and say for each which of its values is the best."""
    modes = {"val_loss": "min", "test_loss": "min"}
    if not any(name in row for row in rows for name in modes):
        modes["reduced_train_loss"] = "min"
    for prefix, predicting in zip(("val", "test"), prediction_configs(job.model.data).values(), strict=True):
        for name, metric in predicting.main_values(stored_run.logged_names(rows), prefix).items():
            modes[name] = "max" if metric in BUILT_IN_METRICS else "last"
    manager = job.exp_manager
    stopping = [manager.early_stopping_callback_params] if manager.create_early_stopping_callback else []
    return modes | {each.monitor: each.direction for each in (*stopping, manager.checkpoint_callback_params)}


def _settings(job: Job, chosen: dict[str, Any]) -> dict[str, Any]:
    """Flatten a job's settings with the defaults filled in, so that spelling one out makes no difference."""
    model = asdict(job.model)
    del model["left_to_model"]  # Those keys hold placeholders, and `chosen` has their values.
    if (lora := job.model.peft.lora) is None:
        del model["peft"]["lora_tuning"]
    elif not job.model.peft.restore_from_path:  # Otherwise, a null stands for the restored adapters' value.
        model["peft"]["lora_tuning"] |= {"adapter_dim": lora.adapter_dim, "target_modules": lora.target_modules}
    model["objective"] = (job.public_values.get("model") or {}).get("objective")
    model |= model.pop("architecture") | model.pop("options")
    manager = {key: value for key, value in asdict(job.exp_manager).items() if key not in _NOT_COMPARED}
    for key in ("checkpoint_callback_params", "early_stopping_callback_params"):
        manager[key]["mode"] = getattr(job.exp_manager, key).direction
    trainer = asdict(job.trainer) | {"callbacks": (job.public_values.get("trainer") or {}).get("callbacks")}
    groups = {"model": model, "trainer": trainer, "exp_manager": manager}
    return flatten({"recipe": job.recipe, "split": job.split, **groups}) | chosen
