"""Parquet."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from isotron.data.records.record import Record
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
            for number, row in enumerate(chain.from_iterable(map(arrow_rows, batches)), start=1):
                yield Record(f"{printable(path)}:{number}", row)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise IsotronError(f"Cannot read {printable(path)} as Parquet: {error}") from error


def arrow_rows(batch: Any) -> list[dict[str, Any]]:
    """fp32 goes by way of text, or 0.1 would become 0.10000000149011612."""
    columns = [each.cast("string").cast("double") if each.type == pa.float32() else each for each in batch.columns]
    rows = pa.RecordBatch.from_arrays(columns, batch.schema.names).to_pylist()
    return [{name: _without_absent_keys(value) for name, value in row.items()} for row in rows]


def _without_absent_keys(value: Any) -> Any:
    """A struct has every key of every row, so each tool would show the arguments of all the others as null."""
    if isinstance(value, dict):
        return {key: _without_absent_keys(item) for key, item in value.items() if item is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return list(map(_without_absent_keys, value)) if is_nested else value
