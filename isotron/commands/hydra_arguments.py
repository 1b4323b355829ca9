"""Reads the command line of a Hydra app, so that Hydra's own parser only ever sees one that is well formed."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from isotron.configs.job import RECIPES, known_keys
from isotron.configs.overrides import hydra_override
from isotron.configs.section import likeliest_key
from isotron.errors import IsotronError, did_you_mean
from isotron.redaction import conceal_arguments

_WITH_A_VALUE = ("--config-name", "--config-path", "--config-dir", "--package")
_WITH_A_CHOICE = {
    "--cfg": ("job", "hydra", "all"),
    "--info": ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath"),
}
"""The options whose value may be left out. The first choice is the default."""
_FLAGS = ("--help", "--hydra-help", "--version", "--multirun", "--run", "--resolve", "--shell-completion")
_OPTIONS = (*_WITH_A_VALUE, *_WITH_A_CHOICE, *_FLAGS)
_SHORT_FORMS = {
    "-cn": "--config-name",
    "-cp": "--config-path",
    "-cd": "--config-dir",
    "-p": "--package",
    "-c": "--cfg",
    "-i": "--info",
    "-h": "--help",
    "-m": "--multirun",
    "-r": "--run",
    "-sc": "--shell-completion",
    "--config": "--config-name",
    "--recipe": "--config-name",
}
_ACTIONS = ("--run", "--multirun", "--cfg", "--info", "--shell-completion")
_KEY = re.compile(r"[-+\w./]+")


@dataclass(frozen=True)
class CommandLine:
    options: dict[str, str | None]
    """Hydra's options, under their long names. A flag has no value."""
    overrides: list[str]

    def option_words(self) -> list[str]:
        return [word for option in self.options.items() for word in option if word is not None]


def read_arguments(arguments: Sequence[str]) -> CommandLine:
    """Separate Hydra's options from the overrides, and check both. Of an option that is repeated, the last counts."""
    words = deque(_rejoined(arguments))
    options: dict[str, str | None] = {}
    overrides: list[str] = []
    previous = ""
    while words:
        word = words.popleft()
        if word.startswith("-"):
            name, value = _option(word, words)
            options[name] = value
        elif "=" not in word and (word in RECIPES or word.endswith((".yaml", ".yml"))) and ":" not in word:
            if "=" in previous and word not in RECIPES:
                raise IsotronError(_stray_word(word, previous, words, options))
            options["--config-name"] = word
        elif re.match(r"~(?!/)|[^=]*=|\+*[\w.]+:(?!//)", word):
            is_yaml_key = word.endswith(":") and "=" not in word  # The error for `key: value` shows its value.
            overrides.append(hydra_override(word + words[0] if is_yaml_key and words else word))
        else:
            raise IsotronError(_stray_word(word, previous, words, options))
        previous = word
    _find_config(options)
    if len(actions := [name for name in options if name in _ACTIONS]) > 1:
        raise IsotronError(f"{actions[0]} and {actions[1]} cannot be combined. Leave one of them out.")
    for name in {"--resolve", "--package"} & set(options):
        if not {"--cfg", "--help"} & set(options):
            raise IsotronError(f"{name} changes what --cfg prints. Add --cfg job, or leave it out.")
    if (options.get("--package") or "").startswith("hydra") and options.get("--cfg", "job") == "job":
        raise IsotronError("Hydra's own settings are not part of --cfg job. Use --cfg hydra.")
    return CommandLine(options, overrides)


def _rejoined(arguments: Sequence[str]) -> list[str]:
    """Join `key = value` and `key=[a, b]`, which the shell has split at their spaces."""
    words: list[str] = []
    for word in arguments:
        key, equals, value = words[-1].partition("=") if words else ("", "", "")
        follows_a_key = word.startswith("=") and not equals and key not in RECIPES and _KEY.fullmatch(key)
        is_unfinished = equals and (not value or re.fullmatch(r"\[[^\]]*,", value))
        starts_anew = word in RECIPES or re.match(r"-[-a-z]|~\w|[-+\w./@]+\s*=", word)
        if follows_a_key or (is_unfinished and not starts_anew):
            words[-1] += word
        else:
            words.append(word)
    return words


