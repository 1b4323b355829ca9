"""Reads the three formats in which NeMo stores tensors: `torch.save`, zarr and torch's distributed checkpoint."""

import io
import math
import pickle
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from isotron.convert.lazy import Box, LazyTensor, TensorSlice, assembled, shape_of
from isotron.convert.nemo.archive import Archive, Member
from isotron.errors import IsotronError

DISTRIBUTED = "model_weights"

_DTYPES = {
    **dict.fromkeys(("<f4", "torch.FloatStorage", "torch.float32"), torch.float32),
    **dict.fromkeys(("<f2", "torch.HalfStorage", "torch.float16"), torch.float16),
    **dict.fromkeys(("bfloat16", "torch.BFloat16Storage", "torch.bfloat16"), torch.bfloat16),
}
# The state of fp8's scaling, and buffers that follow from the config.
_NOT_WEIGHTS = ("_extra_state", "inv_freq", "position_ids")
_ZIP_HEADER = struct.Struct("<26xHH")
"""The header before each file in a zip. It ends with the lengths of two fields that follow it."""


def read_state_dict(file: Member) -> dict[str, LazyTensor]:
    with _parsing(file.name, "a state dict that torch 1.6 or later saved"):
        saved = _Saved(file)
        values = entries_of(saved.value)
        return {key: saved.tensor(value, key) for key, value in values.items() if value is not None and _is_weight(key)}


def read_distributed(archive: Archive) -> dict[str, LazyTensor]:
    """Open a distributed checkpoint as whole tensors, however the ranks sharded them."""
    backend = archive.mapping(f"{DISTRIBUTED}/metadata.json").get("sharded_backend")
    if backend not in ("zarr", "torch_dist"):
        raise IsotronError(f"{archive.path} has the sharded_backend {backend!r}. Isotron reads zarr and torch_dist.")
    return dict(_zarr_tensors(archive) if backend == "zarr" else _torch_dist_tensors(archive))


class InertObject:
    """A placeholder for any pickled object, which keeps the data that the object would have been built from."""

    name = ""
    """The full name of the class or the function."""
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "InertObject":
        self = super().__new__(cls)
        self.arguments = arguments
        self.entries = {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type("InertObject", (InertObject,), {"name": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> Any:
        return reference


def read_pickle(content: bytes, name: str) -> Any:
    """Read a pickle's structure without importing or calling anything that it names.

    An archive may therefore name classes that are not installed, such as those of its megatron-core.
    """
    try:
        return _Unpickler(io.BytesIO(content)).load()
    except Exception as error:  # A pickle can fail in any way.
        raise IsotronError(f"{name} is damaged: {error}.") from error


def entries_of(mapping: Any) -> dict[Any, Any]:
    """Return the entries of a dict, or of the placeholder for an OrderedDict."""
    return mapping.entries if isinstance(mapping, InertObject) else dict(mapping)


class _Saved:
    """A file that `torch.save` wrote: a zip with a pickle, and with a file of data for each storage."""

    def __init__(self, file: Member) -> None:
        self._file = file
        with zipfile.ZipFile(file.open()) as listing:
            self._records = {entry.filename.partition("/")[2]: entry for entry in listing.infolist()}
        if "byteorder" in self._records and self._record("byteorder").read() != b"little":
            raise IsotronError(f"{file.name} was written by a big-endian machine.")
        self.value = read_pickle(self._record("data.pkl").read(), file.name)

    def tensor(self, value: Any, key: str) -> LazyTensor:
        called = value.name if isinstance(value, InertObject) else type(value).__name__
        if called.startswith("torch._utils._rebuild_parameter"):
            return self.tensor(value.arguments[0], key)
        if called != "torch._utils._rebuild_tensor_v2":
            raise IsotronError(f"{self._file.name} is refused: {key} is no plain tensor, but {called}.")
        (_, storage_class, number, *_), start, shape, strides, *_ = value.arguments
        dtype = _dtype(storage_class.name, key)
        storage = self._record(f"data/{number}")
        offset = start * dtype.itemsize
        return _strided(storage.part(offset, storage.size - offset), dtype, shape, strides)

    def _record(self, name: str) -> Member:
        entry = self._records[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise IsotronError(f"{self._file.name} has been compressed since torch saved it.")
        lengths = _ZIP_HEADER.unpack(self._file.part(entry.header_offset, _ZIP_HEADER.size).read())
        return self._file.part(entry.header_offset + _ZIP_HEADER.size + sum(lengths), entry.file_size)


def _zarr_tensors(archive: Archive) -> Iterator[tuple[str, LazyTensor]]:
    for name in archive.members:
        folder = name.removesuffix("/.zarray")
        key = folder.removeprefix(f"{DISTRIBUTED}/")
        if name != folder != key and _is_weight(key):
            with _parsing(archive[name].name, "the header of a zarr array"):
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
        pieces.append(TensorSlice(offsets, _strided(file, dtype, chunk, strides)))  # The last may reach past the end.
    return assembled(shape, pieces)


def _torch_dist_tensors(archive: Archive) -> Iterator[tuple[str, LazyTensor]]:
    file = archive[f"{DISTRIBUTED}/.metadata"]
    with _parsing(file.name, "the metadata of a distributed checkpoint"):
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
        with _parsing(file.name, "tensors that torch saved"):
            saved = _Saved(file)
            tensor = saved.tensor(saved.value, key)
        if tensor.shape != shape:
            raise IsotronError(f"{file.name} is damaged: a chunk of {key} does not have the shape {tuple(shape)}.")
        return tensor

    return LazyTensor(shape, dtype, lambda box: opened().read(box))


def _strided(numbers: Member, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> LazyTensor:
    numbers.part(0, _span(shape, strides) * dtype.itemsize)  # A file that is too short is reported now.
    return LazyTensor(torch.Size(shape), dtype, partial(_read_strided, numbers, dtype, strides))


def _read_strided(numbers: Member, dtype: torch.dtype, strides: Sequence[int], box: Box) -> Tensor:
    shape = shape_of(box)
    first = sum(side.start * stride for side, stride in zip(box, strides, strict=True))
    content = numbers.part(first * dtype.itemsize, _span(shape, strides) * dtype.itemsize).read()
    return torch.frombuffer(bytearray(content), dtype=dtype).as_strided(shape, strides)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the storage's elements from a tensor's first to its last, inclusive."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _sizes(size: InertObject) -> tuple[int, ...]:
    """Read the placeholder for a `torch.Size`."""
    return tuple(size.arguments[0])


def _is_weight(key: str) -> bool:
    return not key.startswith("optimizer.") and not any(word in key for word in _NOT_WEIGHTS)


def _dtype(name: str, key: str) -> torch.dtype:
    if name not in _DTYPES:
        raise IsotronError(f"The weight {key} is stored as {name}. Isotron reads float32, float16 and bfloat16.")
    return _DTYPES[name]


@contextmanager
def _parsing(name: str, expected: str) -> Iterator[None]:
    """Report any failure to parse a file as an error that names the file and what it should hold."""
    try:
        yield
    except (zipfile.BadZipFile, OSError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise IsotronError(f"{name} is damaged, or does not hold {expected}: {error!r}.") from error
