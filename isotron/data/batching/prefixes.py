"""Finds the prefixes that sequences have in common, and lays the sequences out with each such prefix once.

In sorted order, no earlier sequence has more in common with a sequence than the one just before it. So comparing
neighbours finds the whole tree of prefixes, and that order walks it depth first.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from isotron.data.samples import Sample, common_length


def in_prefix_order(sequences: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """Return the sorted order, and the length of the prefix that each entry shares with the one before it."""
    order = sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes())
    shared = [common_length(sequences[order[i - 1]], sequences[order[i]]) if i else 0 for i in range(len(order))]
    return order, shared


@dataclass(frozen=True)
class Forest:
    """Samples packed into one row as prefix trees, so that each shared prefix appears once."""

    row: Sample
    """The packed row, with one segment for each tree."""
    branches: np.ndarray
    """The columns that do not continue the previous column, each with the one that it continues: `[branches, 2]`."""
    columns: np.ndarray
    """The column in the row for each position of the concatenated samples."""

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Forest":
        sequences = [sequence for sample in samples for sequence in sample.sequences()]
        columns = [np.zeros(0, int)] * len(sequences)
        trees = []
        branches = []
        tree = -1
        length = 0
        before = np.zeros(0, int)
        for index, shared in zip(*in_prefix_order(sequences), strict=True):
            run = sequences[index][shared:]
            if not shared:
                tree += 1
            elif len(run) and before[shared - 1] != length - 1:
                branches.append((length, before[shared - 1]))
            columns[index] = before = np.append(before[:shared], np.arange(length, length + len(run)))
            trees.append(np.full(len(run), tree))
            length += len(run)

        every_column = np.concatenate(columns)
        tokens, positions = np.zeros((2, length), int)
        tokens[every_column] = np.concatenate([sample.tokens for sample in samples])
        positions[every_column] = np.concatenate([sample.position_ids for sample in samples])
        row = Sample(origin="", tokens=tokens, labels={}, positions=positions, segments=np.concatenate(trees))
        return cls(row, np.array(branches, int).reshape(-1, 2), every_column)
