"""The lengths of the samples that a run will meet, and the micro-batches that a layout makes of them."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import cycle, zip_longest
from operator import attrgetter

import numpy as np

from isotron.configs.layout import Layout
from isotron.configs.model import prefix_sharing
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.grouping import Grouper
from isotron.data.batching.loaders import Loader
from isotron.data.batching.prefixes import in_prefix_order
from isotron.data.samples import Counts
from isotron.errors import IsotronError
from isotron.nn.sublayer import Lengths
from isotron.parallel.cluster import Cluster
from isotron.planning.weights import Spec, Weights

_SAMPLES_READ = 4096
_SAMPLES_SIMULATED = 65536
_SAMPLES_FOR_A_CHOICE = 256
_MOST_STEPS_FOR_A_CHOICE = 8
_LENGTHS_IN_A_LONG_RUN = 1000
_tokens = attrgetter("tokens")


@dataclass(frozen=True)
class SampleSize:
    segments: tuple[int, ...] = ()
    source: int = 0
    targets: int = 0
    images: int = 0
    prefixes: tuple[int, ...] = ()
    """The length of the prefix that each segment of a chat shares with the segment before it."""

    @classmethod
    def of(cls, counts: Counts, shares: bool = False) -> "SampleSize":
        """Size a sample. With `shares`, the prefixes that the sequences of one chat have in common count once."""
        prefixes = tuple(counts.repeated or ()) if shares else ()
        segments = tuple(length - prefix for length, prefix in zip_longest(counts.segments, prefixes, fillvalue=0))
        return cls(segments, counts.source or 0, counts.num_targets, counts.images, prefixes)

    @property
    def attention(self) -> list[tuple[int, int]]:
        """The queries and the keys of each segment."""
        pairs = zip_longest(self.segments, self.prefixes, fillvalue=0)
        return [(length, prefix + length) for length, prefix in pairs if length or not prefix]

    @cached_property
    def positions(self) -> int:
        """The tokens apart from an encoder's source."""
        return sum(self.segments)

    @cached_property
    def tokens(self) -> int:
        return self.positions + self.source

    def cut_to(self, tokens: int) -> "SampleSize":
        share = tokens / self.tokens
        segments = tuple(math.ceil(share * length) for length in self.segments)
        source, targets, images = (round(share * each) for each in (self.source, self.targets, self.images))
        return SampleSize(segments, source, targets, images, tuple(round(share * each) for each in self.prefixes))


@dataclass(frozen=True)
class MicroBatchSize:
    """A micro-batch's sizes, with its padding, and before tensor or context ranks split it."""

    lengths: Lengths
    targets: int
    images: int

    @classmethod
    def of(cls, samples: Sequence[SampleSize], is_packed: bool) -> "MicroBatchSize":
        rows = samples
        if samples and not is_packed:
            longest = SampleSize((max(each.positions for each in samples),), max(each.source for each in samples))
            rows = [longest] * len(samples)
        blocks = Counter(block for row in rows for block in row.attention)
        lengths = Lengths(blocks, Counter((row.positions, row.source) for row in rows), is_packed)
        return cls(lengths, sum(each.targets for each in samples), sum(each.images for each in samples))

    @property
    def tokens(self) -> int:
        """The tokens of all rows and of their sources."""
        return self.lengths.tokens + self.lengths.source_tokens


@dataclass(frozen=True)
class Load:
    """The facts about a run's micro-batches that decide a rank's memory."""

    heaviest: Sequence[MicroBatchSize]
    """The heaviest micro-batch of any rank's step, the heaviest second one, and so on."""
    distinct_lengths: int
    """The number of different micro-batch lengths that a rank meets."""


