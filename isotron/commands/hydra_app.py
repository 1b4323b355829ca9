"""Runs a recipe command as a Hydra app, which leaves no folders of Hydra's own behind."""

import copy
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest.mock import patch

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from isotron import configs
from isotron.commands.console import output
from isotron.commands.failures import explained_failures
from isotron.commands.main import COMMANDS
from isotron.configs.compose import allow_unknown_key, explain_hydra_error
from isotron.configs.job import RECIPES, Job, parse_job
from isotron.configs.section import nemo_resolvers
from isotron.errors import IsotronError
from isotron.progress import console

_RECIPE_FOLDER = str(Path(configs.__file__).parent)


def run_app(command: str, arguments: Sequence[str], run: Callable[[Job], None]) -> None:
    warnings.filterwarnings("ignore", ".*Defaults list is missing `_self_`")  # As in NeMo's T5 file.
    options, overrides = _sort_arguments(arguments)
    if not {"--config-name", "-cn", "--help", "-h", "--hydra-help"} & set(options):
        raise IsotronError(f"Name a recipe with --config-name: {', '.join(RECIPES)}.")
    if not {"--config-dir", "-cd"} & set(options):  # So that a config anywhere can build on a recipe.
        options = ["--config-dir", _RECIPE_FOLDER, *options]

    @hydra.main(config_path=_RECIPE_FOLDER, version_base="1.3")
    def app(cfg: DictConfig) -> None:
        try:
            with explained_failures():
                job = parse_job(_in_its_own_folder(cfg))
                if job.note and os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
                    console.print(job.note, style="dim")
                run(job)
        except IsotronError as error:
            sys.exit(f"Error: {error}")  # Hydra would hold it back until the end of a sweep.

    usage = f"isotron {command} --config-name RECIPE [key=value ...]"
    help_text = f"{COMMANDS[command]}\n\nusage: {usage}\nrecipes: {', '.join(RECIPES)}\n\n$CONFIG\n$FLAGS_HELP"
    with tempfile.TemporaryDirectory() as scratch:
        defaults = [
            f"hydra.run.dir='{scratch}'",
            f"hydra.sweep.dir='{scratch}'",
            "hydra.output_subdir=null",
            "hydra/job_logging=none",
            "hydra/hydra_logging=none",
            f'hydra.help.template="{help_text}"',
        ]
        given = {override.partition("=")[0] for override in overrides}
        overrides = [default for default in defaults if default.partition("=")[0] not in given] + overrides
        argv = [f"isotron {command}", *overrides, *options]
        # Without that variable, Hydra prints every error its own way and exits.
        with patch.object(sys, "argv", argv), patch.dict(os.environ, HYDRA_FULL_ERROR="1"), nemo_resolvers():
            try:
                app()
            except HydraException as error:
                raise IsotronError(explain_hydra_error(error)) from error
            except yaml.YAMLError as error:
                raise IsotronError(f"The config is not valid YAML: {error}") from error


def _sort_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Hydra's options, and the overrides. Hydra itself takes overrides only in one unbroken run."""
    options: list[str] = []
    overrides: list[str] = []
    for argument in arguments:
        if argument.startswith("-"):
            options += argument.split("=", 1)
        elif "=" in argument or argument.startswith("~"):
            overrides.append(allow_unknown_key(argument))
        else:
            options.append(argument)
    for i, option in enumerate(options[:-1]):
        if option in ("--config-path", "-cp") and "://" not in options[i + 1]:
            if not Path(options[i + 1]).is_dir():
                raise IsotronError(f"{option} should be a folder, not {options[i + 1]}. --config-name names the file.")
            options[i + 1] = str(Path(options[i + 1]).absolute())  # Hydra would look beside this file.
    return options, overrides


def _in_its_own_folder(cfg: DictConfig) -> DictConfig:
    """The jobs of a sweep never share a run folder, even if they differ only in speed."""
    state = HydraConfig.get()
    if state.mode != RunMode.MULTIRUN:
        return cfg
    overrides = [override.removeprefix("++").replace("\\:", ":") for override in state.overrides.task]
    output.print(f"Job {state.job.num}: {' '.join(overrides)}")
    cfg = copy.deepcopy(cfg)
    manager = cfg.get("exp_manager")
    if not isinstance(manager, DictConfig):
        return cfg
    with open_dict(manager):
        if manager.get("explicit_log_dir") is None:
            manager.name = f"{manager.get('name') or cfg.get('recipe')}-{state.job.num}"
        elif not OmegaConf.is_interpolation(manager, "explicit_log_dir"):
            manager.explicit_log_dir = f"{manager.explicit_log_dir}/{state.job.num}"
    return cfg
