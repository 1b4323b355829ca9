"""Finds the special tokens that a pretrained model never learnt, from its embeddings and its output layer.

The row of a token that never occurred in training looks like one of these:

- nearly equal to other rows, because all tokens that are never a target get the same gradient in the output layer;
- the mean of all rows, which is where transformers starts a token that is added later;
- much shorter than usual, because it began as zeros or only weight decay has touched it;
- unlike every other row, because it is still a random draw.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from isotron.convert.lazy import LazyTensor

_TWIN_COSINE = 0.95
_SHORT = 0.25
"""A fraction of the median row's length."""
_ISOLATED = 0.5
"""A fraction of the cosine between a typical row and its nearest neighbour."""
_USUAL_ROWS = 32
_COMPARED_AT_ONCE = 1024


def unlearnt_tokens(candidates: Iterable[int], matrices: Iterable[LazyTensor]) -> tuple[int, ...]:
    """Select the candidates whose row looks unlearnt in any of the matrices, which are read a block at a time."""
    left = set(candidates)
    found: set[int] = set()
    for matrix in matrices:
        found |= _unlearnt_in(matrix, sorted(left - found))
    return tuple(sorted(found))


def _unlearnt_in(matrix: LazyTensor, candidates: Sequence[int]) -> set[int]:
    if not candidates:
        return set()
    size = matrix.shape[0]
    ids = torch.tensor(candidates)
    rows = matrix.select_rows(candidates)
    # Some vocabularies reserve thousands of tokens. Most are nearly equal, and need no further comparison.
    is_twin = _nearest(rows, ids, rows, ids) > _TWIN_COSINE
    twins, ids, rows = ids[is_twin], ids[~is_twin], rows[~is_twin]

    usual = torch.linspace(0, size - 1, _USUAL_ROWS).long()
    probe_ids = torch.cat([ids, usual])
    probes = torch.cat([rows, matrix.select_rows(usual.tolist())])
    nearest = torch.full([len(probes)], -1.0)
    total = torch.zeros(matrix.shape[1])
    lengths = []
    for box in matrix.blocks():
        block = matrix.read(box).float()
        nearest = nearest.maximum(_nearest(probes, probe_ids, block, torch.arange(box[0].start, box[0].stop)))
        total += block.sum(0)
        lengths.append(block.norm(dim=1))
    own, of_usual = nearest.split([len(ids), len(usual)])
    is_unlearnt = (
        (own > _TWIN_COSINE)
        | (torch.cosine_similarity(rows, total[None]) > _TWIN_COSINE)
        | (rows.norm(dim=1) < _SHORT * torch.cat(lengths).median())
        | (own < _ISOLATED * of_usual.median())
    )
    return {*twins.tolist(), *ids[is_unlearnt].tolist()}


def _nearest(rows: Tensor, ids: Tensor, others: Tensor, other_ids: Tensor) -> Tensor:
    """Compute each row's highest cosine with a row of `others` that belongs to another token."""
    directions = normalize(others).T
    parts = zip(normalize(rows).split(_COMPARED_AT_ONCE), ids.split(_COMPARED_AT_ONCE), strict=True)
    return torch.cat([(part @ directions).masked_fill(own[:, None] == other_ids, -1).amax(1) for part, own in parts])