@dataclass(frozen=True)
class StepSchedule:
    """The micro-batches of some steps, on all data ranks."""

    members: np.ndarray
    """Indices into `samples`, `[steps, ranks, micro-batches, samples]`. 0 stands for no sample."""
    tokens: np.ndarray
    """The tokens of each micro-batch, `[steps, ranks, micro-batches]`."""
    counts: np.ndarray
    """The number of micro-batches that each rank runs, for each step."""
    samples: Sequence[SampleSize]
    is_packed: bool

    @property
    def heaviest_of_steps(self) -> np.ndarray:
        return self.tokens.max((1, 2))

    def load(self, steps: np.ndarray, most_in_flight: int) -> Load:
        """Summarise the steps that the mask `steps` selects. The distinct lengths are counted over all steps."""
        tokens = self.tokens[steps].reshape(-1, self.tokens.shape[2])
        members = self.members[steps].reshape(*tokens.shape, -1)
        heaviest = []
        for columns in (-tokens).argsort(1).T[: min(most_in_flight, self.counts[steps].max())]:
            row = tokens[np.arange(len(tokens)), columns].argmax()
            samples = [self.samples[index] for index in members[row, columns[row]] if index]
            heaviest.append(MicroBatchSize.of(samples, self.is_packed))
        return Load(heaviest, distinct_lengths=len(np.unique(self.tokens[:, 0])))


