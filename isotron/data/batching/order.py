"""Which sample stands at each position of a run. It depends on the seed, never on the run's length."""

from functools import lru_cache
from typing import Any

import numpy as np

from isotron.data.samples import Dataset, Mixture
from isotron.seeding import derive_seed


class TrainingOrder:
    def __init__(self, mixture: Mixture, seed: int) -> None:
        self._mixture = mixture
        self._seed = seed
        self._starts = np.cumsum([0, *map(len, mixture.datasets)])
        self._permutation = lru_cache(maxsize=2 * len(mixture.datasets))(self._compute_permutation)

    def __len__(self) -> int:
        """The samples in an epoch."""
        return int(self._starts[-1])

    def between(self, start: int, stop: int) -> list[tuple[Dataset, int, int]]:
        """For each position: the set, the sample's index in it, and that set's epoch."""
        sets = self._mixture.datasets
        weights = self._mixture.weights
        positions = np.arange(start, stop)
        if weights is None:
            epochs, indices = self._shuffled(positions, len(self), "all")
            sources = np.searchsorted(self._starts, indices, "right") - 1
            indices -= self._starts[sources]
        else:  # Each set goes through its own epochs, at the pace of its weight.
            sources, drawn = blend_at(positions, np.array(weights) / sum(weights))
            epochs = np.zeros_like(positions)
            indices = np.zeros_like(positions)
            for source in np.unique(sources).tolist():
                own = sources == source
                epochs[own], indices[own] = self._shuffled(drawn[own], len(sets[source]), source)
        return list(zip([sets[source] for source in sources.tolist()], indices.tolist(), epochs.tolist(), strict=True))

    def _shuffled(self, positions: np.ndarray, size: int, source: object) -> tuple[np.ndarray, np.ndarray]:
        epochs, indices = np.divmod(positions, size)
        if self._mixture.shuffle:
            for epoch in np.unique(epochs).tolist():
                within = epochs == epoch
                indices[within] = self._permutation(size, source, epoch)[indices[within]]
        return epochs, indices

    def _compute_permutation(self, size: int, source: object, epoch: int) -> np.ndarray:
        # RandomState, because NumPy promises that its stream never changes. A resumed run relies on that.
        return np.random.RandomState(derive_seed(self._seed, "order", source, epoch) % 2**32).permutation(size)


def blend_at(position: int | np.ndarray, shares: np.ndarray) -> tuple[Any, Any]:
    """The source at each `position` of an even blend, and how many samples it has given before.

    A source's k-th sample falls due at time (k + 0.5) / share, and the blend is all samples in order of time.
    That is never more than a sample per source from the shares, so the search can start just short of its goal.
    """
    positions = np.ravel(position)
    rows = np.arange(len(positions))
    drawn = np.floor(np.maximum(positions - len(shares), 0)[:, None] * shares + 0.5).astype(np.int64)
    while True:
        sources = np.argmin((drawn + 0.5) / shares, axis=1)
        is_short = drawn.sum(axis=1) < positions
        if not is_short.any():
            break
        drawn[rows, sources] += is_short
    before = drawn[rows, sources]
    return (sources, before) if np.ndim(position) else (int(sources[0]), int(before[0]))
