"""Trains a BERT to embed a query near its document, and far from the wrong documents of the global batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor, float32

from isotron.configs.architecture import BertArchitecture, BertHead
from isotron.configs.architecture.bert import DOCUMENT_PROMPTS, QUERY_PROMPT
from isotron.configs.bert_tasks import EmbedOptions, TextData
from isotron.configs.data import Split
from isotron.data import builtin
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.context import DataContext
from isotron.data.records.dataset import RecordDataset
from isotron.data.records.retrieval_samples import EMBEDDING, RetrievalFormatter, RightDocuments
from isotron.data.records.texts import TextFormatter
from isotron.data.samples import Dataset, Mixture
from isotron.engine.totals import Embedded, TermTotals
from isotron.errors import IsotronError
from isotron.losses import CrossEntropy
from isotron.losses.contrastive import similarities
from isotron.nn.heads import Head
from isotron.tasks.text_task import TextTask

if TYPE_CHECKING:
    from isotron.engine.embeddings import EmbeddedBatch
    from isotron.engine.loss_accumulator import LossAccumulator
    from isotron.engine.step import Engine

SCORES_AT_ONCE = 2**22
_UNIT_VECTOR_SCALE = 20.0
_RANKED_AT_ONCE = 2**24


class StatesHead(Head):
    """Returns the hidden states unchanged. Pooling needs whole texts, so it happens after the network."""

    name = "embedder"

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.float()


class EmbedTask(TextTask):
    name = "embed"
    options_class = EmbedOptions
    head = StatesHead
    main_metrics = ("recall_at_1", "mrr")
    extra_forward_passes = 1
    built_in_records = staticmethod(builtin.searches)

    def choose_head(self) -> BertHead:
        head = self.restored_head or BertHead(task="embed", normalize=True)
        options = self.options
        default_name = options.default_prompt_name
        head = replace(
            head,
            pooling=options.pooling or head.pooling,
            normalize=head.normalize if options.normalize_embeddings is None else options.normalize_embeddings,
            similarity_fn_name=options.similarity_fn_name or head.similarity_fn_name,
            prompts=head.prompts | options.prompts,
            default_prompt_name=head.default_prompt_name if default_name is None else default_name or None,
            include_prompt=head.include_prompt if options.include_prompt is None else options.include_prompt,
        )
        if not self.data.train_ds.file_names:
            return head
        # sentence-transformers' encode_query and encode_document read only these two names.
        trained = {QUERY_PROMPT: head.query_prompt, DOCUMENT_PROMPTS[0]: head.document_prompt}
        return replace(head, prompts=head.prompts | {name: text for name, text in trained.items() if text})

    @property
    def similarity_scale(self) -> float:
        """The factor from similarities to logits. Vectors that are not normalized need none."""
        head = self.chosen_head
        usual = _UNIT_VECTOR_SCALE if head.normalize or head.similarity_fn_name == "cosine" else 1.0
        return self.options.similarity_scale or usual

    def keeps_pooler(self, architecture: BertArchitecture) -> bool:
        return self.restored is not None and architecture.has_pooler

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if type(self.objective) is not CrossEntropy:
            yield "bert_embed has a loss of its own, over the whole batch. Set model.objective to null."
        if self.config.loss.reduction != "per_sample":
            yield "bert_embed has a term for each query, so model.loss.reduction must be per_sample."

    def warnings(self) -> Iterator[str]:
        if self.restored is not None and self.restored_head is None:
            name = self.config.restore_from_path
            yield f"{name} is not an embedding model yet, so it becomes one, with {self.chosen_head.pooling} pooling."
        if self.config.global_batch_size == 1:
            yield "With model.global_batch_size=1, a query has no negatives but those in its own row."
        head = self.chosen_head
        for name, prompt in self.options.prompts.items():
            if prompt not in ("", head.query_prompt, head.document_prompt):
                yield (
                    f"model.prompts.{name} is saved with the model, but not trained with. Training takes the prompts "
                    f"named {QUERY_PROMPT} and {DOCUMENT_PROMPTS[0]}, or else model.default_prompt_name."
                )

    def formatter(self, data: TextData, split: Split, context: DataContext) -> RetrievalFormatter:
        return RetrievalFormatter(data, split, context, self.options.min_positive_score)

    def load_split(self, split: Split, context: DataContext) -> Mixture:
        mixture = super().load_split(split, context)
        if mixture.datasets:
            index = RightDocuments.cached(cast(list[RecordDataset], mixture.datasets), context.cache_folder)
            self._right_documents.update(dict.fromkeys(mixture.datasets, index))
        return mixture

    @cached_property
    def _right_documents(self) -> dict[Dataset, RightDocuments]:
        """The index of each loaded set, which it shares with the other sets of its split."""
        return {}

    def scoring_formatter(self, prompt_template: str | None, context: DataContext) -> TextFormatter:
        raise IsotronError("A query's loss depends on the rest of its batch, so a record has no score. Use embed.")

    def longest_sample(self, length: int) -> tuple[int, int]:
        return 2, 2 * length

    def batch_memory(self, sequences: int, width: int) -> dict[str, float]:
        """Count the embeddings with their gradient and the loss's copies, and one tile of scores with its own."""
        scores = min(self.config.global_batch_size * sequences, SCORES_AT_ONCE)
        return {"the global batch's embeddings": (6 * sequences * width + 3 * scores) * float32.itemsize}

    def forward_backward(
        self, engine: Engine, batch: GlobalBatch, fields: Mapping[str, Tensor], step: int
    ) -> LossAccumulator:
        return self._embedded(engine, batch, step).losses(self.similarity_scale, SCORES_AT_ONCE)

    def evaluate(self, engine: Engine, batch: GlobalBatch, fields: Mapping[str, Tensor]) -> dict[str, TermTotals]:
        embedded = self._embedded(engine, batch, None)
        accumulator = embedded.losses(self.similarity_scale, SCORES_AT_ONCE)
        totals = accumulator.totals(accumulator.reduce().tolist())[EMBEDDING]
        return {EMBEDDING: replace(totals, outputs=embedded.by_sample())}

    def score_names(self) -> list[str]:
        return [*(f"recall_at_{cutoff}" for cutoff in self.options.recall_at), "mrr"]

    def scores(self, outputs: list[Embedded]) -> dict[str, float]:
        return retrieval_scores(outputs, self.options.recall_at, self.chosen_head.similarity_fn_name)

    def _embedded(self, engine: Engine, batch: GlobalBatch, step: int | None) -> EmbeddedBatch:
        from isotron.engine.embeddings import EmbeddedBatch  # It imports megatron-core.

        return EmbeddedBatch(engine, batch, self.chosen_head, self._right_documents[batch.datasets[0]], step)


