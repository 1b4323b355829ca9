"""Explains the errors of Hydra, OmegaConf and PyYAML in Isotron's own words, each with its fix.

Hydra has few classes of error, so they are told apart by their messages. A test covers each of the patterns.
"""

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from hydra.errors import InstantiationException, MissingConfigException
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, MissingMandatoryValue

from isotron.configs.job import RECIPES, known_keys
from isotron.configs.section import interpolation_problem, unknown_key
from isotron.errors import IsotronError, did_you_mean, first_line

_DEFAULTS_LIST = "A defaults list names the recipe to build on, and then the file itself: defaults: [gpt_sft, _self_]"

_EXPLANATIONS = {
    r"Ambiguous value for argument '\+*(?P<key>[^=]*)=(?P<value>.*?)'\n": (
        "{key}={value} has commas, so it could mean three things.\n"
        "  For a list, write '{key}=[{value}]'.\n"
        """  For text, write '{key}="{value}"'.\n"""
        "  For a job with each value, add --multirun."
    ),
    r"Sweep parameters '\+*(?P<override>.*)' requires": "{override} is a sweep. Add --multirun to run its jobs.",
    r"Sweeping over Hydra's configuration .*?'(?P<key>[^=]*)=": "{key} cannot be swept. Give it one value.",
    r"\w*Sweeper does not support.*": "This sweeper cannot run that sweep. List the values, as in key=1,2,3.",
    r"Could not append to config\. An item is already at '(?P<key>[^']*)'": "{key} is already set. Leave out its +.",
    r"Could not delete from config\. The value of '(?P<key>[^']*)'": "To remove {key}, write ~{key} with no value.",
    r"Could not delete (from config\. )?'(?P<key>[^']*)'": (
        "~{key} has nothing to remove, since the config does not set {key}. Leave it out."
    ),
    r"Override (?P<key>[^=]*)=.* looks like a config group": "{key} names a config group that does not exist.",
    r"(Multiple values for )?(?P<key>\S+)(\. To override| appears more than once)": (
        "{key} is chosen twice. On the command line, leave out its +. In a defaults list, name it once."
    ),
    r"invalid literal for int\(\) with base 10: (?P<name>.*)": (
        "A key goes on with {name} after the name of a list. Items have numbers, as in model.optim.betas.0=0.9."
    ),
    r"force-add of config groups .*?'\+*(?P<key>[^=]*)=": "{key} is a config group. Leave out its ++.",
    r"Config group override (deletion value )?must be": "A config group takes one of its files, such as group=NAME.",
    r"You must specify '(?P<key>[^']*)'": "The config's defaults leave {key} open. Choose one of its files: {key}=NAME",
    r"Could not override '(?P<key>[^']*)'\. No match in the defaults": (
        "The config's defaults do not have the group {key}. Add it with +{key}=NAME."
    ),
}


