"""Keeps secrets away from Hydra, which prints and stores what it is given, and checks the classes that it would build.

A secret that was typed out moves into an environment variable of the command, which its ranks and jobs inherit.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any
from unittest.mock import patch

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.plugins.plugin import Plugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from isotron.configs.overrides import spelled
from isotron.configs.saved_config import set_leaf
from isotron.configs.secrets import Keys, conceal_secrets, leaves, mapped, with_stand_ins
from isotron.configs.targets import find_class
from isotron.errors import IsotronError, did_you_mean
from isotron.progress import console

_HYDRAS_KINDS = (Plugin, Callback, logging.Handler, logging.Formatter, logging.Filter)
_CLASS_KEYS = ("_target_", "class", "()")  # The last two are those of `logging.config`.


def without_typed_secrets(override: str) -> str:
    """Move the secrets of an override into the environment. Each value of a sweep gets variables of its own."""
    parser = OverridesParser.create()
    key = override.partition("=")[0]
    try:
        parsed = parser.parse_override(override)
        choices = list(parsed.sweep_string_iterator()) if parsed.is_choice_sweep() else None
    except HydraException:  # Hydra reports it.
        return override
    if parsed.is_sweep_override() and choices is None:
        return override
    keys = tuple(parsed.key_or_group.split("."))
    given = [parser.parse_override(f"{key}={each}").value() for each in choices] if choices else [parsed.value()]
    moved = [_moved(keys, value, f"_{i}" if choices else "") for i, value in enumerate(given)]
    return override if moved == given else f"{key}={','.join(map(spelled, moved))}"


@contextmanager
def guarded_configs(package: str | None = None) -> Iterator[None]:
    """Guard each config as soon as Hydra has composed it. Hydra has no hook that comes before it acts on one.

    `package` is the part that --package asks to see, which the config must have.
    """
    load = ConfigLoaderImpl.load_configuration

    def load_and_guard(*arguments: Any, **options: Any) -> DictConfig:
        config = load(*arguments, **options)
        guard_config(config)
        if package not in (None, "_global_") and OmegaConf.select(config, str(package)) is None:
            advice = did_you_mean(str(package), map(str, config))
            raise IsotronError(f"--package is {package}, which the config does not set.{advice}")
        return config

    with patch.object(ConfigLoaderImpl, "load_configuration", load_and_guard):
        yield


@contextmanager
def plain_job_failures() -> Iterator[None]:
    """Let a failed job raise its error without the line that Hydra prints first. In a sweep, name the job instead."""
    read = vars(JobReturn)["return_value"]

    def return_value(job: JobReturn) -> Any:
        if job.status == JobStatus.FAILED and job.hydra_cfg and job.hydra_cfg.hydra.mode == RunMode.MULTIRUN:
            overrides = " ".join(override.lstrip("+") for override in job.overrides or ())
            console.print(f"This job of the sweep failed: {overrides}")
        with redirect_stderr(StringIO()):
            return read.fget(job)

    with patch.object(JobReturn, "return_value", read.getter(return_value)):
        yield


def guard_config(config: DictConfig) -> None:
    """Move the secrets that a config has typed out into the environment, and check the classes under `hydra`."""
    written = OmegaConf.to_container(config)
    conceal_secrets(written)
    for keys, value in leaves(written):
        if keys[0] == "hydra" and keys[-1] in _CLASS_KEYS:
            _check_class(config, keys, value)
        elif keys[:2] != ("hydra", "overrides") and (moved := _moved(keys, value)) is not value:
            set_leaf(config, keys, moved)


def _moved(keys: Keys, value: Any, suffix: str = "") -> Any:
    def move(keys: Keys, item: Any) -> Any:
        text, variables = with_stand_ins(keys, item, suffix)
        os.environ.update(variables)
        return text

    return mapped(move, value, keys)


def _check_class(config: DictConfig, keys: Keys, target: Any) -> None:
    """Check a class under `hydra`. A plugin may also use its own library's classes, as Optuna's sweeper does."""
    plugin = str(OmegaConf.select(config, f"hydra.{keys[1]}._target_")) if len(keys) > 3 else ""
    is_of_plugin = plugin.startswith(f"hydra_plugins.hydra_{str(target).partition('.')[0]}_")
    find_class(".".join(keys[:-1]), target, (object,) if is_of_plugin else _HYDRAS_KINDS)
