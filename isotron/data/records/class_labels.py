"""Finds a classifier's label in a record, before any head is chosen."""

from typing import TypeGuard

from isotron.configs.data import Columns
from isotron.data.records.label_columns import column_values
from isotron.data.records.labels import ClassName, Label, are_probabilities, as_floats, as_label, folded, yes_as_one
from isotron.data.records.record import Record
from isotron.data.records.texts import field_among

LABEL_FIELDS = ("label", "labels", "score")


def read_label(record: Record, key: Columns | None) -> tuple[str, Label]:
    """Return the name of the field with the record's label, and the label. `key` is the config's `label_key`."""
    if isinstance(key, list):
        return "labels", column_values(record, key)
    # If the label field is present but empty, a `score` field must not take its place.
    has_label = record.is_present("label") or record.is_present("labels")
    name = field_among(record, key, LABEL_FIELDS[:2] if has_label else LABEL_FIELDS)
    label = as_label(record.require(name, "bert_classify"), f"the field {name!r}")
    if isinstance(label, list) and len(label) > 2:
        # A list of no and yes has a value for each output, and does not name the labels that apply.
        label = [str(yes_as_one(each.number)) if is_yes_or_no(each) else each for each in label]
    return name, label


def class_names(label: Label) -> list[str]:
    """Name the classes that a label shows, whatever the head is. A vector's are its places, and a fraction has none."""
    names = [name for name in (label if isinstance(label, list) else [label]) if name is not None]
    numbers = as_floats(names)
    if isinstance(label, list) and numbers and are_probabilities(numbers):
        return [str(place) for place, name in enumerate(label) if name and as_floats([name])[0] > 0.5]
    return [] if any(number % 1 for number in numbers) else list(map(folded, names))


def is_yes_or_no(name: str | None) -> TypeGuard[ClassName]:
    return isinstance(name, ClassName) and len(name.number.names) == 2
