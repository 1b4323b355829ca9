"""Reads the documents of text files and record files. A long one comes in blocks, so it need not fit in memory."""

import io
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path

from isotron.configs.corpus_data import CorpusData
from isotron.data.chunking import in_batches
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.limits import MAX_RECORD_CHARACTERS
from isotron.data.records.readers import TABLE_SUFFIXES
from isotron.data.records.readers.sources import RecordSource
from isotron.data.records.readers.text import NOT_UNICODE, is_undecoded, lines_of, open_text, suffix_of
from isotron.data.records.reading import Need, ReadOptions
from isotron.data.records.record import BadRecordError, Record
from isotron.errors import IsotronError, printable

Blocks = Iterable[str]
"""The text of one document, in consecutive parts that can be tokenized separately."""

RECORD_SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet", *TABLE_SUFFIXES)
TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw")
_TEXT_KEY = "model.data.text_key"
_SPLIT_CHARACTERS = 2**16
_BLOCK_CHARACTERS = 2**18
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")
_BETWEEN_LINES = re.compile(r"(?<=\n)(?=\S)")
_BLANK_LINES = re.compile(r"\A\s*\n")


def has_records(source: RecordSource) -> bool:
    return type(source) is not RecordSource or suffix_of(source.paths[0]) in RECORD_SUFFIXES


def is_one_document(source: RecordSource, config: CorpusData) -> bool:
    return config.document_unit == "file" and not has_records(source)


def encoding_of(source: RecordSource, config: CorpusData) -> str | None:
    """Return the config's encoding, or None for a file that is Unicode text, since a folder may have both kinds."""
    if config.encoding and type(source) is RecordSource:
        with suppress(IsotronError), open_text(source.paths[0]) as file:
            is_ascii = file.encoding == "utf-8"  # Some other encodings, such as ISO-2022-JP, use only ASCII's bytes.
            while block := file.read(_BLOCK_CHARACTERS):
                if is_undecoded(block):
                    return config.encoding
                is_ascii &= block.isascii()
            return config.encoding if is_ascii else None
    return config.encoding


def records_of(source: RecordSource, config: CorpusData, bad: BadRecords) -> Iterator[Record]:
    need = Need("text", "text", key=_TEXT_KEY, chosen=[config.text_key] if config.text_key else [])
    encoding = encoding_of(source, config)
    options = ReadOptions(
        field_names=[config.text_field], needs=[need], encoding=encoding, column_names=config.column_names
    )
    return source.records(bad, options)


def documents_of(source: RecordSource, config: CorpusData) -> Iterable[Blocks]:
    """Read a file's documents: its records, or else its paragraphs, its lines or all of its text."""
    if has_records(source):
        bad = BadRecords()
        return ([text] for text in record_texts(records_of(source, config, bad), bad, config.text_field, _TEXT_KEY))
    path, encoding = source.paths[0], encoding_of(source, config)
    if config.document_unit == "paragraph":
        return ([text] for text in paragraphs(path, encoding))
    if config.document_unit == "line":
        return ([line.removesuffix("\n")] for line in _lines(path, encoding) if line.strip())
    return [_blocks(path, encoding)]


def record_texts(records: Iterable[Record], bad: BadRecords, field_name: str, key: str) -> Iterator[str]:
    """Yield each record's text, and at the end report the records that have none. A null is an empty text."""
    for record in records:
        for note in record.notes:
            logging.getLogger("isotron").warning(f"{record.origin}: a record {note.text}.")
        try:
            yield "" if record.require(field_name, key) is None else record.text(field_name, key)
        except BadRecordError as problem:
            bad.add(record.origin, problem)
    bad.raise_any()


def paragraphs(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the paragraphs between blank lines. A paragraph that is too long becomes several documents."""
    for has_text, run in groupby(_lines(path, encoding), lambda line: bool(line.strip())):
        if not has_text:
            continue
        text = io.StringIO()
        while text.tell() <= MAX_RECORD_CHARACTERS and (line := next(run, None)):
            text.write(line)
        if text.tell() <= MAX_RECORD_CHARACTERS:
            yield text.getvalue().removesuffix("\n")
            continue
        logging.getLogger("isotron").warning(
            f"{path} has more than {MAX_RECORD_CHARACTERS:,} characters without a blank line, which separates "
            f"documents. That text is split between lines into documents of about {_SPLIT_CHARACTERS:,} characters."
        )
        text.seek(0)
        for lines in in_batches(chain(text, run), _SPLIT_CHARACTERS, len, _SPLIT_CHARACTERS):
            yield "".join(lines).removesuffix("\n")


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in lines_of(file, path):
            if is_undecoded(line):
                raise IsotronError(f"{path}:{number}: {NOT_UNICODE}")
            yield line


def _blocks(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield a file's text without the blank lines around it. It is cut between words, where a token starts anyway."""
    text = ""
    lines_done = 0
    with open_text(path, encoding) as file:
        for number, more in enumerate(iter(lambda: file.read(_BLOCK_CHARACTERS), "")):
            if is_undecoded(more):
                line = lines_done + next(i for i, line in enumerate(more.split("\n"), start=1) if is_undecoded(line))
                raise IsotronError(f"{printable(path)}:{line}: {NOT_UNICODE}")
            lines_done += more.count("\n")
            text += more if number else _BLANK_LINES.sub("", more)
            if len(text) >= 2 * _BLOCK_CHARACTERS:
                border = _BETWEEN_WORDS.search(text, _BLOCK_CHARACTERS) or _BETWEEN_LINES.search(
                    text, _BLOCK_CHARACTERS
                )
                cut = border.start() if border else _BLOCK_CHARACTERS
                yield text[:cut]
                text = text[cut:]
    yield text.rstrip()
