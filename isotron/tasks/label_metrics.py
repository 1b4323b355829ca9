"""The metrics of classifiers and taggers. None builds a matrix of labels by labels, which may not fit."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def one_label_scores(predicted: Tensor, wanted: Tensor, num_labels: int) -> dict[str, float]:
    hits = wanted[predicted == wanted].bincount(minlength=num_labels)
    occurrences = torch.cat([predicted, wanted]).bincount(minlength=num_labels)
    return {"accuracy": int(hits.sum()) / len(wanted), "f1": _mean_f1(hits.numpy(), occurrences.numpy())}


def label_bits(outputs: Tensor) -> np.ndarray:
    """Pack `[1, 2, labels]`, a row's logits and its labels, into bits for the labels that are chosen and right."""
    logits, wanted = outputs[0].numpy()
    return np.packbits([(logits > 0) & ~np.isnan(wanted), wanted > 0.5], axis=1)


def many_label_scores(rows: Sequence[np.ndarray], num_labels: int) -> dict[str, float]:
    """Score the rows that `label_bits` made."""
    hits, occurrences = np.zeros((2, num_labels), np.int64)
    exact = 0
    for row in rows:
        chosen, right = np.unpackbits(row, axis=1, count=num_labels)
        hits += chosen & right
        occurrences += chosen + right
        exact += np.array_equal(*row)
    micro = 2 * int(hits.sum()) / max(int(occurrences.sum()), 1)
    return {"accuracy": exact / len(rows), "f1": _mean_f1(hits, occurrences), "f1_micro": micro}


def _mean_f1(hits: np.ndarray, occurrences: np.ndarray) -> float:
    """Average over the labels that occur. `occurrences` counts each label's predictions and its true rows together."""
    occurs = occurrences > 0
    return float((2 * hits[occurs] / occurrences[occurs]).mean()) if occurs.any() else 0.0


def regression_scores(predicted: Tensor, wanted: Tensor) -> dict[str, float]:
    """Correlate each output with its labels, over the rows that have one, and average over the outputs."""
    pearson = spearman = 0.0
    for pair in zip(predicted.T, wanted.T, strict=True):
        sides = [side[~pair[1].isnan()].double() for side in pair]
        if all(len(side.unique()) > 1 for side in sides):  # Where a side is constant, both count as 0.
            pearson += _correlation(sides)
            spearman += _correlation(list(map(_ranks, sides)))
    return {"pearson": pearson / wanted.shape[1], "spearman": spearman / wanted.shape[1]}


def _correlation(sides: list[Tensor]) -> float:
    return float(torch.stack(sides).corrcoef()[0, 1])


def _ranks(values: Tensor) -> Tensor:
    """Rank the values. Equal ones get the mean of their ranks."""
    _, inverse, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - (counts.double() - 1) / 2)[inverse]
