"""Reads and writes the files of a model's weights, a block at a time. Nothing here runs a pickle."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from isotron.configs.files import read_json_value
from isotron.convert.lazy import Box, LazyTensor
from isotron.convert.location import Location
from isotron.convert.torch_files import open_state_dict
from isotron.errors import IsotronError
from isotron.hashing import file_digest

SHARD_BYTES = 2 * 10**9
MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_LFS_POINTER = b"version https://git-lfs"
_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


class StoredTensors(dict[str, LazyTensor]):
    def __init__(
        self, place: object, tensors: Mapping[str, LazyTensor], why_absent: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(tensors)
        self._place = place
        self._why_absent = why_absent or {}

    def __missing__(self, name: str) -> LazyTensor:
        raise IsotronError(self._why_absent.get(name, f"The weight {name} is missing from {self._place}."))


def index_of(path: Path) -> Path:
    """Name the file that lists the shards of a model that is too large for `path` alone."""
    return path.with_name(f"{path.name}.index.json")


def open_tensors(path: Path) -> StoredTensors:
    """Open `path`, or the shards that replace it. Only their headers are read."""
    tensors = {name: tensor for file in _files_of(path) for name, tensor in _open_file(file).items()}
    return StoredTensors(index_of(path) if _is_sharded(path) else path, tensors)


def find_weights(location: Location, names: tuple[str, str] = MODEL_WEIGHTS) -> Path | None:
    """Return the first of the `names` that a folder has, whole or in shards. Only that one is downloaded."""
    for name in map(Path, names):
        path = location.with_files(f"{name.stem}*{name.suffix}") / name
        if path.exists() or (index_of(path).exists() and any(map(Path.exists, _files_of(path)))):
            return path
    return None


def require_weights(location: Location, names: tuple[str, str] = MODEL_WEIGHTS) -> Path:
    if (path := find_weights(location, names)) is None:
        raise IsotronError(f"{location.name} has no {' and no '.join(names)}.")
    return path


def weight_digests(path: Path) -> list[str]:
    """Hash the files that `open_tensors` reads."""
    # Adapters have stored the fingerprints of their bases, so those must keep covering the same files.
    files = sorted(path.parent.glob("model*.safetensors")) if path.name == MODEL_WEIGHTS[0] else _files_of(path)
    return [file_digest(file) for file in files if file.exists()]


def _is_sharded(path: Path) -> bool:
    return not path.exists() and index_of(path).exists()


def _files_of(path: Path) -> list[Path]:
    if not _is_sharded(path):
        return [path]
    index = index_of(path)
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise IsotronError(f"{index} should have a weight_map, from each weight to the name of its file.")
    return [path.parent / name for name in sorted(set(weight_map.values()))]


def _open_file(path: Path) -> dict[str, LazyTensor]:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise IsotronError(f"Cannot read the weights in {path}: {error.strerror}.") from error
    if start == _LFS_POINTER:
        raise IsotronError(f"{path} is only a Git LFS pointer to the weights. Run `git lfs pull` in its folder.")
    return open_state_dict(path) if path.suffix == ".bin" else _open_safetensors(path)


def _open_safetensors(path: Path) -> dict[str, LazyTensor]:
    tensors = {}
    try:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118  `file` is not a dict.
                header = file.get_slice(name)
                dtype = _DTYPES.get(header.get_dtype(), torch.float32)
                shape = torch.Size(header.get_shape())
                tensors[name] = LazyTensor(shape, dtype, partial(_read, path, name, shape, dtype))
    except (OSError, SafetensorError) as error:
        raise IsotronError(f"Cannot read the weights in {path}: {error}") from error
    return tensors


def _read(path: Path, name: str, shape: torch.Size, dtype: torch.dtype, box: Box) -> Tensor:
    try:  # The file is mapped anew each time, so that the pages already copied do not stay in memory.
        with safe_open(path, "pt") as file:
            stored = file.get_slice(name)
            if stored.get_shape() != list(shape):
                raise IsotronError(f"{path} has been replaced by another model since it was opened.")
            return stored[box].to(dtype)
    except (OSError, SafetensorError) as error:
        raise IsotronError(f"Cannot read the weights in {path}: {error}") from error


def write_tensors(tensors: Mapping[str, LazyTensor], path: Path) -> None:
    """Write tensors to `path` or, if they are large, to shards and an index that are named like transformers' own."""
    shards = _shards(tensors)
    if len(shards) == 1:
        write_file(tensors, path)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, start=1):
        shard = path.with_stem(f"{path.stem}-{number:05d}-of-{len(shards):05d}")
        write_file({name: tensors[name] for name in names}, shard)
        weight_map |= dict.fromkeys(names, shard.name)
    total_size = sum(tensor.num_bytes for tensor in tensors.values())
    index_of(path).write_text(json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}, indent=2))


def _shards(tensors: Mapping[str, LazyTensor]) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    size = 0
    for name in sorted(tensors):
        if shards[-1] and size + tensors[name].num_bytes > SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += tensors[name].num_bytes
    return shards


def write_file(tensors: Mapping[str, LazyTensor], path: Path) -> None:
    """Write the same bytes as safetensors would, but without holding all tensors in memory."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in sorted(tensors.items()):
        offsets = [start, start + tensor.num_bytes]
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        start += tensor.num_bytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in sorted(tensors.items()):
            for box in tensor.blocks():
                file.write(tensor.read(box).cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)


def read_json(path: Path) -> dict:
    try:
        values = read_json_value(path)
    except (OSError, ValueError) as error:
        raise IsotronError(f"Cannot read {path}: {error}") from error
    if not isinstance(values, dict):
        raise IsotronError(f"{path} should hold a JSON object.")
    return values
