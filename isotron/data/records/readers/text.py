"""Opens a text file, gzipped or not, in whichever Unicode encoding it has."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from isotron.data.records.limits import EXPANDS_TOO_FAR, MAX_RECORD_CHARACTERS, TOO_LARGE, expands_too_far
from isotron.data.records.record import SettingsError
from isotron.errors import IsotronError, printable
from isotron.progress import reading

NOT_UNICODE = SettingsError(
    "it is not UTF-8 text, or has a NUL byte. If the file has another encoding, name it, as in "
    "model.data.encoding=cp1252 for Excel's CSV (isotron preprocess takes --encoding)."
)

_MIN_FIRST_LINES = 21
_MAX_FIRST_LINES = 1000
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x93NUMPY": "a NumPy file. Isotron packs samples by itself, from the records that it was made of",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file. If the datasets library saved it, name its folder",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"PAR1": "Parquet inside gzip",
    b"version https://git-lfs": "only a Git LFS pointer to the data",
}


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(8)
    except OSError as error:
        raise IsotronError(f"Cannot read {printable(path)}: {error.strerror}.") from error


def is_undecoded(text: str) -> bool:
    """Tell whether `text` has undecodable bytes. Reading lets them through, so that an error can name their line."""
    return "\0" in text if text.isascii() else bool(_UNDECODED.search(text))


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file. CRLF and CR become line feeds, and Unicode's other line separators are kept."""
    try:
        with reading(path) as raw:
            stream: Any = gzip.open(raw) if first_bytes(path).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
            if stream is not raw:
                _require_usual_expansion(stream, path)
            start = stream.read(64)
            stream.seek(0)
            if kind := next((kind for magic, kind in _OTHER_FORMATS.items() if start.startswith(magic)), None):
                raise IsotronError(
                    f"{printable(path)} is {kind}. Give JSONL, JSON, CSV, TSV or Parquet; text may be gzipped."
                )
            yield io.TextIOWrapper(stream, encoding or json.detect_encoding(start), "surrogateescape")
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise IsotronError(f"Cannot read {printable(path)}: {getattr(error, 'strerror', None) or error}.") from error


def _require_usual_expansion(stream: gzip.GzipFile, path: Path) -> None:
    """Refuse a gzipped file that expands too far. This extra pass is fast compared with parsing the records."""
    stored = path.stat().st_size
    line = 1
    while block := stream.read(2**20):
        line += block.count(b"\n")
        if expands_too_far(stream.tell(), stored):
            raise IsotronError(f"{printable(path)}:{line}: {EXPANDS_TOO_FAR} If that is meant, decompress it first.")
    stream.seek(0)


def first_lines(file: TextIO, path: str) -> list[str]:
    """Return enough of a file's first lines to tell its layout, and rewind it."""
    file.seek(0)
    lines = []
    size = 0
    for number, line in lines_of(file, path):
        lines.append(line)
        size += len(line)
        if number >= _MAX_FIRST_LINES or size > (MAX_RECORD_CHARACTERS if number < _MIN_FIRST_LINES else 2**18):
            break
    file.seek(0)
    return lines


def lines_of(file: TextIO, path: Path | str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise IsotronError(f"{path}:{number} {TOO_LARGE}")
        yield number, line