def retrieval_scores(samples: Sequence[Embedded], cutoffs: Sequence[int], similarity: str) -> dict[str, float]:
    """Compute recall and mean reciprocal rank, with each query searching all documents of the set.

    Equal texts count once, since rounding would otherwise rank a text against its copies.
    """
    queries: dict[int, Tensor] = {}
    documents: dict[int, Tensor] = {}
    relevant: dict[int, np.ndarray] = {}
    for (query, *others), right, vectors in samples:
        queries.setdefault(query, vectors[0])
        relevant[query] = right
        for key, vector in zip(others, vectors[1:], strict=True):
            documents.setdefault(key, vector)

    numbers = {key: number for number, key in enumerate(documents)}
    corpus = torch.stack(list(documents.values()))
    parts = torch.stack(list(queries.values())).split(max(_RANKED_AT_ONCE // len(corpus), 1))
    rows = (row for part in parts for row in similarities(part, corpus, similarity))
    ranks = [
        _ranks(row, [numbers[key] for key in relevant[query].tolist() if key in numbers], numbers.get(query))
        for query, row in zip(queries, rows, strict=True)
    ]
    recalls = {f"recall_at_{k}": fmean([float((own <= k).double().mean()) for own in ranks]) for k in cutoffs}
    return recalls | {"mrr": fmean([1 / int(own.min()) for own in ranks])}


def _ranks(scores: Tensor, right: list[int], own_text: int | None) -> Tensor:
    """Rank one query's right documents, from 1. A document that is the query's own text is not a wrong one.

    A tie with a wrong document counts against the query, so that a model that embeds all texts alike finds nothing.
    """
    is_wrong = torch.ones(len(scores), dtype=torch.bool)
    is_wrong[right if own_text is None else [*right, own_text]] = False
    scores = scores.nan_to_num(-torch.inf)
    worst_first = scores[right].sort().values
    # Count the wrong documents by how many of the right ones they outrank.
    outranking = torch.searchsorted(worst_first, scores[is_wrong], right=True).bincount(minlength=len(right) + 1)
    return outranking[1:].flip(0).cumsum(0) + torch.arange(1, len(right) + 1)
