"""Isotron's saved model: YAML, safetensors and a tokenizer, whatever the layout that trained it."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from isotron.atomic import written_aside
from isotron.configs.architecture import Architecture
from isotron.errors import IsotronError

FORMAT_VERSION = 1
CONFIG_FILE, WEIGHTS_FILE = "model_config.yaml", "model_weights.safetensors"
_TOKENIZER_FILES = re.compile(r"(tokenizer|vocab|merges|spiece|added_tokens|special_tokens|.*chat_template)[\w.]*")


def write_saved_model(
    folder: Path, kind: str, architecture: Architecture, weights: Mapping[str, Tensor], tokenizer: Any
) -> None:
    if folder.exists() and not (folder / CONFIG_FILE).exists() and (folder.is_file() or any(folder.iterdir())):
        raise IsotronError(f"{folder} exists and is not a saved model, so it is left alone. Choose another path.")
    config = {"format_version": FORMAT_VERSION, "kind": kind, "architecture": asdict(architecture)}
    with written_aside(folder.resolve()) as draft:
        draft.mkdir()
        (draft / CONFIG_FILE).write_text(yaml.safe_dump(config, sort_keys=False))
        write_tensors(weights, draft / WEIGHTS_FILE)
        tokenizer.save_pretrained(draft)
        for path in folder.glob("*"):  # What the user has added to an earlier save stays.
            if not (draft / path.name).exists() and not _TOKENIZER_FILES.fullmatch(path.name):
                (shutil.copytree if path.is_dir() else shutil.copy2)(path, draft / path.name)


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private, whatever the umask.


def read_saved_config(folder: Path) -> tuple[str, dict[str, Any]]:
    """The kind of model, and its architecture keys. Plain YAML: no tags, resolvers or targets."""
    path = folder / CONFIG_FILE
    try:
        config = yaml.safe_load(path.read_text(encoding="utf-8"))
        if (version := config["format_version"]) > FORMAT_VERSION:
            raise IsotronError(f"{folder} has model format {version}, which needs a newer Isotron.")
        return config["kind"], dict(config["architecture"])
    except (OSError, yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise IsotronError(
            f"{path} is not the config of a saved Isotron model, which has format_version, kind and architecture. "
            "If it is NeMo's, convert that model to a Hugging Face folder with NeMo's converter first."
        ) from error
