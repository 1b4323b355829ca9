"""Chooses which samples share a micro-batch. The choice affects speed and memory, never the loss."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.prefixes import in_prefix_order

MIN_SAVING = 0.05
"""The fraction of a batch's tokens that prefix sharing must save to pay for gathering the shared keys."""


@dataclass(frozen=True)
class Grouping:
    by_rank: list[list[list[int]]]
    """Sample indices by data rank and micro-batch. All ranks have equally many micro-batches; some may be empty."""
    heaviest: int
    """The token count of the largest micro-batch, including padding and counting each shared prefix once."""
    shared_lengths: list[int] | None = None
    """The lengths of the shared prefixes that are not run again, or None if sharing is off."""
    slowest_rank: int = 0
    """The token count of the busiest rank, which determines the step time. Only `sharing` computes it."""

    @classmethod
    def sharing(cls, by_rank: list[list[list[int]]], sequences: Sequence[Sequence[np.ndarray]]) -> "Grouping":
        """Measure a grouping in which each micro-batch runs its shared prefixes once."""
        shared_lengths = []
        tokens = np.zeros((len(by_rank), len(by_rank[0])), int)
        for rank, number in np.ndindex(tokens.shape):
            members = [each for index in by_rank[rank][number] for each in sequences[index]]
            shared = _shared_lengths(members)
            tokens[rank, number] = sum(map(len, members)) - sum(shared)
            shared_lengths += shared
        return cls(by_rank, int(tokens.max()), shared_lengths, int(tokens.sum(1).max()))


@dataclass(frozen=True, kw_only=True)
class Grouper:
    """Groups samples without building them, so that every rank cheaply computes the same grouping."""

    packed: bool
    micro_batch_size: int | None = None
    micro_batch_tokens: int | None = None
    """This limit or `micro_batch_size` must be set. This one takes precedence."""
    share_prefixes: Literal["auto", True, False] = False
    data_size: int = 1
    count_multiple: int = 1
    """The number of micro-batches on a rank must be a multiple of this."""

    def group(self, batch: GlobalBatch) -> Grouping:
        lengths = [each.num_tokens for each in batch.counts]
        by_length = self.by_length(lengths)
        unshared_peak = max(self._tokens([lengths[i] for i in group]) for own in by_length for group in own)
        if not self.share_prefixes:
            return Grouping(by_length, unshared_peak)
        min_saving = MIN_SAVING * batch.num_tokens if self.share_prefixes == "auto" else 1
        sequences = [each.sequences() for each in batch.lazy]
        # The two sides of a pair share their prompt in any grouping.
        own_lengths = [length - sum(_shared_lengths(own)) for length, own in zip(lengths, sequences, strict=True)]
        order, with_neighbour = in_prefix_order([own[0] for own in sequences])
        unshared = Grouping(by_length, unshared_peak, [])
        if sum(with_neighbour) + sum(lengths) - sum(own_lengths) < min_saving:
            return unshared

        # Neighbours in prefix order share the most, but may put all long samples together. So try balanced groups too.
        choices = [Grouping.sharing(replace(self, packed=True).by_length(own_lengths), sequences)]
        if sum(with_neighbour) >= min_saving:
            neighbours = Grouping.sharing(self._in_order(order, own_lengths, with_neighbour), sequences)
            if self.share_prefixes is True or neighbours.heaviest <= max(unshared_peak, self.micro_batch_tokens or 0):
                choices.insert(0, neighbours)
        best = min(choices, key=lambda choice: choice.slowest_rank)
        return unshared if sum(best.shared_lengths or ()) < min_saving else best

    def by_length(self, lengths: Sequence[int]) -> list[list[list[int]]]:
        """Balance the token counts of packed micro-batches, or group samples of similar length for padded ones."""
        if self.micro_batch_tokens:
            return self._by_rank(fill_evenly(lengths, self.micro_batch_tokens, self._multiple, self.packed))
        count = self._count(len(lengths))
        longest_first = sorted(range(len(lengths)), key=lambda i: -lengths[i])
        if self.packed:
            return self._by_rank(_balanced_by_size(longest_first, lengths, self._size, count))
        return self._by_rank(_in_equal_runs(longest_first, count))

    def _in_order(self, order: list[int], lengths: Sequence[int], shared: Sequence[int]) -> list[list[list[int]]]:
        if not self.micro_batch_tokens:
            return self._by_rank(_in_equal_runs(order, self._count(len(order))))
        runs = fill_in_order([lengths[i] for i in order], shared, self.micro_batch_tokens, self._multiple)
        return self._by_rank([[order[i] for i in run] for run in runs])

    def _count(self, samples: int) -> int:
        """Count the micro-batches on all ranks together."""
        return round_up(math.ceil(samples / self._size), self._multiple)

    def _by_rank(self, groups: list[list[int]]) -> list[list[list[int]]]:
        return [groups[rank :: self.data_size] for rank in range(self.data_size)]

    def _tokens(self, lengths: Sequence[int]) -> int:
        return sum(lengths) if self.packed else len(lengths) * max(lengths, default=0)

    @property
    def _size(self) -> int:
        assert self.micro_batch_size is not None
        return self.micro_batch_size

    @property
    def _multiple(self) -> int:
        return self.data_size * self.count_multiple


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _shared_lengths(sequences: Sequence[np.ndarray]) -> list[int]:
    return [length for length in in_prefix_order(sequences)[1] if length] if len(sequences) > 1 else []


