"""The token cache: tokenized records in memory-mapped Arrow files.

A file's name has two checksums. The first covers the whole file, but is cached until the file is modified, so it misses
disk corruption. The second covers all but the bulk columns, and each row's own checksum is verified on read.
"""

import hashlib
import json
import logging
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from isotron.atomic import written_aside
from isotron.data.cache_folder import cache_path, locked
from isotron.data.chunking import in_batches
from isotron.data.records.encoding import Tokenized
from isotron.data.records.notes import Note
from isotron.data.records.readers.sources import RecordSource
from isotron.data.records.weights import WEIGHT_COLUMNS, weight_columns
from isotron.data.samples import Counts, common_length
from isotron.errors import IsotronError
from isotron.hashing import file_digest

logger = logging.getLogger("isotron")

_MAX_NOTES = 200
"""The limit on distinct notes, for a file in which every row has a differently named field."""
_MAX_UNCOMPRESSED_BYTES = 4096
"""The size above which fields are compressed. A multi-label row is mostly zeros."""
_SCHEMA = pa.schema(
    {
        "location": pa.string(),  # The origin without the file's name, which is not part of the content.
        "ids": pa.list_(pa.large_binary()),
        "supervised": pa.list_(pa.large_binary()),
        # The length of each sequence's unsupervised prefix that the previous sequence shares. It is not stored again.
        "repeated": pa.list_(pa.int32()),
        "fields": pa.large_binary(),
        "notes": pa.large_string(),
        "counts": pa.large_string(),
        # Start-up needs only the columns below, so it reads no tokens.
        "length": pa.int32(),
        "tokens": pa.int32(),
        "targets": pa.int32(),
        "excess": pa.int32(),
        "highest_id": pa.int32(),
        **dict.fromkeys(WEIGHT_COLUMNS, pa.float64()),
        "digest": pa.uint64(),
        "fields_crc": pa.uint32(),  # Lets fields be verified without reading the tokens.
    }
)
_ID_BYTES = np.dtype(np.int32).itemsize
_BULK = ("ids", "supervised", "fields")


class TokenTable:
    """The tokenized rows of one file, which are decoded on access."""

    def __init__(
        self, name: str, table: pa.Table, entry: Path | None = None, source: RecordSource | None = None
    ) -> None:
        self.name = name
        self.source = source
        self._table = table
        self._entry = entry
        self._columns = dict(zip(self._table.column_names, self._table.columns, strict=True))

    @classmethod
    def in_memory(cls, name: str, rows: Iterable[Tokenized]) -> "TokenTable":
        sink = pa.BufferOutputStream()
        _write(sink, name, rows)
        return cls(name, pa.ipc.open_file(sink.getvalue()).read_all())

    @classmethod
    def cached(
        cls, source: RecordSource, rows: Iterator[Tokenized], settings: list[Any], folder: str | None
    ) -> "TokenTable":
        """Open the cached table for this content and these settings, or build it from `rows` if there is none."""
        name = source.name
        version = source.version()
        stem = cache_path(folder, [*source.content(), settings])
        with locked(stem):
            for entry in list(stem.parent.glob(f"{stem.name}*.arrow")):
                if (table := _open_if_intact(entry)) is not None:
                    return cls(name, table, entry, source)
                logger.warning(f"The token cache of {name} was damaged, and is built again.")
                with suppress(OSError):  # If this fails, writing the replacement reports why.
                    entry.unlink()
            unnamed = stem.with_suffix(".arrow")
            with written_aside(unnamed) as draft:
                _write(str(draft), name, rows)
                if source.version() != version:
                    raise IsotronError(f"{name} changed while it was being read. Run the command again.")
                with draft.open("rb") as file:
                    whole = hashlib.file_digest(file, "sha256").hexdigest()
            table = _mapped(unnamed)
            entry = unnamed.replace(f"{stem}-{whole[:16]}-{_metadata_crc(table)}.arrow")
            return cls(name, table, entry, source)

    def __len__(self) -> int:
        return self._table.num_rows

    def __getitem__(self, index: int) -> Tokenized:
        ids = self._ids_bytes(index)
        stored = zip(self._cell("repeated", index), self._cell("supervised", index), strict=True)
        supervised = [bytes(repeated) + rest for repeated, rest in stored]
        fields = self._fields_text(index)
        if _row_digest(ids, supervised, fields) != self._cell("digest", index):
            raise self._damaged(index)
        return Tokenized(
            origin=self.origin(index),
            ids=[np.frombuffer(each, np.int32) for each in ids],
            supervised=[np.frombuffer(each, bool) for each in supervised],
            excess=self._cell("excess", index),
            fields=json.loads(fields),
            targets=self.targets(index),
        )

    def ids(self, index: int) -> list[np.ndarray]:
        """Return a row's tokens without verifying them. The rank that trains on the row verifies it."""
        return [np.frombuffer(each, np.int32) for each in self._ids_bytes(index)]

    def origin(self, index: int) -> str:
        return self.name + self._cell("location", index)

    def fields(self, index: int) -> dict[str, Any]:
        return json.loads(self._fields_text(index))

    def counts(self, index: int) -> Counts:
        return Counts(*json.loads(self._cell("counts", index)))

    def targets(self, index: int) -> int:
        return self._cell("targets", index)

    def column(self, name: str) -> np.ndarray:
        return self._table[name].to_numpy()

    def rows_by_note(self) -> dict[Note, np.ndarray]:
        """Return a mask of the rows that have each note."""
        coded = self._table["notes"].combine_chunks().dictionary_encode()
        codes_by_note: dict[Note, list[int]] = {}
        for code, text in enumerate(coded.dictionary.to_pylist()):
            for values in json.loads(text):
                codes_by_note.setdefault(Note(*values), []).append(code)
        warnings_first = sorted(codes_by_note.items(), key=lambda item: not item[0].is_warning)
        codes = coded.indices.to_numpy()
        return {note: np.isin(codes, chosen) for note, chosen in islice(warnings_first, _MAX_NOTES)}

    def _cell(self, name: str, index: int) -> Any:
        return self._columns[name][index].as_py()

    def _ids_bytes(self, index: int) -> list[bytes]:
        sequences = [b""]
        for repeated, rest in zip(self._cell("repeated", index), self._cell("ids", index), strict=True):
            sequences.append(sequences[-1][: repeated * _ID_BYTES] + rest)
        return sequences[1:]

    def _fields_text(self, index: int) -> bytes:
        fields = self._cell("fields", index)
        if zlib.crc32(fields) != self._cell("fields_crc", index):
            raise self._damaged(index)
        return fields if fields.startswith(b"{") else zlib.decompress(fields)

    def _damaged(self, index: int) -> IsotronError:
        """Delete a damaged cache and return the error. Rebuilding it here would stall the other ranks mid-step."""
        if self._entry is not None:
            with suppress(OSError):
                self._entry.unlink()
        return IsotronError(
            f"The token cache {self._entry} was damaged at {self.origin(index)}, and is discarded. "
            "Run the command again, which builds it anew and resumes."
        )


