"""Writes safetensors files, and reads them one tensor at a time. Nothing here unpickles."""

import json
from collections.abc import Iterable, KeysView, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from isotron.errors import IsotronError


class TensorFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._path_of: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    self._path_of.update(dict.fromkeys(file.keys(), path))
            except (OSError, SafetensorError) as error:
                raise IsotronError(f"Cannot read the weights in {path}: {error}") from error

    @classmethod
    def of_hugging_face(cls, folder: Path) -> "TensorFiles":
        index = folder / "model.safetensors.index.json"
        if (folder / "model.safetensors").exists():
            return cls([folder / "model.safetensors"])
        if not index.exists():
            raise IsotronError(
                f"{folder} has no model.safetensors. Pickled weights are never read: "
                "load them with transformers and call save_pretrained to convert them."
            )
        return cls(folder / name for name in set(read_json(index).get("weight_map", {}).values()))

    @property
    def names(self) -> KeysView[str]:
        return self._path_of.keys()

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._path_of:
            raise IsotronError(f"The weight {name} is missing from {', '.join(map(str, {*self._path_of.values()}))}.")
        # Opened each time, so that the pages of tensors already copied do not stay in memory.
        with safe_open(self._path_of[name], "pt") as file:
            return file.get_tensor(name)


class TensorsInMemory(dict[str, Tensor]):
    @property
    def names(self) -> KeysView[str]:
        return self.keys()


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    # safetensors refuses views that share their memory.
    own = {
        name: t if t._base is None and t.is_contiguous() else t.clone(memory_format=torch.contiguous_format)
        for name, t in tensors.items()
    }
    try:
        save_file(own, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private, whatever the umask.


def read_json(path: Path) -> dict:
    try:
        values = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise IsotronError(f"Cannot read {path}: {error}") from error
    if not isinstance(values, dict):
        raise IsotronError(f"{path} should hold a JSON object.")
    return values
