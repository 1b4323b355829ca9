"""Reads records from the user's files, in any supported format. Every error names the file and the line."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from isotron.data.records.bad_records import BadRecords
from isotron.data.records.notes import Note
from isotron.data.records.readers import conll
from isotron.data.records.readers.headers import COLUMN_NAMES, find_header
from isotron.data.records.readers.json_records import read_json_records
from isotron.data.records.readers.parquet import read_parquet
from isotron.data.records.readers.tables import read_delimited
from isotron.data.records.readers.text import first_bytes, first_lines, open_text, suffix_of
from isotron.data.records.readers.word_rows import SENTENCE_COLUMNS, as_sentences
from isotron.data.records.reading import Need, ReadOptions
from isotron.data.records.record import Record, plain_name
from isotron.errors import printable

TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'(\[\s*)?(\{\s*"(?:[^"\\\n]|\\.)*+"\s*:|\[\s*")')
"""Matches the start of a record, and not a word or a cell that only begins with a bracket."""
_DELIMITER = re.compile(r"[,;|]")
_NOT_A_TABLE = Note(f"from a file that names its own fields, so {COLUMN_NAMES} does not apply")


def read_records(path: Path, bad: BadRecords, options: ReadOptions = ReadOptions()) -> Iterator[Record]:  # noqa: B008
    name = printable(path)
    if first_bytes(path).startswith(b"PAR1"):
        yield from with_own_names(read_parquet(path), options)
        return
    words, tags = options.need("words"), options.need("tags")
    with open_text(path, options.encoding) as file:
        if _is_json(file, suffix_of(path), may_have_any_name=bool(words or options.column_names)):
            yield from with_own_names(read_json_records(file, name, bad, has_annotated_texts=bool(tags)), options)
        elif words and tags:
            yield from _read_tagged(file, path, bad, options, words, tags)
        else:
            yield from read_delimited(file, name, bad, options)


def _is_json(file: TextIO, suffix: str, may_have_any_name: bool) -> bool:
    start = file.read(4096).lstrip()
    file.seek(0)
    if suffix in TABLE_SUFFIXES:
        return False
    if may_have_any_name:
        return suffix in _JSON_SUFFIXES or bool(_JSON_START.match(start))
    return suffix != ".txt" or start.startswith(("{", "["))


def with_own_names(records: Iterable[Record], options: ReadOptions) -> Iterator[Record]:
    """Pass on records that name their own fields, and note that `column_names` has no effect on them."""
    for record in records:
        if options.column_names:
            record.notes.add(_NOT_A_TABLE)
        yield record


def _read_tagged(
    file: TextIO, path: Path, bad: BadRecords, options: ReadOptions, words: Need, tags: Need
) -> Iterator[Record]:
    """Read a tagger's file, which has CoNLL's columns, or is a table of sentences or of words."""
    name = printable(path)
    top = first_lines(file, name)
    words, tags = (options.with_mapped_column(need) for need in (words, tags))
    word_names = [*words.names, *conll.WORD_COLUMNS]
    tag_names = [*tags.names, *conll.TAG_COLUMNS]
    is_csv = suffix_of(path) == ".csv" and any(map(_DELIMITER.search, top[:1]))
    is_table = is_csv or _has_any(options.column_names or (), SENTENCE_COLUMNS)
    if not options.column_names and (header := find_header(top, [*word_names, *tag_names])):
        names = [name for name in header.names if not name.isdigit()]  # A key may give a column's number.
        is_table |= _has_any(names, word_names) and _has_any(names, tag_names)
    if not is_table and (layout := conll.Layout.of(top)):
        columns = conll.Columns.of(layout, top, name, words, tags, options.column_names)
        return conll.read_conll(file, name, bad, layout, columns, words, tags, options.is_verbatim)
    options = replace(options, field_names=[*options.field_names, *word_names, *tag_names])
    return as_sentences(read_delimited(file, name, bad, options), bad, words, tags, options.is_verbatim)


def _has_any(names: Iterable[str], wanted: Sequence[str]) -> bool:
    return not set(map(plain_name, wanted)).isdisjoint(map(plain_name, names))
