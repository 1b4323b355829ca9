"""Composes each recipe only once, because composing takes Hydra longer than a tiny model's step."""

import pickle
from contextlib import suppress
from functools import cache

import omegaconf.base
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.importlib_resources_config_source import ImportlibResourcesConfigSource
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

import isotron
from isotron.configs.compose import allow_unknown_key
from isotron.configs.job import RECIPES
from isotron.redaction import conceal_arguments


def cache_parsing():
    """Parse each interpolation and each YAML file of a package only once in this process, whoever asks for it."""
    load, files = ImportlibResourcesConfigSource.load_config, {}

    def load_copy(source, config_path):
        key = source.provider, source.path, config_path
        if key not in files:
            files[key] = pickle.dumps(load(source, config_path))
        return pickle.loads(files[key])

    ImportlibResourcesConfigSource.load_config = load_copy
    omegaconf.base.parse = cache(omegaconf.base.parse)


def load_recipe(name, overrides=()):
    """Return what `isotron.load_recipe` would. Files, unusual overrides and mistakes are passed on to it."""
    settings = [allow_unknown_key(override) for override in overrides]
    if name in RECIPES and all(setting.startswith("++") for setting in settings):
        with suppress(HydraException):
            conceal_arguments(settings)
            config = pickle.loads(_composed(name))
            ConfigLoaderImpl._apply_overrides_to_config([_parsed(setting) for setting in settings], config)
            return config
    return isotron.load_recipe(name, overrides)


@cache
def _composed(name):
    return pickle.dumps(isotron.load_recipe(name))


@cache
def _parsed(override):
    return OverridesParser.create().parse_overrides([override])[0]
