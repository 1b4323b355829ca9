"""Reads and writes a checkpoint's tensors. Each rank writes its chunks to its own file, and `.metadata` indexes them.

This is torch's and megatron-core's format. Their readers would unpickle `.metadata` and load whole chunks, and their
writers keep a copy of all that they write. So it is read and written here, a block at a time.
"""

import importlib
import io
import pickle
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.utils import _create_file_view

from isotron.configs.migration import migrate_shape
from isotron.convert.checkpoint.manifest import Checksum, Manifest
from isotron.convert.lazy import Box, LazyTensor, TensorSlice, assembled, shifted
from isotron.convert.tensors import StoredTensors
from isotron.errors import IsotronError

_METADATA = ".metadata"
_ALLOWED_IN_METADATA = {
    "torch": {"Size", "float32"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}
_MEGATRON_CONFIG = (
    '{"sharded_backend": "torch_dist", "sharded_backend_version": 1, "common_backend": "torch", '
    '"common_backend_version": 1}'
)


class HeldTensor(NamedTuple):
    """The pieces of a tensor that one rank holds."""

    shape: torch.Size
    pieces: Sequence[TensorSlice]


class Chunk(NamedTuple):
    key: str
    whole_shape: torch.Size
    place: dcp.ChunkStorageMetadata
    storage: _StorageInfo


def chunk_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def write_chunks(tensors: Mapping[str, HeldTensor], file: BinaryIO) -> tuple[list[Chunk], Checksum]:
    chunks = []
    size = crc = 0
    for key, (shape, pieces) in tensors.items():
        for offsets, tensor in pieces:
            for box in tensor.blocks():
                block = tensor.read(box).to("cpu", torch.float32, memory_format=torch.contiguous_format, copy=True)
                torch.save(block, saved := io.BytesIO())
                # Python 3.12 crashes if it collects a `getbuffer` view in a cycle, such as a failed write's traceback.
                content = saved.getvalue()
                length = file.write(content)
                place = dcp.ChunkStorageMetadata(torch.Size(side.start for side in shifted(box, offsets)), block.shape)
                chunks.append(Chunk(key, shape, place, _StorageInfo(Path(file.name).name, size, length)))
                size += length
                crc = zlib.crc32(content, crc)
    return chunks, [size, crc]


def write_metadata(chunks: Iterable[Chunk], folder: Path) -> None:
    """Write the index of all ranks' chunks."""
    tensors: dict[str, dcp.TensorStorageMetadata] = {}
    storage = {}
    for key, shape, place, info in chunks:
        entry = tensors.setdefault(key, dcp.TensorStorageMetadata(dcp.TensorProperties(torch.float32), shape, []))
        storage[dcp.MetadataIndex(key, place.offsets, len(entry.chunks))] = info
        entry.chunks.append(place)
    (folder / _METADATA).write_bytes(pickle.dumps(dcp.Metadata(dict(tensors), storage_data=storage)))
    # megatron-core's reader requires these two files, although they hold nothing of ours.
    (folder / "metadata.json").write_text(_MEGATRON_CONFIG)
    torch.save({}, folder / "common.pt")


def open_chunks(folder: Path, kind: str | None = None) -> StoredTensors:
    """Open the tensors of one `kind`, such as `weight` or `exp_avg`, by their weights' names, or else all by key."""
    prefix = f"{kind}." if kind else ""
    metadata, identity = read_metadata(folder / _METADATA), Manifest.read(folder).identity
    tensors = {}
    for key, entry in metadata.state_dict_metadata.items():
        if key.startswith(prefix) and isinstance(entry, dcp.TensorStorageMetadata):
            pieces = []
            for chunk in entry.chunks:
                info = metadata.storage_data[dcp.MetadataIndex(key, chunk.offsets)]
                read = partial(_read_chunk, folder / Path(info.relative_path).name, info)
                pieces.append(TensorSlice(tuple(chunk.offsets), LazyTensor(chunk.sizes, torch.float32, read)))
            tensors[key.removeprefix(prefix)] = assembled(migrate_shape(key, entry.size, identity), pieces)
    return StoredTensors(folder, tensors)


def _read_chunk(path: Path, info: _StorageInfo, box: Box) -> Tensor:
    """Read only `box` of a chunk. On the meta device, torch.load just finds where the values are."""
    with path.open("rb") as file:
        try:
            layout = torch.load(_create_file_view(file, info.offset, info.length), "meta", weights_only=True)  # type: ignore[arg-type]
        except (pickle.UnpicklingError, RuntimeError, OSError) as error:
            raise IsotronError(f"{path} is refused: no plain tensor can be read at byte {info.offset}.") from error
        storage = layout.untyped_storage()
        numbers = np.memmap(file, np.float32, "c", info.offset + storage._checkpoint_offset, storage.nbytes() // 4)
    return torch.from_numpy(numbers).as_strided(layout.shape, layout.stride(), layout.storage_offset())[box]


class _MetadataUnpickler(pickle.Unpickler):
    """Refuses every class that `.metadata` does not need, so that opening a checkpoint runs no code."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED_IN_METADATA.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not part of a checkpoint's metadata")
        return getattr(importlib.import_module(module.removesuffix("._local")), name)


def read_metadata(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return _MetadataUnpickler(file).load()
    except Exception as error:  # A pickle can fail in any way.
        raise IsotronError(f"{path} is refused: {error}.") from error
