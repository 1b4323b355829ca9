"""Opens a Hugging Face folder."""

import re
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

from isotron.configs.limits import check_hugging_face_counts
from isotron.configs.migration import exported_reward_keys
from isotron.configs.section import Section
from isotron.convert.hf.architectures import FAMILIES
from isotron.convert.hf.sentence_transformers import as_the_library_tokenizes, with_modules
from isotron.convert.hf.tables import Family, Fields
from isotron.convert.location import Location
from isotron.convert.saved_model import Description
from isotron.convert.stored import A, ModelSource, fingerprint_of
from isotron.convert.tensors import StoredTensors, open_tensors, read_json, require_weights, weight_digests
from isotron.data.text.tokenizer import VOCABULARY_FILES, Tokenizer
from isotron.errors import IsotronError, first_few, raise_problems, warn_once

_OUTPUT_LAYER = "output_layer.weight"


class HuggingFaceSource(ModelSource[A]):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        path = self.path / "config.json"
        self._values = read_json(path)
        self.family, self.config = _parse_config(self._values, path)
        fields = Fields(self.config, self.path, lambda: open_tensors(self._weights))
        architecture = fields.translate(self.family.config_rule)
        raise_problems(f"{path} has unsupported settings", fields.problems)
        if self.family.kind == "bert":
            architecture = with_modules(self.path, architecture)
        if architecture.get("reward_head"):
            architecture |= exported_reward_keys(self._values)
        for warning in fields.warnings:
            warn_once(f"{path}: {warning}")
        self.description = Description(self.family.kind, architecture)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(weight_digests(self._weights))

    @cached_property
    def own_tensors(self) -> StoredTensors:
        return _read_weights(self._weights, self.family, self.architecture)

    @property
    def generation_defaults(self) -> dict[str, Any]:
        """Read the generation defaults, which older folders keep in config.json."""
        if defaults := super().generation_defaults:
            return defaults
        from transformers import GenerationConfig

        known = GenerationConfig().to_dict()
        return {key: value for key, value in self._values.items() if key in known and value is not None}

    @property
    def dropout(self) -> dict[str, float]:
        config = self._values
        return {
            key: next((float(config[name]) for name in names if config.get(name) is not None), 0.0)
            for key, names in self.family.dropout_fields.items()
            if any(name in config for name in names)
        }

    @property
    def has_tokenizer(self) -> bool:
        return any(
            (self.path / name).exists() for name in ("tokenizer.json", "tokenizer_config.json", *VOCABULARY_FILES)
        )

    def tokenizer(self) -> Tokenizer:
        tokenizer = super().tokenizer()
        head = self.description.architecture.get("head")
        return as_the_library_tokenizes(self.path, tokenizer, head["task"]) if head else tokenizer

    @cached_property
    def _weights(self) -> Path:
        return require_weights(self.location)


def _parse_config(values: dict[str, Any], path: Path) -> tuple[Family, Any]:
    """Find a config's family, and let transformers parse it and fill in its defaults."""
    import transformers

    model_type = str(values.get("model_type"))
    if model_type not in FAMILIES:
        raise IsotronError(f"{path} has model_type {model_type!r}. Isotron imports {', '.join(FAMILIES)}.")
    check_hugging_face_counts(values, path)
    family = FAMILIES[model_type]
    try:  # transformers edits the dicts that it is given.
        return family, transformers.CONFIG_MAPPING[model_type].from_dict(family.normalize_config(deepcopy(values)))
    except Exception as error:  # transformers' validators raise errors of many kinds.
        raise IsotronError(f"transformers rejects {path}: {error}") from error


def _read_weights(path: Path, family: Family, architecture: Section) -> StoredTensors:
    """Convert the folder's tensors to our weights. A tensor that the family does not account for is an error."""
    folder = path.parent
    stored = family.as_in_rules(open_tensors(path))
    rules = family.rules(architecture)
    needed = {source for rule in rules.values() for source in rule.sources}
    for copy, original in family.tied_tensors.items():  # A file may store any one of the tied tensors.
        if copy in stored and copy not in needed and original not in stored:
            stored[original] = stored.pop(copy)
    why_absent = {}
    if family.kind == "gpt" and _OUTPUT_LAYER in rules and rules[_OUTPUT_LAYER].sources[0] not in stored:
        (head,) = rules.pop(_OUTPUT_LAYER).sources  # Only some tasks need it.
        needed.remove(head)
        why_absent[_OUTPUT_LAYER] = (
            f"{folder} has no {head}, and its config does not tie that to the embeddings. So it can become a "
            "reward model, but cannot predict tokens. For that, name a folder that has the head."
        )
    unused = {name for name in stored.keys() - needed if not re.fullmatch(family.inert_tensors, name)}
    problems = []
    if missing := sorted(needed - stored.keys()):
        problems.append(f"These are missing: {first_few(missing)}.")
    if surplus := sorted(unused - family.tied_tensors.keys()):
        problems.append(f"These have no place in the model: {first_few(surplus)}.")
    for copy in sorted(unused & family.tied_tensors.keys()):
        original = family.tied_tensors[copy]
        if original in stored and not stored[copy].equal(stored[original]):
            problems.append(f"{copy} differs from {original}, although the config ties them.")
    raise_problems(f"The weights in {folder} do not fit its config.json", problems)

    tensors = {name: rule.combine([stored[each] for each in rule.sources]) for name, rule in rules.items()}
    return StoredTensors(folder, tensors, why_absent)
