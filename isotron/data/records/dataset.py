"""Datasets of record files, which are read and validated in full before training starts."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from isotron.configs.data import EvaluationFiles, RecordData, Split
from isotron.data.context import DataContext
from isotron.data.holdout import HELD_OUT
from isotron.data.records.aligned_lines import with_targets
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.cache import TokenTable
from isotron.data.records.encoding import Formatter, Tokenized
from isotron.data.records.held_out import Division
from isotron.data.records.readers.sources import ListedRecords, RecordSource, matching_names, open_records
from isotron.data.records.record import BadRecordError, Record, as_json
from isotron.data.records.weights import with_range
from isotron.data.samples import CountedDataset, Counts, Dataset, Mixture, Sample, ScanReport
from isotron.errors import IsotronError, first_few


class RecordDataset(CountedDataset):
    def __init__(
        self,
        table: TokenTable,
        formatter: Formatter,
        context: DataContext,
        chosen: np.ndarray | None = None,
        note: str = "",
    ) -> None:
        """Wrap the rows of `table` that the mask `chosen` selects, or all of its rows."""
        if not len(table):
            raise IsotronError(f"{table.name} has no records.")
        self.name = table.name + note
        self.table = table
        self.formatter = formatter
        chosen = np.ones(len(table), bool) if chosen is None else chosen
        highest = table.column("highest_id")
        is_overlong = chosen & (table.column("excess") > 0)
        context.require_in_vocabulary(0, highest.max(), table.origin(int(highest.argmax())))

        overlong = _Origins(table, is_overlong)
        policy = formatter.truncation.on_overlong
        kept = chosen & ~is_overlong if policy == "drop" else chosen
        if overlong and (policy == "error" or not kept.any()):
            raise IsotronError(
                f"{self.name}: {len(overlong):,} of {chosen.sum():,} records are longer than max_seq_length, "
                f"{formatter.max_length} ({first_few(overlong, context.problems_shown)}). "
                "Raise it, or set on_overlong=truncate."
            )
        self.rows = np.flatnonzero(kept)
        is_masked = kept & (table.column("targets") == 0)
        causes = {
            f"no answer is left within max_seq_length, {formatter.max_length:,}": is_masked & is_overlong,
            "nothing to predict": is_masked & ~is_overlong,
        }
        self.scan_report = ScanReport(
            masked={cause: _Origins(table, rows) for cause, rows in causes.items() if rows.any()},
            truncated=() if policy == "drop" else overlong,
            dropped=overlong if policy == "drop" else (),
            notes={
                with_range(note, table.column, rows & kept): _Origins(table, rows & kept)
                for note, rows in table.rows_by_note().items()
                if rows[kept].any()
            },
        )

    def __len__(self) -> int:
        return len(self.rows)

    def sample(self, index: int, epoch: int | None) -> Sample:
        row = self.table[self.rows[index]]
        sample = self.formatter.weighted_sample(row)
        return replace(sample, fields=self.formatter.sample_fields(row.fields, row.targets))

    def counts(self, index: int, epoch: int | None) -> Counts:
        return self.table.counts(self.rows[index])

    def origin(self, index: int) -> str:
        return self.table.origin(self.rows[index])

    def fields(self, index: int) -> Mapping[str, float | np.ndarray]:
        row = self.rows[index]
        return self.formatter.sample_fields(self.table.fields(row), self.table.targets(row))

    def sequences(self, index: int, epoch: int | None) -> list[np.ndarray]:
        return [ids.astype(np.int64) for ids in self.table.ids(self.rows[index])]

    def longest(self, count: int) -> int:
        return int(self.table.column("tokens")[self.rows[:count]].argmax())

    def fingerprint(self) -> str:
        return hashlib.sha256(self.table.column("digest")[self.rows].tobytes()).hexdigest()


class BadFilesError(IsotronError):
    def __init__(self, message: str, good: Sequence[Dataset] = ()) -> None:
        super().__init__(message)
        self.good = good
        """The split's readable files."""


class _Origins(Sequence[str]):
    """The origins of some rows, which are looked up on access because there may be millions."""

    def __init__(self, table: TokenTable, chosen: np.ndarray) -> None:
        self._table = table
        self._rows = np.flatnonzero(chosen)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index]
        return list(map(self._table.origin, rows)) if isinstance(index, slice) else self._table.origin(rows)


def encode_records(name: str, records: Iterable[Record], formatter: Formatter) -> TokenTable:
    return TokenTable.in_memory(name, _all_or_error(records, formatter, BadRecords()))


def encode_file(name: str, key: str, formatter: Formatter, context: DataContext) -> TokenTable:
    return encode_source(open_records(name, key), formatter, context)