@contextmanager
def explained_hydra_errors(config: object, job: Callable[..., Any] | None = None) -> Iterator[None]:
    """Explain whatever fails while Hydra composes `config`. The errors of `job`, which Hydra calls, pass through."""
    try:
        yield
    except IsotronError:
        raise
    except Exception as error:  # Hydra also reports mistakes as ValueError, OSError and failed assertions.
        if job and any(frame.f_code is job.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise
        raise IsotronError(_explanation(error, config)) from None


def _explanation(error: BaseException, config: object) -> str:
    message = str(error)
    if (cause := error.__cause__ or error.__context__) and (not message or "raised while composing" in message):
        return _explanation(cause, config)
    for pattern, explanation in _EXPLANATIONS.items():
        if match := re.match(pattern, message, re.DOTALL):
            return explanation.format_map(match.groupdict())
    if isinstance(error, MissingConfigException):
        return _missing_config(error, config)
    if match := re.match(r"Could not override '([^']*)'", message):
        return _unknown_key(match[1])
    if match := re.match(r"Error merging override [+~]*([^=]*)", message):
        return _misfit(match[1], error.__cause__)
    if isinstance(error, GrammarParseError | InterpolationResolutionError | MissingMandatoryValue):
        return interpolation_problem(error)
    if isinstance(error, InstantiationException):
        reason = first_line(error.__cause__ or error)
        return f"The launcher, the sweeper or a callback under hydra has bad settings: {reason}"
    if problem := _file_problem(error):
        return f"{config} cannot be read as a config: {problem}"
    return f"Cannot start {config}: {first_line(error)}"


def _missing_config(error: MissingConfigException, config: object) -> str:
    group, _, name = str(error.missing_cfg_file).rpartition("/")
    if str(error).startswith("Cannot find primary config"):
        return (
            f"There is no recipe or config {error.missing_cfg_file!r}.{did_you_mean(name, RECIPES)}\n"
            f"The recipes are {', '.join(RECIPES)}.\n"
            "For a YAML file of your own, name its folder too, as in --config-path ."
        )
    if error.missing_cfg_file is None:
        return f"The folder of {config} does not exist. Check --config-path."
    if error.options:
        plugins = " Others come with Hydra's plugins, such as hydra-submitit-launcher." * (group == "hydra/launcher")
        choices = ", ".join(error.options)
        return f"{group} has no choice {name!r}.{did_you_mean(name, error.options)} It has {choices}.{plugins}"
    return (
        f"The defaults of {config} name {error.missing_cfg_file}, which is no recipe and no file beside it."
        f"{did_you_mean(name, RECIPES)}\n{_DEFAULTS_LIST}"
    )


def _unknown_key(key: str) -> str:
    if "/" in key:
        return f"There is no config group {key}.{did_you_mean(key, ('hydra/launcher', 'hydra/sweeper'))}"
    if key.startswith("hydra"):
        return f"{key} is not among Hydra's settings, which --cfg hydra lists. To add it, write +{key}=VALUE."
    if key in ("config", "config_name", "config-name", "config_path", "config-path"):
        return f"{key} is not a key. Name the recipe with --config-name, and a folder of your own with --config-path."
    if key in known_keys():
        return f"The config has no {key}. Add it with +{key}=VALUE."
    return unknown_key(key, known_keys())


def _misfit(key: str, cause: BaseException | None) -> str:
    """Explain an override whose value cannot go where its key points."""
    if isinstance(cause, GrammarParseError | InterpolationResolutionError):
        return interpolation_problem(cause, key)
    if isinstance(cause, IndexError):
        return f"{key} is past the end of its list. Give the whole list: '{key.rpartition('.')[0]}=[a,b]'"
    if key.startswith("hydra"):
        return f"{key} cannot take that value. --cfg hydra shows Hydra's settings."
    return f"{key} cannot take that value. A list is written as 'key=[a,b]', and a group's keys as key.name=value."


def _file_problem(error: BaseException) -> str | None:
    message = str(error)
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        start = f" It may begin on line {error.context_mark.line + 1}." if error.context_mark else ""
        return (
            f"{mark.name} is not valid YAML at line {mark.line + 1}, column {mark.column + 1} ({error.problem})."
            f"{start}\nIndent with spaces, write each key once, and quote text that has a colon or a bracket."
        )
    if isinstance(error, UnicodeError | yaml.YAMLError):
        return "it is not text in UTF-8. Save it in that encoding."
    if isinstance(error, RecursionError):
        return "it is among its own defaults. Give it a name that no recipe has."
    if re.search("must be a DictConfig|Invalid loaded object type|hydra.searchpath]", message):
        return "it should hold keys and values, such as `recipe: gpt_sft`."
    if re.search("(?i)defaults|default item|_self_|group name|override", message):
        return f"its defaults list is not valid.\n{_DEFAULTS_LIST}"
    if "Incompatible key type" in message:
        return "it has a key that is not a name, such as null. Put that in quotes."
    if re.search("(?i)cannot merge", message):
        return "it has a list where its defaults have a group of keys, or a group where they have a list."
    if key := getattr(error, "full_key", None):
        return _unknown_key(key) if isinstance(error, KeyError | AttributeError) else _misfit(key, None)
    return None
