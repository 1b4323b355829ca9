"""Parquet, and the rows of Arrow tables."""

import json
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from isotron.data.records.record import ClassNumber, Record
from isotron.errors import IsotronError, printable
from isotron.progress import reading

_BYTES_AT_ONCE = 2**26


def read_parquet(path: Path) -> Iterator[Record]:
    """Its rows count as lines."""
    try:
        with reading(path) as file:
            table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            # Rows may hold whole pictures.
            rows_at_once = _BYTES_AT_ONCE * table.metadata.num_rows // path.stat().st_size
            batches = table.iter_batches(min(max(rows_at_once, 1), 1024))
            classes = class_names(_features(table.schema_arrow))
            for number, row in enumerate(chain.from_iterable(arrow_rows(each, classes) for each in batches), start=1):
                yield Record(f"{printable(path)}:{number}", row)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise IsotronError(f"Cannot read {printable(path)} as Parquet: {error}") from error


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


def arrow_rows(batch: Any, classes: Mapping[str, tuple[str, ...]]) -> list[dict[str, Any]]:
    """Convert a batch to Python values. The numbers in the columns of `classes` carry their names with them."""
    # fp32 goes by way of text, or 0.1 would become 0.10000000149011612.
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
    """A struct has every key of every row, so each tool would show the arguments of all the others as null."""
    if isinstance(value, dict):
        return {key: _without_absent_keys(item) for key, item in value.items() if item is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return list(map(_without_absent_keys, value)) if is_nested else value
