"""Composes a recipe from Python, as the command line does."""

from collections.abc import Iterable

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig

from isotron.configs.job import RECIPES
from isotron.errors import IsotronError, did_you_mean


def load_recipe(name: str, overrides: Iterable[str] = ()) -> DictConfig:
    """The config of the recipe `name`, with Hydra overrides such as `model.micro_batch_size=2`."""
    if name not in RECIPES:
        raise IsotronError(f"There is no recipe {name!r}.{did_you_mean(name, RECIPES)}")
    state = GlobalHydra.instance()
    hosts_hydra = state.hydra  # The caller may be a Hydra app itself.
    state.clear()
    try:
        with initialize_config_module("isotron.configs", version_base="1.3"):
            return compose(name, [allow_unknown_key(override) for override in overrides])
    except HydraException as error:
        raise IsotronError(explain_hydra_error(error)) from error
    finally:
        GlobalHydra.instance().hydra = hosts_hydra


def allow_unknown_key(override: str) -> str:
    """Hydra stops at the first unknown key. Letting it through leaves it to the schema, which does better."""
    key, equals, _ = override.partition("=")
    is_plain_key = all(part.isidentifier() for part in key.split("."))
    return f"++{override}" if equals and is_plain_key and "." in key and key[:6] != "hydra." else override


def explain_hydra_error(error: HydraException) -> str:
    message = str(error).split("Config search path:")[0].strip() or str(error.__cause__)
    override = getattr(error, "override", None)
    if override is None:
        return message
    key, _, value = override.removeprefix("++").partition("=")
    if value.startswith("["):
        return f"""Hydra cannot read the override {key}={value}. Quote each item: '{key}=["a","b"]'"""
    return f"""Hydra cannot read the override {key}={value}. If the value is text, quote it: '{key}="{value}"'"""
