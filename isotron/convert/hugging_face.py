"""Imports a Hugging Face folder by its family's tables. Whatever they do not account for is an error."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isotron.configs.section import Section
from isotron.convert import bert_tables, gpt_tables, t5_tables, vision_tables
from isotron.convert.tables import Family, Fields
from isotron.convert.tensors import TensorFiles, read_json
from isotron.errors import IsotronError, first_few, raise_problems

FAMILIES = gpt_tables.FAMILIES | bert_tables.FAMILIES | t5_tables.FAMILIES | vision_tables.FAMILIES


def read_hugging_face_config(folder: Path, tensors: Callable[[], TensorFiles]) -> tuple[Family, dict[str, Any]]:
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
    family, fields = FAMILIES[model_type], Fields(config, folder, tensors)
    architecture = fields.translate(family.architecture, family.inert_fields)
    raise_problems(f"{path} cannot be honoured", fields.problems)
    return family, architecture


def hugging_face_weights(folder: Path, family: Family, architecture: Section) -> Callable[[str, torch.Size], Tensor]:
    files, rules = TensorFiles.of_hugging_face(folder), family.rules(architecture)
    stored_as = {name: name for name in files.names}
    for pattern, replacement in family.renames.items():
        stored_as = {re.sub(pattern, replacement, name): stored for name, stored in stored_as.items()}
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
