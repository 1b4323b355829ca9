"""Recall and mean reciprocal rank, where each query searches all documents of a set."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from isotron.engine.totals import Embedded
from isotron.losses.contrastive import similarities

_SCORES_AT_ONCE = 2**24


def retrieval_scores(samples: Sequence[Embedded], cutoffs: Sequence[int], similarity: str) -> dict[str, float]:
    """Compute the metrics over distinct texts, since rounding would otherwise rank a text against its copies."""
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
    parts = torch.stack(list(queries.values())).split(max(_SCORES_AT_ONCE // len(corpus), 1))
    rows = (row for part in parts for row in similarities(part, corpus, similarity))
    ranks = [
        _ranks(row, [numbers[key] for key in relevant[query].tolist() if key in numbers], numbers.get(query))
        for query, row in zip(queries, rows, strict=True)
    ]
    recalls = {f"recall_at_{k}": _mean([float((own <= k).double().mean()) for own in ranks]) for k in cutoffs}
    return recalls | {"mrr": _mean([1 / int(own.min()) for own in ranks])}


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


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)
