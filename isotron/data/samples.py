"""Samples, which are the unit that the loss averages over, and the datasets that hold them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, starmap
from typing import NamedTuple, TypeVar

import numpy as np

from isotron.data.records.notes import Note

NO_LABEL = -100
FILLER = -1
"""The sample index and the segment of a padding position."""
IMAGE_TOKEN = -200
"""The placeholder at each position that an image feature will fill."""
LANGUAGE_MODELLING = "lm"
SENTENCE_ORDER = "sop"

T = TypeVar("T")


class Counts(NamedTuple):
    """A sample's sizes without its tokens, which is all that a rank needs to weight it and assign it to a rank."""

    positions: int
    supervised: Mapping[str, int]
    """The number of supervised positions for each loss term."""
    segments: Sequence[int]
    """The length of each segment."""
    source: int | None = None
    """The length of the encoder's input."""
    images: int = 0
    mask_runs: Sequence[int] | None = None
    """The main term's mask in `run_lengths` form, or None if it is unknown until the sample is built."""
    sides: Sequence[int] | None = None
    """The same values as `Sample.sides`."""
    repeated: Sequence[int] | None = None
    """The length of the prefix that each segment shares with the one before it. Only samples with `sides` have it."""
    weight: float = 1.0
    mean_target_weight: float = 1.0
    """The mean of `Sample.target_weights`."""

    @property
    def num_tokens(self) -> int:
        return self.positions + (self.source or 0)

    @property
    def num_targets(self) -> int:
        """The number of positions that carry the main loss term."""
        return main_term(self.supervised)

    @property
    def sequence_index(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.segments)), self.segments)

    @property
    def side_index(self) -> np.ndarray:
        return self.sequence_index if self.sides is None else np.repeat(self.sides, self.segments)


def run_lengths(mask: np.ndarray) -> list[int]:
    """Encode a mask as the lengths of its alternating false and true runs. Only the first length can be 0."""
    changes = (mask[1:] != mask[:-1]).nonzero()[0].tolist()
    ends = [*changes, len(mask) - 1]
    lengths = [end - before for before, end in zip([-1, *changes], ends, strict=True)]
    return [0, *lengths] if len(mask) and mask[0] else lengths


def mask_of(runs: Sequence[int]) -> np.ndarray:
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)


def mean_weight(weights: np.ndarray) -> float:
    """Average weights without overflowing, however large they are."""
    largest = weights.max(initial=0)
    return float(largest * (weights / largest).mean()) if largest else 0.0


def main_term(by_term: Mapping[str, T]) -> T:
    """Return the first term's value, which is the objective's. Other terms, such as BERT's, are cross-entropies."""
    return next(iter(by_term.values()))


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One record, or one pretraining window. Each array has an entry for every position."""

    origin: str
    """The location that messages show, such as `file:line`."""
    tokens: np.ndarray
    labels: Mapping[str, np.ndarray]
    """The label of each position, or `NO_LABEL`, for each loss term."""
    label_vector: np.ndarray | None = None
    """The target of the supervised positions, if it is a vector and not a class index."""
    positions: np.ndarray | None = None
    """The position ids. The default is 0, 1, 2, ..."""
    segments: np.ndarray | None = None
    """Segment ids, ascending from 0. Tokens attend only within their segment. The default is a single segment."""
    sides: Sequence[int] | None = None
    """The `TokenBatch.sequence_index` of each segment, if a chat has several. The default is the segment's id."""
    token_types: np.ndarray | None = None
    source: np.ndarray | None = None
    """The encoder's input tokens, whose length is independent of the other arrays."""
    images: Sequence[Callable[[], np.ndarray]] = ()
    """Functions that each load an image's pixels. Only the rank that needs the images calls them."""
    fields: Mapping[str, float | np.ndarray] = field(default_factory=dict)
    """The objective's fields: each is a number, or an array with a number for each supervised position."""
    weight: float = 1.0
    """The record's weight in the loss."""
    target_weights: np.ndarray | None = None
    """The weight of each position that carries the main loss term, which comes from its turn or its class."""
    positive_weights: np.ndarray | None = None
    """The weight of a positive in each entry of `label_vector`."""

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
        """Return each segment's tokens combined with their positions, so that equal prefixes have equal activations."""
        boundaries = np.flatnonzero(np.diff(self.sequence_index)) + 1
        segments = zip(np.split(self.tokens, boundaries), np.split(self.position_ids, boundaries), strict=True)
        return [tokens + ((positions - np.arange(len(tokens))) << 32) for tokens, positions in segments]

    def last_sequence(self) -> "Sample":
        """Return the sequence with a chat's last answer, or a pair's chosen one, as a sample of its own."""
        if self.segments is None:
            return self
        kept = self.segments == self.segments[self.side_index == 0].max()
        is_image = self.tokens == IMAGE_TOKEN
        image_length = int(is_image.sum()) // len(self.images) if self.images else 1
        first = int(is_image[: kept.argmax()].sum()) // image_length
        images = self.images[first : first + int(is_image[kept].sum()) // image_length]
        labels = {term: labels[kept] for term, labels in self.labels.items()}
        return Sample(origin=self.origin, tokens=self.tokens[kept], labels=labels, images=images)

    def supervised(self, term: str) -> int:
        return int(np.count_nonzero(self.labels[term] != NO_LABEL))

    @property
    def num_targets(self) -> int:
        """The number of positions that carry the main loss term."""
        return self.supervised(next(iter(self.labels)))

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
            weight=self.weight,
            mean_target_weight=1.0 if self.target_weights is None else mean_weight(self.target_weights),
        )


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def next_token_sample(origin: str, ids: np.ndarray, supervised: np.ndarray) -> Sample:
    """Build a sample that predicts each `supervised` token of `ids` from the tokens before it."""
    if len(ids) < 2:  # Nothing can be predicted, but a sample needs a position.
        ids = np.zeros(2, np.int64)
        supervised = np.zeros(2, bool)
    ids = ids.astype(np.int64)
    labels = np.where(supervised, ids, NO_LABEL)[1:]
    return Sample(origin=origin, tokens=ids[:-1], labels={LANGUAGE_MODELLING: labels})


