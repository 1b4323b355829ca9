"""The labels of a classifier or a tagger: which ones the training files have, and which output each one is."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from isotron.atomic import written_aside
from isotron.configs.data import RecordData, Split
from isotron.data.cache_folder import cache_path, locked
from isotron.data.records.loss_marks import is_switched_off
from isotron.data.records.notes import Note
from isotron.data.records.readers.sources import RecordSource, matching_names, open_records
from isotron.data.records.record import BadRecordError, BadRecords, Cell, Record, as_numbers, as_text
from isotron.errors import did_you_mean, first_few

Label = str | list[str]
LabelReader = Callable[[Record], Label]

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")
_NUMBER_WITH_COMMA = re.compile(r"-?[0-9]+(, ?[0-9]+)+")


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


def as_floats(names: Sequence[str]) -> list[float]:
    """None of them, unless all are numbers."""
    try:
        numbers = as_numbers(list(names), "")
    except BadRecordError:
        return []
    assert isinstance(numbers, list)
    return numbers


def are_probabilities(numbers: Sequence[float]) -> bool:
    return bool(numbers) and all(0 <= number <= 1 for number in numbers)


def _is_class_number(name: str) -> bool:
    return is_whole_number(name) or name.isalpha()  # True and false count as numbers too.


def _without_zero_fraction(name: str) -> str:
    """pandas writes 1.0 for 1 in a column that had a gap."""
    return name.partition(".")[0] if re.fullmatch(r"-?[0-9]+\.0+", name) else name


@dataclass(frozen=True)
class SeenLabels:
    values: Sequence[str]
    """Each once, be it a label or an item of one."""
    lengths: Sequence[int]
    """Of the labels that are lists."""

    @property
    def in_order(self) -> tuple[str, ...]:
        names = set(map(_without_zero_fraction, self.values))
        return tuple(sorted(names, key=int if all(map(is_whole_number, names)) else str))

    @property
    def are_names(self) -> bool:
        """Whole numbers are. Where most are other numbers, the few words among them are mistakes."""
        fractions = [value for value in self.values if as_floats([value]) and not _is_class_number(value)]
        return 2 * len(fractions) < len(self.values)

    @property
    def numbers_with_commas(self) -> list[str]:
        """Such as 4,5, which may be a fraction, two labels or a name. None where most labels are words."""
        with_commas = [value for value in self.values if _NUMBER_WITH_COMMA.fullmatch(value)]
        numbers = [value for value in self.values if as_floats([value])]
        return with_commas if 2 * (len(with_commas) + len(numbers)) > len(self.values) else []

    @property
    def are_probabilities(self) -> bool:
        return are_probabilities(as_floats(self.values))

    @property
    def are_vectors(self) -> bool:
        """Whether they give a probability for each output. Lists of the labels 0 and 1 are short, and uneven."""
        could_list_two_labels = self.are_names and len(self.lengths) > 1 and max(self.lengths) <= 2
        return self.are_probabilities and not could_list_two_labels


def scan_labels(data: RecordData, split: Split, read: LabelReader, task: str, built_in: Iterable[Record]) -> SeenLabels:
    """A head depends on them, so this comes before anything is tokenized."""
    key = data.keys_for(split)
    files = data.files(split)
    names = [name for pattern in files.file_names or [] for name in matching_names(pattern, key)]
    parts = [_of_source(open_records(name, key), data, read, [task, files.label_key]) for name in names]
    if data.is_built_in:
        parts.append(_of_records(built_in, read, BadRecords()))
    values = {value for part in parts for value in part.values}
    return SeenLabels(sorted(values), sorted({length for part in parts for length in part.lengths}))


def _of_source(source: RecordSource, data: RecordData, read: LabelReader, what_is_read: object) -> SeenLabels:
    settings = [what_is_read, data.encoding, data.ignored_fields]
    entry = cache_path(data.index_mapping_dir, [*source.content(), "labels", settings]).with_suffix(".json")
    with locked(entry):
        with suppress(OSError, ValueError, TypeError):
            return SeenLabels(*json.loads(entry.read_text()))
        bad = BadRecords()
        records = source.records(bad, (), data.encoding)
        seen = _of_records((record.without(data.ignored_fields or ()) for record in records), read, bad)
        with written_aside(entry) as draft:
            draft.write_text(json.dumps([seen.values, seen.lengths]))
    return seen


def _of_records(records: Iterable[Record], read: LabelReader, bad: BadRecords) -> SeenLabels:
    values: set[str] = set()
    lengths: set[int] = set()
    for record in records:
        try:
            if is_switched_off(record):
                continue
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
        name = name if name in self._outputs else _without_zero_fraction(name)
        if name in self._outputs:
            return self._outputs[name]
        if name in self._numbered:
            record.notes.update([self._note] if self._note else [])
            return self._numbered[name]
        if is_switched_off(replace(record, used=set())):  # Its label is never used.
            return 0
        raise BadRecordError(
            f"it has the label {name[:60]!r}, which training never saw. The model has {first_few(self._labels, 10)}."
            + (did_you_mean(name, self._labels) or " For other labels, set model.labels or model.new_head=true.")
        )