def encode_source(source: RecordSource, formatter: Formatter, context: DataContext) -> TokenTable:
    bad = BadRecords(context.problems_shown)
    records = source.records(bad, formatter.read_options)
    if isinstance(source, ListedRecords):  # They are too few to need the cache.
        return encode_records(source.name, records, formatter)
    return TokenTable.cached(source, _all_or_error(records, formatter, bad), formatter.settings, context.cache_folder)


def _all_or_error(records: Iterable[Record], formatter: Formatter, bad: BadRecords) -> Iterator[Tokenized]:
    yield from formatter.encode(records, bad)
    bad.raise_any()


def load_records(
    config: RecordData,
    split: Split,
    formatter_of: Callable[[Split], Formatter],
    context: DataContext,
    built_in: Callable[[Split], Iterable[Record]],
) -> Mixture:
    """Load the files that the config names for `split`, or the `built_in` records if it names no files at all."""
    files = config.files(split)
    key = config.keys_for(split)
    train = config.train_ds
    formatter = formatter_of(split)
    named: Split = "train" if config.holds_out(split) else split
    patterns = config.files(named).file_names or []
    problems: list[str] = []
    sources: list[tuple[int, RecordSource]] = []  # Each has the number of the pattern that it matches.
    for number, pattern in enumerate(patterns):
        for name in matching_names(pattern, key):
            with _noting(problems):
                sources.append((number, with_targets(open_records(name, key), config.files(named), number, key)))
    if config.is_built_in:
        sources = [(0, ListedRecords(f"built-in {named} data", [], list(built_in(named))))]
    warnings: list[str] = []
    if config.validation_fraction and split != "test" and sources:
        division = Division([source for _, source in sources], config.validation_fraction, formatter_of("train"))
        sides = division.trained() if split == "train" else division.held_out()
        warnings += division.warnings() if split == "validation" else ()
        sources = [(number, side) for (number, _), side in zip(sources, sides, strict=True) if side]

    groups: list[list[RecordDataset]] = [[] for _ in range(len(patterns) or 1)]
    for number, source in sources:
        with _noting(problems):
            table = encode_source(source, formatter, context)
            is_all_dropped = formatter.truncation.on_overlong == "drop" and table.column("excess").all()
            if named != split and len(sources) > 1 and is_all_dropped:  # A small file of a mix gives few rows.
                warnings.append(f"{source.name} is not validated on, since all of its held-out records are too long.")
                continue
            groups[number].append(RecordDataset(table, formatter, context, note="" if named == split else HELD_OUT))
    if problems and config.is_built_in:
        raise IsotronError(f"{problems[0].splitlines()[0]}\nSet {key} to use your own data.")
    if problems:
        raise BadFilesError("\n".join(problems), [each for group in groups for each in group])

    datasets = [each for group in groups for each in group]
    weights = None
    if split == "train" and train.concat_sampling_probabilities and len(datasets) > 1:
        # The files that match a pattern share its probability in proportion to their sizes.
        shares = zip(train.concat_sampling_probabilities, groups, strict=True)
        weights = [share * len(each) / sum(map(len, group)) for share, group in shares for each in group]
    names = files.names if isinstance(files, EvaluationFiles) else None
    if names is not None and len(names) != len(datasets):
        raise IsotronError(f"model.data.{split}_ds.names has {len(names)} names, but {len(datasets)} files match.")
    return Mixture(datasets, weights, names, train.shuffle, train.drop_last, warnings=warnings)


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except IsotronError as error:
        problems.append(str(error))


def metadata_by_origin(dataset: Dataset, origins: Collection[str]) -> dict[str, dict[str, Any]]:
    """Return the fields that samples do not use, such as ids. The cache lacks them, so this rereads the file."""
    if not isinstance(dataset, RecordDataset) or (source := dataset.table.source) is None:
        return {}
    formatter = dataset.formatter
    context = formatter.context
    metadata: dict[str, dict[str, Any]] = {}
    for record in source.records(BadRecords(), formatter.read_options):
        if record.origin not in origins:
            continue
        read = record.without(context.reading.ignored_fields or ())
        fields = metadata[record.origin] = {}
        with suppress(BadRecordError):  # The file has changed since the run began.
            for each in formatter.expanded(read):
                formatter.sequences(each)
                read.used.update(each.used)
        for key in record.fields:
            with suppress(BadRecordError, ValueError):  # JSON cannot hold image bytes or NaN.
                if key not in read.used:
                    fields[key] = json.loads(json.dumps(as_json(record.fields[key], key), allow_nan=False))
        if len(metadata) == len(origins):
            break
    return metadata
