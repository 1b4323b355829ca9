"""Reads a query with its right and wrong documents, for an embedding model or as pairs for a reranker."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from isotron.configs.bert_tasks import TextData
from isotron.configs.data import Columns
from isotron.data.records.labels import USUAL_MARKS, as_score, folded
from isotron.data.records.limits import MAX_COPIES, MAX_LABEL_CHARACTERS
from isotron.data.records.literals import parse_literal
from isotron.data.records.notes import Note
from isotron.data.records.reading import Need
from isotron.data.records.record import (
    BadRecordError,
    Cell,
    ClassNumber,
    Number,
    Record,
    as_list,
    as_text,
    as_texts,
    plain_name,
    require_few,
)
from isotron.data.records.texts import LABEL_KEY, PARTNER_FIELDS, TEXT_KEY, TEXT_PAIR_KEY, joined_text, text_piece

QUERIES = ("query", "anchor", "question")
DOCUMENTS = (
    *("pos_doc", "positive", "pos", "pos_docs", "positives", "positive_passages", "positive_ctxs"),
    *("answer", "passage", "document", "doc", "passages", "documents", "docs", "context", "response"),
)
_NEGATIVES = re.compile(r"(hard_)?neg(ative)?(s|_docs?|_passages|_ctxs|_[0-9]+)?")
_PASSAGE_TEXTS = ("text", "passage_text", "content", "contents")
_PASSAGE_LABELS = ("label", "is_selected", "is_relevant", "relevant", "relevance")
_LABELS = (
    *(*_PASSAGE_LABELS, "labels", "gold_label"),
    *("is_duplicate", "is_match", "is_similar", "is_paraphrase", "is_positive", "is_correct"),
    *("score", "scores", "similarity", "similarity_score", "relevance_score"),
)
_NO_LABEL = {"", *USUAL_MARKS} - {"-1", "-100"}
"""The marks for a missing label, without -1 and -100, which are scores if the user has set a threshold."""
_DEFAULT_THRESHOLD = 0.5
_LOW_SCORE = Note(
    f"with a score below {_DEFAULT_THRESHOLD}, which makes its document a wrong one",
    advice="Set model.min_positive_score to choose the threshold.",
)

FIELD_NAMES = (*QUERIES, *DOCUMENTS, *PARTNER_FIELDS, *PARTNER_FIELDS.values(), "neg_doc", "negative")
NEEDS = (
    Need("query", "text", (*QUERIES, *PARTNER_FIELDS), TEXT_KEY),
    Need("pos_doc", "text", (*DOCUMENTS, *PARTNER_FIELDS.values()), TEXT_PAIR_KEY),
    Need("label", "label", key=LABEL_KEY),
)
DOCUMENT_LISTS = ("documents", "docs", "passages")


@dataclass
class QueryGroup:
    """One record's query and documents."""

    query: str
    right: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    unlabelled: list[str] = field(default_factory=list)
    has_labels: bool = False


@dataclass(frozen=True)
class SearchReader:
    """Reads the fields that the user chose. If a key is None, the usual field names are tried."""

    query_key: Columns | None = None
    document_key: Columns | None = None
    label_key: str | None = None
    min_positive_score: float | None = None

    def read(self, record: Record) -> QueryGroup:
        query_name, document_name = self._field_names(record)
        search = QueryGroup(_query(record, query_name))
        documents = _passages(record, document_name)
        negatives = negative_fields(record)
        search.wrong = [text for name in negatives if _is_given(record, name) for text, _ in _passages(record, name)]
        require_few(len(documents) + len(search.wrong), "documents")

        label_name, labels = self._labels(record, [passage for _, passage in documents], bool(negatives))
        search.has_labels = labels is not None
        by_verdict = {True: search.right, False: search.wrong, None: search.unlabelled}
        for number, (text, _) in enumerate(documents):
            by_verdict[labels is None or self._is_right(labels[number], label_name, record)].append(text)
        return search

    def _field_names(self, record: Record) -> tuple[Columns, Columns]:
        query = self.query_key or record.first_of(*QUERIES, *PARTNER_FIELDS) or QUERIES[0]
        document = self.document_key or PARTNER_FIELDS.get(plain_name(str(query))) or record.first_of(*DOCUMENTS)
        return query, document or ("positive" if query == "anchor" else "pos_doc")

    def _labels(
        self, record: Record, passages: list[Mapping[str, Any]], has_negatives: bool
    ) -> tuple[str, list[Any] | None]:
        """Return the name of the labels' field and a label for each document, or None if they have no labels."""
        for name in [self.label_key] if self.label_key else _PASSAGE_LABELS:
            if any(plain_name(name) in passage for passage in passages):
                return name, [passage.get(plain_name(name)) for passage in passages]
        present = record.unused_among(_LABELS)
        if self.label_key is None and not present:
            return "", None
        name = self.label_key or record.first_of(*present) or present[0]
        value = as_list(record.peek(name), f"the field {name!r}")
        is_chosen = self.label_key is not None or self.min_positive_score is not None
        if has_negatives and not is_chosen and as_score(value) not in (0, 1):
            return "", None  # Beside negatives, this is a teacher's margin or score and not a relevance label.
        record.require(name, "bert_embed")
        labels = value if isinstance(value, list) else [value] * len(passages)
        if len(labels) != len(passages):
            raise BadRecordError(f"it has {len(passages)} document(s), and {len(labels)} value(s) in {name!r}.")
        return name, labels

    def _is_right(self, label: Any, name: str, record: Record) -> bool | None:
        """Tell whether a label marks a right document, or return None if it means "no label"."""
        if folded(str(label)[:MAX_LABEL_CHARACTERS]) in _NO_LABEL or (isinstance(label, ClassNumber) and label < 0):
            return None
        if isinstance(label, ClassNumber) and self.min_positive_score is None and label < len(label.names):
            label = label.names[label]
        score = as_score(label)
        remedy = "If it is not a relevance label, name it in model.data.ignored_fields."
        if score is None:
            raise BadRecordError(
                f"its {name!r} is {str(label)[:40]!r}, but should be 1 for a right document and 0 for a wrong one. "
                + remedy
            )
        if self.min_positive_score is not None:
            return score >= self.min_positive_score
        if score in (-1, -100):
            return None
        if not 0 <= score <= 1:
            raise BadRecordError(
                f"its {name!r} is {score:g}, on a scale that does not go from 0 to 1. "
                f"Set model.min_positive_score to the lowest value that makes a document right. {remedy}"
            )
        if 0 < score < _DEFAULT_THRESHOLD:
            record.notes.add(_LOW_SCORE)
        return score >= _DEFAULT_THRESHOLD


