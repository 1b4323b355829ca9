"""Joins the rows of a table that has one word in each into sentences."""

from collections.abc import Iterable, Iterator
from itertools import chain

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


def as_sentences(rows: Iterable[Record], bad: BadRecords, words: Need, tags: Need) -> Iterator[Record]:
    """Join a table's rows if each has one word and one tag. Any other table's rows pass through."""
    rows = iter(rows)
    if (first := next(rows, None)) is None:
        return
    word = next(filter(None, map(first.column_for, words.chosen or WORD_COLUMNS)), None)
    tag = next(filter(None, map(first.column_for, tags.chosen or TAG_COLUMNS)), None)
    if not (word and tag and first.has(tag) and _is_one_word(first.fields[word]) and _is_one_word(first.fields[tag])):
        yield from chain([first], rows)
        return
    sentence_id = next(filter(None, map(first.column_for, SENTENCE_COLUMNS)), None)
    unused = {notes.unused(name[:60]) for name in first.fields if name not in (word, tag, sentence_id)}
    for sentence in _sentences(chain([first], rows), word, sentence_id):
        for row in sentence:
            if not _is_one_word(row.fields[tag]):
                bad.add(row.origin, f"its {tag!r} should be one tag, since the table's first row has one word.")
        texts, tagged = ([str(row.fields[name]) for row in sentence] for name in (word, tag))
        record = sentence_record(sentence[0].origin, texts, list(tagged), words, tags)
        record.notes.update(unused, *(row.notes - {notes.QUOTES_KEPT, notes.LIKE_THE_HEADER} for row in sentence))
        yield record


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
