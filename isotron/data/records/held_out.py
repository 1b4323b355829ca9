"""Divides files of records between training and validation. Each side is then tokenized as a file of its own."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress, repeat
from typing import Any

import numpy as np

from isotron.data.cache_folder import cached_arrays
from isotron.data.holdout import Subject, choose_held_out, held_out_count
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.encoding import Formatter
from isotron.data.records.readers.sources import RecordSource
from isotron.data.records.reading import ReadOptions
from isotron.data.records.record import BadRecordError, Record
from isotron.errors import IsotronError, first_few

_KEY = "model.data.validation_fraction"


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


class Division:
    """The rows that each of the training files gives for validation."""

    def __init__(self, sources: Sequence[RecordSource], fraction: float, formatter: Formatter) -> None:
        key = ["held out", [each.content() for each in sources], fraction, formatter.settings]
        masks = cached_arrays(
            formatter.context.cache_folder,
            key,
            lambda: choose_held_out([_subjects(each, formatter) for each in sources], fraction),
        )
        self._files = list(zip(sources, masks, strict=True))
        self._fraction = fraction

    def trained(self) -> Sequence[RecordSource]:
        return [Selection(each.name, each.paths, each, ~mask) for each, mask in self._files]

    def held_out(self) -> Sequence[RecordSource | None]:
        """Return each file's held-out records, or None for a file that gives none."""
        if not any(mask.any() for _, mask in self._files):
            raise IsotronError(
                f"{_KEY} needs two different records in {first_few([each.name for each, _ in self._files])}, one to "
                "train on and one to hold out. Records with the same query count as one. Add more, or name a "
                "validation file in its place."
            )
        return [Selection(each.name, each.paths, each, mask) if mask.any() else None for each, mask in self._files]

    def warnings(self) -> Iterator[str]:
        """Explain each count that is far from the share that was asked for."""
        for source, mask in self._files:
            count, wanted = int(mask.sum()), held_out_count(len(mask), self._fraction)
            if abs(count - wanted) > max(1, wanted / 5) or (wanted and not count):
                yield (
                    f"{_KEY} holds out {count:,} of the {len(mask):,} records in {source.name}, and not {wanted:,}. "
                    "Records with the same prompt, query or text stay on one side, and each class stays in training."
                )


def _subjects(source: RecordSource, formatter: Formatter) -> Iterable[Subject | None]:
    """Yield each record's subject. A bad record has none, so it stays in the training data, which reports it."""
    reading = formatter.context.reading
    for record in source.records(BadRecords(), formatter.read_options):
        try:
            yield formatter.subject(record.without(reading.ignored_fields or ()))
        except BadRecordError:
            yield None
