"""Composes a recipe from Python, as the command line does."""

import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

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
def load_recipe(name: str | os.PathLike[str], overrides: Iterable[str] = ()) -> DictConfig:
    """Compose a recipe or a YAML file with Hydra overrides such as `model.micro_batch_size=2`.

    The file may be NeMo's, a run's `config.yaml`, or one that names a recipe in its `defaults`.
    """
    path = None if name in RECIPES else _config_file(os.fspath(name))
    overrides = [hydra_override(override) for override in overrides]
    conceal_arguments(overrides)
    state = GlobalHydra.instance()
    callers_hydra = state.hydra  # The caller may be a Hydra app itself.
    state.clear()
    try:
        if path is not None:
            config = _compose_file(path, overrides)
            note_run_folder(config, path, overrides)
            return config
        with explained_hydra_errors(name), initialize_config_module(_RECIPE_MODULE, version_base="1.3"):
            return compose(str(name), overrides)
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
    folder = initialize_config_dir(str(path.parent), version_base="1.3")
    with folder, explained_hydra_errors(path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Defaults list is missing `_self_`")  # As in NeMo's T5 file.
        own = OmegaConf.select(OmegaConf.load(path), "hydra.searchpath", default=[])
        search_path = json.dumps([*own, f"pkg://{_RECIPE_MODULE}"], ensure_ascii=False)
        config = compose(path.name, [f"hydra.searchpath={search_path}", *overrides])
        fill_unset(config, path.parent)
        return config
