"""Joins the rows of a table that has one word in each into sentences."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import Any

from isotron.data.records import notes
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.readers.conll import (
    DOCUMENT_START,
    TAG_COLUMNS,
    WORD_COLUMNS,
    require_sentence_ends,
    sentence_record,
)
from isotron.data.records.reading import Need
from isotron.data.records.record import BadRecordError, Record, as_list

SENTENCE_COLUMNS = ("sentence #", "sentence#", "sentence_id", "sent_id", "sentence_idx", "sentence_no", "sentence")


def as_sentences(rows: Iterable[Record], bad: BadRecords, words: Need, tags: Need, keeps_all: bool) -> Iterator[Record]:
    """Join a table's rows if each has one word and one tag. Any other table's rows pass through.

    With `keeps_all`, a sentence also has its id and a list for each other column, and it needs no tags.
    """
    rows = iter(rows)
    if (first := next(rows, None)) is None:
        return
    word = next(filter(None, map(first.column_for, words.chosen or WORD_COLUMNS)), None)
    tag = next(filter(None, map(first.column_for, tags.chosen or TAG_COLUMNS)), None)
    sentence_id = next(filter(None, map(first.column_for, SENTENCE_COLUMNS)), None)
    is_tagged = tag and first.has(tag) and _is_one_word(first.fields[tag])
    awaits_tags = keeps_all and sentence_id and first.first_of("word", "token") and not (tag and first.has(tag))
    if not (word and _is_one_word(first.fields[word]) and (is_tagged or awaits_tags)):
        yield from chain([first], rows)
        return
    unused = {notes.unused(name[:60]) for name in first.fields if name not in (word, tag, sentence_id)}
    for sentence in _sentences(chain([first], rows), word, sentence_id):
        for row in sentence:
            if tag and not _is_one_word(row.fields[tag]):
                bad.add(row.origin, f"its {tag!r} should be one tag, since the table's first row has one word.")
        texts = [str(row.fields[word]) for row in sentence]
        tagged = [str(row.fields[tag]) if tag else None for row in sentence]
        others = _other_fields(sentence, (word, tag), sentence_id) if keeps_all else {}
        record = sentence_record(sentence[0].origin, texts, tagged, words, tags, others.items())
        record.notes.update(unused, *(row.notes - {notes.QUOTES_KEPT, notes.LIKE_THE_HEADER} for row in sentence))
        yield record


def _other_fields(sentence: list[Record], read: Collection[str | None], sentence_id: str | None) -> dict[str, Any]:
    names = dict.fromkeys(name for row in sentence for name in row.fields if name not in read)
    columns = {name: [row.fields.get(name, "") for row in sentence] for name in names}
    return {name: cells[0] if name == sentence_id else cells for name, cells in columns.items()}


def _is_one_word(cell: str) -> bool:
    try:
        return len(cell.split()) <= 1 and not isinstance(as_list(cell, ""), list)
    except BadRecordError:
        return False


def _sentences(rows: Iterable[Record], word: str, sentence_id: str | None) -> Iterator[list[Record]]:
    """Start a sentence at each new id, which only its first row needs. Without ids, start one after a blank line."""
    sentence: list[Record] = []
    current_id = ""
    last_line = 0
    for row in (each for each in rows if any(each.fields.values())):
        line = int(row.origin.rpartition(":")[2])
        own_id = row.fields[sentence_id].strip() if sentence_id else ""
        is_new = own_id not in ("", current_id) if sentence_id else line > last_line + 1
        if sentence and is_new:
            yield sentence
            sentence = []
        current_id, last_line = own_id or current_id, line
        if row.fields[word] != DOCUMENT_START:
            sentence.append(row)
            require_sentence_ends(sentence[0].origin, len(sentence))
    if sentence:
        yield sentence
