"""The samples of a file of records, which is read and checked in full before anything is trained."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from isotron.configs.data import EvaluationFiles, RecordData, Split
from isotron.data.context import DataContext
from isotron.data.encoding import Encoded, Encoder
from isotron.data.readers import read_records
from isotron.data.records import BadRecords, Record, require_file
from isotron.data.samples import Findings, Mixture, Sample, SampleSet
from isotron.errors import IsotronError


class RecordSet(SampleSet):
    def __init__(self, name: str, rows: Sequence[Encoded], encoder: Encoder, context: DataContext) -> None:
        if not rows:
            raise IsotronError(f"{name} has no records.")
        self.name, self.rows, self._encoder = name, rows, encoder
        self.findings, digest = Findings(), hashlib.sha256()
        for row in rows:
            for ids, supervised in zip(row.ids, row.supervised, strict=True):
                context.require_in_vocabulary(0, ids.max(initial=0), row.origin)
                digest.update(f"{len(ids)}".encode() + ids.tobytes() + supervised.tobytes())
            digest.update(json.dumps(row.fields).encode())
            if row.excess:
                self.findings.truncated.append(row.origin)
            if encoder.sample(row).is_masked:
                cause = "answer cut off by max_seq_length" if row.excess else "nothing to predict"
                self.findings.masked.setdefault(cause, []).append(row.origin)
        self._fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.rows)

    def sample(self, index: int, epoch: int | None) -> Sample:
        return self._encoder.sample(self.rows[index])

    def fingerprint(self) -> str:
        return self._fingerprint


def encode_records(records: Iterable[Record], encoder: Encoder) -> Sequence[Encoded]:
    bad = BadRecords()
    rows = list(encoder.encode(records, bad))
    bad.raise_any()
    return rows


def encode_file(name: str, key: str, encoder: Encoder) -> Sequence[Encoded]:
    path, bad = Path(name).expanduser(), BadRecords()
    require_file(path, key)
    rows = list(encoder.encode(read_records(path, bad), bad))
    bad.raise_any()
    return rows


def load_records(
    config: RecordData,
    split: Split,
    encoder: Encoder,
    context: DataContext,
    built_in: Callable[[Split], Iterable[Record]],
) -> Mixture:
    files, key = config.files(split), config.keys_for(split)
    sets = [RecordSet(name, encode_file(name, key, encoder), encoder, context) for name in files.file_names or []]
    if config.is_built_in:
        try:
            sets = [RecordSet(f"built-in {split} data", encode_records(built_in(split), encoder), encoder, context)]
        except IsotronError as error:
            raise IsotronError(f"{str(error).splitlines()[0]}\nSet {key} to use your own data.") from error
    return Mixture(
        sets,
        names=files.names if isinstance(files, EvaluationFiles) else None,
        shuffle=config.train_ds.shuffle,
        drop_last=config.train_ds.drop_last,
    )
