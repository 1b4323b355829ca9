"""Turns retrieval records into samples of a query and its documents, and indexes each query's right documents."""

import hashlib
import pickle
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

from isotron.configs.bert_tasks import TextData
from isotron.configs.data import Split
from isotron.data.cache_folder import cached_arrays
from isotron.data.context import DataContext
from isotron.data.holdout import Subject
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.dataset import RecordDataset
from isotron.data.records.encoding import Tokenized
from isotron.data.records.limits import MAX_ITEMS, too_many
from isotron.data.records.notes import Note
from isotron.data.records.record import Record
from isotron.data.records.retrieval import FIELD_NAMES, NEEDS, SearchReader, require_few_copies
from isotron.data.records.texts import TextFormatter, is_supervised, text_piece
from isotron.data.samples import NO_LABEL, Sample, segmented_sample
from isotron.data.text.piece import Piece
from isotron.errors import IsotronError

EMBEDDING = "embedding"
_TEXTS = "(the sample's texts)"
"""The field through which `expanded` passes one sample's texts to `sequences`."""
_VERDICT = "verdict"
"""A temporary field on the rows that `_with_wrong_documents_moved` handles. It never reaches the cache."""

_NO_LABEL = Note("with a document that has no label, and is not trained on")
_NO_RIGHT_DOCUMENT = Note("with a query that has no right document in the file")
_TOOK_NEGATIVES = Note("with negatives from rows that are labelled as wrong for the same query", is_warning=False)
_HAS_PROMPT = Note("with a text that begins with the prompt already, and does not get it again", is_warning=False)


class _Texts(NamedTuple):
    query: str
    documents: list[str]
    verdict: Literal["right", "wrong", "unlabelled"] | None
    """The label of the first document. It is None if the record has no labels, which makes the document right."""


class RetrievalFormatter(TextFormatter):
    """Tokenizes each text as a separate sequence, and marks the pooled tokens as supervised."""

    field_names = FIELD_NAMES
    needs = NEEDS

    def __init__(self, data: TextData, split: Split, context: DataContext, min_positive_score: float | None) -> None:
        super().__init__(data, split, context, min_positive_score)
        if isinstance(self.label_key, list):
            raise IsotronError(f"model.data.{split}_ds.label_key is a list, but bert_embed reads one column of labels.")
        self._reader = SearchReader(data.text_key, data.text_pair_key, self.label_key, min_positive_score)
        self._unpooled = [self.unpooled_tokens(each) for each in (self.head.query_prompt, self.head.document_prompt)]

    def unpooled_tokens(self, prompt: str) -> int:
        """Count the leading tokens of a prompted text that pooling skips, as sentence-transformers does."""
        length = len(self.tokenizer.text_to_ids(prompt))
        if length >= self.max_length - self.frames[1].num_tokens:
            raise IsotronError(
                f"The prompt {prompt[:60]!r} has {length} tokens, which leaves no room for a text at a max_seq_length "
                f"of {self.max_length}."
            )
        return self.frames[1].start + length if prompt and not self.head.include_prompt else 0

    def tokenized_with_prompt(self, text: Any, prompt: str) -> list[Piece]:
        """Tokenize a bare text, with a prompt before it."""
        piece = self._prompted(text_piece(text, "it"), prompt)
        return list(self._pieces.tokenize(self._pieces.shortened([piece])))

    def subject(self, record: Record) -> Subject:
        return Subject([self._reader.read(record).query])

    def expanded(self, record: Record) -> list[Record]:
        """Give each right document a sample of its own, with all of the record's negatives."""
        search = self._reader.read(record)
        query = search.query
        verdict: Literal["right"] | None = "right" if search.has_labels else None
        right = dict.fromkeys(search.right)
        require_few_copies(len(right), len(search.wrong) + len(record.fields))
        samples = [_Texts(query, [each, *search.wrong], verdict) for each in right]
        if not samples and (search.wrong or not search.unlabelled):
            samples.append(_Texts(query, search.wrong, "wrong"))
        if search.unlabelled:
            samples.append(_Texts(query, search.unlabelled, "unlabelled"))
        record.used.add(_TEXTS)
        return [
            replace(record, fields={**record.fields, _TEXTS: texts}, notes=set(record.notes), used=set(record.used))
            for texts in samples
        ]

    def sequences(self, record: Record) -> list[list[Piece]]:
        query, documents, verdict = record.fields[_TEXTS]
        if verdict == "unlabelled":
            record.notes.add(_NO_LABEL)
        prompts = [self.head.query_prompt, *[self.head.document_prompt] * len(documents)]
        sequences = []
        for text, prompt in zip([query, *documents], prompts, strict=True):
            # A prompt that ends in a letter could be the text's own first word.
            if prompt and text.startswith(prompt) and not prompt.rstrip()[-1:].isalnum():
                record.notes.add(_HAS_PROMPT)
                text = text.removeprefix(prompt)
            piece = Piece(text, supervised=verdict != "unlabelled", trimmable=True)
            sequences.append([self._prompted(piece, prompt)])
        return sequences

    def kept_fields(self, record: Record) -> dict[str, Any]:
        verdict = record.fields[_TEXTS].verdict
        return super().kept_fields(record) | ({_VERDICT: verdict} if verdict else {})

    def encode(self, records: Iterable[Record], bad: BadRecords) -> Iterator[Tokenized]:
        rows = super().encode(records, bad)
        for row in rows:
            if _VERDICT in row.fields:
                yield from self._with_wrong_documents_moved(row, rows)
            else:
                yield row

    def sample(self, row: Tokenized) -> Sample:
        return segmented_sample(row.origin, row.ids, {EMBEDDING: np.where(np.concatenate(row.supervised), 0, NO_LABEL)})

    def texts(self, row: Tokenized) -> dict[str, Any]:
        query, *documents = (self.tokenizer.ids_to_text(ids.tolist()) for ids in row.ids)
        if not row.targets:
            return {"query": query, "documents": documents}
        return {"query": query, "pos_doc": documents[0], "neg_doc": documents[1:]}

    def label_text(self, row: Tokenized) -> str:
        return f"the query, its document, and {len(row.ids) - 2} negative(s)" if row.targets else "not trained on"

    def _prompted(self, piece: Piece, prompt: str) -> Piece:
        """Prepend the prompt before tokenizing. A special token's name in the prompt always becomes that token."""
        return piece._replace(text=prompt + self.special_tokens.guarded(piece.text, set()), is_input=False)

    def _fit(self, origin: str, sequences: list[list[Piece]], fields: Mapping[str, Any]) -> Tokenized:
        cut = [self.truncated(texts) for texts in sequences]
        ids = [np.array(self.frames[1].around(kept), np.int32) for kept, _ in cut]
        is_used = is_supervised(sequences[0])
        starts = [min(self._unpooled[number > 0], len(each) - 1) for number, each in enumerate(ids)]
        masks = [(np.arange(len(each)) >= start) & is_used for each, start in zip(ids, starts, strict=True)]
        return Tokenized(origin, ids, masks, max(excess for _, excess in cut), fields)

    def _with_wrong_documents_moved(self, first: Tokenized, others: Iterator[Tokenized]) -> Iterator[Tokenized]:
        """Distribute the documents of rows labelled as wrong over the right rows of the same query, as negatives.

        A query's rows may be anywhere in the file, so all rows wait on disk until it has been read.
        """
        right_rows: Counter[int] = Counter()
        wrong_rows: defaultdict[int, list[int]] = defaultdict(list)
        with tempfile.TemporaryFile() as file:

            def read(offset: int) -> Tokenized:
                file.seek(offset)
                return pickle.load(file)

            offsets = []
            for row in chain([first], others):
                offsets.append(file.tell())
                if row.targets and row.fields.get(_VERDICT) == "wrong":
                    wrong_rows[text_key(row.ids[0])].append(file.tell())
                elif row.targets:
                    right_rows[text_key(row.ids[0])] += 1
                pickle.dump(row, file)

            assigned: Counter[int] = Counter()
            for row in map(read, offsets):
                query = text_key(row.ids[0])
                is_wrong = row.fields.get(_VERDICT) == "wrong"
                row = replace(row, fields={key: value for key, value in row.fields.items() if key != _VERDICT})
                if not row.targets:
                    yield row
                elif not is_wrong:
                    share = wrong_rows.get(query, [])[assigned[query] :: right_rows[query]]
                    assigned[query] += 1
                    if len(share) > MAX_ITEMS:
                        problem = too_many("rows with a wrong document for each with a right one", MAX_ITEMS)
                        raise IsotronError(f"{row.origin}: its query {problem}")
                    yield self._with_negatives(row, list(map(read, share))) if share else row
                elif not right_rows[query]:
                    masks = [np.zeros_like(mask) for mask in row.supervised]
                    yield self._counted(replace(row, supervised=masks, notes=[*row.notes, _NO_RIGHT_DOCUMENT]))

    def _with_negatives(self, row: Tokenized, wrong: Sequence[Tokenized]) -> Tokenized:
        joined = replace(
            row,
            ids=[*row.ids, *(ids for each in wrong for ids in each.ids[1:])],
            supervised=[*row.supervised, *(mask for each in wrong for mask in each.supervised[1:])],
            excess=max(each.excess for each in (row, *wrong)),
            notes=sorted({_TOOK_NEGATIVES, *(note for each in (row, *wrong) for note in each.notes)}),
        )
        return self._counted(joined)


