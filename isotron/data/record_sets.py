"""The samples of a file of records, which is read and checked in full before anything is trained."""

import glob
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from isotron.configs.data import EvaluationFiles, RecordData, Split
from isotron.data.context import DataContext
from isotron.data.encoding import Encoded, Encoder
from isotron.data.readers import read_records
from isotron.data.records import BadRecords, Record, require_file
from isotron.data.samples import Findings, Mixture, Sample, SampleSet
from isotron.data.store import Store
from isotron.errors import IsotronError, first_few


class RecordSet(SampleSet):
    def __init__(
        self, store: Store, encoder: Encoder, context: DataContext, chosen: np.ndarray | None = None, note: str = ""
    ) -> None:
        """`chosen` says which of the store's rows belong to it. By default all do."""
        if not len(store):
            raise IsotronError(f"{store.name} has no records.")
        self.name, self.store, self.encoder = store.name + note, store, encoder
        chosen = np.ones(len(store), bool) if chosen is None else chosen
        highest, is_overlong = store.column("highest_id"), chosen & (store.column("excess") > 0)
        context.require_in_vocabulary(0, highest.max(), store.origin(int(highest.argmax())))

        overlong, policy = _Origins(store, is_overlong), encoder.truncation.on_overlong
        kept = chosen & ~is_overlong if policy == "drop" else chosen
        if overlong and (policy == "error" or not kept.any()):
            raise IsotronError(
                f"{self.name}: {len(overlong):,} of {chosen.sum():,} records are longer than max_seq_length, "
                f"{encoder.max_length} ({first_few(overlong, context.problems_shown)}). "
                "Raise it, or set on_overlong=truncate."
            )
        self.rows = np.flatnonzero(kept)
        is_masked = kept & (store.column("targets") == 0)
        causes = {
            "answer cut off by max_seq_length": is_masked & is_overlong,
            "nothing to predict": is_masked & ~is_overlong,
        }
        self.findings = Findings(
            masked={cause: _Origins(store, rows) for cause, rows in causes.items() if rows.any()},
            truncated=() if policy == "drop" else overlong,
            dropped=overlong if policy == "drop" else (),
        )

    def __len__(self) -> int:
        return len(self.rows)

    def sample(self, index: int, epoch: int | None) -> Sample:
        return self.encoder.sample_with_fields(self.store[self.rows[index]])

    def fingerprint(self) -> str:
        return hashlib.sha256(self.store.column("digest")[self.rows].tobytes()).hexdigest()


class _Origins(Sequence[str]):
    """Looked up only when they are shown, because there may be millions."""

    def __init__(self, store: Store, chosen: np.ndarray) -> None:
        self._store, self._rows = store, np.flatnonzero(chosen)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index]
        return list(map(self._store.origin, rows)) if isinstance(index, slice) else self._store.origin(rows)


def encode_records(name: str, records: Iterable[Record], encoder: Encoder) -> Store:
    return Store.in_memory(name, _all_or_error(records, encoder, BadRecords()), encoder)


def encode_file(name: str, key: str, encoder: Encoder, context: DataContext) -> Store:
    path, bad = Path(name).expanduser(), BadRecords(context.problems_shown)
    require_file(path, key)
    records = read_records(path, bad, encoder.field_names)
    return Store.cached(path, lambda: _all_or_error(records, encoder, bad), encoder, context.cache_folder)


def _all_or_error(records: Iterable[Record], encoder: Encoder, bad: BadRecords) -> Iterator[Encoded]:
    yield from encoder.encode(records, bad)
    bad.raise_any()


def load_records(
    config: RecordData,
    split: Split,
    make_encoder: Callable[[], Encoder],
    context: DataContext,
    built_in: Callable[[Split], Iterable[Record]],
) -> Mixture:
    files, key, train = config.files(split), config.keys_for(split), config.train_ds
    if not files.file_names and not config.is_built_in:
        return Mixture([])
    encoder, groups, problems = make_encoder(), list[list[RecordSet]](), []
    for pattern in files.file_names or []:
        groups.append([])
        for name in _matches(pattern):
            try:
                groups[-1].append(RecordSet(encode_file(name, key, encoder, context), encoder, context))
            except IsotronError as error:
                problems.append(str(error))
    if problems:
        raise IsotronError("\n".join(problems))
    if config.is_built_in:
        try:
            groups = [[RecordSet(encode_records(f"built-in {split} data", built_in(split), encoder), encoder, context)]]
        except IsotronError as error:
            raise IsotronError(f"{str(error).splitlines()[0]}\nSet {key} to use your own data.") from error

    sets, weights = [each for group in groups for each in group], None
    if split == "train" and train.concat_sampling_probabilities and len(sets) > 1:
        # A pattern's files share its probability by their sizes.
        shares = zip(train.concat_sampling_probabilities, groups, strict=True)
        weights = [share * len(each) / sum(map(len, group)) for share, group in shares for each in group]
    names = files.names if isinstance(files, EvaluationFiles) else None
    if names is not None and len(names) != len(sets):
        raise IsotronError(f"model.data.{split}_ds.names has {len(names)} names, but {len(sets)} files match.")
    return Mixture(sets, weights, names, train.shuffle, train.drop_last)


def _matches(pattern: str) -> list[str]:
    """A file of exactly that name comes first. So does the name itself if nothing matches, for the error."""
    path = Path(pattern).expanduser()
    return [pattern] if path.exists() else sorted(glob.glob(str(path), recursive=True)) or [pattern]  # noqa: PTH207
