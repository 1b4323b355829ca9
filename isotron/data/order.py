"""Which sample stands at each position of a run. It depends on the seed, never on the run's length."""

from functools import lru_cache

import numpy as np

from isotron.data.samples import Mixture, Sample, SampleSet
from isotron.seeding import derive_seed


class TrainingOrder:
    def __init__(self, mixture: Mixture, seed: int) -> None:
        self._mixture, self._seed = mixture, seed
        self._starts = np.cumsum([0, *map(len, mixture.sets)])
        self._permutation = lru_cache(maxsize=2 * len(mixture.sets))(self._compute_permutation)

    def __len__(self) -> int:
        """The samples in an epoch."""
        return int(self._starts[-1])

    def at(self, position: int) -> tuple[SampleSet, Sample]:
        sets, weights = self._mixture.sets, self._mixture.weights
        if weights is None:
            epoch, index = self._shuffled(position, len(self), "all")
            source = int(np.searchsorted(self._starts, index, "right")) - 1
            index -= int(self._starts[source])
        else:  # Each set goes through its own epochs, at the pace of its weight.
            source, drawn = blend_at(position, np.array(weights) / sum(weights))
            epoch, index = self._shuffled(drawn, len(sets[source]), source)
        return sets[source], sets[source].sample(index, epoch)

    def _shuffled(self, position: int, size: int, source: object) -> tuple[int, int]:
        epoch, index = divmod(position, size)
        return epoch, int(self._permutation(size, source, epoch)[index]) if self._mixture.shuffle else index

    def _compute_permutation(self, size: int, source: object, epoch: int) -> np.ndarray:
        # RandomState, because NumPy promises that its stream never changes. A resumed run relies on that.
        return np.random.RandomState(derive_seed(self._seed, "order", source, epoch) % 2**32).permutation(size)


def blend_at(position: int, shares: np.ndarray) -> tuple[int, int]:
    """The source at `position` of an even blend, and how many samples it has given before.

    A source's k-th sample falls due at time (k + 0.5) / share, and the blend is all samples in order of time.
    That is never more than a sample per source from the shares, so the search can start just short of its goal.
    """
    drawn = np.floor(max(position - len(shares), 0) * shares + 0.5).astype(np.int64)
    for _ in range(position - drawn.sum() + 1):
        source = int(np.argmin((drawn + 0.5) / shares))
        drawn[source] += 1
    return source, int(drawn[source]) - 1
