"""Trains a BERT to embed a query near its document, and far from every other document of the global batch."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from isotron.configs.architecture import BertArchitecture, BertHead
from isotron.configs.bert_tasks import EmbedOptions, TextData
from isotron.configs.data import SPLITS, Split
from isotron.data import builtin
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.context import DataContext
from isotron.data.records.encoding import Encoded
from isotron.data.records.labels import as_list
from isotron.data.records.record import BadRecordError, Cell, Record, plain_name
from isotron.data.records.texts import TextEncoder, is_supervised, paired_fields, text_piece
from isotron.data.samples import NO_LABEL, Sample
from isotron.data.text.piece import Piece
from isotron.engine.embeddings import EmbeddedBatch
from isotron.engine.loss_accumulator import LossAccumulator, TermTotals
from isotron.engine.nn.heads import Head
from isotron.engine.step import Engine
from isotron.errors import IsotronError
from isotron.losses import CrossEntropy
from isotron.tasks.retrieval_metrics import Embedded, retrieval_scores
from isotron.tasks.text_task import TextTask

EMBEDDING = "embedding"
_TEXT_FIELDS = [
    *(("query", "pos_doc"), ("anchor", "positive"), ("query", "positive"), ("query", "pos")),
    *(("question", "answer"), ("query", "answer"), ("query", "passage"), ("query", "document")),
]
_NEGATIVE_FIELD = re.compile(r"(hard_)?neg(ative)?(s|_docs?|_passages|_[0-9]+)?")


class StatesHead(Head):
    """It has no weights. Pooling needs whole texts, so that comes after the network."""

    name = "embedder"

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.float()


class RetrievalEncoder(TextEncoder):
    """Each text is a sequence of its own: the query, its document, and any negatives."""

    field_names = (*(name for pair in _TEXT_FIELDS for name in pair), "neg_doc", "negative")

    def sequences(self, record: Record) -> list[list[Piece]]:
        query, positive = paired_fields(record, self.data, _TEXT_FIELDS)
        positive = positive or ("positive" if query == "anchor" else "pos_doc")
        texts = [*self._texts(record, query), *self._texts(record, positive)]
        if len(texts) != 2:
            raise BadRecordError(f"it should have one {query!r} and one {positive!r}. Give each pair a row of its own.")
        for name in record.fields:
            value = as_list(record.fields[name])
            is_given = bool(value) if isinstance(value, Cell) else value not in (None, [])  # A table has no null.
            if _NEGATIVE_FIELD.fullmatch(plain_name(name)) and is_given:
                texts += self._texts(record, name)
        return [[text] for text in texts]

    def _texts(self, record: Record, name: str) -> list[Piece]:
        value = as_list(record.require(name, "bert_embed"))
        return [text_piece(each, f"the field {name!r}") for each in (value if isinstance(value, list) else [value])]

    def _fit(self, origin: str, sequences: list[list[Piece]], fields: Mapping[str, Any]) -> Encoded:
        cut = [self.truncated(texts) for texts in sequences]
        ids = [np.array(self.frames[1].around(kept), np.int32) for kept, _ in cut]
        is_used = is_supervised(sequences[0])
        return Encoded(origin, ids, [np.full(len(each), is_used) for each in ids], max(excess for _, excess in cut))

    def sample(self, row: Encoded) -> Sample:
        lengths = [len(ids) for ids in row.ids]
        return Sample(
            origin=row.origin,
            tokens=np.concatenate(row.ids).astype(np.int64),
            labels={EMBEDDING: np.where(np.concatenate(row.supervised), 0, NO_LABEL)},
            positions=np.concatenate([np.arange(length) for length in lengths]),
            segments=np.repeat(np.arange(len(lengths)), lengths),
        )

    def texts(self, row: Encoded) -> dict[str, Any]:
        query, positive, *negatives = (self.tokenizer.ids_to_text(ids.tolist()) for ids in row.ids)
        return {"query": query, "pos_doc": positive, "neg_doc": negatives}

    def label_text(self, row: Encoded) -> str:
        return f"the query, its document, and {len(row.ids) - 2} negative(s)"


class EmbedTask(TextTask):
    name = "embed"
    options_class = EmbedOptions
    head = StatesHead
    main_metrics = ("recall_at_1", "mrr")

    def choose_head(self) -> BertHead:
        head = self.restored_head or BertHead(task="embed", normalize=True)
        options = self.options
        return replace(
            head,
            pooling=options.pooling or head.pooling,
            normalize=head.normalize if options.normalize_embeddings is None else options.normalize_embeddings,
        )

    def keeps_pooler(self, architecture: BertArchitecture) -> bool:
        return self.restored is not None and architecture.has_pooler

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if type(self.objective) is not CrossEntropy:
            yield "bert_embed has a loss of its own, over the whole batch. Set model.objective to null."
        if self.config.loss.reduction != "per_sample":
            yield "bert_embed has a term for each query, so model.loss.reduction must be per_sample."
        if any(self.data.files(split).label_key for split in SPLITS):
            yield "bert_embed reads no label, so label_key must be null."

    def warnings(self) -> Iterator[str]:
        if self.restored is not None and self.restored_head is None:
            name = self.config.restore_from_path
            yield f"{name} is no embedding model yet, so it becomes one, with {self.chosen_head.pooling} pooling."
        if self.config.global_batch_size == 1:
            yield "With model.global_batch_size=1, a query has no negatives but those in its own row."

    def encoder(self, data: TextData, split: Split, context: DataContext) -> RetrievalEncoder:
        return RetrievalEncoder(data, split, context)

    def built_in_records(self, split: Split) -> Iterable[Record]:
        return builtin.searches(split)

    def scoring_encoder(self, prompt_template: str | None, context: DataContext) -> TextEncoder:
        raise IsotronError("A query's loss depends on the rest of its batch, so a record has no score. Use embed.")

    def forward_backward(
        self, engine: Engine, batch: GlobalBatch, fields: Mapping[str, Tensor], step: int
    ) -> LossAccumulator:
        return self._embedded(engine, batch, step).losses(self.options.similarity_scale)

    def evaluate(self, engine: Engine, batch: GlobalBatch, fields: Mapping[str, Tensor]) -> dict[str, TermTotals]:
        embedded = self._embedded(engine, batch, None)
        accumulator = embedded.losses(self.options.similarity_scale)
        totals = accumulator.totals(accumulator.reduce().tolist())[EMBEDDING]
        outputs = [
            Embedded([hashlib.sha256(tokens.tobytes()).digest()[:16] for tokens in sample.sequences()], vectors)
            for sample, vectors in zip(batch.lazy, embedded.by_sample(), strict=True)
            if not sample.is_masked
        ]
        return {EMBEDDING: replace(totals, outputs=outputs)}

    def scores(self, outputs: list[Embedded]) -> dict[str, float]:
        return retrieval_scores(outputs, self.options.recall_at)

    def _embedded(self, engine: Engine, batch: GlobalBatch, step: int | None) -> EmbeddedBatch:
        return EmbeddedBatch(engine, batch, self.chosen_head.pooling, step)