def text_key(tokens: np.ndarray) -> int:
    """Hash a text's tokens to a 64-bit integer. Texts that the model cannot tell apart have the same key."""
    digest = hashlib.blake2b(tokens.astype(np.int64).tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class RightDocuments:
    """An index of the queries that have several right documents, so that none of them counts as a negative."""

    def __init__(self, pairs: np.ndarray) -> None:
        """Wrap a `[2, pairs]` array of query keys, which are sorted, and document keys."""
        self._queries, self._documents = pairs

    @classmethod
    def cached(cls, datasets: Sequence[RecordDataset], cache_folder: str | None) -> "RightDocuments":
        """Index the datasets together, or load the index that another rank or run built from the same samples."""
        key = ["right documents", [each.fingerprint() for each in datasets]]
        (pairs,) = cached_arrays(cache_folder, key, lambda: [_pairs_of_repeated_queries(datasets)])
        return cls(pairs)

    def of(self, query: int, own: int) -> np.ndarray:
        """Return the keys of all right documents of a query, given the one in its own row."""
        start, stop = (self._queries.searchsorted(query, side) for side in ("left", "right"))
        return self._documents[start:stop] if start < stop else np.array([own])


def _pairs_of_repeated_queries(datasets: Sequence[RecordDataset]) -> np.ndarray:
    keys = (
        text_key(tokens)
        for dataset in datasets
        for index in np.flatnonzero(dataset.table.column("targets")[dataset.rows]).tolist()
        for tokens in dataset.sequences(index, None)[:2]
    )
    pairs = np.unique(np.fromiter(keys, np.int64).reshape(-1, 2), axis=0)
    _, counts = np.unique(pairs[:, 0], return_counts=True)
    return np.ascontiguousarray(pairs[np.repeat(counts > 1, counts)].T)
