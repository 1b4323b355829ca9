"""Reads Parquet files, and converts the rows of Arrow tables to Python values."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from isotron.data.records.limits import (
    EXPANDS_TOO_FAR,
    MAX_FIELDS,
    MAX_NESTING,
    MAX_ROW_BYTES,
    MAX_VALUES,
    TOO_DEEP,
    expands_too_far,
    too_many,
)
from isotron.data.records.record import ClassNumber, Record
from isotron.errors import IsotronError, printable
from isotron.progress import reading

_BYTES_AT_ONCE = 2**26
_ROWS_AT_ONCE = 32
"""A small number, since a text that many rows share is stored once and the file's size understates theirs."""
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


def read_parquet(path: Path) -> Iterator[Record]:
    """Read a Parquet file. Row numbers stand in for line numbers."""
    name = printable(path)
    try:
        with reading(path) as file:
            table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            size = _expanded_size(table.metadata, name, path.stat().st_size)
            rows_at_once = _BYTES_AT_ONCE * table.metadata.num_rows // size  # Rows may hold whole images.
            batches = table.iter_batches(min(max(rows_at_once, 1), _ROWS_AT_ONCE), use_threads=False)
            rows = arrow_rows(name, batches, class_names(_features(table.schema_arrow)))
            for number, row in enumerate(rows, start=1):
                yield Record(f"{name}:{number}", row)
    except (OSError, ValueError, RecursionError, pa.ArrowException) as error:
        raise IsotronError(f"Cannot read {name} as Parquet: {error}") from error


def _expanded_size(metadata: Any, name: str, stored: int) -> int:
    """Estimate the uncompressed size from the file's footer, and refuse a file that expands too far."""
    if metadata.num_columns > MAX_FIELDS:
        raise IsotronError(f"{name}:1: it {too_many('columns', MAX_FIELDS)}")
    size = 0
    first_row = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        columns = map(group.column, range(group.num_columns))
        size += sum(max(column.total_uncompressed_size, column.num_values) for column in columns)
        if expands_too_far(size, stored):
            raise IsotronError(f"{name}:{first_row}: {EXPANDS_TOO_FAR} If that is meant, write it as JSONL.")
        first_row += group.num_rows
    return max(size, stored)


def _features(schema: Any) -> Mapping[str, Any]:
    """Return the description of the columns that the datasets library stores in the files that it writes."""
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return (stored.get("info") or {}).get("features") or {}


def class_names(features: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """Return the names of each column that is a `ClassLabel` or a list of them. `features` is in its JSON form."""
    classes = {}
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            classes[column] = tuple(map(str, feature["names"]))
    return classes


def arrow_rows(name: str, batches: Iterable[Any], classes: Mapping[str, tuple[str, ...]]) -> Iterator[dict[str, Any]]:
    """Convert rows to Python values. The numbers in the columns of `classes` carry their names with them."""
    done = 0
    for batch in batches:
        if not _size_problem(batch):
            yield from _python_rows(batch, classes)
            done += len(batch)
            continue
        for index in range(len(batch)):  # Each row alone may be within the limits.
            done += 1
            if problem := _size_problem(row := batch.slice(index, 1)):
                raise IsotronError(f"{name}:{done}: it {problem}")
            yield from _python_rows(row, classes)


def _size_problem(batch: Any) -> str | None:
    """Name the record limit that the rows exceed together, if any, before converting them to Python objects."""
    if batch.num_columns > MAX_FIELDS:
        return too_many("columns", MAX_FIELDS)
    level = batch.columns
    count = 0
    for _ in range(MAX_NESTING):
        count += sum(map(len, level))
        if count > MAX_VALUES:
            return too_many("values", MAX_VALUES)
        if not (level := [child for array in level for child in _children(array)]):
            return too_many("bytes", MAX_ROW_BYTES) if batch.nbytes > MAX_ROW_BYTES else None
    return TOO_DEEP


def _children(array: Any) -> list[Any]:
    if isinstance(array, pa.MapArray):
        start, stop = array.offsets[0].as_py(), array.offsets[-1].as_py()
        return [array.values[start:stop]]
    if isinstance(array, pa.ExtensionArray):
        return _children(array.storage)
    return [array.flatten()] if isinstance(array, _LISTS) else array.flatten() if pa.types.is_struct(array.type) else []


def _python_rows(batch: Any, classes: Mapping[str, tuple[str, ...]]) -> list[dict[str, Any]]:
    # Cast fp32 through text, or 0.1 would become 0.10000000149011612.
    columns = [each.cast("string").cast("double") if each.type == pa.float32() else each for each in batch.columns]
    rows = pa.RecordBatch.from_arrays(columns, batch.schema.names).to_pylist()
    return [
        {
            name: _with_names(value, classes[name]) if name in classes else _without_absent_keys(value)
            for name, value in row.items()
        }
        for row in rows
    ]


def _with_names(value: Any, names: tuple[str, ...]) -> Any:
    if isinstance(value, list):
        return [_with_names(item, names) for item in value]
    if type(value) is int:
        value = ClassNumber(value)
        value.names = names
    return value


def _without_absent_keys(value: Any) -> Any:
    """Drop null keys. An Arrow struct has the keys of all rows, so each tool would list the others' arguments."""
    if isinstance(value, dict):
        return {key: _without_absent_keys(item) for key, item in value.items() if item is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return list(map(_without_absent_keys, value)) if is_nested else value
