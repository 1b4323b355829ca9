"""Composes each recipe only once, because composing takes Hydra longer than a tiny model's step."""

import os
import pickle
from contextlib import suppress
from functools import cache

import hydra
import omegaconf.base
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf

import isotron
from isotron.configs.job import RECIPES
from isotron.configs.overrides import hydra_override
from isotron.redaction import conceal_arguments


def cache_parsing():
    """Parse each interpolation and each YAML file of a package only once in this process, whoever asks for it."""
    load, files = OmegaConf.load, {}
    packages = tuple(os.path.realpath(package.__path__[0]) + os.sep for package in (hydra, isotron))

    def load_copy(file_):
        name = os.path.realpath(str(getattr(file_, "name", "")))
        if not name.startswith(packages) or isinstance(file_, os.PathLike):
            return load(file_)
        if name not in files:
            files[name] = pickle.dumps(load(file_))
        return pickle.loads(files[name])

    OmegaConf.load = staticmethod(load_copy)
    omegaconf.base.parse = cache(omegaconf.base.parse)


def load_recipe(name, overrides=()):
    """Return what `isotron.load_recipe` would. Files, unusual overrides and mistakes are passed on to it."""
    settings = [_rewritten(override) for override in overrides]
    if name in RECIPES and all(setting.startswith("++") for setting in settings):
        with suppress(HydraException):
            conceal_arguments(settings)
            config = pickle.loads(_composed(name))
            ConfigLoaderImpl._apply_overrides_to_config([_parsed(setting) for setting in settings], config)
            return config
    return isotron.load_recipe(name, overrides)


_rewritten = cache(hydra_override)


@cache
def _composed(name):
    return pickle.dumps(isotron.load_recipe(name))


@cache
def _parsed(override):
    return OverridesParser.create().parse_overrides([override])[0]
