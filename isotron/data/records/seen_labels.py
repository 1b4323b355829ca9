"""Collects the labels of a split's files before anything is tokenized, because they decide the shape of the head."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from isotron.atomic import written_aside
from isotron.configs.bert_tasks import TextData
from isotron.configs.data import Split
from isotron.configs.limits import MAX_LABELS
from isotron.data.cache_folder import cache_path, locked
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.labels import (
    USUAL_MARKS,
    ClassName,
    Label,
    are_probabilities,
    as_floats,
    folded,
    is_whole_number,
    normalized,
)
from isotron.data.records.limits import too_many
from isotron.data.records.loss_marks import is_switched_off
from isotron.data.records.readers.sources import RecordSource, matching_names, open_records
from isotron.data.records.reading import ReadOptions
from isotron.data.records.record import BadRecordError, Record, plain_name
from isotron.errors import IsotronError

LabelReader = Callable[[Record], Iterable[tuple[str, Label]]]
"""A function that yields the field name and the label of each of a record's samples."""

_NUMBER_WITH_COMMA = re.compile(r"-?[0-9]+(, ?[0-9]+)+")
_FRACTION = re.compile(r"-?[0-9]*+\.0*+[1-9][0-9]*+([eE]-[0-9]++)?")
_MAX_FRACTIONS = 256
_FEW_CLASSES = 10
_MIN_CLASS_ROWS = 20
_MIN_CLASS_SHARE = 0.1


@dataclass(frozen=True)
class SeenLabels:
    counts: Mapping[str, int]
    """The count of each spelling, as a label or in a list. Only a long vector's extreme fractions are counted."""
    lengths: Sequence[int]
    """The lengths of the labels that are lists."""
    declared: Sequence[str]
    """The names in the files' `ClassLabel` features, in their order."""
    fields: Sequence[str]
    """The normalized names of the fields that held the labels."""

    @classmethod
    def merged(cls, parts: Sequence["SeenLabels"]) -> "SeenLabels":
        counts: Counter[str] = Counter()
        for part in parts:
            counts.update(part.counts)
        return cls(
            dict(counts),
            sorted({length for part in parts for length in part.lengths}),
            list(dict.fromkeys(name for part in parts for name in part.declared)),
            sorted({name for part in parts for name in part.fields}),
        )

    def without(self, marks: Collection[str]) -> "SeenLabels":
        counts = {name: count for name, count in self.counts.items() if folded(name) not in marks}
        return replace(self, counts=counts, declared=[name for name in self.declared if folded(name) not in marks])

    @cached_property
    def numbers(self) -> list[float]:
        """The distinct labels as numbers, or an empty list unless all of them are numbers."""
        return sorted(set(as_floats(self.counts)))

    @property
    def classes(self) -> tuple[str, ...]:
        """The declared names, then the other labels in sorted order, each in its most common spelling."""
        taken = set(map(folded, self.declared))
        if not any(map(is_whole_number, taken)):  # Another file may hold the same classes as bare numbers.
            taken.update(map(str, range(len(self.declared))))
        names: dict[str, str] = {}
        for name in sorted(self.counts, key=lambda name: (-self.counts[name], name)):
            if folded(name) not in taken:
                names.setdefault(folded(name), normalized(name))
        if all(map(is_whole_number, names)):
            return (*self.declared, *sorted(names, key=int))
        return (*self.declared, *sorted(names.values()))

    @property
    def are_names(self) -> bool:
        """True if the labels are classes, not quantities. If most are fractions, the few words are mistakes."""
        numeric = [name for name in self.counts if as_floats([name]) and not name.isalpha()]  # Not true or false.
        fractions = [name for name in numeric if not is_whole_number(normalized(name))]
        if not fractions and self._are_class_indices:
            return True
        return 2 * sum(not is_whole_number(name.removeprefix("+")) for name in numeric) < len(self.counts)

    @property
    def _are_class_indices(self) -> bool:
        """True if whole numbers that are written like 1.0 index a few classes, unlike prices or scores."""
        if not (numbers := self.numbers) or self.fields == ["score"]:
            return False
        count_up = numbers[0] <= 1 and numbers[-1] - numbers[0] < 2 * len(numbers)
        return count_up or len(numbers) <= min(_FEW_CLASSES, sum(self.counts.values()) / 2)

    @property
    def numbers_with_commas(self) -> list[str]:
        """Labels such as 4,5, which may be a fraction, two labels or a name. The list is empty if most are words."""
        with_commas = sorted(name for name in self.counts if _NUMBER_WITH_COMMA.fullmatch(name))
        numbers = [name for name in self.counts if as_floats([name])]
        return with_commas if 2 * (len(with_commas) + len(numbers)) > len(self.counts) else []

    @property
    def has_fractions(self) -> bool:
        return any(number % 1 for number in self.numbers)

    @property
    def are_probabilities(self) -> bool:
        return not self.declared and are_probabilities(self.numbers)

    @property
    def are_vectors(self) -> bool:
        """True if each label has a probability for every output. Lists of the classes 0 and 1 are short and uneven."""
        could_list_two_labels = not self.has_fractions and len(self.lengths) > 1 and max(self.lengths) <= 2
        return self.are_probabilities and not could_list_two_labels

    def real_marks(self, is_regression: bool) -> set[str]:
        """Return the usual "no label" marks that are real labels here, judging by the other labels."""
        others = self.without(USUAL_MARKS)
        numbers = others.numbers
        lowest = min(numbers, default=0)
        is_quantity = is_regression or (others.has_fractions and not others.are_probabilities)
        is_real = {
            # -2 to 2; -1 and 1; a signed scale; or vectors of coordinates.
            "-1": lowest < 0
            or numbers == [1]
            or "+1" in self.counts
            or (is_regression and (numbers == [0, 1] or not self.counts))
            or (is_quantity and bool(self.lengths)),
            "-100": lowest <= -50,
        }
        by_word = {
            "none": not numbers or (len(numbers) == 1 and not is_quantity),
            "na": all(re.fullmatch("[A-Z]{2}", name) for name in others.counts),
            **dict.fromkeys("-?", any(len(name) == 1 and not name.isalnum() for name in others.counts)),
        }
        if others.counts:
            is_real |= {mark: by_word[mark] for mark in by_word.keys() & map(folded, self.counts)}
        return {mark for mark, holds in is_real.items() if holds}

    @property
    def has_many_minus_ones(self) -> bool:
        """True if -1 is as common as a class would be."""
        count = sum(count for name, count in self.counts.items() if folded(name) == "-1")
        minimum = max(_MIN_CLASS_ROWS, _MIN_CLASS_SHARE * sum(self.counts.values()))
        return count >= minimum and not self.lengths and not self.declared


