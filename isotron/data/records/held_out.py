"""Divides files of records between training and validation. Each side is then tokenized as a file of its own."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, compress, repeat
from typing import Any

import numpy as np

from isotron.atomic import written_aside
from isotron.data.cache_folder import cache_path, locked
from isotron.data.holdout import Subject, choose_held_out
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.encoding import Formatter
from isotron.data.records.readers.sources import RecordSource
from isotron.data.records.reading import ReadOptions
from isotron.data.records.record import BadRecordError, Record
from isotron.errors import IsotronError, first_few


@dataclass(frozen=True)
class Selection(RecordSource):
    """The records of another source that a mask selects. They keep their origins."""

    whole: RecordSource
    mask: np.ndarray

    def content(self) -> list[Any]:
        return [*self.whole.content(), hashlib.sha256(self.mask.tobytes()).hexdigest()]

    def records(self, bad: BadRecords, options: ReadOptions) -> Iterator[Record]:
        # The mask outlasts the records, so that the reader runs to the end of the file and reports what is there.
        return compress(self.whole.records(bad, options), chain(self.mask, repeat(False)))


def one_side(
    sources: Sequence[RecordSource], fraction: float, formatter: Formatter, is_held_out: bool
) -> list[RecordSource | None]:
    """Return each file's held-out records, or the rest. A file that is too small to give any has None for them."""
    masks = _cached_masks(sources, fraction, formatter)
    if not is_held_out:
        return [Selection(each.name, each.paths, each, ~mask) for each, mask in zip(sources, masks, strict=True)]
    if not any(mask.any() for mask in masks):
        raise IsotronError(
            f"model.data.validation_fraction needs two different records, one to train on and one to hold out, and "
            f"there are fewer in {first_few([each.name for each in sources])}."
        )
    return [
        Selection(each.name, each.paths, each, mask) if mask.any() else None
        for each, mask in zip(sources, masks, strict=True)
    ]


def _cached_masks(sources: Sequence[RecordSource], fraction: float, formatter: Formatter) -> list[np.ndarray]:
    key = ["held out", [each.content() for each in sources], fraction, formatter.settings]
    entry = cache_path(formatter.context.cache_folder, key).with_suffix(".npz")  # Unlike .npy, it has a checksum.
    with locked(entry):
        with suppress(Exception), np.load(entry) as stored:  # A damaged archive raises errors of many kinds.
            return [stored[f"arr_{number}"] for number in range(len(sources))]
        masks = choose_held_out([_subjects(each, formatter) for each in sources], fraction)
        with written_aside(entry) as draft, draft.open("wb") as file:
            np.savez_compressed(file, *masks)
    return masks


def _subjects(source: RecordSource, formatter: Formatter) -> Iterable[Subject | None]:
    """Yield each record's subject. A bad record has none, so it stays in the training data, which reports it."""
    reading = formatter.context.reading
    for record in source.records(BadRecords(), formatter.read_options):
        try:
            yield formatter.subject(record.without(reading.ignored_fields or ()))
        except BadRecordError:
            yield None