def segmented_sample(origin: str, sequences: Sequence[np.ndarray], labels: Mapping[str, np.ndarray]) -> Sample:
    """Build a sample in which each of the token `sequences` is a segment with positions of its own."""
    lengths = list(map(len, sequences))
    tokens = np.concatenate(sequences).astype(np.int64)
    positions = np.concatenate([np.arange(length) for length in lengths])
    segments = np.repeat(np.arange(len(lengths)), lengths)
    return Sample(origin=origin, tokens=tokens, labels=labels, positions=positions, segments=segments)


def joined_sample(sequences: Sequence[Sample], sides: Sequence[int]) -> Sample:
    """Join sequences that do not attend to each other. If any side is fully masked, the whole sample is."""
    if len(sequences) == 1:
        return sequences[0]
    (term,) = sequences[0].labels
    labels = np.concatenate([each.labels[term] for each in sequences])
    if {side for side, each in zip(sides, sequences, strict=True) if not each.is_masked} != set(sides):
        labels = np.full_like(labels, NO_LABEL)
    return replace(
        segmented_sample(sequences[0].origin, [each.tokens for each in sequences], {term: labels}),
        sides=None if len(set(sides)) == len(sides) else list(sides),
        images=[load for each in sequences for load in each.images],
    )


def source_target_sample(origin: str, source: np.ndarray, target: np.ndarray, decoder_start: int) -> Sample:
    sample = next_token_sample(origin, np.concatenate([[decoder_start], target]), np.ones(len(target) + 1, bool))
    return replace(sample, source=source.astype(np.int64) if len(source) else np.array([decoder_start]))


@dataclass(frozen=True)
class ScanReport:
    """The problems that a full scan of a dataset found, each with the origins of the affected samples."""

    masked: Mapping[str, Sequence[str]]
    """The fully masked samples, by cause."""
    truncated: Sequence[str]
    dropped: Sequence[str]
    notes: Mapping[Note, Sequence[str]] = field(default_factory=dict)


class Dataset(ABC):
    """The samples of one file or corpus."""

    name: str
    scan_report: ScanReport | None = None
    """The report, or None if the dataset is too large to scan. The loader then counts masked samples as it goes."""
    mask_cause = "no supervised token"
    """The likely cause of a fully masked sample, if the dataset was not scanned."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sample(self, index: int, epoch: int | None) -> Sample:
        """Build a sample, deterministically. `epoch` is None in evaluation."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a hash that changes when the samples do."""

    def longest(self, count: int) -> int:
        """Return the index of the longest of the first `count` samples, or any index if the lengths are similar."""
        return 0


class CountedDataset(Dataset):
    """A dataset that can describe a sample to other ranks more cheaply than it can build the sample."""

    @abstractmethod
    def counts(self, index: int, epoch: int | None) -> Counts: ...

    @abstractmethod
    def origin(self, index: int) -> str: ...

    def fields(self, index: int) -> Mapping[str, float | np.ndarray]:
        return {}

    def sequences(self, index: int, epoch: int | None) -> list[np.ndarray]:
        """Return tokens that are close enough to choose a micro-batch. The built sample decides what is shared."""
        return self.sample(index, epoch).sequences()


@dataclass(frozen=True)
class Mixture:
    """The datasets of one split, and how training samples from them."""

    datasets: Sequence[Dataset]
    weights: Sequence[float] | None = None
    """The sampling weight of each dataset. Without weights, an epoch has every sample once."""
    names: Sequence[str] | None = None
    """The name of each dataset in metrics."""
    shuffle: bool = True
    drop_last: bool = False
    contents: Mapping[str, Callable[[], str]] = field(default_factory=dict)
    """Functions that hash what the fingerprints leave out, keyed by the config key that names it."""
    warnings: Sequence[str] = ()
    """Messages about the split as a whole, such as the files that were left out."""
