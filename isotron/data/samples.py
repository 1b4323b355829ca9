"""A sample, which is the unit that the loss counts, and the sets that hold samples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, starmap
from typing import NamedTuple, TypeVar

import numpy as np

from isotron.data.records.notes import Note

NO_LABEL = -100
FILLER = -1
"""The sample and the segment of a position that only pads."""
IMAGE_TOKEN = -200
"""Stands at each position that one of a picture's features will take."""
LANGUAGE_MODELLING = "lm"
SENTENCE_ORDER = "sop"

T = TypeVar("T")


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


def main_term(by_term: Mapping[str, T]) -> T:
    """The first term of the loss is the objective's. Any others, such as BERT's second, are cross-entropies."""
    return next(iter(by_term.values()))


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One record, or one pretraining window. Each array has an entry for every position."""

    origin: str
    """Where the user can find it, such as `file:line`."""
    tokens: np.ndarray
    labels: Mapping[str, np.ndarray]
    """For each term of the loss, what each position should predict, or `NO_LABEL`."""
    label_vector: np.ndarray | None = None
    """What its supervised positions should give, where a class's number cannot say it."""
    positions: np.ndarray | None = None
    """By default 0, 1, 2, ..."""
    segments: np.ndarray | None = None
    """Rising from 0. Tokens attend only within their segment, which by default is the whole sample."""
    sides: Sequence[int] | None = None
    """The sequence that an objective takes each segment for, where a chat has several. By default, its own number."""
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

    @property
    def side_index(self) -> np.ndarray:
        return self.sequence_index if self.sides is None else np.array(self.sides)[self.sequence_index]

    @property
    def position_ids(self) -> np.ndarray:
        return np.arange(len(self.tokens)) if self.positions is None else self.positions

    def sequences(self) -> list[np.ndarray]:
        """Each segment's tokens, with their positions folded in: equal ones give a causal model equal activations."""
        boundaries = np.flatnonzero(np.diff(self.sequence_index)) + 1
        segments = zip(np.split(self.tokens, boundaries), np.split(self.position_ids, boundaries), strict=True)
        return [tokens + ((positions - np.arange(len(tokens))) << 32) for tokens, positions in segments]

    def last_sequence(self) -> "Sample":
        """Return the sequence with a chat's last answer, or a pair's chosen one, as a sample of its own."""
        if self.segments is None:
            return self
        kept = self.segments == self.segments[self.side_index == 0].max()
        is_picture = self.tokens == IMAGE_TOKEN
        picture_length = int(is_picture.sum()) // len(self.images) if self.images else 1
        first = int(is_picture[: kept.argmax()].sum()) // picture_length
        images = self.images[first : first + int(is_picture[kept].sum()) // picture_length]
        labels = {term: labels[kept] for term, labels in self.labels.items()}
        return Sample(origin=self.origin, tokens=self.tokens[kept], labels=labels, images=images)

    def supervised(self, term: str) -> int:
        return int(np.count_nonzero(self.labels[term] != NO_LABEL))

    @property
    def num_targets(self) -> int:
        """The positions that carry the main term of the loss."""
        return int(np.count_nonzero(main_term(self.labels) != NO_LABEL))

    @property
    def is_masked(self) -> bool:
        return not self.num_targets

    def counts(self) -> Counts:
        segments = self.segments
        return Counts(
            positions=len(self.tokens),
            supervised={term: self.supervised(term) for term in self.labels},
            segments=[len(self.tokens)] if segments is None else np.bincount(segments[segments != FILLER]).tolist(),
            source=None if self.source is None else len(self.source),
            images=len(self.images),
            mask_runs=run_lengths(main_term(self.labels) != NO_LABEL) if self.labels else None,
            sides=self.sides,
            repeated=None if self.sides is None else [0, *starmap(common_length, pairwise(self.sequences()))],
        )


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def next_token_sample(origin: str, ids: np.ndarray, supervised: np.ndarray) -> Sample:
    """The sample that predicts the `supervised` ones of `ids`, each token from the ones before it."""
    if len(ids) < 2:  # Nothing can be predicted, but a sample needs a position.
        ids = np.zeros(2, np.int64)
        supervised = np.zeros(2, bool)
    ids = ids.astype(np.int64)
    labels = np.where(supervised, ids, NO_LABEL)[1:]
    return Sample(origin=origin, tokens=ids[:-1], labels={LANGUAGE_MODELLING: labels})


def joined_sample(sequences: Sequence[Sample], sides: Sequence[int]) -> Sample:
    """Make one sample of several sequences that do not see each other. Unless each side is supervised, none is."""
    if len(sequences) == 1:
        return sequences[0]
    (term,) = sequences[0].labels
    labels = np.concatenate([each.labels[term] for each in sequences])
    if {side for side, each in zip(sides, sequences, strict=True) if not each.is_masked} != set(sides):
        labels = np.full_like(labels, NO_LABEL)
    return Sample(
        origin=sequences[0].origin,
        tokens=np.concatenate([each.tokens for each in sequences]),
        labels={term: labels},
        positions=np.concatenate([np.arange(len(each.tokens)) for each in sequences]),
        segments=np.repeat(np.arange(len(sequences)), [len(each.tokens) for each in sequences]),
        sides=None if len(set(sides)) == len(sides) else list(sides),
        images=[load for each in sequences for load in each.images],
    )


def with_completion_of(sample: Sample, donor: Sample, max_length: int | None) -> Sample:
    """`sample` up to its first supervised token, and `donor` from its own. A masked sample stays as it is."""
    if sample.is_masked or donor.is_masked:
        return sample
    term = next(iter(sample.labels))
    own = sample.labels[term]
    theirs = donor.labels[term]
    stop = int(np.argmax(own != NO_LABEL))
    start = int(np.argmax(theirs != NO_LABEL))
    tokens = np.append(sample.tokens[: stop + 1], donor.tokens[start + 1 :])[:max_length]
    labels = np.append(own[:stop], theirs[start:])[:max_length]
    return replace(sample, tokens=tokens, labels={term: labels}, fields={})


def source_target_sample(origin: str, source: np.ndarray, target: np.ndarray, decoder_start: int) -> Sample:
    sample = next_token_sample(origin, np.append(decoder_start, target), np.ones(len(target) + 1, bool))
    return replace(sample, source=source.astype(np.int64) if len(source) else np.array([decoder_start]))


@dataclass(frozen=True)
class ScanReport:
    """What reading a set in full turned up, as the origins of the samples concerned."""

    masked: Mapping[str, Sequence[str]]
    """By cause."""
    truncated: Sequence[str]
    dropped: Sequence[str]
    notes: Mapping[Note, Sequence[str]] = field(default_factory=dict)


class Dataset(ABC):
    """The samples of one file or corpus."""

    name: str
    scan_report: ScanReport | None = None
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

    def longest(self, count: int) -> int:
        """Give the index of the longest of the first `count` samples. Any will do if all have about one length."""
        return 0


class CountedDataset(Dataset):
    """A set that can say, for less than it costs to build a sample, what other ranks need to know of it."""

    @abstractmethod
    def counts(self, index: int, epoch: int | None) -> Counts: ...

    @abstractmethod
    def origin(self, index: int) -> str: ...

    def fields(self, index: int) -> Mapping[str, float | np.ndarray]:
        return {}

    def sequences(self, index: int, epoch: int | None) -> list[np.ndarray]:
        """Enough like the sample's own to choose its micro-batch. What is then shared follows from the sample."""
        return self.sample(index, epoch).sequences()


@dataclass(frozen=True)
class Mixture:
    """The sets of one split, and how training draws from them."""

    datasets: Sequence[Dataset]
    weights: Sequence[float] | None = None
    """Without weights, an epoch has every sample once."""
    names: Sequence[str] | None = None
    """What the metrics call each set."""
    shuffle: bool = True
    drop_last: bool = False
    contents: Mapping[str, Callable[[], str]] = field(default_factory=dict)
    """Functions that hash what the sets' fingerprints leave out, each under the words that an error should use."""
