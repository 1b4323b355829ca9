"""A sample, which is the unit that the loss counts, and the sets that hold samples."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

NO_LABEL = -100
LANGUAGE_MODELLING = "lm"


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One record, or one pretraining window. Each array has an entry for every position."""

    origin: str
    """Where the user can find it, such as `file:line`."""
    tokens: np.ndarray
    labels: Mapping[str, np.ndarray]
    """For each term of the loss, what each position should predict, or `NO_LABEL`."""
    positions: np.ndarray | None = None
    """By default 0, 1, 2, ..."""
    segments: np.ndarray | None = None
    """Rising from 0. Tokens attend only within their segment, which by default is the whole sample."""

    def supervised(self, term: str) -> int:
        return int(np.count_nonzero(self.labels[term] != NO_LABEL))

    @property
    def is_masked(self) -> bool:
        """Whether its language-modelling loss mask is all zero."""
        return not self.supervised(LANGUAGE_MODELLING)


def next_token_sample(origin: str, ids: np.ndarray, first_supervised: int) -> Sample:
    """The sample that predicts `ids[first_supervised:]`, each token from the ones before it."""
    if len(ids) < 2:  # Nothing can be predicted, but a sample needs a position.
        ids, first_supervised = np.zeros(2, np.int64), 2
    labels = ids[1:].astype(np.int64)
    labels[: max(first_supervised - 1, 0)] = NO_LABEL
    return Sample(origin=origin, tokens=ids[:-1].astype(np.int64), labels={LANGUAGE_MODELLING: labels})


@dataclass
class Findings:
    """What reading a set in full turned up, as the origins of the samples concerned."""

    masked: dict[str, list[str]] = field(default_factory=dict)
    """By cause."""
    truncated: list[str] = field(default_factory=list)


class SampleSet(ABC):
    """The samples of one file or corpus."""

    name: str
    findings: Findings | None = None
    """None if the set is too large to scan. The loader then counts masked samples as it meets them."""
    mask_cause = "no supervised token"
    """Why a sample of a set that was not scanned may be fully masked."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sample(self, index: int, epoch: int | None) -> Sample:
        """The same sample whenever the arguments are the same. `epoch` is None in evaluation."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes when the samples do."""


@dataclass(frozen=True)
class Mixture:
    """The sets of one split, and how training draws from them."""

    sets: Sequence[SampleSet]
    weights: Sequence[float] | None = None
    """Without weights, an epoch has every sample once."""
    names: Sequence[str] | None = None
    """What the metrics call each set."""
    shuffle: bool = True
    drop_last: bool = False
