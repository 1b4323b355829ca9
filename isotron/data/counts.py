"""What every rank knows of every sample in a step: its sizes, and none of its tokens."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Counts(NamedTuple):
    """Enough to weigh a sample and to give it to a rank."""

    positions: int
    supervised: Mapping[str, int]
    """For each term of the loss."""
    segments: Sequence[int]
    """The positions in each."""
    source: int | None = None
    """The tokens that an encoder reads."""
    images: int = 0
    mask_runs: Sequence[int] | None = None
    """The main term's mask, as `run_lengths` gives it. None if only building the sample would tell."""
    sides: Sequence[int] | None = None
    """The same values as `Sample.sides`."""
    repeated: Sequence[int] | None = None
    """The length of the prefix that each segment shares with the one before it. Only samples with `sides` have it."""

    @property
    def num_tokens(self) -> int:
        return self.positions + (self.source or 0)

    @property
    def num_targets(self) -> int:
        """The positions that carry the main term of the loss."""
        return next(iter(self.supervised.values()))

    @property
    def sequence_index(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.segments)), self.segments)

    @property
    def side_index(self) -> np.ndarray:
        return self.sequence_index if self.sides is None else np.repeat(self.sides, self.segments)


def run_lengths(mask: np.ndarray) -> list[int]:
    """How long it stays false, then true, then false and so on. Only the first can be 0."""
    changes = (mask[1:] != mask[:-1]).nonzero()[0].tolist()
    ends = [*changes, len(mask) - 1]
    lengths = [end - before for before, end in zip([-1, *changes], ends, strict=True)]
    return [0, *lengths] if len(mask) and mask[0] else lengths


def mask_of(runs: Sequence[int]) -> np.ndarray:
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)
