"""Finds a text and its annotated spans in the exports of spaCy, Prodigy, doccano and Label Studio."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from isotron.data.records.labels import Label, as_label
from isotron.data.records.limits import MAX_WORDS
from isotron.data.records.literals import parse_literal
from isotron.data.records.notes import Note
from isotron.data.records.record import (
    BadRecordError,
    Cell,
    Number,
    Record,
    as_list,
    as_numbers,
    as_text,
    given_keys,
    require_few,
)
from isotron.data.records.spans import Span, iob2, split_words, word_ranges

WORD_FIELDS = ("tokens", "words")
TAG_FIELDS = ("tags", "ner_tags", "labels", "ner")
TEXT_FIELDS = ("text", "sentence", "content", "data")
SPAN_FIELDS = ("spans", "entities", "ents", "annotations", "labels", "label", "ner")
ONLY_SPANS = SPAN_FIELDS[:4]
"""The fields whose names do not also suit a tag for each word."""

_OFFSETS = (("start", "end"), ("start_offset", "end_offset"), ("start_char", "end_char"), ("begin", "end"))
_LABEL_KEYS = ("label", "labels", "type", "entity_type", "entity_group", "tag", "category", "entity")
"""The keys of a span's label. `entity` comes last, because some tools keep the span's text there."""
_TOOLS_FIELDS = ("tokens", "meta", "answer", "predictions", "drafts")
"""The fields that annotation tools write beside the spans, and that hold nothing to train on."""
_RECORDS_SEARCHED = 1000
_NO_SPANS: list[Any] = []
"""Stands for a record's missing or empty spans, in a file whose other records have some."""
_NOTHING_MARKED = Note("with no spans, so that every word is O", is_warning=False)
_NOT_ACCEPTED = Note("with no accepted annotation", advice="It is neither trained on nor scored.")
_ANNOTATED_AGAIN = Note("with several annotations", advice="The ground truth is used, or else the last one.")


def span_field(record: Record, text_key: str | None, label_key: str | None) -> str | None:
    """Return the field with the record's spans, or None if it has a tag for each word, or neither."""
    names = list(filter(record.is_present, [label_key] if label_key else SPAN_FIELDS))
    if not names:
        return None
    has_words = any(_is_list(record, name) for name in ([text_key] if text_key else WORD_FIELDS))
    has_tags = (record.is_present(name) and not _is_nested(record, name) for name in TAG_FIELDS)
    if has_words and not label_key and any(has_tags):
        return None

    def has_no_spans(name: str) -> bool:
        # Beside a list of words, an empty field may also be a gap in place of the tags.
        is_for_spans = not has_words or record.peek(name) is _NO_SPANS or (name in ONLY_SPANS and not label_key)
        return is_for_spans and not _items(record, name)

    return next(chain((name for name in names if _is_nested(record, name)), filter(has_no_spans, names)), None)


def _value(record: Record, name: str) -> Any:
    value = record.peek(name)
    if isinstance(value, Cell) and value.startswith("{"):
        with suppress(ValueError):
            return parse_literal(value, Number)
    return as_list(value, f"the field {name!r}")


def _is_list(record: Record, name: str) -> bool:
    return isinstance(_value(record, name), list)


def _items(record: Record, name: str) -> list[Any]:
    value = _value(record, name)
    if isinstance(value, Mapping):
        if inner := next(filter(value.__contains__, ONLY_SPANS), None):  # spaCy's {"entities": [...]}.
            value = value[inner]
        elif all(isinstance(each, list) for each in value.values()):  # The datasets library's dict of lists.
            value = [dict(zip(value, row, strict=False)) for row in zip(*value.values(), strict=False)]
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


def _is_nested(record: Record, name: str) -> bool:
    return any(isinstance(item, list | tuple | Mapping) for item in _items(record, name)[:1])


def with_span_field(records: Iterable[Record], text_key: str | None, label_key: str | None) -> Iterator[Record]:
    """If the first record with labels has spans, give empty spans to those without. Tools leave the field out."""
    label_fields = [label_key] if label_key else (*SPAN_FIELDS, *TAG_FIELDS)

    def has_labels(record: Record) -> bool:
        return any(map(record.has, filter(record.column_for, label_fields)))

    records = iter(records)
    first: list[Record] = []
    name = None
    for record in islice(records, _RECORDS_SEARCHED):
        first.append(record)
        with suppress(BadRecordError):
            name = span_field(record, text_key, label_key) or (None if has_labels(record) else name)
        if has_labels(record):
            break
    for record in chain(first, records):
        if name and not has_labels(record):
            yield replace(record, fields={**record.fields, record.column_for(name) or name: _NO_SPANS})
        else:
            yield record