def require_few_copies(num_samples: int, num_shared: int) -> None:
    """Reject a record whose samples would repeat too much, since each copies the shared negatives and fields."""
    if (num_samples - 1) * num_shared > MAX_COPIES:
        raise BadRecordError(
            f"it makes {num_samples:,} samples that each repeat {num_shared:,} negatives and fields, "
            f"but {MAX_COPIES:,} repeats in all are the limit. Give it fewer documents."
        )


def negative_fields(record: Record) -> list[str]:
    """Return the names of the record's fields that hold wrong documents."""
    names = [name for name in (*record.fields, *record.column_map) if _NEGATIVES.fullmatch(plain_name(name))]
    return list({record.column_for(name): name for name in names if record.is_present(name)}.values())


def _is_given(record: Record, name: str) -> bool:
    value = record.peek(name)
    return bool(value.strip()) if isinstance(value, Cell) else value is not None  # A table has no null.


def _items(value: Any, name: str) -> list[Any]:
    """Return a field's texts or passages. The datasets library stores a list of passages as a dict of lists."""
    columns = value
    if isinstance(value, Cell) and value.startswith("{"):
        with suppress(ValueError):
            columns = parse_literal(value, Number)
    if not isinstance(columns, Mapping) or not any(isinstance(columns.get(key), list) for key in _PASSAGE_TEXTS):
        return as_texts(value, f"the field {name!r}")
    require_few(max(len(each) for each in columns.values() if isinstance(each, list)), "documents")
    try:
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    except (TypeError, ValueError) as error:
        raise BadRecordError(f"the field {name!r} should have lists of one length under all its keys.") from error


def _query(record: Record, name: Columns) -> str:
    if isinstance(name, list):
        return joined_text(record, name, "bert_embed").text
    items = _items(record.require(name, "bert_embed"), name)
    if len(items) != 1:
        raise BadRecordError(f"it should have one {name!r}, and has {len(items)}. Give each query a row of its own.")
    return _text(items[0], name)


def _passages(record: Record, name: Columns) -> list[tuple[str, Mapping[str, Any]]]:
    """Return each document's text with its other keys. A title is prepended to the text."""
    if isinstance(name, list):
        return [(joined_text(record, name, "bert_embed").text, {})]
    passages: list[tuple[str, Mapping[str, Any]]] = []
    for item in _items(record.require(name, "bert_embed"), name):
        if not isinstance(item, Mapping):
            passages.append((_text(item, name), {}))
            continue
        keys = {plain_name(key): value for key, value in item.items()}
        body = next((keys[key] for key in _PASSAGE_TEXTS if keys.get(key) is not None), None)
        if body is None:
            raise BadRecordError(f"a passage in {name!r} has none of the keys {', '.join(_PASSAGE_TEXTS)}.")
        parts = [as_text(part, f"a passage in {name!r}") for part in (keys.get("title"), body) if part is not None]
        passages.append((_text(" ".join(filter(None, parts)), name), keys))
    return passages


def _text(value: Any, name: str) -> str:
    return text_piece(value, f"the field {name!r}").text


class JudgedPair(Record):
    """A record that has its query in `text` and one document in `text_pair`, whatever the file calls them."""


def judged_pairs(record: Record, data: TextData, label_key: Columns | None) -> list[JudgedPair]:
    """Return a labelled pair for each of the record's documents, or nothing if it is an ordinary record."""
    if isinstance(data.text_key, list) or isinstance(data.text_pair_key, list) or isinstance(label_key, list):
        return []
    query = data.text_key or record.first_of(*QUERIES)
    if query is None:
        return []
    documents = data.text_pair_key or record.first_of(*DOCUMENT_LISTS)
    labels = label_key or next(filter(record.is_present, ("label", "labels")), None)
    if documents and (scores := labels or record.first_of("scores")) and (pairs := _listed(record, documents, scores)):
        return _records(record, record.require(query, "bert_classify"), pairs, label_key or "score")
    has_verdicts = negative_fields(record) or (documents and not record.is_present("score"))
    if labels or not has_verdicts or (data.text_key and record.is_present("score")):
        return []
    search = SearchReader(query, data.text_pair_key).read(record)
    if not search.has_labels and not negative_fields(record):
        return []
    # Fractions in a score field give a new head a single output.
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
    """Build the pairs' records. Each keeps the unread fields, such as a mark that switches the loss off."""
    rest = record.without([*record.used, "text", "text_pair", label_key]).fields
    require_few_copies(len(pairs), len(rest))
    return [
        JudgedPair(record.origin, {**rest, "text": query, "text_pair": text, label_key: label}, set(record.notes))
        for text, label in pairs
    ]
