"""Turns a query with several documents into a labelled pair for each document, which is what a reranker reads."""

from collections.abc import Sequence
from typing import Any

from isotron.configs.bert_tasks import TextData
from isotron.data.records.record import BadRecordError, Record, as_list, as_texts
from isotron.data.records.retrieval import SearchReader, negative_fields, require_few_copies

_QUERIES = ("query", "anchor", "question")
_DOCUMENT_LISTS = ("documents", "docs", "passages")


class JudgedPair(Record):
    """A record that has its query in `text` and one document in `text_pair`, whatever the file calls them."""


def judged_pairs(record: Record, data: TextData, label_key: str | None) -> list[JudgedPair]:
    """Return a pair for each of the record's documents, or nothing if it is an ordinary record."""
    query = data.text_key or record.first_of(*_QUERIES)
    if query is None:
        return []
    documents = data.text_pair_key or record.first_of(*_DOCUMENT_LISTS)
    labels = label_key or next(filter(record.is_present, ("label", "labels")), None)
    if documents and (scores := labels or record.first_of("scores")) and (pairs := _listed(record, documents, scores)):
        return _records(record, record.require(query, "bert_classify"), pairs, label_key or "score")
    has_verdicts = negative_fields(record) or (documents and not record.is_present("score"))
    if labels or not has_verdicts or (data.text_key and record.is_present("score")):
        return []
    search = SearchReader(query, data.text_pair_key).read(record)
    if not search.has_labels and not negative_fields(record):
        return []
    # As fractions in a field of scores, these give a new head one output.
    by_score = {"1.0": search.right, "0.0": search.wrong, None: search.unlabelled}
    pairs = [(text, score) for score, texts in by_score.items() for text in texts]
    if not pairs:
        raise BadRecordError("it has a query and no documents.")
    return _records(record, search.query, pairs, "score")


def _listed(record: Record, documents: str, labels: str) -> list[tuple[Any, Any]]:
    """Pair a list of documents with a list that has a label for each, as in sentence-transformers' listwise data."""
    texts = as_texts(record.peek(documents), f"the field {documents!r}")
    values = as_list(record.peek(labels), f"the field {labels!r}")
    if texts == [record.peek(documents)] or not isinstance(values, list):
        return []
    if len(texts) != len(values):
        raise BadRecordError(f"it has {len(texts)} texts in {documents!r}, and {len(values)} values in {labels!r}.")
    record.get(documents)
    record.get(labels)
    return list(zip(texts, values, strict=True))


def _records(record: Record, query: Any, pairs: Sequence[tuple[Any, Any]], label_key: str) -> list[JudgedPair]:
    """Make the records. Each keeps the fields that were not read, such as a mark that switches the loss off."""
    rest = record.without([*record.used, "text", "text_pair", label_key]).fields
    require_few_copies(len(pairs), len(rest))
    return [
        JudgedPair(record.origin, {**rest, "text": query, "text_pair": text, label_key: label}, set(record.notes))
        for text, label in pairs
    ]
