"""Reads the labels of records, and maps each to an output of the model's head."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

from isotron.data.records.limits import MAX_LABEL_CHARACTERS
from isotron.data.records.loss_marks import is_switched_off
from isotron.data.records.notes import Note
from isotron.data.records.record import (
    BadRecordError,
    ClassNumber,
    Record,
    as_list,
    as_numbers,
    as_text,
    plain_name,
    require_few,
)
from isotron.errors import did_you_mean, first_few

Label = str | None | list[str | None]
"""A label or a list of labels. None is a missing value: null, NaN or an empty cell."""

USUAL_MARKS = frozenset(
    {"-1", "-100", "nan", "null", "none", "na", "n/a", "<na>", "#n/a", "\\n", "-", "?", "unlabeled", "unlabelled"}
)
"""The values that stand for a missing label, as `folded` spells them. Database dumps write a backslash and N."""

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")
_DECORATED_NUMBER = re.compile(r"\+[0-9]+|[-+]?[0-9]+\.[0-9]*([eE][-+]?[0-9]+)?")
_UNQUOTED_LIST = re.compile(r"\[[^\[\],]*+,[^\[\]]*+\]")
_MIN_ABBREVIATION_LENGTH = 3
_MAX_ABBREVIATED_LABELS = 100
_MAX_SUGGESTIONS = 5

NO_LABEL_GIVEN = Note("with a gap in place of a label", advice="What has no label is neither trained on nor scored.")
OTHER_SPELLING = Note(
    "with a label that differs from its class only in letter case or Unicode form",
    advice="It is read as that class. To keep two spellings apart, name both in model.labels.",
)
_YES = {
    *("yes", "positive", "pos", "good", "right", "correct", "desirable", "chosen"),
    *("relevant", "related", "match", "duplicate", "similar", "equivalent", "paraphrase", "entailment"),
}
_NO = {"no", "negative", "neg", "bad", "wrong", "rejected", "different", "neutral", "contradiction"}
_NEGATION = re.compile(r"^(not|non|no|un|in|ir|dis|mis)_?")


class ClassName(str):
    """A label that the file stores as a number, under the name that its `ClassLabel` gives it."""

    number: ClassNumber


def as_label(value: Any, what: str) -> Label:
    """Read a label or a list of them as text, so that 1 in JSON, in Parquet and in a table is one label."""
    value = as_list(value, what)
    if isinstance(value, list):
        return [_as_name(each, what) for each in value]
    if isinstance(value, str) and _UNQUOTED_LIST.fullmatch(value.strip()):
        raise BadRecordError(f"{what} is {value[:40]}, which looks like a list. Put each of its names in quotes.")
    return _as_name(value, what)


def _as_name(value: Any, what: str) -> str | None:
    if value is None or value != value:  # NaN.
        return None
    if not isinstance(value, ClassNumber):
        text = as_text(value, what).strip()
        require_few(len(text), "characters in a label", MAX_LABEL_CHARACTERS, what)
        return text or None
    if value < 0:  # The datasets library's own mark for a missing label.
        return None
    name = ClassName(as_text(value, what))
    name.number = value
    return name


def normalized(name: str) -> str:
    """Return a label in Unicode's NFC form, and a whole number without the `.0` that pandas gives it."""
    if _DECORATED_NUMBER.fullmatch(name) and (number := float(name)).is_integer() and abs(number) < 2**53:
        return str(int(number))
    return unicodedata.normalize("NFC", name)


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """Return the canonical form that all spellings of a label share."""
    return " ".join(normalized(unicodedata.normalize("NFKC", name).casefold()).split())


def is_whole_number(name: str) -> bool:
    return bool(_WHOLE_NUMBER.fullmatch(name))


def are_placeholders(labels: Sequence[str]) -> bool:
    """Tell whether these are the names that transformers gives to outputs that have none."""
    return all(label == f"LABEL_{number}" for number, label in enumerate(labels))


def as_floats(names: Collection[str]) -> list[float]:
    """Return the labels as numbers, or an empty list unless all of them are numbers."""
    try:
        return cast(list[float], as_numbers(list(names), ""))
    except BadRecordError:
        return []


def are_probabilities(numbers: Sequence[float]) -> bool:
    return bool(numbers) and all(0 <= number <= 1 for number in numbers)


