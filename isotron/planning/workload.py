"""The lengths of the samples that a run will meet, and the micro-batches that a layout makes of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from isotron.configs.model import Layout
from isotron.data.batching.grouping import Grouper
from isotron.data.batching.loaders import TrainingLoader
from isotron.data.counts import Counts

_SAMPLES_READ = 4096
_SAMPLES_DRAWN = 65536

Blocks = Counter[tuple[int, int]]
"""How many times attention runs with so many queries and keys."""


@dataclass(frozen=True)
class SampleSize:
    segments: tuple[int, ...] = ()
    source: int = 0
    targets: int = 0
    pictures: int = 0

    @classmethod
    def of(cls, counts: Counts) -> "SampleSize":
        return cls(tuple(counts.segments), counts.source or 0, counts.num_targets, counts.images)

    @property
    def tokens(self) -> int:
        return sum(self.segments)


@dataclass(frozen=True)
class MicroBatchSize:
    """With its padding, and before tensor or context ranks share it."""

    tokens: int
    source_tokens: int
    targets: int
    pictures: int
    is_packed: bool
    self_attention: Blocks
    source_attention: Blocks
    cross_attention: Blocks

    @classmethod
    def of(cls, samples: Sequence[SampleSize], is_packed: bool) -> "MicroBatchSize":
        rows = samples
        if samples and not is_packed:
            longest = SampleSize((max(each.tokens for each in samples),), max(each.source for each in samples))
            rows = [longest] * len(samples)
        return cls(
            tokens=sum(row.tokens for row in rows),
            source_tokens=sum(row.source for row in rows),
            targets=sum(sample.targets for sample in samples),
            pictures=sum(sample.pictures for sample in samples),
            is_packed=is_packed,
            self_attention=Counter((length, length) for row in rows for length in row.segments),
            source_attention=Counter((row.source, row.source) for row in rows),
            cross_attention=Counter((row.tokens, row.source) for row in rows),
        )


@dataclass(frozen=True)
class Schedule:
    """The micro-batches of all steps and data ranks."""

    members: np.ndarray
    """`[a rank's step, micro-batches, samples]`, as indices into `samples`."""
    tokens: np.ndarray
    """`[a rank's step, micro-batches]`."""
    samples: Sequence[SampleSize]
    is_packed: bool
    steps: int
    """So many rows are each rank's, one rank after the other."""

    @property
    def count(self) -> int:
        """The micro-batches of a rank's step."""
        return self.tokens.shape[1]

    @cached_property
    def typical_tokens(self) -> float:
        return float(np.median(self.tokens))

    @cached_property
    def spread(self) -> float:
        """The largest micro-batch's tokens over those of a small one."""
        real = self.tokens[self.tokens > 0]
        return float(real.max() / np.quantile(real, 0.1))

    @cached_property
    def distinct_lengths(self) -> int:
        """Of the micro-batches that the first data rank meets."""
        return len(np.unique(self.tokens[: self.steps]))

    @cached_property
    def distinct_segments(self) -> int:
        """The lengths that its attention meets."""
        if not self.is_packed:
            return self.distinct_lengths
        samples = [self.samples[index] for index in np.unique(self.members[: self.steps])]
        return len({(length, sample.source) for sample in samples for length in sample.segments})

    def heaviest(self, count: int) -> list[MicroBatchSize]:
        """The `count` micro-batches in a row that have the most tokens."""
        sums = np.pad(self.tokens, ((0, 0), (1, 0))).cumsum(1)
        windows = sums[:, count:] - sums[:, :-count]
        step, first = np.unravel_index(windows.argmax(), windows.shape)
        groups = self.members[step, first : first + count].tolist()
        return [MicroBatchSize.of([self.samples[i] for i in group if i], self.is_packed) for group in groups]


class Workload:
    """It reads the run's first steps. The lengths of a longer run's other steps are drawn from those."""

    def __init__(self, loader: TrainingLoader, steps: int, batch_size: int, is_packed: bool) -> None:
        self.steps = steps
        self._is_packed = is_packed
        self._samples = [SampleSize()]  # The first stands for filler.
        steps_read = min(steps, max(_SAMPLES_READ // batch_size, 1))
        self._batches = np.zeros((max(steps_read, min(steps, _SAMPLES_DRAWN // batch_size)), batch_size), int)
        for step in range(steps_read):
            sizes = [SampleSize.of(counts) for counts in loader.batch(step).counts]
            self._batches[step, : len(sizes)] = np.arange(len(sizes)) + len(self._samples)
            self._samples += sizes
        unread = self._batches[steps_read:]
        unread[:] = np.random.default_rng(0).integers(1, len(self._samples), unread.shape)
        self._lengths = np.array([sample.tokens + sample.source for sample in self._samples])
        self.longest = int(self._lengths.max())
        self.tokens_per_step = float(self._lengths[self._batches].sum(1).mean())
        self.segments_per_step = int(
            np.array([len(each.segments) for each in self._samples])[self._batches].sum(1).max()
        )
        self._schedule = cache(self._split)

    def schedule(self, layout: Layout, data_ranks: int) -> Schedule:
        multiple = layout.pipeline_model_parallel_size if layout.chunks_per_rank > 1 else 1
        return self._schedule(layout.micro_batch_size, layout.micro_batch_tokens, data_ranks, multiple)

    def _split(self, size: int, budget: int | None, data_ranks: int, multiple: int) -> Schedule:
        """No prefix is taken to be shared. That overstates a micro-batch of `size` samples that do share one."""
        grouper = Grouper(
            micro_batch_size=size,
            micro_batch_tokens=budget,
            packed=self._is_packed,
            data_size=data_ranks,
            count_multiple=multiple,
        )
        members = self._members(grouper)
        lengths = self._lengths[members]
        tokens = lengths.sum(2) if self._is_packed else lengths.max(2) * (members > 0).sum(2)
        return Schedule(members, tokens, self._samples, self._is_packed, len(self._batches))

    def _members(self, grouper: Grouper) -> np.ndarray:
        by_rank: list[list[list[np.ndarray]]] = [[] for _ in range(grouper.data_size)]
        for batch in self._batches:
            batch = batch[batch > 0]
            for own, groups in zip(by_rank, grouper.by_length(self._lengths[batch].tolist()), strict=True):
                own.append([batch[group] for group in groups])
        turns = [turn for own in by_rank for turn in own]
        widest = max(len(group) for turn in turns for group in turn)
        members = np.zeros((len(turns), max(map(len, turns)), widest), int)
        for number, turn in enumerate(turns):
            for place, group in enumerate(turn):
                members[number, place, : len(group)] = group
        return members
