"""Reads the marks by which files weight text or exclude it from the loss. Each is honoured or rejected."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from operator import itemgetter
from typing import Any

from isotron.data.records.record import BadRecordError, Number, Record, as_numbers
from isotron.data.text.piece import Span

WEIGHT_FIELDS = ("weight", "loss_weight", "sample_weight", "loss_scale")
"""Keys that may hold any weight."""
SWITCHES = (*WEIGHT_FIELDS, "loss", "loss_mask", "step_loss_mask", "train", "training", "trainable", "learn")
"""Keys for which 0 or false switches the loss off. Another number in one like `loss` may be a score or a fold."""
_INVERTED = "masked"
"""torchtune's key, for which true switches the loss off."""
_NONZERO = re.compile(r"[-+0.]*[1-9]")
_DETAILS = ("train_detail", "training_detail")
LOOKS_LIKE_A_MARK = re.compile(r"(^|_)(loss|train(ing|able)?|mask(s|ed)?|supervised?|ignored?)(_|$)|_weight$")


def take_weight(keys: dict[str, Any], what: str) -> float:
    """Return the weight among the `keys` of a turn or segment, and leave a mark of 1 in its place for `take_switch`."""
    given = {name: _as_weight(keys[name], f"the {name} of {what}") for name in WEIGHT_FIELDS if name in keys}
    if (name := _name_of_weight(given, what)) is None:
        return 1.0
    keys[name] = 1
    return given[name]


def read_weight(record: Record) -> tuple[str, float] | None:
    """Return the name and value of a record's weight, from the fields that nothing else has read.

    The values 0 and 1 are marks, which `is_switched_off` reads.
    """
    names = list(filter(record.has, record.unused_among(WEIGHT_FIELDS)))
    given = {}
    try:
        for name in names:
            given[name] = _as_weight(record.peek(name), f"the field {name!r}")
        chosen = _name_of_weight(given, "it")
    except BadRecordError as problem:
        suspect = next((name for name in names if name not in given), names[0])
        problem.advice = f"If {suspect!r} is not meant to weight the loss, set model.data.ignored_fields=[{suspect}]."
        raise
    if chosen is None:
        return None
    record.get(chosen)
    return chosen, given[chosen]


def _as_weight(value: Any, what: str) -> float:
    try:
        weight = as_numbers(value, what)
    except BadRecordError:
        weight = []
    if isinstance(weight, list) or weight < 0:
        shown = value if isinstance(value, Number) else json.dumps(value, default=str)
        raise BadRecordError(f"{what} is {shown[:40]}, but a weight must be a finite number of 0 or more.")
    if not weight and _NONZERO.match(str(value).strip()):
        raise BadRecordError(f"{what} is {str(value)[:40]}, which is too small to tell from 0.")
    return weight


def _name_of_weight(given: Mapping[str, float], what: str) -> str | None:
    """Name the one value that is neither 0 nor 1, if there is any."""
    names = [name for name, weight in given.items() if weight not in (0, 1)]
    if len(names) > 1:
        raise BadRecordError(f"{what} has two weights, {names[0]!r} and {names[1]!r}.")
    return names[0] if names else None


def take_switch(keys: dict[str, Any], what: str) -> bool | None:
    """Pop the marks from the `keys` of a turn, part or call. Return whether to train on it, or None if unmarked."""
    is_label_a_mark = str(keys.get("label")).lower() in ("0", "1", "true", "false")  # NeMo's labels are text.
    names = [*SWITCHES, _INVERTED, *(["label"] if is_label_a_mark else [])]
    choices = []
    for name in filter(keys.__contains__, names):
        value = as_numbers(keys.pop(name), f"the {name} of {what}")
        if value not in (0, 1):
            raise BadRecordError(f"the {name} of {what} should be 0 or 1. Other numbers go in a whole turn's weight.")
        choices.append(bool(value) != (name == _INVERTED))
    for name in keys.keys() - set(_DETAILS):
        if LOOKS_LIKE_A_MARK.search(name):
            raise BadRecordError(f"{what} has the key {name!r}, which Isotron cannot honour. Use train, true or false.")
    return all(choices) if choices else None


def take_details(keys: dict[str, Any], text: str, what: str) -> list[Span]:
    """Pop axolotl's character ranges from `keys`, and return the spans of `text` that are not trained on."""
    ranges = [each for name in _DETAILS if name in keys for each in _ranges(keys.pop(name), f"the {name} of {what}")]
    if not ranges:
        return []
    excluded = [(start, min(stop, len(text))) for start, stop, is_trained in ranges if not is_trained]
    done = 0
    for start, stop, _ in sorted([*ranges, (len(text), len(text), True)]):
        excluded.append((done, min(start, len(text))))
        done = max(done, stop)
    return sorted((start, stop) for start, stop in excluded if start < stop)


def _ranges(details: Any, what: str) -> list[tuple[int, int, bool]]:
    try:
        given = map(itemgetter("begin_offset", "end_offset", "train"), details)
        ranges = [(int(begin), int(end) + 1, bool(as_numbers(train, what))) for begin, end, train in given]
    except (TypeError, KeyError, ValueError) as error:
        raise BadRecordError(f"{what} should be a list of begin_offset, end_offset and train.") from error
    if not all(0 <= start < stop for start, stop, _ in ranges):
        raise BadRecordError(f"{what} has a range that ends before it begins.")
    return ranges


def is_switched_off(record: Record) -> bool:
    """Tell whether an unread field switches off the whole record. Values other than 0 and 1 leave it unused."""
    is_off = False
    for name in record.unused_among([*SWITCHES, _INVERTED]):
        with suppress(BadRecordError):
            if (value := as_numbers(record.peek(name), name)) in (0, 1):
                record.get(name)
                is_off |= bool(value) == (name == _INVERTED)
    return is_off