class LabelIndex:
    """Maps the labels of records to the outputs of a head."""

    def __init__(self, labels: Sequence[str], configured: Sequence[str] | None, marks: Collection[str]) -> None:
        """Index `labels`. Numeric labels follow the order of `configured`, and the folded `marks` mean "no label"."""
        self._labels = labels
        self._configured = configured
        self._marks = frozenset(marks)
        self._outputs = {name: output for output, name in enumerate(labels)}
        spellings = Counter(map(folded, labels))
        self._by_folded = {folded(name): output for output, name in enumerate(labels) if spellings[folded(name)] == 1}
        self._numbered = {}
        if not any(map(is_whole_number, spellings)):
            self._numbered = {str(number): self._outputs[name] for number, name in enumerate(configured or labels)}
        self._class_names: tuple[str, ...] = ()
        self._by_class_number: list[int | None] = []
        self._suggestions: dict[str, str] = {}
        self._note = None
        if configured is None and not are_placeholders(labels):
            order = first_few([f"{number} is {name}" for number, name in enumerate(labels)])
            advice = "If the data counts in another order, give that in model.labels."
            self._note = Note(f"with numbers for labels, which count as the model's do: {order}", advice=advice)

    def given(self, name: str | None, record: Record) -> str | None:
        """Return `name`, or add a note to the record and return None if it means "no label"."""
        if name is not None and folded(name) not in self._marks:
            return name
        if not is_marked_off(record):
            advice = "If it is a real label, set model.no_label=[], or name it in model.labels."
            note = Note(f"with {name!r}, which is read as no label and masked", advice=advice)
            record.notes.add(NO_LABEL_GIVEN if name is None else note)
        return None

    def output_of(self, name: str, record: Record) -> int:
        if (output := self._named(name)) is not None:
            if name != self._labels[output] and not is_whole_number(folded(name)):
                record.notes.add(OTHER_SPELLING)
            return output
        if isinstance(name, ClassName):
            output = self._class_outputs(name.number.names)[name.number]
        elif (output := self._numbered.get(folded(name))) is not None:
            record.notes.update([self._note] if self._note else [])
        if output is not None:
            return output
        if is_marked_off(record):  # Its label is never used.
            return 0
        advice = self._suggestion(name) or " For other labels, set model.labels or model.new_head=true."
        if isinstance(name, ClassName):
            advice = (
                f" The data set has {first_few(name.number.names, 10)}. If they are the same classes, give the model's "
                "names in the data set's order in model.labels. Otherwise set model.new_head=true."
            )
        raise BadRecordError(
            f"it has the label {name[:60]!r}, which training never saw. The model has {first_few(self._labels, 10)}."
            + advice
        )

    def _suggestion(self, name: str) -> str:
        """Suggest a similar label, but only for the first few unknown names, since every row may have a new one."""
        if name not in self._suggestions and len(self._suggestions) < _MAX_SUGGESTIONS:
            self._suggestions[name] = did_you_mean(name, self._labels)
        return self._suggestions.get(name, "")

    def _named(self, name: str) -> int | None:
        return self._outputs[name] if name in self._outputs else self._by_folded.get(folded(name))

    def _class_outputs(self, names: tuple[str, ...]) -> list[int | None]:
        """Return the output of each class of a `ClassLabel` whose names are not all the head's."""
        if names is not self._class_names:  # Rows share one tuple, which is slow to hash for each row.
            self._class_names, self._by_class_number = names, self._matched(names)
        return self._by_class_number

    def _matched(self, names: tuple[str, ...]) -> list[int | None]:
        by_name = list(map(self._named, names))
        numbers = list(map(str, range(len(names))))
        if all(map(is_whole_number, self._labels)) and not all(map(is_whole_number, names)):
            return list(map(self._named, numbers))
        in_order = list(map(self._numbered.get, numbers))
        agrees = all(own in (None, output) for own, output in zip(by_name, in_order, strict=True))
        if are_placeholders(self._labels) or (len(self._configured or ()) == len(names) and agrees):
            return in_order
        if not len(names) == len(self._labels) <= _MAX_ABBREVIATED_LABELS:
            return by_name
        spelt_out = [self._abbreviated(name) if own is None else own for name, own in zip(names, by_name, strict=True)]
        return spelt_out if len(set(spelt_out) - {None}) == len(names) else by_name

    def _abbreviated(self, name: str) -> int | None:
        """Find the one output whose name starts with `name` or is the start of it, as with neg and NEGATIVE."""
        pairs = {output: sorted([folded(name), label], key=len) for label, output in self._by_folded.items()}
        found = [
            output
            for output, (short, long) in pairs.items()
            if len(short) >= _MIN_ABBREVIATION_LENGTH and long.startswith(short) and long[len(short) :].isalpha()
        ]
        return found[0] if len(found) == 1 else None


def is_marked_off(record: Record) -> bool:
    """Tell whether the record is marked as not to be trained on, without counting that field as read."""
    return is_switched_off(replace(record, used=set(record.used)))


def as_score(label: object) -> float | None:
    """Return a label's number, 1 for a word that means yes, and 0 for one that means no. Anything else gives None."""
    try:
        number = as_numbers(label, "")
    except BadRecordError:
        word = plain_name(str(label))
        if word in _YES:
            return 1.0
        return 0.0 if word in _NO or _NEGATION.sub("", word) in _YES else None
    return None if isinstance(number, list) else number


def yes_as_one(label: ClassNumber) -> int:
    """Return a class's number, flipped if a two-class dataset lists yes before no, as QNLI does."""
    if len(label.names) != 2 or label not in (0, 1):
        return int(label)
    first, second = map(as_score, label.names)
    is_reversed = (first, second) in ((1, 0), (1, None), (None, 0))
    return 1 - label if is_reversed else int(label)
