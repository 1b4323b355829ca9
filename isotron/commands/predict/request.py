"""The arguments of `isotron predict`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from isotron.configs.generation import GenerationConfig, parse_generation
from isotron.errors import IsotronError

TASKS = ("generate", "classify", "tag", "embed", "fill-mask", "score")
GENERATION_OPTIONS = tuple(each.name for each in fields(GenerationConfig))

_FLAGS = {"use_greedy": "--sample", "end_strings": "--stop"}
_EXCLUSIVE = (
    ("prompt", "prompt_name"),
    ("text_key", "prompt_template"),
    ("text", "text_key"),
    ("text", "column_names"),
)
_CONFIG_KEYS: dict[str, Any] = {
    r"'?model\.data\.column_names=\[(.*?)\]'?": r"--column-names \1",
    r"model\.data\.encoding=(.*?) \(.*?\)": r"--encoding \1",
    r"model\.data\.(column_names|image_folder)": lambda key: flag_of(key[1]),
    r"model\.data\.validation_ds\.(prompt_template|max_seq_length)": lambda key: flag_of(key[1]),
    r" Name one(, as)? in model\.data\.chat_template.*": "",
    "this recipe": "the model",
}


@dataclass(frozen=True, kw_only=True)
class Request:
    model: str
    input: str
    output: Path
    task: str | None
    dtype: str
    text: bool
    encoding: str | None
    column_names: list[str] | None
    prediction_key: str
    device: str | None
    devices: int | None
    overwrite: bool
    restart: bool
    options: Mapping[str, Any]
    """The options that only some tasks take, if the user gave them."""

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> Self:
        """Sort the parser's values, and check those that need no model."""
        own = {each.name: arguments[each.name] for each in fields(cls) if each.name != "options"}
        given = {name: value for name, value in arguments.items() if value is not None}
        for pair in _EXCLUSIVE:
            if all(given.get(name, False) is not False for name in pair):
                raise IsotronError(f"Give either {' or '.join(map(flag_of, pair))}, and not both.")
        if not own["prediction_key"].strip():
            raise IsotronError("--prediction-key is empty. Give it the name of the new column.")
        options = {name: value for name, value in given.items() if name not in own}
        options |= {key: options[key][0] for key in ("text_key", "text_pair_key") if len(options.get(key, ())) == 1}
        request = cls(**own | {"output": own["output"].expanduser()}, options=options)
        request.generation()
        return request

    def generation(self) -> GenerationConfig:
        return parse_generation({name: value for name, value in self.options.items() if name in GENERATION_OPTIONS})

    def settings(self) -> dict[str, Any]:
        """Return the options that can change a prediction, by their flags."""
        shared = {"dtype": self.dtype, "text": self.text, "encoding": self.encoding, "column_names": self.column_names}
        return {flag_of(name): value for name, value in {**shared, **self.options}.items()}


def flag_of(name: str) -> str:
    return _FLAGS.get(name, "--" + name.replace("_", "-"))


def in_own_words(message: str) -> str:
    """Replace the config keys in a message of training's by the options that take their place."""
    for pattern, flag in _CONFIG_KEYS.items():
        message = re.sub(pattern, flag, message)
    return message
