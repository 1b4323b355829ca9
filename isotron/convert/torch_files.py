"""Reads what `torch.save` wrote, without running its pickle and without loading more than the part that is asked for.

`torch.load` would have to import the classes that a file names, and reads all of a file in the format before torch 1.6.
"""

import io
import pickle
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from isotron.configs.files import require_size
from isotron.convert.byte_ranges import Member, whole_file
from isotron.convert.lazy import Box, LazyTensor, shape_of
from isotron.errors import IsotronError

_WEIGHT_TYPES = {"Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16}
_OTHER_TYPES = {
    "Double": torch.float64,
    "Long": torch.int64,
    "Int": torch.int32,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
"""The types of old models' buffers, such as positions and masks. They are read as float32, as from safetensors."""
_DTYPES = {f"torch.{name}Storage": dtype for name, dtype in (_WEIGHT_TYPES | _OTHER_TYPES).items()}
_TENSOR = "torch._utils._rebuild_tensor_v2"
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_IN_A_STATE_DICT = {"collections.OrderedDict", _TENSOR, *_PARAMETERS, *_DTYPES}
_OLD_FORMAT = 0x1950A86A20F9469CFC6C
"""The number that a file from before torch 1.6 starts with."""
_ZIP_HEADER = struct.Struct("<26xHH")
"""The header before each file in a zip. It ends with the lengths of two fields that follow it."""


def open_state_dict(path: Path) -> dict[str, LazyTensor]:
    """Open a file of tensors by name, such as pytorch_model.bin. A file that names any other object is refused."""
    with parsing(str(path), "a state dict that torch saved"):
        saved = TorchFile(whole_file(path, str(path)))
        if others := sorted(saved.names - _IN_A_STATE_DICT):
            raise IsotronError(
                f"{path} is refused, because loading it would call {others[0]}. Nothing in it was run.\n"
                "If you trust the file, load it with torch, and save only its state dict or use save_pretrained."
            )
        return {key: saved.tensor(value, key) for key, value in entries_of(saved.value).items()}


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
    """Reads a pickle's structure without importing or calling anything that it names."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        super().__init__(stream)
        self._name = name
        self.names: set[str] = set()
        self.storages: list[Any] = []

    def find_class(self, module: str, name: str) -> Any:
        self.names.add(f"{module}.{name}")
        return type("InertObject", (InertObject,), {"name": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> Any:
        self.storages.append(reference)
        return reference

    def value(self) -> Any:
        try:
            return self.load()
        except Exception as error:  # A pickle can fail in any way.
            raise IsotronError(f"{self._name} is damaged: {error}.") from error


def read_pickle(content: bytes, name: str) -> Any:
    """Read a pickle as placeholders. It may name classes that are not installed, such as those of a megatron-core."""
    return _Unpickler(io.BytesIO(content), name).value()


def entries_of(mapping: Any) -> dict[Any, Any]:
    """Return the entries of a dict, or of the placeholder for an OrderedDict."""
    return mapping.entries if isinstance(mapping, InertObject) else dict(mapping)


class TorchFile:
    """A file that `torch.save` wrote: a pickle, and the bytes of each storage that its tensors are views of."""

    def __init__(self, file: Member) -> None:
        self._file = file
        is_zip = file.part(0, min(file.size, 2)).read() == b"PK"
        self.value, self.names, self._storages = self._read_zip() if is_zip else self._read_old_format()

    def tensor(self, value: Any, key: str) -> LazyTensor:
        called = value.name if isinstance(value, InertObject) else type(value).__name__
        if called in _PARAMETERS:
            return self.tensor(value.arguments[0], key)
        if called != _TENSOR:
            raise IsotronError(f"{self._file.name} is refused: {key} is no plain tensor, but {called}.")
        (_, storage_class, number, *_), start, shape, strides, *_ = value.arguments
        dtype = self._dtype(storage_class)
        storage = self._storages[number]
        offset = start * dtype.itemsize
        tensor = strided(storage.part(offset, storage.size - offset), dtype, shape, strides)
        return tensor if dtype in _WEIGHT_TYPES.values() else tensor.to(torch.float32)

    def _read_zip(self) -> tuple[Any, set[str], dict[str, Member]]:
        with zipfile.ZipFile(self._file.open()) as listing:
            entries = {entry.filename.partition("/")[2]: entry for entry in listing.infolist()}
        self._require_little_endian("byteorder" not in entries or self._part(entries["byteorder"]).read() == b"little")
        pickled = self._part(entries["data.pkl"])
        require_size(pickled.size, f"The pickle in {self._file.name}")
        unpickler = _Unpickler(io.BytesIO(pickled.read()), self._file.name)
        storages = {name[5:]: self._part(entry) for name, entry in entries.items() if name.startswith("data/")}
        return unpickler.value(), unpickler.names, storages

    def _part(self, entry: zipfile.ZipInfo) -> Member:
        if entry.compress_type != zipfile.ZIP_STORED:
            raise IsotronError(f"{self._file.name} has been compressed since torch saved it.")
        lengths = _ZIP_HEADER.unpack(self._file.part(entry.header_offset, _ZIP_HEADER.size).read())
        return self._file.part(entry.header_offset + _ZIP_HEADER.size + sum(lengths), entry.file_size)

    def _read_old_format(self) -> tuple[Any, set[str], dict[str, Member]]:
        """Read five pickles in a row. The storages follow in the order that the last one lists, each after its size."""
        stream = self._file.open()
        names: set[str] = set()
        dtypes = {}

        def following() -> Any:
            unpickler = _Unpickler(stream, self._file.name)
            value = unpickler.value()
            names.update(unpickler.names)
            dtypes.update({number: self._dtype(storage_class) for _, storage_class, number, *_ in unpickler.storages})
            return value

        if following() != _OLD_FORMAT:
            raise IsotronError(f"{self._file.name} is a pickle that torch.save did not write. Nothing in it was run.")
        _version, machine, value, order = (following() for _ in range(4))
        self._require_little_endian(machine["little_endian"])
        storages = {}
        offset = stream.tell()
        for number in order:
            size = int.from_bytes(self._file.part(offset, 8).read(), "little") * dtypes[number].itemsize
            storages[number] = self._file.part(offset + 8, size)
            offset += 8 + size
        return value, names, storages

    def _require_little_endian(self, is_little_endian: bool) -> None:
        if not is_little_endian:
            raise IsotronError(f"{self._file.name} was written by a big-endian machine.")

    def _dtype(self, storage_class: type[InertObject]) -> torch.dtype:
        if storage_class.name not in _DTYPES:
            raise IsotronError(
                f"{self._file.name} has a {storage_class.name}. Isotron reads float32, float16 and bfloat16."
            )
        return _DTYPES[storage_class.name]


def strided(numbers: Member, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> LazyTensor:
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


@contextmanager
def parsing(name: str, expected: str) -> Iterator[None]:
    """Report any failure to parse a file as an error that names the file and what it should hold."""
    try:
        yield
    except (zipfile.BadZipFile, OSError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise IsotronError(f"{name} is damaged, or does not hold {expected}: {error!r}.") from error
