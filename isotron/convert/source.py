"""Opens whatever `restore_from_path` names. The config comes first; the weights only when they are needed."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch
from torch import Tensor

from isotron.configs.architecture import Architecture, parse_architecture
from isotron.convert import saved_model
from isotron.convert.hugging_face import hugging_face_weights, read_hugging_face_config
from isotron.convert.tables import Family
from isotron.convert.tensors import TensorFiles
from isotron.errors import IsotronError

_HUB_SCHEME = "hf://"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.yaml"]

A = TypeVar("A", bound=Architecture)


@dataclass(frozen=True)
class Source(Generic[A]):
    name: str
    folder: Path
    architecture: A
    family: Family | None
    """None for Isotron's own format."""

    def weights(self) -> Callable[[str, torch.Size], Tensor]:
        if self.name.startswith(_HUB_SCHEME):
            # The cache names a snapshot's folder after its commit.
            _download(self.name, ["model*.safetensors"], revision=self.folder.name)
        if self.family is not None:
            return hugging_face_weights(self.folder, self.family, self.architecture)
        files = TensorFiles([self.folder / saved_model.WEIGHTS_FILE])
        return lambda name, shape: files[name]


def open_source(name: str, kind: str, schema: type[A]) -> Source[A]:
    folder = _download(name, _SMALL_FILES) if name.startswith(_HUB_SCHEME) else Path(name).expanduser()
    family = None
    if (folder / saved_model.CONFIG_FILE).exists():
        found, values = saved_model.read_saved_config(folder)
    elif (folder / "config.json").exists():
        family, values = read_hugging_face_config(folder)
        found = family.kind
    else:
        raise IsotronError(f"Cannot restore a model from {name}: {_why_not(folder)}")
    if found != kind:
        raise IsotronError(f"{name} holds a {found} model, but a {kind} model is needed here.")
    return Source(name, folder, parse_architecture(schema, values, f"The model in {name} cannot be built"), family)


def _why_not(path: Path) -> str:
    if path.suffix == ".nemo":
        return "it is a NeMo archive. Convert it to a Hugging Face folder with NeMo's converter first."
    if not path.exists():
        hint = f" For the Hugging Face Hub, write {_HUB_SCHEME}{path}." if len(path.parts) == 2 else ""
        return f"it does not exist (model.restore_from_path).{hint}"
    if (path / "model" / saved_model.CONFIG_FILE).exists():
        return f"it is a run folder. Its model is {path / 'model'}."
    if (path / "checkpoint.json").exists():
        return "it is a training checkpoint. A finished run saves its model in the run folder's model/."
    return f"it should be a folder with Isotron's {saved_model.CONFIG_FILE} or Hugging Face's config.json."


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name.removeprefix(_HUB_SCHEME), revision=revision, allow_patterns=patterns))
    except Exception as error:  # The Hub's errors, its HTTP client's and the file system's share no base.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise IsotronError(
            f"Cannot download {name}: {reason}\n"
            "Check the name in model.restore_from_path and the connection. A gated model needs `hf auth login`."
        ) from error
