"""Tokenizes text files and record files once, into `.bin/.idx` pairs in the cache, and chooses what to hold out."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from isotron.atomic import written_aside
from isotron.configs.corpus_data import BertData, CorpusData
from isotron.data.cache_folder import cache_path, cached_arrays, locked
from isotron.data.corpus.documents import Blocks, documents_of, is_one_document
from isotron.data.corpus.indexed import IndexedCorpus, tokens_digest, write_corpus
from isotron.data.corpus.preprocess import add_documents
from isotron.data.corpus.text_files import TextFiles
from isotron.data.holdout import HELD_OUT, Subject, choose_held_out
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import counted
from isotron.progress import overall_progress_of

_LONGEST_SEARCH = 1000
_NONE_HELD_OUT = -1


@dataclass(frozen=True)
class Side:
    """The part of a corpus that is held out, or else the rest."""

    borders: np.ndarray
    """The character at which each document's held-out part starts, or `_NONE_HELD_OUT`."""
    fraction: float
    is_held_out: bool

    def documents(self, whole: Iterator[Blocks]) -> Iterator[Blocks]:
        for number, blocks in enumerate(whole):
            border = self.borders[number] if number < len(self.borders) else _NONE_HELD_OUT  # The file has changed.
            if border > 0:
                yield self._part(blocks, border)
            elif self.is_held_out == (border == 0):
                yield blocks

    def _part(self, blocks: Blocks, border: int) -> Iterator[str]:
        """Yield the text before or after the border, which moves on to the next line or word if that is near."""
        reach = min(int(border * self.fraction / 4), _LONGEST_SEARCH)
        for block in blocks:
            cut = min(max(border, 0), len(block))
            if 0 < cut < len(block):
                found = (block.find(mark, cut, cut + reach) for mark in "\n ")
                cut = next((place + 1 for place in found if place >= 0), cut)
            border -= len(block)
            yield block[cut:] if self.is_held_out else block[:cut]


def sides_of(corpora: Sequence[TextFiles], config: CorpusData, fraction: float, is_held_out: bool) -> list[Side]:
    """Divide each corpus by its content. A document that several of them have is on one side in all."""
    key = ["held-out text", [each.digest for each in corpora], config.text_settings, fraction]
    borders = cached_arrays(config.index_mapping_dir, key, lambda: _choose_borders(corpora, config, fraction))
    return [Side(each, fraction, is_held_out) for each in borders]


def _choose_borders(corpora: Sequence[TextFiles], config: CorpusData, fraction: float) -> list[np.ndarray]:
    """Hold out the end of each long file, and a share of the other documents."""
    surveys = [_Survey(each, config, fraction) for each in corpora]
    masks = choose_held_out([each.subjects() for each in surveys], fraction)
    borders = []
    for survey, mask in zip(surveys, masks, strict=True):
        borders.append(np.full(len(survey.lengths), _NONE_HELD_OUT))
        borders[-1][np.flatnonzero(survey.is_short)[mask]] = 0
        borders[-1][survey.is_long] = np.maximum(survey.lengths[survey.is_long] * (1 - fraction), 1)
    return borders


class _Survey:
    """The length of each document of a corpus, and a hash of its first block."""

    def __init__(self, files: TextFiles, config: CorpusData, fraction: float) -> None:
        rows = np.fromiter(
            (self._measure(blocks, is_file) for blocks, is_file in _documents(files, config, "Reading")),
            [("length", np.int64), ("hash", np.uint64), ("is_file", bool)],
        )
        files.require_unchanged()
        self.lengths, self._hashes = rows["length"], rows["hash"]
        self.is_long = rows["is_file"] & (self.lengths > min(2 * fraction, 0.5) * self.lengths.sum())
        """A mask of the text files that are too much to hold out whole."""
        self.is_short = (self.lengths > 0) & ~self.is_long
        if self.is_long.any() and fraction * self.is_short.sum() < 0.5:  # Even one of them would exceed their share.
            self.is_short[:] = False

    def subjects(self) -> Iterator[Subject]:
        return (Subject([str(each)]) for each in self._hashes[self.is_short])

    @staticmethod
    def _measure(blocks: Blocks, is_file: bool) -> tuple[int, int, bool]:
        rest = iter(blocks)
        first = next(rest)
        digest = hashlib.blake2b(" ".join(first.casefold().split()).encode(), digest_size=8).digest()
        return len(first) + sum(map(len, rest)), int.from_bytes(digest), is_file


def text_corpus(files: TextFiles, side: Side | None, config: CorpusData, tokenizer: Tokenizer) -> IndexedCorpus | None:
    """Open the cached tokens of a corpus or of one side of it, or write them. Return None if it has no text."""
    name = files.name + (HELD_OUT if side and side.is_held_out else "")
    part = side and [hashlib.sha256(side.borders.tobytes()).hexdigest(), side.fraction, side.is_held_out]
    is_bert = isinstance(config, BertData)
    key = ["text corpus", files.digest, config.text_settings, part, is_bert, tokenizer.fingerprint()]
    prefix = cache_path(config.index_mapping_dir, key)
    pair = [prefix.with_suffix(suffix) for suffix in (".bin", ".idx")]
    receipt = prefix.with_suffix(".json")
    with locked(prefix):
        if not _is_intact(receipt, pair):
            for path in (receipt, *pair):
                path.unlink(missing_ok=True)
            ending = [] if is_bert or tokenizer.eos_id is None else [tokenizer.eos_id]
            documents = (blocks for blocks, _ in _documents(files, config, "Tokenizing"))
            with write_corpus(str(prefix), tokenizer.vocab_size) as writer:
                empty = add_documents(
                    writer, side.documents(documents) if side else documents, tokenizer, ending, is_bert
                )
                files.require_unchanged()
            with written_aside(receipt) as draft:
                draft.write_text(json.dumps(list(map(tokens_digest, pair))))
            logging.getLogger("isotron").info(
                f"{name}: tokenized {counted(writer.num_documents, 'document')} into "
                f"{counted(writer.num_tokens, 'token')}" + (f", and left out {empty:,} without text." if empty else ".")
            )
    return IndexedCorpus(str(prefix), "model.data.index_mapping_dir", name) if pair[0].stat().st_size else None


def _is_intact(receipt: Path, pair: Sequence[Path]) -> bool:
    with suppress(OSError, ValueError):
        return bool(json.loads(receipt.read_text()) == list(map(tokens_digest, pair)))
    return False


def _documents(files: TextFiles, config: CorpusData, activity: str) -> Iterator[tuple[Blocks, bool]]:
    """Yield each document, with whether it is a whole file. A single file shows its own progress as it is read."""
    sizes = [sum(path.stat().st_size for path in source.paths) for source in files.sources]
    done = 0
    with overall_progress_of(f"{activity} {files.name}", sum(sizes)) if len(sizes) > 1 else nullcontext() as report:
        for source, size in zip(files.sources, sizes, strict=True):
            is_file = is_one_document(source, config)
            yield from ((blocks, is_file) for blocks in documents_of(source, config))
            done += size
            if report:
                report(done)
