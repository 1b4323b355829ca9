"""Reads the three formats in which NeMo stores tensors: `torch.save`, zarr and torch's distributed checkpoint."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import product

import torch

from isotron.convert.byte_ranges import Member
from isotron.convert.lazy import LazyTensor, TensorSlice, assembled
from isotron.convert.nemo.archive import Archive
from isotron.convert.torch_files import InertObject, TorchFile, entries_of, parsing, read_pickle, strided
from isotron.errors import IsotronError

DISTRIBUTED = "model_weights"

_DTYPES = {
    **dict.fromkeys(("<f4", "torch.float32"), torch.float32),
    **dict.fromkeys(("<f2", "torch.float16"), torch.float16),
    **dict.fromkeys(("bfloat16", "torch.bfloat16"), torch.bfloat16),
}
# The state of fp8's scaling, and buffers that follow from the config.
_NOT_WEIGHTS = ("_extra_state", "inv_freq", "position_ids")


def read_state_dict(file: Member) -> dict[str, LazyTensor]:
    with parsing(file.name, "a state dict that torch saved"):
        saved = TorchFile(file)
        values = entries_of(saved.value)
        return {key: saved.tensor(value, key) for key, value in values.items() if value is not None and _is_weight(key)}


def read_distributed(archive: Archive) -> dict[str, LazyTensor]:
    """Open a distributed checkpoint as whole tensors, however the ranks sharded them."""
    backend = archive.mapping(f"{DISTRIBUTED}/metadata.json").get("sharded_backend")
    if backend not in ("zarr", "torch_dist"):
        raise IsotronError(f"{archive.path} has the sharded_backend {backend!r}. Isotron reads zarr and torch_dist.")
    return dict(_zarr_tensors(archive) if backend == "zarr" else _torch_dist_tensors(archive))


def _zarr_tensors(archive: Archive) -> Iterator[tuple[str, LazyTensor]]:
    for name in archive.members:
        folder = name.removesuffix("/.zarray")
        key = folder.removeprefix(f"{DISTRIBUTED}/")
        if name != folder != key and _is_weight(key):
            with parsing(archive[name].name, "the header of a zarr array"):
                tensor = _zarr_tensor(archive, folder, key)
            yield key, tensor


def _zarr_tensor(archive: Archive, folder: str, key: str) -> LazyTensor:
    header = archive.mapping(f"{folder}/.zarray")
    for setting, supported in (("compressor", None), ("filters", None), ("order", "C")):
        if header.get(setting) != supported:
            raise IsotronError(f"{folder} in {archive.path} has the {setting} {header[setting]!r}, which is not read.")
    dtype = _dtype(header["dtype"], key)
    shape = header["shape"]
    chunk = header["chunks"]
    strides = [math.prod(chunk[axis + 1 :]) for axis in range(len(chunk))]
    pieces = []
    for offsets in product(*(range(0, size, step) for size, step in zip(shape, chunk, strict=True))):
        numbers = (str(offset // step) for offset, step in zip(offsets, chunk, strict=True))
        file = archive[f"{folder}/{header.get('dimension_separator', '.').join(numbers)}"]
        pieces.append(TensorSlice(offsets, strided(file, dtype, chunk, strides)))  # The last may reach past the end.
    return assembled(shape, pieces)


def _torch_dist_tensors(archive: Archive) -> Iterator[tuple[str, LazyTensor]]:
    file = archive[f"{DISTRIBUTED}/.metadata"]
    with parsing(file.name, "the metadata of a distributed checkpoint"):
        metadata = read_pickle(file.read(), file.name).state
        places = {
            (index.state["fqn"], _sizes(index.state["offset"])): place.state
            for index, place in entries_of(metadata["storage_data"]).items()
            if index.state.get("offset") is not None
        }
        for key, entry in entries_of(metadata["state_dict_metadata"]).items():
            if not entry.name.endswith(".TensorStorageMetadata") or not _is_weight(key):
                continue
            properties = entry.state["properties"].state
            dtype = _dtype((properties["dtype"] if isinstance(properties, dict) else properties[0]).name, key)
            pieces = []
            for chunk in entry.state["chunks"]:
                offsets = _sizes(chunk.state["offsets"])
                place = places[key, offsets]
                saved = archive[f"{DISTRIBUTED}/{place['relative_path']}"].part(place["offset"], place["length"])
                pieces.append(TensorSlice(offsets, _chunk(saved, key, torch.Size(_sizes(chunk.state["sizes"])), dtype)))
            shape = _sizes(entry.state["size"])
            if sum(piece.tensor.shape.numel() for piece in pieces) != math.prod(shape):
                raise IsotronError(f"{file.name} is damaged: the chunks of {key} do not make up its shape.")
            yield key, assembled(shape, pieces)


def _chunk(file: Member, key: str, shape: torch.Size, dtype: torch.dtype) -> LazyTensor:
    """Open a chunk lazily, so that only the ranks that need its data read its header."""

    @cache
    def opened() -> LazyTensor:
        with parsing(file.name, "tensors that torch saved"):
            saved = TorchFile(file)
            tensor = saved.tensor(saved.value, key)
        if tensor.shape != shape:
            raise IsotronError(f"{file.name} is damaged: a chunk of {key} does not have the shape {tuple(shape)}.")
        return tensor

    return LazyTensor(shape, dtype, lambda box: opened().read(box))


def _sizes(size: InertObject) -> tuple[int, ...]:
    """Read the placeholder for a `torch.Size`."""
    return tuple(size.arguments[0])


def _is_weight(key: str) -> bool:
    return not key.startswith("optimizer.") and not any(word in key for word in _NOT_WEIGHTS)


def _dtype(name: str, key: str) -> torch.dtype:
    if name not in _DTYPES:
        raise IsotronError(f"The weight {key} is stored as {name}. Isotron reads float32, float16 and bfloat16.")
    return _DTYPES[name]
