"""Composes a recipe from Python, as the command line does."""

import json
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

import yaml
from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from isotron.configs.files import bounded_omegaconf
from isotron.configs.job import RECIPES
from isotron.configs.paths import note_run_folder
from isotron.configs.saved_config import fill_unset
from isotron.errors import IsotronError, did_you_mean
from isotron.redaction import conceal_arguments

_RECIPE_MODULE = "isotron.configs"
_KEYS_THAT_NEMO_LACKS = ("device_memory_gib", "plan_file")


@bounded_omegaconf()
def load_recipe(name: str | os.PathLike[str], overrides: Iterable[str] = ()) -> DictConfig:
    """Compose a recipe or a YAML file with Hydra overrides such as `model.micro_batch_size=2`.

    The file may be NeMo's, a run's `config.yaml`, or one that names a recipe in its `defaults`.
    """
    path = None if name in RECIPES else _config_file(os.fspath(name))
    overrides = [allow_unknown_key(override) for override in overrides]
    conceal_arguments(overrides)
    state = GlobalHydra.instance()
    callers_hydra = state.hydra  # The caller may be a Hydra app itself.
    state.clear()
    try:
        if path is not None:
            config = _compose_file(path, overrides)
            note_run_folder(config, path, overrides)
            return config
        with initialize_config_module(_RECIPE_MODULE, version_base="1.3"):
            return compose(str(name), overrides)
    except HydraException as error:
        raise IsotronError(explain_hydra_error(error)) from error
    finally:
        GlobalHydra.instance().hydra = callers_hydra


def _config_file(name: str) -> Path:
    path = Path(name).expanduser()
    if path.suffix == ".yml":
        raise IsotronError(f"Hydra reads only names that end in .yaml. Rename {name}.")
    if path.suffix != ".yaml":
        advice = did_you_mean(name, RECIPES) or " The name of a file of your own ends in .yaml."
        raise IsotronError(f"There is no recipe {name!r}.{advice}")
    if not path.is_file():
        raise IsotronError(f"There is no file {name}.{did_you_mean(name, map(str, path.parent.glob('*.yaml')))}")
    return path.absolute()


def _compose_file(path: Path, overrides: list[str]) -> DictConfig:
    try:
        with initialize_config_dir(str(path.parent), version_base="1.3"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Defaults list is missing `_self_`")  # As in NeMo's T5 file.
            own = OmegaConf.select(OmegaConf.load(path), "hydra.searchpath", default=[])
            search_path = json.dumps([*own, f"pkg://{_RECIPE_MODULE}"], ensure_ascii=False)
            config = compose(path.name, [f"hydra.searchpath={search_path}", *overrides])
            fill_unset(config, path.parent)
            return config
    except RecursionError:
        raise IsotronError(f"{path} is among its own defaults. Give it a name that no recipe has.") from None
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise IsotronError(f"{path} cannot be read as a config: {error}") from error


def allow_unknown_key(override: str) -> str:
    """Rewrite an override as `++key=`, so that the schema reports unknown keys. Hydra would stop at the first.

    Hydra also refuses `+key=` for a known key, which would break a command as soon as a recipe gains that key.
    """
    key, equals, value = override.removeprefix("+").partition("=")
    is_nested = "." in key and key[:6] != "hydra." and all(part.isidentifier() for part in key.split("."))
    return f"++{key}={value}" if equals and (is_nested or key in _KEYS_THAT_NEMO_LACKS) else override


def explain_hydra_error(error: HydraException) -> str:
    message = str(error).split("Config search path:")[0].strip() or str(error.__cause__)
    if missing := re.match(r"Cannot find primary config '(.*)'\.", message):
        return (
            f"There is no recipe or config {missing[1]!r}.{did_you_mean(missing[1], RECIPES)}\n"
            f"The recipes are {', '.join(RECIPES)}.\n"
            "For a YAML file of your own, name its folder too, as in --config-path ."
        )
    override = getattr(error, "override", None)
    if override is None:
        return message
    key, _, value = override.removeprefix("++").partition("=")
    if value.startswith("["):
        return f"""Hydra cannot read the override {key}={value}. Quote each item: '{key}=["a","b"]'"""
    return f"""Hydra cannot read the override {key}={value}. If the value is text, quote it: '{key}="{value}"'"""
