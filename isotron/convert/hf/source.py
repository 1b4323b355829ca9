"""Opens a Hugging Face folder."""

import re
from collections.abc import Callable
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
from isotron.convert.stored import A, Source, fingerprint_of
from isotron.convert.tensors import StoredTensors, open_hugging_face, read_json
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError, first_few, raise_problems, warn_once
from isotron.hashing import file_digest

_DROPOUT_FIELDS = {
    "hidden_dropout": ("resid_pdrop", "hidden_dropout_prob", "dropout_rate"),
    "attention_dropout": ("attn_pdrop", "attention_probs_dropout_prob", "dropout_rate", "attention_dropout"),
}
_OUTPUT_LAYER = "output_layer.weight"


class HuggingFaceSource(Source[A]):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.config = transformers_config(self.path)
        self.family, values, warnings = read_hugging_face_config(
            self.path, self.config, lambda: open_hugging_face(self._with_weights())
        )
        for warning in warnings:
            warn_once(warning)
        self.description = Description(self.family.kind, values)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(map(file_digest, sorted(self._with_weights().glob("model*.safetensors"))))

    @cached_property
    def own_tensors(self) -> StoredTensors:
        return hugging_face_weights(self._with_weights(), self.family, self.architecture)

    @property
    def generation_defaults(self) -> dict[str, Any]:
        """Older folders have them in config.json."""
        if defaults := super().generation_defaults:
            return defaults
        from transformers import GenerationConfig

        known = GenerationConfig().to_dict()
        config = read_json(self.path / "config.json")
        return {key: value for key, value in config.items() if key in known and value is not None}

    @property
    def dropout(self) -> dict[str, float]:
        config = read_json(self.path / "config.json")
        return {
            key: next((float(config[name]) for name in names if config.get(name) is not None), 0.0)
            for key, names in _DROPOUT_FIELDS.items()
            if any(name in config for name in names)
        }

    def tokenizer(self) -> Tokenizer:
        tokenizer = super().tokenizer()
        head = self.description.architecture.get("head")
        return as_the_library_tokenizes(self.path, tokenizer, head["task"]) if head else tokenizer

    def _with_weights(self) -> Path:
        return self.location.with_files("model*.safetensors")


def transformers_config(folder: Path) -> Any:
    """The folder's config as transformers parses it, with its defaults filled in."""
    import transformers

    path = folder / "config.json"
    values = read_json(path)
    model_type = str(values.get("model_type"))
    if model_type not in FAMILIES:
        raise IsotronError(f"{path} has model_type {model_type!r}. Isotron imports {', '.join(FAMILIES)}.")
    check_hugging_face_counts(values, path)
    try:
        return transformers.CONFIG_MAPPING[model_type].from_dict(FAMILIES[model_type].respell(values))
    except Exception as error:  # transformers' validators raise errors of many kinds.
        raise IsotronError(f"transformers rejects {path}: {error}") from error


def read_hugging_face_config(
    folder: Path, config: Any, tensors: Callable[[], StoredTensors]
) -> tuple[Family, dict[str, Any], list[str]]:
    """The model's family, our architecture keys for it, and warnings."""
    path = folder / "config.json"
    values = read_json(path)
    family = FAMILIES[values["model_type"]]
    fields = Fields(config, folder, tensors)
    architecture = fields.translate(family.architecture, family.inert_fields)
    raise_problems(f"{path} cannot be honoured", fields.problems)
    if family.kind == "bert":
        architecture = with_modules(folder, architecture)
    if architecture.get("reward_head"):
        architecture |= exported_reward_keys(values)
    return family, architecture, [f"{path}: {warning}" for warning in fields.warnings]


def hugging_face_weights(folder: Path, family: Family, architecture: Section) -> StoredTensors:
    stored = family.as_in_rules(open_hugging_face(folder))
    rules = family.rules(architecture)
    needed = {source for rule in rules.values() for source in rule.sources}
    for copy, original in family.tied_tensors.items():  # Of tied tensors, a file may keep any one.
        if copy in stored and copy not in needed and original not in stored:
            stored[original] = stored.pop(copy)
    why_absent = {}
    if family.kind == "gpt" and _OUTPUT_LAYER in rules and "lm_head.weight" not in stored:
        needed -= set(rules.pop(_OUTPUT_LAYER).sources)  # Only some tasks will ask for it.
        why_absent[_OUTPUT_LAYER] = (
            f"{folder} has no lm_head.weight, and its config does not tie that to the embeddings. So it can become a "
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
