"""Composes a recipe from Python, as the command line does."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from isotron.configs.dict_overrides import apply_overrides, dotted
from isotron.configs.files import bounded_omegaconf
from isotron.configs.hydra_errors import explained_hydra_errors
from isotron.configs.job import RECIPES
from isotron.configs.overrides import hydra_override
from isotron.configs.paths import note_run_folder
from isotron.configs.saved_config import fill_unset
from isotron.errors import IsotronError, did_you_mean
from isotron.redaction import conceal_arguments

_RECIPE_MODULE = "isotron.configs"


@bounded_omegaconf()
def load_recipe(name: str | os.PathLike[str], overrides: Mapping[str, Any] | Iterable[str] = ()) -> DictConfig:
    """Compose a recipe or a YAML file, which may be NeMo's, a run's `config.yaml`, or one with a recipe in `defaults`.

    `overrides` is a dict with dotted or nested keys, such as `{"model.micro_batch_size": 2}`, or a list of the
    command line's overrides, such as `["model.micro_batch_size=2"]`.
    """
    path = None if name in RECIPES else _config_file(os.fspath(name))
    values = dotted(overrides) if isinstance(overrides, Mapping) else {}
    arguments = [] if isinstance(overrides, Mapping) else _arguments(overrides)
    conceal_arguments(arguments)
    state = GlobalHydra.instance()
    callers_hydra = state.hydra  # The caller may be a Hydra app itself.
    state.clear()
    try:
        config = _compose_recipe(str(name), arguments) if path is None else _compose_file(path, arguments)
    finally:
        GlobalHydra.instance().hydra = callers_hydra
    apply_overrides(config, values)
    if path is not None:
        note_run_folder(config, path, [*arguments, *values])
    return config


def _arguments(overrides: Iterable[str]) -> list[str]:
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    if not all(isinstance(override, str) for override in overrides):
        raise IsotronError('Give the overrides as one dict, or as a list of texts such as "trainer.max_steps=10".')
    return list(map(hydra_override, overrides))


def _compose_recipe(name: str, overrides: list[str]) -> DictConfig:
    with explained_hydra_errors(name), initialize_config_module(_RECIPE_MODULE, version_base="1.3"):
        return compose(name, overrides)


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
    folder = initialize_config_dir(str(path.parent), version_base="1.3")
    with folder, explained_hydra_errors(path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Defaults list is missing `_self_`")  # As in NeMo's T5 file.
        own = OmegaConf.select(OmegaConf.load(path), "hydra.searchpath", default=[])
        search_path = json.dumps([*own, f"pkg://{_RECIPE_MODULE}"], ensure_ascii=False)
        config = compose(path.name, [f"hydra.searchpath={search_path}", *overrides])
        fill_unset(config, path.parent)
        return config
