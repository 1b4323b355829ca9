"""Runs a command that takes a recipe as a Hydra app, without Hydra's own output folders, and prints its help."""

import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from isotron import configs
from isotron.allocator import keep_freed_memory
from isotron.commands.console import configure_console, explained_failures, output
from isotron.commands.file_names import require_files
from isotron.commands.hydra_arguments import read_arguments
from isotron.commands.hydra_guards import guard_config, guarded_configs, plain_job_failures, without_typed_secrets
from isotron.commands.launch.ranks import warm_up_for
from isotron.commands.launch.submitit_jobs import explained_job_failures, is_elsewhere, join_local_tasks, sweep_folder
from isotron.commands.main import COMMANDS, collect_garbage_rarely
from isotron.configs.hydra_errors import explained_hydra_errors
from isotron.configs.job import RECIPES, Job, Sweep, parse_job
from isotron.configs.paths import note_run_folder
from isotron.configs.saved_config import fill_unset
from isotron.configs.section import flatten, nemo_resolvers
from isotron.errors import IsotronError, printable_text
from isotron.parallel.environment import configure_cuda
from isotron.process_state import redact_output
from isotron.progress import console
from isotron.redaction import redacted
from isotron.runs.stored_run import CONFIG_FILE

RECIPE_FOLDER = Path(configs.__file__).parent

COMMON_KEYS = {
    "model.restore_from_path": "a folder or hf://org/name; by default a tiny random model",
    "model.data.train_ds.file_names": "record files, as [a.jsonl,b.csv]",
    "model.data.validation_ds.file_names": "the same, for validation",
    "model.data.train_ds.max_seq_length": "the most tokens of a record",
    "model.data.data_prefix": "text files, a folder or a .bin/.idx prefix, for the *_pretrain recipes",
    "model.global_batch_size": "samples in a step",
    "model.micro_batch_size": "samples at once; by default the job chooses what is fastest and fits",
    "device_memory_gib": "the memory that the job may use, of one GPU or of one CPU rank",
    "model.optim.lr": "the peak learning rate",
    "model.peft.peft_scheme": "lora trains adapters only",
    "trainer.max_steps": "the run's length",
    "trainer.devices": "ranks on each node",
    "trainer.precision": "bf16, 16 or 32",
    "exp_manager.explicit_log_dir": "the run's folder",
}

_PLAN_KEYS = {
    "trainer.accelerator": "gpu plans for GPUs, even on a machine without one",
    "trainer.num_nodes": "nodes, each of trainer.devices ranks",
    "plan_file": "also write the figures there, as JSON",
}

_OPTIONS = {
    "--config-name RECIPE --help": "all of that recipe's keys",
    "--config-path DIR": "read the config from your own folder",
    "--cfg job": "print the config, and run nothing",
    "--multirun key=1,2": "run a job for each value",
}


def run_app(command: str, arguments: Sequence[str], run: Callable[[Job], None] | None = None) -> None:
    """Compose each job of the command line, and pass it to `run`, by default the `main` of the command's module."""
    warnings.filterwarnings("ignore", ".*Defaults list is missing `_self_`")  # NeMo's T5 config lacks it.
    warnings.filterwarnings("ignore", "provider=.* is not available")  # A file that is needed from there is an error.
    line = read_arguments(arguments)
    config = line.options.get("--config-name")
    if "--help" in line.options:
        print(help_text(command))
        if not config:
            return
        print("\nThis config's keys:\n")  # Hydra goes on to print them.
    if not config and not {"--hydra-help", "--version"} & set(line.options):
        raise IsotronError(f"Name a recipe with --config-name: {', '.join(RECIPES)}.")
    options = line.option_words()
    if "--config-dir" not in line.options:  # So that a config anywhere can build on a recipe.
        options = ["--config-dir", str(RECIPE_FOLDER), *options]

    @hydra.main(config_path=str(RECIPE_FOLDER), version_base="1.3")
    def app(cfg: DictConfig) -> None:
        # submitit pickles this function with everything it refers to, so none of that may hold a lock.
        _run_job(command, cfg, run)

    # Without HYDRA_FULL_ERROR, Hydra prints every error itself and exits.
    with (
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        tempfile.TemporaryDirectory() as scratch,
        sweep_folder(scratch) as sweep_dir,
    ):
        overrides = list(map(without_typed_secrets, line.overrides))
        defaults = [
            f"hydra.run.dir='{scratch}'",
            f"hydra.sweep.dir='{sweep_dir}'",
            "hydra.output_subdir=null",
            "hydra/job_logging=none",
            "hydra/hydra_logging=none",
            "hydra.help.template='$CONFIG'",
        ]
        given = {override.partition("=")[0] for override in overrides}
        overrides = [default for default in defaults if default.partition("=")[0] not in given] + overrides
        argv = [f"isotron {command}", *overrides, *options]
        with (
            patch.object(sys, "argv", argv),
            explained_hydra_errors(config, job=_run_job),
            guarded_configs(line.options.get("--package")),
            nemo_resolvers(),
            explained_job_failures(),
            plain_job_failures(),
        ):
            app()