def tagged_words(record: Record, name: str, text_key: str | None) -> tuple[list[Any], Label]:
    """Return the record's words, and their tags from the spans in the field `name`. Unaccepted work has no tags."""
    record.get(name)
    items = _accepted(record, _items(record, name))
    require_few(len(items or ()), "spans", MAX_WORDS)
    tokens = next((each for each in ([text_key] if text_key else WORD_FIELDS) if _is_list(record, each)), None)
    text_name = record.first_of(*TEXT_FIELDS) if tokens or not text_key else text_key
    if tokens and not text_name:
        record.get(tokens)
        words = [each.get("text") if isinstance(each, Mapping) else each for each in _items(record, tokens)]
        ranges = [_token_span(item, len(words)) for item in items or ()]
    else:
        text = _text(record, text_name or TEXT_FIELDS[0])
        split = split_words(text)
        words = [word.text for word in split]
        ranges = word_ranges(text, split, list(map(_span, items or ())), record, _items(record, tokens or ""))
    if items == []:
        record.notes.add(_NOTHING_MARKED)
    for each in _TOOLS_FIELDS:
        record.get(each)
    return words, None if items is None else iob2(len(words), ranges, record)


def _text(record: Record, name: str) -> str:
    nested = record.peek("data")  # Label Studio keeps a task's own fields there.
    if isinstance(nested, Mapping) and (name == "data" or not record.is_present(name)):
        record.get("data")
        inner = Record(record.origin, nested)
        usual = inner.first_of(*TEXT_FIELDS) or (next(iter(nested)) if len(nested) == 1 else TEXT_FIELDS[0])
        return inner.text(usual if name == "data" else name, "bert_tag")
    return record.text(name, "bert_tag")


def _accepted(record: Record, items: list[Any]) -> list[Any] | None:
    """Return the spans that the annotator stands by, or None if the text was skipped, rejected or never annotated."""
    is_task = isinstance(record.peek("data"), Mapping) and all(isinstance(each, Mapping) for each in items)
    if is_task and all("result" in each for each in items):
        done = [each for each in items if not each.get("was_cancelled")]
        record.notes.update([_NOT_ACCEPTED] if not done else [_ANNOTATED_AGAIN] * (len(done) > 1))
        if not done:
            return None
        results = max(reversed(done), key=lambda each: bool(each.get("ground_truth")))["result"]
        if not isinstance(results, list) or not all(isinstance(each, Mapping) for each in results):
            raise BadRecordError("the result of its annotation should be a list of objects.")
        return [each.get("value") for each in results if each.get("type", "labels") == "labels"]
    if record.peek("answer") in ("reject", "ignore"):
        record.notes.add(_NOT_ACCEPTED)
        return None
    return [each for each in items if not (isinstance(each, Mapping) and each.get("answer") == "reject")]


def _span(item: Any, offsets: Sequence[tuple[str, str]] = _OFFSETS) -> Span:
    values: Sequence[Any] = item if isinstance(item, list | tuple) and len(item) == 3 else ()
    if isinstance(item, Mapping):
        keys = given_keys(item)
        ends = next(([keys[start], keys[end]] for start, end in offsets if start in keys and end in keys), [])
        labels = [keys[key] for key in _LABEL_KEYS if key in keys]
        values = [*ends, labels[0], keys.get("text")] if ends and labels else ()
    if not values:
        raise BadRecordError(f"the span {str(item)[:80]} should have a start, an end and a label.")
    start, end = (as_numbers(value, "a span's offset") for value in values[:2])
    label = as_label(values[2], "a span's label")
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    if isinstance(start, list) or isinstance(end, list) or start % 1 or end % 1 or not isinstance(label, str):
        raise BadRecordError(f"the span {str(item)[:80]} should have two whole numbers and one label.")
    covered = next((as_text(text, "a span's text") for text in values[3:] if text is not None), None)
    return Span(int(start), int(end), label, covered)


def _token_span(item: Any, num_words: int) -> Span:
    """Read a span of whole tokens. Only Prodigy's keys say whether the last number is inside the span."""
    if not isinstance(item, Mapping) or not {"token_start", "token_end"} <= item.keys():
        raise BadRecordError(
            "it has spans, but no 'text' for their offsets. For spans of tokens, write token_start and token_end, "
            "which are the numbers of the first and the last token, from 0."
        )
    span = _span(item, [("token_start", "token_end")])
    if not 0 <= span.start <= span.end < num_words:
        raise BadRecordError(f"it has {num_words} tokens, and a span from token {span.start} to token {span.end}.")
    return span._replace(end=span.end + 1)
