"""Imports a Hugging Face folder by its family's tables. Whatever they do not account for is an error."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isotron.configs.architecture import Architecture
from isotron.convert import gpt_tables
from isotron.convert.tables import Family, Fields
from isotron.convert.tensors import TensorFiles, read_json
from isotron.errors import IsotronError, first_few, raise_problems

FAMILIES = {**gpt_tables.FAMILIES}

# Bookkeeping and generation defaults, in any model's config. Dropout and initialisation are the recipe's.
_INERT_FIELDS = re.compile(
    r"_.*|unsloth.*|.*_version|.*_token_id|(torch_)?dtype|architectures|model_type|use_cache|initializer_range"
    r"|id2label|label2id|problem_type|output_\w+|return_dict|chunk_size_feed_forward|task_specific_params"
    r"|gradient_checkpointing|tokenizer_class|transformers\.js_config"
)


def read_hugging_face_config(folder: Path) -> tuple[Family, dict[str, Any]]:
    """The model's family, and our architecture keys for it."""
    import transformers

    path = folder / "config.json"
    values = read_json(path)
    model_type = str(values.get("model_type"))
    if model_type not in FAMILIES:
        raise IsotronError(f"{path} has model_type {model_type!r}. Isotron imports {', '.join(FAMILIES)}.")
    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(values)
    except Exception as error:  # transformers' validators raise errors of many kinds.
        raise IsotronError(f"transformers rejects {path}: {error}") from error
    fields = Fields(config)
    architecture = FAMILIES[model_type].architecture(fields)
    raise_problems(f"{path} cannot be honoured", [*fields.problems, *_unread(fields, FAMILIES[model_type])])
    return FAMILIES[model_type], architecture


def _unread(fields: Fields, family: Family) -> Iterator[str]:
    """Fields that no table reads may stay only at transformers' default or, if it has none, switched off."""
    defaults = type(fields.config)().to_dict()
    for name, value in fields.config.to_dict().items():
        if name in fields.read | family.inert_fields or _INERT_FIELDS.fullmatch(name):
            continue
        if name in defaults and value != defaults[name]:
            yield f"{name} is {value!r}, but Isotron supports only {defaults[name]!r}."
        elif name not in defaults and value:
            yield f"{name} is unknown to Isotron. If it has no effect, remove it from a copy of the folder."


def hugging_face_weights(
    folder: Path, family: Family, architecture: Architecture
) -> Callable[[str, torch.Size], Tensor]:
    files, rules = TensorFiles.of_hugging_face(folder), family.rules(architecture)
    stored_as = {name: name for name in files.names}
    if not any(name.startswith(family.prefix) for name in files.names):
        stored_as = {name if name in family.tied_tensors else family.prefix + name: name for name in files.names}

    needed = {source for rule in rules.values() for source in rule.sources}
    unused = {name for name in stored_as.keys() - needed if not re.fullmatch(family.inert_tensors, name)}
    problems = []
    if missing := sorted(needed - stored_as.keys()):
        problems.append(f"These are missing: {first_few(missing)}.")
    if surplus := sorted(unused - family.tied_tensors.keys()):
        problems.append(f"These have no place in the model: {first_few(surplus)}.")
    for copy in sorted(unused & family.tied_tensors.keys()):
        original = family.tied_tensors[copy]
        if original in stored_as and not torch.equal(files[stored_as[copy]], files[stored_as[original]]):
            problems.append(f"{copy} differs from {original}, although the config ties them.")
    raise_problems(f"The weights in {folder} do not fit its config.json", problems)

    return lambda name, shape: rules[name].combine([files[stored_as[source]] for source in rules[name].sources])
