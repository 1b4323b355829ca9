"""Recall and mean reciprocal rank, where each query searches all documents of a set."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

_SCORES_AT_ONCE = 2**24


class Embedded(NamedTuple):
    """One record's query, document and negatives."""

    keys: Sequence[bytes]
    """Equal texts have equal keys."""
    vectors: Tensor


def retrieval_scores(records: Sequence[Embedded], cutoffs: Sequence[int]) -> dict[str, float]:
    """A text counts once, or rounding would rank its copies. So a query in several rows has several right documents."""
    queries: dict[bytes, Tensor] = {}
    documents: dict[bytes, Tensor] = {}
    relevant: dict[bytes, set[bytes]] = {}
    for (query, *others), vectors in records:
        queries.setdefault(query, vectors[0])
        relevant.setdefault(query, set()).add(others[0])
        for key, vector in zip(others, vectors[1:], strict=True):
            documents.setdefault(key, vector)

    numbers = {key: number for number, key in enumerate(documents)}
    corpus = normalize(torch.stack(list(documents.values())), dim=1)
    parts = torch.stack(list(queries.values())).split(max(_SCORES_AT_ONCE // len(corpus), 1))
    similarities = (row for part in parts for row in part @ corpus.T)
    # A tie counts against the query, so that a model that embeds all texts alike finds nothing.
    ranks = [
        (row >= row[[numbers[key] for key in relevant[query]], None]).sum(1)
        for query, row in zip(queries, similarities, strict=True)
    ]
    recalls = {f"recall_at_{k}": _mean([float((own <= k).double().mean()) for own in ranks]) for k in cutoffs}
    return recalls | {"mrr": _mean([1 / int(own.min()) for own in ranks])}


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)
