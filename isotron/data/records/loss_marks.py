"""Reads the marks by which other trainers' files exclude text from the loss. Each is honoured or rejected."""

import re
from contextlib import suppress
from operator import itemgetter
from typing import Any

from isotron.data.records.record import BadRecordError, Record, as_numbers
from isotron.data.text.piece import Span

_SWITCHES = (
    *("weight", "loss_weight", "sample_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "learn"),
)
"""Keys for which 0 or false switches the loss off."""
_INVERTED = "masked"
"""torchtune's key, for which true switches the loss off."""
_DETAILS = ("train_detail", "training_detail")
LOOKS_LIKE_A_MARK = re.compile(r"(^|_)(loss|train(ing|able)?|mask(s|ed)?|supervised?|ignored?)(_|$)|_weight$")


def take_switch(keys: dict[str, Any], what: str) -> bool | None:
    """Pop the marks from the `keys` of a turn, part or call. Return whether to train on it, or None if unmarked."""
    is_label_a_mark = str(keys.get("label")).lower() in ("0", "1", "true", "false")  # NeMo's labels are text.
    names = [*_SWITCHES, _INVERTED, *(["label"] if is_label_a_mark else [])]
    choices = []
    for name in filter(keys.__contains__, names):
        value = as_numbers(keys.pop(name), f"the {name} of {what}")
        if value not in (0, 1):
            raise BadRecordError(f"the {name} of {what} should be 0 or 1.")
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
    for name in record.unused_among([*_SWITCHES, _INVERTED]):
        with suppress(BadRecordError):
            if (value := as_numbers(record.peek(name), name)) in (0, 1):
                record.get(name)
                is_off |= bool(value) == (name == _INVERTED)
    return is_off