class Workload:
    """A sample of a run's steps, which represents all of them."""

    def __init__(self, batches: Sequence[Sequence[SampleSize]], is_packed: bool, prefix_tokens: float = 0) -> None:
        self._batches = batches
        self._is_packed = is_packed
        self.prefix_tokens = prefix_tokens
        """The mean length of the prefix that a sample can share with another. Each micro-batch runs it again."""
        self._samples = sorted({sample for batch in batches for sample in batch}, key=_longest_first)
        self.shortest = self._samples[-1].tokens
        self.longest = self._samples[0]
        """The longest sample of these steps, or of all the data if that is known."""
        self.longest_origin: str | None = None
        self._schedule = cache(self._split)
        self.filled = cache(self._fill)

    @classmethod
    def of(cls, batches: Sequence[GlobalBatch], spec: Spec) -> "Workload":
        config = spec.config
        shared = [0]
        if _shares(batches, spec):
            firsts = [[sample.sequences()[0] for sample in batch.lazy] for batch in batches]
            shared = [length for sequences in firsts for length in in_prefix_order(sequences)[1]]
        return cls(_sizes(batches, spec), config.data.packed_sequence is not False, float(np.mean(shared)))

    @classmethod
    def sampled(cls, loader: Loader, spec: Spec) -> "Workload":
        """Read the first few steps and the longest sample. The result does not depend on how long the run is."""
        steps = min(max(_SAMPLES_FOR_A_CHOICE // spec.config.global_batch_size, 1), _MOST_STEPS_FOR_A_CHOICE)
        batches = _read(loader, min(steps, len(loader)))
        workload = cls.of(batches, spec)
        shares = _shares(batches, spec)
        sizes = [(SampleSize.of(each.counts, shares), each.origin) for each in loader.longest_samples()]
        longest, origin = max(sizes, key=lambda each: each[0].tokens)
        if longest.tokens >= workload.longest.tokens:
            workload.longest = longest
            workload.longest_origin = origin
        return workload

    @classmethod
    def of_run(cls, loader: Loader, steps: int, spec: Spec) -> "Workload":
        """Read the first steps of a run. Its other steps are sampled from those, and include the longest sample."""
        batch_size = spec.config.global_batch_size
        first_batches = _read(loader, min(steps, max(_SAMPLES_READ // batch_size, 1)))
        shares = _shares(first_batches, spec)
        batches = _sizes(first_batches, spec)
        if steps > len(batches):
            read = [sample for batch in batches for sample in batch]
            shape = max(min(steps, _SAMPLES_SIMULATED // batch_size) - len(batches), 1), batch_size
            batches += [[read[i] for i in row] for row in np.random.default_rng(0).integers(len(read), size=shape)]
            batches[-1][0] = max((SampleSize.of(each.counts, shares) for each in loader.longest_samples()), key=_tokens)
        return cls(batches, spec.config.data.packed_sequence is not False)

    @cached_property
    def batch_size(self) -> int:
        return max(map(len, self._batches))

    @cached_property
    def tokens_per_step(self) -> float:
        return float(np.mean([sum(map(_tokens, batch)) for batch in self._batches]))

    @cached_property
    def segments_per_step(self) -> int:
        return max(sum(len(sample.segments) for sample in batch) for batch in self._batches)

    @cached_property
    def longest_of_a_typical_step(self) -> float:
        return float(np.median([max(map(_tokens, batch)) for batch in self._batches]))

    @cached_property
    def all_samples(self) -> MicroBatchSize:
        """The sizes of all steps together, without padding."""
        return MicroBatchSize.of([sample for batch in self._batches for sample in batch], is_packed=True)

    def most_tokens(self, samples: int) -> int:
        """Bound the tokens of a micro-batch of so many samples."""
        return min(samples, self.batch_size) * self.longest.tokens

    def schedule(self, layout: Layout, tokens: int | None, data_ranks: int) -> StepSchedule:
        """Split the steps as training would. It assumes that samples share no prefix."""
        multiple = layout.pipeline_model_parallel_size if layout.chunks_per_rank > 1 else 1
        return self._schedule(None if tokens else layout.micro_batch_size, tokens, data_ranks, multiple)

    def _fill(self, tokens: int, count: int) -> Load:
        """Make the load of a long run in which `count` micro-batches in a row are full, and of the longest samples."""
        samples: list[SampleSize] = []
        room = tokens
        for sample in cycle([self.longest, *self._samples] if self._is_packed else [self.longest]):
            samples.append(sample if sample.tokens <= room else sample.cut_to(room))
            room -= sample.tokens
            if room <= 0:
                break
        batch = MicroBatchSize.of(samples, is_packed=True)  # Padded rows of one length need what packed ones do.
        batch = replace(batch, lengths=replace(batch.lengths, is_packed=self._is_packed))
        return Load([batch] * count, 1 if self.longest.tokens == self.shortest else _LENGTHS_IN_A_LONG_RUN)

    def _split(self, size: int | None, tokens: int | None, data_ranks: int, multiple: int) -> StepSchedule:
        grouper = Grouper(
            micro_batch_size=size,
            micro_batch_tokens=tokens,
            packed=self._is_packed,
            data_size=data_ranks,
            count_multiple=multiple,
        )
        steps = [grouper.by_length(list(map(_tokens, batch))) for batch in self._batches]
        counts = np.array([len(by_rank[0]) for by_rank in steps])
        widest = max(len(group) for by_rank in steps for own in by_rank for group in own)
        members = np.zeros((len(steps), data_ranks, counts.max(), widest), int)
        samples = [SampleSize()]
        for step, (batch, by_rank) in enumerate(zip(self._batches, steps, strict=True)):
            for rank, own in enumerate(by_rank):
                for number, group in enumerate(own):
                    members[step, rank, number, : len(group)] = [len(samples) + index for index in group]
            samples += batch
        lengths = np.array(list(map(_tokens, samples)))[members]
        sizes = lengths.sum(3) if self._is_packed else lengths.max(3) * (members > 0).sum(3)
        return StepSchedule(members, sizes, counts, samples, self._is_packed)


@dataclass(frozen=True)
class Estimator:
    """The job that the memory model and the time model estimate."""

    spec: Spec
    weights: Weights
    workload: Workload
    cluster: Cluster
    trains: bool
    """False for validation, which keeps no gradients, no optimizer and no activations."""

    @property
    def _on_cpu(self) -> bool:
        return self.cluster.accelerator == "cpu"

    @property
    def _itemsize(self) -> int:
        return self.cluster.dtype.itemsize

    @property
    def _hidden_size(self) -> int:
        return max(stack.hidden_size for stack in self.spec.architecture.stacks().values())


def _read(loader: Loader, steps: int) -> list[GlobalBatch]:
    """Make the first steps' batches. A later batch that cannot be made is left to fail at its own step."""
    batches = [loader.batch(0)]
    with suppress(IsotronError):
        for step in range(1, steps):
            batches.append(loader.batch(step))
    return batches


def _shares(batches: Sequence[GlobalBatch], spec: Spec) -> bool:
    config = spec.config
    return bool(prefix_sharing(config, spec.architecture)) and (batches[0].is_for_evaluation or not config.dropout_keys)


def _sizes(batches: Sequence[GlobalBatch], spec: Spec) -> list[list[SampleSize]]:
    shares = _shares(batches, spec)
    return [[SampleSize.of(counts, shares) for counts in batch.counts] for batch in batches]


def _longest_first(sample: SampleSize) -> tuple[object, ...]:
    return -sample.tokens, sample.segments, -sample.targets, -sample.images, sample.prefixes
