"""Writes records that a program holds in memory to the cache, where a run reads them like any other file.

The file is named after its content. So the same records find their run again, and the config only holds a path.
"""

import datetime
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import pyarrow as pa
from PIL import Image

from isotron.atomic import written_aside
from isotron.configs.corpus_data import CorpusData
from isotron.configs.data import DataConfig, Split
from isotron.data.cache_folder import locked, writable_folder
from isotron.data.records.record import BadRecordError, errors_at, within_limits
from isotron.data.vision.images import image_name
from isotron.errors import IsotronError

_ROWS_AT_ONCE = 1024


def stored_records(records: Any, split: Split, data: DataConfig) -> str:
    """Return the path of a copy of `records`: a list of dicts, a `datasets.Dataset` or a pandas `DataFrame`."""
    _require_records(records, split)
    if _is_instance(records, "datasets", "Dataset") and records.format["type"] != "custom":
        dataset = _visible_columns(records)
        return _stored(_arrow_bytes(dataset), split, data, lambda path: dataset.save_to_disk(str(path)))
    rows = records.to_dict("records") if _is_instance(records, "pandas", "DataFrame") else records

    def lines() -> Iterator[bytes]:
        # A pandas Series is indexed by its labels, and a torch Dataset need not know where it ends.
        in_order = rows if isinstance(rows, Iterable) else (rows[number] for number in range(len(rows)))
        for number, row in enumerate(in_order):
            with errors_at(f"The {split} records, at index {number}"):
                yield _line(row, data)

    def write(path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(lines())

    return _stored(lines(), f"{split}.jsonl", data, write)


def _require_records(records: Any, split: Split) -> None:
    start = f"The {split} records are a {type(records).__name__}"
    if _is_instance(records, "datasets", "DatasetDict"):
        raise IsotronError(f'{start}. Give one of its splits, as in data["{next(iter(records), "train")}"].')
    if isinstance(records, str | os.PathLike):
        raise IsotronError(f"{start}. A file is named in the config, under model.data.")
    if isinstance(records, Mapping):
        raise IsotronError(f"{start}. Give a list with a dict for each record, or a datasets.Dataset.")
    if not isinstance(records, Sized) or not hasattr(records, "__getitem__") or isinstance(records, pa.Table):
        raise IsotronError(
            f"{start}, but a run needs all of them before it starts. Give a list of dicts, a datasets.Dataset or a "
            "DataFrame. For a stream that ends, list(records) makes such a list."
        )
    if not len(records):
        raise IsotronError(f"There are no {split} records: the {type(records).__name__} is empty.")


def _is_instance(value: Any, library: str, name: str) -> bool:
    """Test for a class of a library that may not be installed, and that is slow to import."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def _stored(content: Iterable[bytes], name: str, data: DataConfig, write: Callable[[Path], None]) -> str:
    digest = hashlib.sha256()
    for part in content:
        digest.update(part)
    path = writable_folder(data.index_mapping_dir).absolute() / "records" / digest.hexdigest()[:16] / name
    with locked(path):
        if not path.exists():
            with written_aside(path) as draft:
                write(draft)
    return str(path)


def _visible_columns(dataset: Any) -> Any:
    """Return a data set without its format, and without the columns that the format hides."""
    shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
    return dataset.with_format(None).select_columns(shown or dataset.column_names)


def _arrow_bytes(dataset: Any) -> Iterator[bytes]:
    """Yield a data set's content. Its own fingerprint only records how it was made, and is sometimes random."""
    yield repr((dataset.features, dataset.info.builder_name)).encode()
    for table in dataset.with_format("arrow").iter(_ROWS_AT_ONCE):
        for batch in table.combine_chunks().to_batches():
            yield batch.serialize()


def _line(record: Any, data: DataConfig) -> bytes:
    if isinstance(data, CorpusData) and isinstance(record, str):
        if os.path.isfile(record):  # noqa: PTH113
            raise BadRecordError("it is the name of a file. Name files in model.data.data_prefix.")
        record = {data.text_field: record}
    if not isinstance(record, Mapping):
        raise BadRecordError(f"it is a {type(record).__name__}, but should be a dict, as on a line of a data file.")
    try:
        return json.dumps(within_limits(record), default=_json_value).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise BadRecordError(f"it cannot be written as JSON: {error}.") from error


def _json_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and scalars.
        return value.tolist()
    if isinstance(value, bytes | Image.Image):
        return image_name(value)
    if isinstance(value, Path | Decimal | UUID | datetime.date | datetime.time):
        return str(value) if value == value else None  # pandas's missing date is not equal to itself.
    raise TypeError(f"a value has the type {type(value).__name__}")
