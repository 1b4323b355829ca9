"""Opens whatever `restore_from_path` names. The config comes first; the weights only when they are needed."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch
from torch import Tensor

from isotron.configs.architecture import parse_architecture
from isotron.configs.section import Section
from isotron.convert import saved_model
from isotron.convert.hugging_face import hugging_face_weights, read_hugging_face_config
from isotron.convert.tables import Family
from isotron.convert.tensors import TensorFiles
from isotron.errors import IsotronError

_HUB_SCHEME = "hf://"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.yaml"]

A = TypeVar("A", bound=Section)


@dataclass(frozen=True)
class Source(Generic[A]):
    name: str
    folder: Path
    architecture: A
    family: Family | None
    """None for Isotron's own format."""

    def fingerprint(self) -> str:
        """From excerpts of the weights, which tell one training of a model from another."""
        digest = hashlib.sha256()
        for path in sorted(_fetch_weights(self.name, self.folder).glob("model*.safetensors")):
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, max(size // 256, 4096)):
                    file.seek(start)
                    digest.update(file.read(4096))
        return digest.hexdigest()[:16]

    def weights(self) -> Callable[[str, torch.Size], Tensor]:
        _fetch_weights(self.name, self.folder)
        if self.family is not None:
            return hugging_face_weights(self.folder, self.family, self.architecture)
        files = TensorFiles([self.folder / saved_model.WEIGHTS_FILE])
        return lambda name, shape: files[name]


def open_source(name: str, kind: str, schema: type[A], key: str = "model.restore_from_path") -> Source[A]:
    folder = _download(name, _SMALL_FILES) if name.startswith(_HUB_SCHEME) else Path(name).expanduser()
    family = None
    if (folder / saved_model.CONFIG_FILE).exists():
        found, values = saved_model.read_saved_config(folder)
    elif (folder / "config.json").exists():
        family, values = read_hugging_face_config(
            folder, lambda: TensorFiles.of_hugging_face(_fetch_weights(name, folder))
        )
        found = family.kind
    else:
        raise IsotronError(f"Cannot restore a model from {name}: {_why_not(folder, key)}")
    if found != kind:
        raise IsotronError(f"{name} holds a {found} model, but a {kind} model is needed here.")
    return Source(name, folder, parse_architecture(schema, values, f"The model in {name} cannot be built"), family)


def _why_not(path: Path, key: str) -> str:
    if path.suffix == ".nemo":
        return "it is a NeMo archive. Convert it to a Hugging Face folder with NeMo's converter first."
    if not path.exists():
        hint = f" For the Hugging Face Hub, write {_HUB_SCHEME}{path}." if len(path.parts) == 2 else ""
        return f"it does not exist ({key}).{hint}"
    if (path / "model" / saved_model.CONFIG_FILE).exists():
        return f"it is a run folder. Its model is {path / 'model'}."
    if (path / "checkpoint.json").exists():
        return "it is a training checkpoint. A finished run saves its model in the run folder's model/."
    return f"it should be a folder with Isotron's {saved_model.CONFIG_FILE} or Hugging Face's config.json."


def _fetch_weights(name: str, folder: Path) -> Path:
    if name.startswith(_HUB_SCHEME):
        _download(name, ["model*.safetensors"], revision=folder.name)  # The cache names a snapshot after its commit.
    return folder


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name.removeprefix(_HUB_SCHEME), revision=revision, allow_patterns=patterns))
    except Exception as error:  # The Hub's errors, its HTTP client's and the file system's share no base.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise IsotronError(
            f"Cannot download {name}: {reason}\nCheck the name and the connection. A gated model needs `hf auth login`."
        ) from error
