"""Opens whatever `restore_from_path` names. The config comes first; the weights only when they are needed."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from isotron.configs.architecture import parse_architecture
from isotron.configs.peft import LoraConfig
from isotron.configs.section import Section
from isotron.convert.hugging_face import hugging_face_weights, read_hugging_face_config
from isotron.convert.saved_model import CONFIG_FILE, WEIGHTS_FILE, Base, Description
from isotron.convert.tables import Family
from isotron.convert.tensors import TensorFiles, read_json
from isotron.data.tokenizer import HUB_SCHEME
from isotron.errors import IsotronError

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.yaml"]

A = TypeVar("A", bound=Section)


@dataclass(frozen=True)
class Source(Generic[A]):
    name: str
    folder: Path
    architecture: A
    description: Description
    family: Family | None
    """None for Isotron's own format."""

    @cached_property
    def fingerprint(self) -> str:
        """Of the weights' files, in full: one training of a model may differ from another in a few rows."""
        digest = hashlib.sha256()
        for path in sorted(_fetch_weights(self.name, self.folder).glob("model*.safetensors")):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]

    @property
    def lora(self) -> LoraConfig | None:
        values = self.description.lora
        return None if values is None else parse_architecture(LoraConfig, values, f"{self.name} has a bad lora section")

    @property
    def stop_ids(self) -> list[int]:
        """Those of a Hugging Face folder. A saved model has them in its tokenizer."""
        paths = (self.folder / name for name in ("generation_config.json", "config.json"))
        ids = next((read_json(path).get("eos_token_id") for path in paths if path.exists()), None)
        return [each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int)]

    @cached_property
    def own_tensors(self) -> TensorFiles:
        return TensorFiles([_fetch_weights(self.name, self.folder) / WEIGHTS_FILE])

    def as_base(self) -> Base:
        # The cache names a snapshot after its commit.
        pinned = f"{self.name.partition('@')[0]}@{self.folder.name}"
        return Base(pinned if self.name.startswith(HUB_SCHEME) else str(self.folder.resolve()), self.fingerprint)

    def weights(self) -> Callable[[str, torch.Size], Tensor]:
        """With its adapters, if it has any, merged in."""
        if self.family is not None:
            return hugging_face_weights(_fetch_weights(self.name, self.folder), self.family, self.architecture)
        own, lora, base = self.own_tensors, self.lora, self.description.base
        of_base = self._open_base(base).weights() if base else None

        def weight(name: str, shape: torch.Size) -> Tensor:
            tensor = of_base(name, shape) if of_base and name not in own.names else own[name]
            module = name.removesuffix(".weight")
            if lora and f"{module}.lora_a" in own.names:
                return tensor.float() + lora.scale * own[f"{module}.lora_b"] @ own[f"{module}.lora_a"]
            return tensor

        return weight

    def _open_base(self, base: Base) -> "Source[Any]":
        problem = "it does not exist"
        for name in [*([str(self.folder / base.relative_path)] if base.relative_path else []), base.path]:
            try:
                source = open_source(name, self.description.kind, type(self.architecture), "base.path")
            except IsotronError as error:
                problem = str(error)
                continue
            if source.fingerprint == base.fingerprint != self.fingerprint:
                return source
            problem = "Its weights have changed since."
        raise IsotronError(
            f"{self.name} holds only adapters for the model {base.path}. {problem}\n"
            f"Put that model back, or give its new place as base.path in {self.folder / CONFIG_FILE}."
        )


def open_source(name: str, kind: str, schema: type[A], key: str = "model.restore_from_path") -> Source[A]:
    folder, description, family = describe(name, key)
    if description.kind != kind:
        raise IsotronError(f"{name} holds a {description.kind} model, but a {kind} model is needed here.")
    architecture = parse_architecture(schema, description.architecture, f"The model in {name} cannot be built")
    return Source(name, folder.absolute(), architecture, description, family)


def describe(name: str, key: str) -> tuple[Path, Description, Family | None]:
    folder = _download(name, _SMALL_FILES) if name.startswith(HUB_SCHEME) else Path(name).expanduser()
    if (folder / CONFIG_FILE).exists() and not is_checkpoint(folder):
        return folder, Description.read(folder), None
    if not (folder / "config.json").exists():
        raise IsotronError(f"Cannot restore a model from {name}: {_why_not(folder, key)}")
    family, values = read_hugging_face_config(folder, lambda: TensorFiles.of_hugging_face(_fetch_weights(name, folder)))
    return folder, Description(family.kind, values), family


def is_checkpoint(folder: Path) -> bool:
    return (folder / "checkpoint.json").exists()


def _why_not(path: Path, key: str) -> str:
    if path.suffix in (".nemo", ".ckpt"):
        return "it is a NeMo archive or checkpoint. Convert it to a Hugging Face folder with NeMo's converter first."
    if not path.exists():
        hint = f" For the Hugging Face Hub, write {HUB_SCHEME}{path}." if len(path.parts) == 2 else ""
        return f"it does not exist ({key}).{hint}"
    if (path / "model" / CONFIG_FILE).exists():
        return f"it is a run folder. Its model is {path / 'model'}."
    if is_checkpoint(path):
        return f"it is a training checkpoint. Make a model of it: isotron export {path} OUTPUT --format isotron"
    if (path / "adapter_config.json").exists():
        return "it is a PEFT adapter. Merge it into its base model with PEFT's merge_and_unload, and save that."
    return f"it should be a folder with Isotron's {CONFIG_FILE} or Hugging Face's config.json."


def _fetch_weights(name: str, folder: Path) -> Path:
    if name.startswith(HUB_SCHEME):
        _download(f"{name.partition('@')[0]}@{folder.name}", ["model*.safetensors"])
    return folder


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = name.removeprefix(HUB_SCHEME).partition("@")
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    except Exception as error:  # The Hub's errors, its HTTP client's and the file system's share no base.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise IsotronError(
            f"Cannot download {name}: {reason}\nCheck the name and the connection. A gated model needs `hf auth login`."
        ) from error
