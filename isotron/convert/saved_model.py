"""Isotron's saved model: YAML, safetensors and a tokenizer, whatever the layout that trained it."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from isotron.atomic import written_aside
from isotron.convert.tensors import write_tensors
from isotron.data.tokenizer import HUB_SCHEME
from isotron.errors import IsotronError

FORMAT_VERSION = 1
CONFIG_FILE, WEIGHTS_FILE = "model_config.yaml", "model_weights.safetensors"
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt"),
    *("merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "additional_chat_templates"),
)


@dataclass(frozen=True)
class Base:
    """The model that has the weights which an adapter-only save leaves out."""

    path: str
    fingerprint: str
    relative_path: str | None = None
    """From the adapter's folder, for when the two are moved together."""


@dataclass(frozen=True)
class Description:
    """All of `model_config.yaml`. It is plain YAML: no tags, resolvers or targets."""

    kind: str
    architecture: dict[str, Any]
    lora: dict[str, Any] | None = None
    base: Base | None = None

    @classmethod
    def read(cls, folder: Path) -> "Description":
        path = folder / CONFIG_FILE
        try:
            values = dict(yaml.safe_load(path.read_text(encoding="utf-8")))
            if (version := values.pop("format_version")) > FORMAT_VERSION:
                raise IsotronError(f"{folder} has model format {version}, which needs a newer Isotron.")
            base, architecture = values.pop("base", None), dict(values.pop("architecture"))
            return cls(architecture=architecture, base=base and Base(**base), **values)
        except (OSError, yaml.YAMLError, KeyError, TypeError, ValueError) as error:
            raise IsotronError(
                f"{path} is not the config of a saved Isotron model, which has format_version, kind and architecture. "
                "If it is NeMo's, convert that model to a Hugging Face folder with NeMo's converter first."
            ) from error

    def write(self, folder: Path, tokenizer: Any) -> None:
        base = self.base
        if base and not base.path.startswith(HUB_SCHEME):
            base = replace(base, relative_path=os.path.relpath(base.path, folder.resolve()))
        values = {name: value for name, value in asdict(replace(self, base=base)).items() if value is not None}
        (folder / CONFIG_FILE).write_text(yaml.safe_dump({"format_version": FORMAT_VERSION, **values}, sort_keys=False))
        tokenizer.save_pretrained(folder)


def write_saved_model(folder: Path, description: Description, weights: Mapping[str, Tensor], tokenizer: Any) -> None:
    is_model = (folder / WEIGHTS_FILE).exists() and (folder / CONFIG_FILE).exists()
    if folder.exists() and not is_model and (folder.is_file() or any(folder.iterdir())):
        raise IsotronError(f"{folder} exists and is not a saved model, so it is left alone. Choose another path.")
    if description.base and is_model:
        before = Description.read(folder).base
        if before is None or before.fingerprint != description.base.fingerprint:
            raise IsotronError(
                f"{folder} may be the model that these adapters belong to, so it is left alone. Choose another path."
            )
    with written_aside(folder.resolve()) as draft:
        draft.mkdir()
        description.write(draft, tokenizer)
        write_tensors(weights, draft / WEIGHTS_FILE)
        for path in folder.glob("*"):  # What the user has added to an earlier save stays.
            if not (draft / path.name).exists() and path.name not in _TOKENIZER_FILES:
                (shutil.copytree if path.is_dir() else shutil.copy2)(path, draft / path.name)
