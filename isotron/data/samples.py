"""A sample, which is the unit that the loss counts, and the sets that hold samples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

NO_LABEL = -100
FILLER = -1
"""The sample and the segment of a position that only pads."""
IMAGE_TOKEN = -200
"""Stands at each position that one of a picture's features will take."""
LANGUAGE_MODELLING, SENTENCE_ORDER = "lm", "sop"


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
    token_types: np.ndarray | None = None
    source: np.ndarray | None = None
    """The tokens that an encoder reads. Their number is their own."""
    images: Sequence[Callable[[], np.ndarray]] = ()
    """Each gives a picture's pixels. Only the rank that needs them calls it."""
    fields: Mapping[str, float | np.ndarray] = field(default_factory=dict)
    """For the objective: each a number, or an array with one for each supervised position."""

    @property
    def num_tokens(self) -> int:
        return len(self.tokens) + (0 if self.source is None else len(self.source))

    @property
    def sequence_index(self) -> np.ndarray:
        return np.zeros(len(self.tokens), int) if self.segments is None else self.segments

    def supervised(self, term: str) -> int:
        return int(np.count_nonzero(self.labels[term] != NO_LABEL))

    @property
    def is_masked(self) -> bool:
        """Whether its language-modelling loss mask is all zero."""
        return not self.supervised(LANGUAGE_MODELLING)


def next_token_sample(origin: str, ids: np.ndarray, supervised: np.ndarray) -> Sample:
    """The sample that predicts the `supervised` ones of `ids`, each token from the ones before it."""
    if len(ids) < 2:  # Nothing can be predicted, but a sample needs a position.
        ids, supervised = np.zeros(2, np.int64), np.zeros(2, bool)
    ids = ids.astype(np.int64)
    labels = np.where(supervised, ids, NO_LABEL)[1:]
    return Sample(origin=origin, tokens=ids[:-1], labels={LANGUAGE_MODELLING: labels})


def pair_sample(chosen: Sample, rejected: Sample) -> Sample:
    """One sample of two sequences. Unless both have a supervised token, neither has."""
    sides = (chosen, rejected)
    labels = np.concatenate([side.labels[LANGUAGE_MODELLING] for side in sides])
    return Sample(
        origin=chosen.origin,
        tokens=np.concatenate([side.tokens for side in sides]),
        labels={
            LANGUAGE_MODELLING: np.full_like(labels, NO_LABEL) if chosen.is_masked or rejected.is_masked else labels
        },
        positions=np.concatenate([np.arange(len(side.tokens)) for side in sides]),
        segments=np.repeat([0, 1], [len(side.tokens) for side in sides]),
    )


def with_completion_of(sample: Sample, donor: Sample, max_length: int | None) -> Sample:
    """`sample` up to its first supervised token, and `donor` from its own. A masked sample stays as it is."""
    if sample.is_masked or donor.is_masked:
        return sample
    own, theirs = (each.labels[LANGUAGE_MODELLING] for each in (sample, donor))
    stop, start = (int(np.argmax(labels != NO_LABEL)) for labels in (own, theirs))
    tokens = np.append(sample.tokens[: stop + 1], donor.tokens[start + 1 :])[:max_length]
    labels = np.append(own[:stop], theirs[start:])[:max_length]
    return replace(sample, tokens=tokens, labels={LANGUAGE_MODELLING: labels}, fields={})


def source_target_sample(origin: str, source: np.ndarray, target: np.ndarray, decoder_start: int) -> Sample:
    sample = next_token_sample(origin, np.append(decoder_start, target), np.ones(len(target) + 1, bool))
    return replace(sample, source=source.astype(np.int64) if len(source) else np.array([decoder_start]))


@dataclass(frozen=True)
class Findings:
    """What reading a set in full turned up, as the origins of the samples concerned."""

    masked: Mapping[str, Sequence[str]]
    """By cause."""
    truncated: Sequence[str]
    dropped: Sequence[str]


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