def scan_labels(
    data: TextData, split: Split, read: LabelReader, options: ReadOptions, built_in: Iterable[Record]
) -> SeenLabels:
    """Read the labels in all files of `split`."""
    key = data.keys_for(split)
    files = data.files(split)
    names = [name for pattern in files.file_names or [] for name in matching_names(pattern, key)]
    parts = [_scan_source(open_records(name, key), data, read, options) for name in names]
    if data.is_built_in:
        parts.append(_scan_records(built_in, read, BadRecords()))
    return SeenLabels.merged(parts)


def _scan_source(source: RecordSource, data: TextData, read: LabelReader, options: ReadOptions) -> SeenLabels:
    settings = [asdict(options), data.text_key, data.text_pair_key, data.ignored_fields]
    entry = cache_path(data.index_mapping_dir, [*source.content(), "labels", settings]).with_suffix(".json")
    with locked(entry):
        with suppress(OSError, ValueError, TypeError):
            return SeenLabels(**json.loads(entry.read_text()))
        bad = BadRecords()
        records = source.records(bad, options)
        seen = _scan_records((record.without(data.ignored_fields or ()) for record in records), read, bad)
        with written_aside(entry) as draft:
            draft.write_text(json.dumps(asdict(seen)))
    return seen


def _scan_records(records: Iterable[Record], read: LabelReader, bad: BadRecords) -> SeenLabels:
    counts: Counter[str] = Counter()
    lengths: set[int] = set()
    declared: tuple[str, ...] = ()
    fields: set[str] = set()
    for record in records:
        try:
            labels = list(read(record))  # This comes first, because the label's field may have the name of a mark.
        except BadRecordError as problem:
            if not is_switched_off(record):
                bad.add(record.origin, problem)
            continue
        for field, label in [] if is_switched_off(record) else labels:
            names = [name for name in (label if isinstance(label, list) else [label]) if name is not None]
            counts.update(map(str, _without_inner_fractions(names)))
            if len(counts) > MAX_LABELS and not all(as_floats([name]) or folded(name) in USUAL_MARKS for name in names):
                raise IsotronError(f"{record.origin}: up to here, the file {too_many('different labels', MAX_LABELS)}")
            fields.add(plain_name(field))
            if names and isinstance(names[0], ClassName):
                declared = names[0].number.names
            if isinstance(label, list) and not (label and set(map(folded, names)) <= {"-1", "-100"}):
                lengths.add(len(label))
    if len(counts) < 2:  # Otherwise a head can be built, and tokenization reports them with all other errors.
        bad.raise_any()
    return SeenLabels(dict(counts), sorted(lengths), list(dict.fromkeys(declared)), sorted(fields))


def _without_inner_fractions(names: list[str]) -> list[str]:
    """Keep only the lowest and highest of a long vector's fractions, which are not classes and never repeat."""
    fractions = set(filter(_FRACTION.fullmatch, names)) if len(names) > _MAX_FRACTIONS else set()
    if len(fractions) <= _MAX_FRACTIONS:
        return names
    return [min(fractions, key=float), max(fractions, key=float), *(name for name in names if name not in fractions)]