def _option(word: str, following: deque[str]) -> tuple[str, str | None]:
    """Return an option's long name and its value, which may be taken from the `following` words."""
    typed, equals, attached = word.partition("=")
    name = _SHORT_FORMS.get(typed, typed.replace("_", "-"))
    if len(longer := [each for each in _OPTIONS if each.startswith(name)]) == 1:  # As argparse allows.
        name = longer[0]
    following_value = following[0] if following and not following[0].startswith("-") else None
    value = attached if equals else following_value
    if name not in _OPTIONS:
        raise IsotronError(_unknown_option(typed, value))
    if name in _FLAGS:
        if equals:
            raise IsotronError(f"{name} takes no value.")
        return name, None
    is_an_override = not equals and value and "=" in value and not (name != "--config-name" and Path(value).is_dir())
    if not value or is_an_override:
        if name in _WITH_A_CHOICE:
            return name, _WITH_A_CHOICE[name][0]
        example = "gpt_sft" if name == "--config-name" else "model.optim" if name == "--package" else "my/folder"
        raise IsotronError(f"{name} needs a value, as in {name} {example}.")
    if value not in _WITH_A_CHOICE.get(name, [value]):
        raise IsotronError(f"{name} is {value!r}, but should be one of {', '.join(_WITH_A_CHOICE[name])}.")
    if not equals:
        following.popleft()
    return name, value


def _unknown_option(typed: str, value: str | None) -> str:
    name = typed.lstrip("-").replace("-", "_")
    meant = likeliest_key(name, known_keys())
    if not meant and (advice := did_you_mean(typed, _OPTIONS)) and "." not in name:
        return f"There is no option {typed}.{advice}"
    key = meant or (name if "." in name else None)
    conceal_arguments([override := f"{key}={value or 'VALUE'}"])
    example = f": {override}" if key else ", as in model.optim.lr=1e-4. --help lists the common keys."
    return f"There is no option {typed}. A setting is written as key=value, without dashes{example}"


def _stray_word(word: str, previous: str, following: deque[str], options: dict[str, str | None]) -> str:
    """Explain a word that is neither an option nor an override."""
    if word in known_keys():
        conceal_arguments([override := f"{word}={following[0] if following else 'VALUE'}"])
        return f"{word} needs = before its value: {override}"
    if "=" in previous and not previous.startswith("-"):
        conceal_arguments([joined := f"{previous} {word}"])
        return f"The shell has split an override at a space. Put quotes around the whole of it, as in '{joined}'."
    if "--config-name" not in options:
        return f"There is no recipe {word!r}.{did_you_mean(word, RECIPES)}\nThe recipes are {', '.join(RECIPES)}."
    return f"{word!r} is not an override. Write key=value, as in 'model.data.train_ds.file_names=[train.jsonl]'."


def _find_config(options: dict[str, str | None]) -> None:
    """Make the folders absolute, since Hydra would look beside its caller. A file's path also names its folder."""
    name = options.get("--config-name") or ""
    if name.endswith(".yml"):
        raise IsotronError(f"Hydra reads only names that end in .yaml. Rename {name}.")
    has_folder = "--config-path" in options or "--config-dir" in options
    if not has_folder and name.endswith(".yaml") and (file := Path(name).expanduser()).is_file():
        options["--config-path"], options["--config-name"] = str(file.parent), file.name
    for option in ("--config-path", "--config-dir"):
        if (folder := options.get(option)) and "://" not in folder:
            if not (path := Path(folder).expanduser()).is_dir():
                advice = "--config-name names the file." if path.exists() else "That does not exist."
                raise IsotronError(f"{option} should be a folder, not {folder}. {advice}")
            options[option] = str(path.absolute())
