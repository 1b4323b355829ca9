"""Reads and writes Isotron's saved model: YAML, safetensors and a tokenizer, whatever layout trained it."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from isotron.configs.files import read_yaml
from isotron.configs.migration import MODEL_FORMAT, migrate_saved_model
from isotron.convert.folders import finish_interrupted, is_free, model_folder
from isotron.convert.lazy import LazyTensor
from isotron.convert.location import CONFIG_FILE
from isotron.convert.precision import Precision
from isotron.convert.tensors import index_of, open_tensors, write_tensors
from isotron.data.text.tokenizer import HUB_SCHEME, save_vocabulary
from isotron.errors import IsotronError

WEIGHTS_FILE = "model_weights.safetensors"
GENERATION_FILE = "generation_config.json"

# The roles that a base can have for adapters. NeVA's parts have the names of their keys under `mm_cfg`.
WHOLE = "model"
LANGUAGE = "llm"
TOWER = "vision_encoder"
PART_KINDS = {LANGUAGE: "gpt", TOWER: "vision"}


def part_of(weight_name: str) -> str:
    """Name the part of a NeVA that a weight belongs to. The projector belongs to neither pretrained part."""
    return {"vision_tower": TOWER, "projector": "projector"}.get(weight_name.partition(".")[0], LANGUAGE)


@dataclass(frozen=True)
class Base:
    """Another stored model: the one with the weights that an adapter-only save leaves out, or a reference."""

    path: str
    fingerprint: str
    relative_path: str | None = None
    """The path from the adapters' folder, in case the two are moved together."""

    def seen_from(self, folder: Path) -> dict[str, Any]:
        is_local = not self.path.startswith(HUB_SCHEME)
        return asdict(replace(self, relative_path=os.path.relpath(self.path, folder.resolve())) if is_local else self)

    def places_from(self, folder: Path) -> list[str]:
        """List the base's possible paths: the one relative to the model in `folder`, and then the original."""
        return [*([str(folder / self.relative_path)] if self.relative_path else []), self.path]


@dataclass(frozen=True)
class RandomStart:
    """The two keys that reproduce the random weights which a new model started from."""

    seed: int
    init_method_std: float

    def seen_from(self, folder: Path) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Description:
    """The content of model_config.yaml, which is plain YAML with no tags, resolvers or targets."""

    kind: str
    architecture: dict[str, Any]
    lora: dict[str, Any] | None = None
    bases: Mapping[str, Base] = field(default_factory=dict)
    """The base of its adapters: one whole model, or NeVA's parts."""
    generation_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The generation settings to write. They get a file of their own, as in a Hugging Face folder."""
    reference: Base | RandomStart | None = None
    """The model that an objective such as DPO compared it with in training. Only validation needs it."""
    precision: Precision = field(default_factory=Precision)
    """The dtype of the model that it started from, for its export. It gets a file of its own."""

    @classmethod
    def read(cls, folder: Path) -> "Description":
        path = folder / CONFIG_FILE
        try:
            values = migrate_saved_model(dict(read_yaml(path)), folder)
            bases = {WHOLE: values.pop("base", None), **values.pop("parts", {})}
            architecture = dict(values.pop("architecture"))
            if reference := values.get("reference"):
                values["reference"] = RandomStart(**reference) if "seed" in reference else Base(**reference)
            values["precision"] = Precision.read(folder)
            return cls(architecture=architecture, bases={key: Base(**b) for key, b in bases.items() if b}, **values)
        except (OSError, yaml.YAMLError, KeyError, TypeError, ValueError) as error:
            raise IsotronError(
                f"{path} is not the config of a saved Isotron model, which has format_version, kind and architecture, "
                "nor that of a .nemo archive, which has a target."
            ) from error

    def write(self, folder: Path, tokenizer: Any, place: Path | None = None) -> None:
        """Write everything but the weights. Paths are relative to `place`, the final location of a draft `folder`."""
        parts = {part: base.seen_from(place or folder) for part, base in self.bases.items()}
        base = parts.pop(WHOLE, None)
        reference = self.reference and self.reference.seen_from(place or folder)
        values = {"format_version": MODEL_FORMAT, "kind": self.kind, "architecture": self.architecture}
        values |= {"lora": self.lora, "base": base, "parts": parts, "reference": reference}
        (folder / CONFIG_FILE).write_text(yaml.safe_dump(values, sort_keys=False))
        if self.generation_defaults:
            (folder / GENERATION_FILE).write_text(json.dumps(self.generation_defaults, indent=2))
        self.precision.write(folder)
        save_vocabulary(tokenizer, folder)
        try:
            tokenizer.save_pretrained(folder)
        except Exception as error:  # tokenizers reports a failed write as a plain Exception.
            raise error if isinstance(error, OSError) else OSError(str(error)) from error


def write_saved_model(
    folder: Path, description: Description, weights: Mapping[str, LazyTensor], tokenizer: Any
) -> None:
    finish_interrupted(folder)
    is_model = _is_model(folder)
    if not is_model and not is_free(folder):
        raise IsotronError(f"{folder} exists and is not a saved model, so it is left alone. Choose another path.")
    if description.bases and is_model and not _may_replace(Description.read(folder), description):
        raise IsotronError(
            f"{folder} may be the model that these adapters belong to, so it is left alone. Choose another path."
        )
    with model_folder(folder, replaces=is_model) as draft:
        description.write(draft, tokenizer, folder)
        write_tensors(weights, draft / WEIGHTS_FILE)


def has_weights(folder: Path, weights: Mapping[str, LazyTensor]) -> bool:
    """Tell whether `folder` is a saved model that has these weights. It may have others too."""
    try:
        stored = open_tensors(folder / WEIGHTS_FILE) if _is_model(folder) else {}
    except IsotronError:
        return False
    return stored.keys() >= weights.keys() and all(stored[name].equal(weights[name]) for name in weights)


def _may_replace(before: Description, adapters: Description) -> bool:
    if WHOLE not in adapters.bases and before.kind == adapters.kind:  # A NeVA is never a part of another.
        return True
    old, new = ({part: base.fingerprint for part, base in each.bases.items()} for each in (before, adapters))
    return old == new


def _is_model(folder: Path) -> bool:
    weights = folder / WEIGHTS_FILE
    return (folder / CONFIG_FILE).exists() and (weights.exists() or index_of(weights).exists())