def _run_job(command: str, cfg: DictConfig, run: Callable[[Job], None] | None) -> None:
    state = HydraConfig.get()
    has_own_process = state.mode == RunMode.MULTIRUN and is_elsewhere(state.launcher._target_)
    if has_own_process:
        redact_output()
        guard_config(cfg)  # Hydra has composed it anew in this process, and submitit will store it.
        collect_garbage_rarely()
        keep_freed_memory()
        join_local_tasks()
    try:
        with explained_failures():
            job = _job_of(cfg, is_planned=command == "plan")
            if job.note and os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
                console.print(job.note, style="dim")
            if command == "train" and job.split != "validation":
                raise IsotronError("split chooses what `isotron validate` scores. Training has no use for it.")
            require_files(job, command)
            configure_cuda(job)
            (run or _import_command(command, job))(job)
    except IsotronError as error:
        if not has_own_process:
            sys.exit(f"Error: {error}")  # Hydra would hold it back until the end of a sweep.
        console.print(f"Error: {error}")  # This goes to the job's log. Hydra passes the error on to the command.
        raise IsotronError(str(error)) from None  # submitit stores an error's arguments, and these have no secret.
    except Exception:
        if not has_own_process:
            raise
        report = printable_text(redacted(traceback.format_exc()))
        print(report, file=sys.stderr)
        raise IsotronError(f"A job of the sweep failed.\n{report}") from None


def _import_command(command: str, job: Job) -> Callable[[Job], None]:
    """Import a command's `main`, which takes seconds. The ranks' fork server does its own imports meanwhile."""
    if command != "check-data":
        warm_up_for(job.trainer.devices or (2 if command == "verify" else 1))
    configure_console()  # Some libraries read their settings on import, and Lightning resets its own.
    module = import_module(f"isotron.commands.{command.replace('-', '_')}")
    configure_console()
    return module.main


def job_overrides() -> list[str]:
    """Return the running job's overrides. Interpolations stay unresolved, since one may stand for a secret."""
    overrides: Any = OmegaConf.to_container(HydraConfig.get().overrides.task)
    return overrides


def _job_of(cfg: DictConfig, is_planned: bool) -> Job:
    state = HydraConfig.get()
    for source in state.runtime.config_sources:
        if source.schema == "file" and state.job.config_name in ("config", CONFIG_FILE):
            fill_unset(cfg, Path(source.path))
            note_run_folder(cfg, Path(source.path, CONFIG_FILE), job_overrides())
    job = parse_job(cfg, is_planned=is_planned)
    if state.mode != RunMode.MULTIRUN:
        return job
    overrides = [override.removeprefix("++").replace("\\:", ":") for override in job_overrides()]
    output.print(f"Job {state.job.num}: {' '.join(overrides)}")
    manager = cfg.get("exp_manager") or {}
    if "explicit_log_dir" in manager and OmegaConf.is_interpolation(manager, "explicit_log_dir"):
        return job  # The user names each job's folder.
    return replace(job, sweep=Sweep(int(state.job.num), _swept_keys(state, job)))


def _swept_keys(state: Any, job: Job) -> tuple[str, ...]:
    """List the keys that the sweep varies. A job sees only its own values, so read them from multirun.yaml."""
    path = Path(state.sweep.dir) / "multirun.yaml"
    given = yaml.safe_load(path.read_text())["hydra"]["overrides"]["task"] if path.exists() else None
    overrides = OverridesParser.create().parse_overrides(given or job_overrides())
    swept = [each.key_or_group for each in overrides if given is None or each.is_sweep_override()]
    swept += [key.lstrip("+") for key in state.sweeper.get("params") or ()]
    keys = list(flatten(job.values))
    if swept and all(any(f"{key}.".startswith(f"{each}.") for key in keys) for each in swept):
        return tuple(swept)
    # A config group may set any key, except those that the command line fixes for all jobs.
    fixed = {each.key_or_group for each in overrides} - set(swept)
    return tuple(key for key in keys if key not in fixed)


def help_text(command: str) -> str:
    first_lines = {name: (RECIPE_FOLDER / f"{name}.yaml").read_text("utf-8").splitlines()[0] for name in RECIPES}
    recipes = _table("recipes", {name: line.removeprefix("# ") for name, line in first_lines.items()})
    keys = _table("common keys", COMMON_KEYS | (_PLAN_KEYS if command == "plan" else {}))
    usage = f"usage: isotron {command} --config-name RECIPE [key=value ...]"
    return "\n\n".join([COMMANDS[command], usage, recipes, keys, _table("options", _OPTIONS)])


def _table(heading: str, rows: dict[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join([f"{heading}:", *(f"  {name:{width}}  {text}" for name, text in rows.items())])
