"""The labels of a classifier or a tagger: which ones the training files have, and which output each one is."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from isotron.atomic import written_aside
from isotron.configs.data import RecordData
from isotron.data.cache_folder import cache_path, locked
from isotron.data.records.notes import Note
from isotron.data.records.readers.sources import RecordSource, matching_names, open_records
from isotron.data.records.record import BadRecordError, BadRecords, Cell, Record, as_text
from isotron.errors import did_you_mean, first_few

Label = str | list[str]
LabelReader = Callable[[Record], Label]

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


def as_list(value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    if isinstance(value, Cell) and value.lstrip().startswith("["):
        with suppress(ValueError):
            return json.loads(value)
    return list(value) if isinstance(value, tuple) else value


def as_label(value: Any, what: str) -> Label:
    """As text, so that 1 in JSON, in Parquet and in a table is one label."""
    value = as_list(value)
    names = [as_text(each, what).strip() for each in (value if isinstance(value, list) else [value])]
    if "" in names:
        raise BadRecordError(f"{what} is empty.")
    return names if isinstance(value, list) else names[0]


def is_whole_number(name: str) -> bool:
    return bool(_WHOLE_NUMBER.fullmatch(name))


@dataclass(frozen=True)
class SeenLabels:
    values: Sequence[str]
    """Each once, be it a label or an item of one."""
    lengths: Sequence[int]
    """Of the labels that are lists."""

    @property
    def in_order(self) -> tuple[str, ...]:
        return tuple(sorted(self.values, key=int if all(map(is_whole_number, self.values)) else str))


def scan_labels(data: RecordData, read: LabelReader, task: str, built_in: Iterable[Record]) -> SeenLabels:
    """Of the training data. A head's size depends on them, so this comes before anything is tokenized."""
    key = data.keys_for("train")
    names = [name for pattern in data.train_ds.file_names or [] for name in matching_names(pattern, key)]
    parts = [_of_source(open_records(name, key), data, read, task) for name in names]
    if data.is_built_in:
        parts.append(_of_records(built_in, read, BadRecords()))
    values = {value for part in parts for value in part.values}
    return SeenLabels(sorted(values), sorted({length for part in parts for length in part.lengths}))


def _of_source(source: RecordSource, data: RecordData, read: LabelReader, task: str) -> SeenLabels:
    settings = [task, data.train_ds.label_key, data.encoding, data.ignored_fields]
    entry = cache_path(data.index_mapping_dir, [*source.content(), "labels", settings]).with_suffix(".json")
    with locked(entry):
        with suppress(OSError, ValueError, TypeError):
            return SeenLabels(*json.loads(entry.read_text()))
        bad = BadRecords()
        records = source.records(bad, (), data.encoding, False)
        seen = _of_records((record.without(data.ignored_fields or ()) for record in records), read, bad)
        with written_aside(entry) as draft:
            draft.write_text(json.dumps([seen.values, seen.lengths]))
    return seen


def _of_records(records: Iterable[Record], read: LabelReader, bad: BadRecords) -> SeenLabels:
    values: set[str] = set()
    lengths: set[int] = set()
    for record in records:
        try:
            label = read(record)
        except BadRecordError as problem:
            bad.add(record.origin, problem)
            continue
        values.update(label if isinstance(label, list) else [label])
        lengths.update([len(label)] if isinstance(label, list) else [])
    if not values:  # Otherwise the full reading reports them, together with all else that is wrong.
        bad.raise_any()
    return SeenLabels(sorted(values), sorted(lengths))


class LabelIndex:
    def __init__(self, labels: Sequence[str], configured: Sequence[str] | None) -> None:
        """Data sets often hold a label's number in place of its name. `configured` is the order that those count in."""
        self._labels = labels
        self._outputs = {name: output for output, name in enumerate(labels)}
        self._numbered = {}
        if not any(map(is_whole_number, labels)):
            self._numbered = {str(number): self._outputs[name] for number, name in enumerate(configured or labels)}
        self._note = None
        if configured is None and not labels[0].startswith("LABEL_"):
            order = first_few([f"{number} is {name}" for number, name in enumerate(labels)])
            advice = "If the data counts in another order, give that in model.labels."
            self._note = Note(f"with numbers for labels, which count as the model's do: {order}", advice=advice)

    def output_of(self, name: str, record: Record) -> int:
        if name in self._outputs:
            return self._outputs[name]
        if name in self._numbered:
            record.notes.update([self._note] if self._note else [])
            return self._numbered[name]
        raise BadRecordError(
            f"it has the label {name[:60]!r}, which training never saw. The model has {first_few(self._labels, 10)}."
            + (did_you_mean(name, self._labels) or " For other labels, set model.labels or model.new_head=true.")
        )
