"""Tokenized records in an Arrow table, which a cache folder keeps and memory-maps."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock

from isotron.atomic import written_aside
from isotron.data.encoding import Encoded, Encoder, in_batches
from isotron.data.samples import LANGUAGE_MODELLING
from isotron.errors import IsotronError

_SCHEMA = pa.schema(
    {
        "place": pa.string(),  # The origin without the file's name, which is not part of the content.
        "ids": pa.list_(pa.large_binary()),
        "supervised": pa.list_(pa.large_binary()),
        "fields": pa.large_string(),
        # These say all that start-up needs, so that it reads no tokens.
        "length": pa.int32(),
        "tokens": pa.int32(),
        "targets": pa.int32(),
        "excess": pa.int32(),
        "highest_id": pa.int32(),
        "digest": pa.uint64(),
    }
)


class Store:
    def __init__(self, name: str, source: Any) -> None:
        self.name, self._table = name, pa.ipc.open_file(source).read_all()

    @classmethod
    def in_memory(cls, name: str, rows: Iterable[Encoded], encoder: Encoder) -> "Store":
        sink = pa.BufferOutputStream()
        _write(sink, name, rows, encoder)
        return cls(name, sink.getvalue())

    @classmethod
    def cached(cls, path: Path, rows: Callable[[], Iterable[Encoded]], encoder: Encoder, folder: str | None) -> "Store":
        """`rows` is called only if no earlier build had this content and these settings."""
        before = path.stat()
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        with cache_entry(folder, [content, path.suffixes[-2:], encoder.settings], ".arrow") as entry:
            with suppress(OSError, pa.ArrowInvalid):
                return cls(str(path), pa.memory_map(str(entry)))
            with written_aside(entry) as draft:
                _write(str(draft), str(path), rows(), encoder)
                if (path.stat().st_mtime_ns, path.stat().st_size) != (before.st_mtime_ns, before.st_size):
                    raise IsotronError(f"{path} changed while it was being read. Run the command again.")
            return cls(str(path), pa.memory_map(str(entry)))

    def __len__(self) -> int:
        return self._table.num_rows

    def __getitem__(self, index: int) -> Encoded:
        ids, supervised, excess = (self._table[name][index].as_py() for name in ("ids", "supervised", "excess"))
        return Encoded(
            self.origin(index),
            [np.frombuffer(each, np.int32) for each in ids],
            [np.frombuffer(each, bool) for each in supervised],
            excess,
            self.fields(index),
        )

    def origin(self, index: int) -> str:
        return self.name + self._table["place"][index].as_py()

    def fields(self, index: int) -> dict[str, Any]:
        return json.loads(self._table["fields"][index].as_py())

    def column(self, name: str) -> np.ndarray:
        return self._table[name].to_numpy()


def _write(sink: Any, name: str, rows: Iterable[Encoded], encoder: Encoder) -> None:
    with pa.ipc.new_file(sink, _SCHEMA) as writer:
        # Large batches, because opening the file touches some pages of each.
        for batch in in_batches((_columns(name, row, encoder) for row in rows), 2**16, lambda row: row["tokens"]):
            writer.write_batch(pa.RecordBatch.from_pylist(batch, _SCHEMA))


def _columns(name: str, row: Encoded, encoder: Encoder) -> dict[str, Any]:
    ids, supervised = [each.tobytes() for each in row.ids], [each.tobytes() for each in row.supervised]
    fields = json.dumps(row.fields)
    digest = hashlib.sha256(b"|".join([*ids, *supervised, fields.encode()])).digest()
    return {
        "place": row.origin.removeprefix(name),
        "ids": ids,
        "supervised": supervised,
        "fields": fields,
        "length": max(map(len, row.ids)),
        "tokens": sum(map(len, row.ids)),
        "targets": encoder.sample(row).supervised(LANGUAGE_MODELLING),
        "excess": row.excess,
        "highest_id": max(int(each.max(initial=0)) for each in row.ids),
        "digest": int.from_bytes(digest[:8], "little"),
    }


@contextmanager
def cache_entry(folder: str | None, key: object, suffix: str) -> Iterator[Path]:
    """The path for `key`, which nobody else builds while the block lasts."""
    name = hashlib.sha256(json.dumps([_code_version(), key]).encode()).hexdigest()[:32]
    path = _cache_folder(folder) / name
    with FileLock(path.with_suffix(".lock")):
        yield path.with_suffix(suffix)


def _cache_folder(configured: str | None) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "isotron"
    spare = Path(tempfile.gettempdir()) / f"isotron-cache-{os.getuid()}"
    for folder in [Path(configured)] if configured else [usual, spare]:
        with suppress(OSError, RuntimeError):
            folder.expanduser().mkdir(0o700 if folder is spare else 0o777, parents=True, exist_ok=True)
            if os.access(folder.expanduser(), os.W_OK) and (folder is not spare or folder.stat().st_uid == os.getuid()):
                return folder.expanduser()
    raise IsotronError(f"Cannot write the token cache in {configured or usual}. Set model.data.index_mapping_dir.")


@cache
def _code_version() -> str:
    """Of this package's source, so that no change to it can ever meet tokens from before."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
