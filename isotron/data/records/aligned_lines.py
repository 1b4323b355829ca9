"""Reads records from two text files, in which line N of one is the source of line N of the other."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from isotron.configs.aligned_files import Targets
from isotron.configs.data import RecordFiles
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.readers.sources import RecordSource
from isotron.data.records.readers.text import NOT_UNICODE, is_undecoded, lines_of, open_text
from isotron.data.records.reading import ReadOptions
from isotron.data.records.record import Record, require_file
from isotron.errors import IsotronError, printable
from isotron.hashing import file_digest


def with_targets(source: RecordSource, files: RecordFiles, number: int, key: str) -> RecordSource:
    """Pair entry `number` of `file_names` with its file of targets, if the config names such files."""
    if not isinstance(files, Targets) or not files.tgt_file_name:
        return source
    targets = Path(files.tgt_file_name[number]).expanduser()
    require_file(targets, key.replace("file_names", "tgt_file_name"))
    return _AlignedLines(source.name, [source.paths[0], targets])


@dataclass(frozen=True)
class _AlignedLines(RecordSource):
    def content(self) -> list[Any]:
        return ["aligned lines", *map(file_digest, self.paths)]

    def _read(self, bad: BadRecords, options: ReadOptions) -> Iterator[Record]:
        sources, targets = (_lines(path, options.encoding) for path in self.paths)
        for number, (source, target) in enumerate(zip_longest(sources, targets, fillvalue=None), start=1):
            if not source and not target:
                continue
            if source is None or target is None:
                shorter, longer = map(printable, self.paths if source is None else self.paths[::-1])
                raise IsotronError(f"{shorter} ends before line {number} of {longer}. Each needs a line for each pair.")
            if is_undecoded(source + target):
                bad.add(f"{printable(self.paths[not is_undecoded(source)])}:{number}", NOT_UNICODE)
            else:
                yield Record(f"{self.name}:{number}", {"input": source, "output": target})


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as file:
        yield from (line.strip() for _, line in lines_of(file, printable(path)))
