"""The fields of a record that its sample is not made of, such as an id. The cache does not keep them."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from isotron.data.records.dataset import RecordDataset
from isotron.data.records.record import BadRecordError, BadRecords, as_json
from isotron.data.samples import Dataset


def metadata_by_origin(dataset: Dataset, origins: Collection[str]) -> dict[str, dict[str, Any]]:
    """It reads the file again, as far as the last of `origins`."""
    if not isinstance(dataset, RecordDataset) or (source := dataset.table.source) is None:
        return {}
    encoder = dataset.encoder
    context = encoder.context
    metadata: dict[str, dict[str, Any]] = {}
    for record in source.records(BadRecords(), encoder.field_names, context.reading.encoding):
        if record.origin not in origins:
            continue
        read = record.without(context.reading.ignored_fields or ())
        fields = metadata[record.origin] = {}
        with suppress(BadRecordError):  # The file has changed since the run began.
            for each in encoder.expanded(read):
                encoder.sequences(each)
                read.used.update(each.used)
        for key in record.fields:
            with suppress(BadRecordError, ValueError):  # JSON cannot hold a picture's bytes, nor NaN.
                if key not in read.used:
                    fields[key] = json.loads(json.dumps(as_json(record.fields[key], key), allow_nan=False))
        if len(metadata) == len(origins):
            break
    return metadata