def _in_equal_runs(order: Sequence[int], count: int) -> list[list[int]]:
    return [run.tolist() for run in np.array_split(np.array(order, int), count)]


def _balanced_by_size(order: Sequence[int], lengths: Sequence[int], size: int, count: int) -> list[list[int]]:
    """Add each sample to the lightest group with fewer than `size` samples, which keeps peak memory low."""
    groups: list[list[int]] = [[] for _ in range(count)]
    with_room = [(0, number) for number in range(count)]
    for index in order:
        tokens, number = heapq.heappop(with_room)
        groups[number].append(index)
        if len(groups[number]) < size:
            heapq.heappush(with_room, (tokens + lengths[index], number))
    return groups


def fill_in_order(lengths: Sequence[int], shared: Sequence[int], budget: int, multiple: int) -> list[list[int]]:
    """Group like `fill_evenly`, but in order. Sample `i` costs `shared[i]` fewer tokens after sample `i - 1`."""

    def filled_to(limit: int) -> list[list[int]]:
        groups: list[list[int]] = []
        tokens = 0
        for index, length in enumerate(lengths):
            tokens += length - shared[index]
            if not groups or tokens > limit:
                groups.append([])
                tokens = length
            groups[-1].append(index)
        return groups

    count = round_up(len(filled_to(budget)), multiple)
    # Even out the groups by finding the lowest limit that needs no extra group.
    limits = range(min(max(lengths), budget), budget + 1)
    groups = filled_to(limits[bisect_left(limits, True, key=lambda limit: len(filled_to(limit)) <= count)])
    return groups + [[] for _ in range(count - len(groups))]


def fill_evenly(lengths: Sequence[int], budget: int, multiple: int, packed: bool) -> list[list[int]]:
    """Make groups of at most `budget` tokens, including padding. Their number is a multiple of `multiple`.

    Some groups may be empty. A sample that is longer than the budget gets a group of its own.
    """
    longest_first = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    if not packed:
        groups = _by_length(longest_first, lengths, budget)
        return groups + [[] for _ in range(-len(groups) % multiple)]
    count = multiple * -(-sum(min(length, budget) for length in lengths) // (budget * multiple))
    while (even := _balanced(longest_first, lengths, budget, count)) is None:
        count += multiple * max(count // (16 * multiple), 1)
    return even


def _balanced(order: Sequence[int], lengths: Sequence[int], budget: int, count: int) -> list[list[int]] | None:
    """Add each sample to the lightest group, so that ranks and stages wait little. Return None if one overflows."""
    groups: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
    for index in order:
        tokens, members = groups[0]
        if members and tokens + lengths[index] > budget:
            return None
        heapq.heapreplace(groups, (tokens + lengths[index], [*members, index]))
    return [members for _, members in sorted(groups, reverse=True)]


def _by_length(order: Sequence[int], lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Group samples of similar length, which minimizes padding."""
    groups: list[list[int]] = []
    for index in order:
        if not groups or (len(groups[-1]) + 1) * lengths[groups[-1][0]] > budget:
            groups.append([])
        groups[-1].append(index)
    return groups
