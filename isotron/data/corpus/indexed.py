"""Reads and writes corpora in Megatron's `.bin/.idx` format, and records which tokenizer wrote each."""

import filecmp
import hashlib
import json
import struct
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

import numpy as np

from isotron.atomic import written_aside
from isotron.configs.files import read_json_value
from isotron.data.records.record import require_file
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError, printable
from isotron.hashing import file_digest

Document = Sequence[Sequence[int]]
"""A document's tokens, as one sequence or as one for each sentence."""
_RECORDED_TOKENS = 1000
# megatron-core has a reader and a writer for this format, but importing it takes seconds.
_HEADER = struct.Struct("<9sQBQQ")
_SIGNATURE = (b"MMIDIDX\0\0", 1)
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float64", 7: "float32", 8: "uint16"}


class Corpus:
    """One long array of tokens, divided into sequences, which are grouped into documents."""

    def __init__(
        self, name: str, tokens: np.ndarray, sequence_lengths: np.ndarray, first_sequences: np.ndarray
    ) -> None:
        self.name = name
        self.tokens = tokens
        """The tokens in their stored dtype, possibly memory-mapped."""
        self.sequence_starts = np.concatenate([[0], np.cumsum(sequence_lengths, dtype=np.int64)])
        self.first_sequences = np.array(first_sequences)
        self.document_starts = self.sequence_starts[self.first_sequences]
        """The token offset of each document. This array and the two above have an extra entry for the end."""

    @property
    def num_documents(self) -> int:
        return len(self.document_starts) - 1

    @property
    def num_tokens(self) -> int:
        return int(self.sequence_starts[-1])

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.tokens[start:stop].astype(np.int64)

    def excerpts(self) -> np.ndarray:
        """Read all tokens of a small corpus, or a million of a large one. A blend is too large to cache them all."""
        stride = max(4096, self.num_tokens // 256)
        starts = range(0, self.num_tokens, stride)
        return np.concatenate([self.read(start, min(start + 4096, self.num_tokens)) for start in starts])

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for part in (self.sequence_starts, self.first_sequences, self.excerpts()):
            digest.update(np.ascontiguousarray(part, np.int64).data)
        return digest.hexdigest()


class IndexedCorpus(Corpus):
    def __init__(self, prefix: str, key: str, name: str | None = None) -> None:
        index, self.path = corpus_files(prefix, key)
        dtype, lengths, documents = _read_index(index, self.path)
        mapped = np.asarray(np.memmap(self.path, dtype, "r"))  # A plain array is much faster to slice.
        super().__init__(name or prefix, mapped, lengths, documents)
        self.record_path = self.path.with_suffix(".tokens.json")

    def excerpts_digest(self) -> str:
        return hashlib.sha256(self.excerpts().data).hexdigest()


def corpus_files(prefix: str, key: str) -> tuple[Path, Path]:
    """Return the paths of a corpus's `.idx` and `.bin` files, which must exist."""
    path = Path(prefix).expanduser()
    if path.suffix in (".bin", ".idx") and path.is_file():
        raise IsotronError(f"{key}: give the prefix without its suffix, {path.with_suffix('')}.")
    index, tokens = Path(f"{path}.idx"), Path(f"{path}.bin")
    require_file(index, key)
    require_file(tokens, key)
    return index, tokens


def tokens_digest(path: Path) -> str:
    """Hash a `.bin` file. That is slow, so the digest is cached beside it, where every machine can find it."""
    return file_digest(path, is_remembered_beside=True)


def _read_index(index: Path, tokens: Path) -> tuple[np.dtype, np.ndarray, np.ndarray]:
    """Validate a pair of files. Return the tokens' dtype, the sequences' lengths and each document's first sequence."""
    try:
        with index.open("rb") as file:
            magic, version, dtype_code, sequences, entries = _HEADER.unpack(file.read(_HEADER.size))
        tokens.open("rb").close()
        if (magic, version) != _SIGNATURE:
            raise ValueError
        dtype = np.dtype(_DTYPES[dtype_code])
        lengths = np.memmap(index, np.int32, "r", _HEADER.size, sequences)
        offsets = np.memmap(index, np.int64, "r", _HEADER.size + 4 * sequences, sequences)
        documents = np.memmap(index, np.int64, "r", _HEADER.size + 12 * sequences, entries)
        ends = np.cumsum(lengths, dtype=np.int64) * dtype.itemsize
        if not sequences or documents[-1] != sequences or not np.array_equal(offsets[1:], ends[:-1]):
            raise ValueError
    except OSError as error:
        raise IsotronError(f"Cannot read {error.filename}: {error.strerror}.") from error
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise IsotronError(
            f"{index} is empty, damaged or not a Megatron index. Write it with isotron preprocess."
        ) from error
    if (size := tokens.stat().st_size) != ends[-1] or not size:
        raise IsotronError(
            f"{tokens} has {size:,} bytes, but its index describes {ends[-1]:,}. Copy or write the pair again."
        )
    return dtype, lengths, documents


class CorpusWriter:
    def __init__(self, file: BinaryIO, vocab_size: int) -> None:
        self._file = file
        self._dtype_code = 8 if vocab_size < 65500 else 4  # The same choice as megatron-core's.
        self._lengths = array("i")
        self._first_sequences = array("q", [0])
        self.num_documents = self.num_tokens = 0
        self.earlier_prefix: str | None = None
        """The new prefix of an earlier corpus that was renamed to make room for this one."""

    def add(self, document: Document) -> None:
        self.extend(document)
        self.end_document()

    def extend(self, sequences: Document) -> None:
        """Add sequences to the current document."""
        self._write([token for sequence in sequences for token in sequence])
        self._lengths.extend(map(len, sequences))

    def end_document(self, ending: Sequence[int] = ()) -> None:
        """End the current document, with `ending` added to its last sequence."""
        if ending:
            self._write(ending)
            self._lengths[-1] += len(ending)
        self._first_sequences.append(len(self._lengths))
        self.num_documents += 1

    def _write(self, tokens: Sequence[int]) -> None:
        self._file.write(np.array(tokens, _DTYPES[self._dtype_code]).tobytes())
        self.num_tokens += len(tokens)

    def write_index(self, path: Path) -> None:
        lengths = np.array(self._lengths, np.int32)
        offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * np.dtype(_DTYPES[self._dtype_code]).itemsize
        with path.open("wb") as file:
            file.write(_HEADER.pack(*_SIGNATURE, self._dtype_code, len(lengths), len(self._first_sequences)))
            file.writelines(part.data for part in (lengths, offsets, np.array(self._first_sequences, np.int64)))


@contextmanager
def write_corpus(prefix: str, vocab_size: int) -> Iterator[CorpusWriter]:
    """Write a `.bin/.idx` pair. On success, a different pair at `prefix` is renamed and never deleted."""
    with written_aside(Path(f"{prefix}.idx")) as index, written_aside(Path(f"{prefix}.bin")) as tokens:
        with tokens.open("wb") as file:
            yield (writer := CorpusWriter(file, vocab_size))
        writer.write_index(index)
        pairs = [(index, Path(f"{prefix}.idx")), (tokens, Path(f"{prefix}.bin"))]
        if any(old.exists() and not filecmp.cmp(new, old, shallow=False) for new, old in pairs):
            writer.earlier_prefix = _set_aside(prefix)


def _set_aside(prefix: str) -> str:
    """Rename a corpus to an unused prefix. The index moves first, so that it never describes the new tokens."""
    suffixes = [each for each in (".idx", ".bin", ".tokens.json") if Path(prefix + each).exists()]
    names = (f"{prefix}_old{number}" for number in count(1))
    free = next(name for name in names if not any(Path(name + each).exists() for each in suffixes))
    for ending in suffixes:
        Path(prefix + ending).rename(free + ending)
    return free


def record_tokenizer(corpus: IndexedCorpus, tokenizer: Tokenizer) -> None:
    """Save a sample of the corpus's tokens. A tokenizer that only adds or renames other tokens will still match."""
    used = np.unique(corpus.excerpts())
    ids = used[np.linspace(0, len(used) - 1, min(len(used), _RECORDED_TOKENS)).astype(int)].tolist()
    record = {
        "tokenizer": tokenizer.backend.name_or_path,
        "corpus": corpus.excerpts_digest(),
        "tokens": dict(zip(ids, tokenizer.backend.convert_ids_to_tokens(ids), strict=True)),
    }
    with written_aside(corpus.record_path) as draft:
        draft.write_text(json.dumps(record))


def require_same_tokenizer(corpus: IndexedCorpus, tokenizer: Tokenizer) -> None:
    """Reject a tokenizer that maps the corpus's ids to other tokens. Skip a corpus that has no tokenizer record."""
    path = corpus.record_path
    if not path.exists():
        return
    try:
        record = read_json_value(path)
        name, digest = record["tokenizer"], record["corpus"]
        tokens = {int(token_id): token for token_id, token in record["tokens"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise IsotronError(f"{path} cannot be read. Copy it again, or delete it to skip the check.") from error
    if digest != corpus.excerpts_digest():  # Another program has written a new pair under this prefix.
        return
    for token_id, token in tokens.items():
        actual = tokenizer.backend.convert_ids_to_tokens(token_id) if 0 <= token_id < tokenizer.vocab_size else None
        if actual != token:
            origin = f"the tokenizer {printable(name)}" if name else "another tokenizer"
            raise IsotronError(
                f"{corpus.name} was written with {origin}. Its id {token_id} stands for {token!r}, which this run's "
                f"tokenizer {'does not have' if actual is None else f'reads as {actual!r}'}. "
                "Name the corpus's tokenizer in model.tokenizer.type, or run isotron preprocess with the model's. "
                f"If you renamed tokens on purpose, delete {path}."
            )