def _mapped(entry: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(entry))).read_all()


def _open_if_intact(entry: Path) -> pa.Table | None:
    with suppress(OSError, ValueError, pa.ArrowException):
        _, whole, metadata_crc = entry.stem.split("-")
        if file_digest(entry)[:16] == whole:
            table = _mapped(entry)
            table.validate()
            if table.schema == _SCHEMA and _metadata_crc(table) == metadata_crc:
                return table
    return None


def _metadata_crc(table: pa.Table) -> str:
    """Checksum all but the bulk columns' data. That is about 100 bytes a row, which start-up mostly reads anyway."""
    crc = 0
    for name, column in zip(table.column_names, table.columns, strict=True):
        for chunk in column.chunks:
            crc = zlib.crc32(f"{len(chunk)} {chunk.null_count}".encode(), crc)
            for buffer in chunk.buffers()[: -1 if name in _BULK else None]:
                crc = zlib.crc32(buffer or b"", crc)
    return f"{crc:08x}"


def _write(sink: Any, name: str, rows: Iterable[Tokenized]) -> None:
    with pa.ipc.new_file(sink, _SCHEMA) as writer:
        # Use large record batches, because opening the file touches some pages of each.
        for batch in in_batches((_columns(name, row) for row in rows), 2**16, _row_size):
            writer.write_batch(pa.RecordBatch.from_pylist(batch, _SCHEMA))


def _row_size(row: dict[str, Any]) -> int:
    """Estimate a row's size in tokens."""
    return row["tokens"] + (len(row["fields"]) + len(row["notes"])) // _ID_BYTES


def _columns(name: str, row: Tokenized) -> dict[str, Any]:
    ids = [each.tobytes() for each in row.ids]
    supervised = [each.tobytes() for each in row.supervised]
    fields = json.dumps(row.fields).encode()
    stored_fields = zlib.compress(fields, 1) if len(fields) > _MAX_UNCOMPRESSED_BYTES else fields
    repeated = [0] + [
        min(common_length(before, own), int(np.append(mask, True).argmax()))
        for before, own, mask in zip(row.ids, row.ids[1:], row.supervised[1:], strict=False)
    ]
    return {
        "location": row.origin.removeprefix(name),
        "ids": [each[length * _ID_BYTES :] for each, length in zip(ids, repeated, strict=True)],
        "supervised": [each[length:] for each, length in zip(supervised, repeated, strict=True)],
        "repeated": repeated,
        "fields": stored_fields,
        "notes": json.dumps(row.notes),
        "counts": json.dumps(row.counts, separators=(",", ":")),
        "length": max(map(len, row.ids)),
        "tokens": sum(map(len, row.ids)),
        "targets": row.targets,
        "excess": row.excess,
        "highest_id": max(int(each.max(initial=0)) for each in row.ids),
        **weight_columns(row.fields),
        "digest": _row_digest(ids, supervised, fields),
        "fields_crc": zlib.crc32(stored_fields),
    }


def _row_digest(ids: list[bytes], supervised: list[bytes], fields: bytes) -> int:
    """Hash a row. The digest is part of a run's identity, so this function must not change."""
    return int.from_bytes(hashlib.sha256(b"|".join([*ids, *supervised, fields])).digest()[:8], "little")
