"""Chooses which samples share a micro-batch. The loss does not care, so this is for speed alone."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.prefixes import in_prefix_order

LEAST_SAVING = 0.05
"""The share of a batch's tokens from which sharing prefixes pays for gathering their keys."""


@dataclass(frozen=True)
class Grouping:
    by_rank: list[list[list[int]]]
    """For each data rank, its micro-batches' samples. All have the same number of micro-batches, some perhaps empty."""
    heaviest: int
    """The tokens of the largest micro-batch, with its padding and with each shared prefix once."""
    shared_lengths: list[int] | None = None
    """The prefixes that are not run again. None where sharing is off."""


@dataclass(frozen=True)
class _Load:
    """What a grouping costs, where each micro-batch runs its prefixes once."""

    by_rank: list[list[list[int]]]
    shared_lengths: list[int]
    heaviest: int
    """The tokens of a micro-batch, which decide the peak memory."""
    slowest_rank: int
    """The tokens of a rank, which decide the step's time."""

    @classmethod
    def of(cls, by_rank: list[list[list[int]]], sequences: Sequence[Sequence[np.ndarray]]) -> "_Load":
        shared_lengths = []
        tokens = np.zeros((len(by_rank), len(by_rank[0])), int)
        for rank, number in np.ndindex(tokens.shape):
            members = [each for index in by_rank[rank][number] for each in sequences[index]]
            shared = _shared_lengths(members)
            tokens[rank, number] = sum(map(len, members)) - sum(shared)
            shared_lengths += shared
        return cls(by_rank, shared_lengths, int(tokens.max()), int(tokens.sum(1).max()))


@dataclass(frozen=True, kw_only=True)
class Grouper:
    """Every rank comes to the same grouping, and builds no sample for it."""

    packed: bool
    micro_batch_size: int | None = None
    micro_batch_tokens: int | None = None
    """One of the two must be given, and this one wins."""
    share_prefixes: Literal["auto", True, False] = False
    data_size: int = 1
    count_multiple: int = 1
    """What a rank's number of micro-batches must be a multiple of."""

    def group(self, batch: GlobalBatch) -> Grouping:
        lengths = [each.num_tokens for each in batch.counts]
        by_length = self.by_length(lengths)
        heaviest_apart = max(self._tokens([lengths[i] for i in group]) for own in by_length for group in own)
        if not self.share_prefixes:
            return Grouping(by_length, heaviest_apart)
        least = LEAST_SAVING * batch.num_tokens if self.share_prefixes == "auto" else 1
        sequences = [each.sequences() for each in batch.lazy]
        # The two sides of a pair share their prompt wherever the pair goes.
        own_lengths = [length - sum(_shared_lengths(own)) for length, own in zip(lengths, sequences, strict=True)]
        order, with_neighbour = in_prefix_order([own[0] for own in sequences])
        apart = Grouping(by_length, heaviest_apart, [])
        if sum(with_neighbour) + sum(lengths) - sum(own_lengths) < least:
            return apart

        # Neighbours share the most, but may be all the long samples. Balanced groups share what they happen to hold.
        choices = [_Load.of(replace(self, packed=True).by_length(own_lengths), sequences)]
        if sum(with_neighbour) >= least:
            neighbours = _Load.of(self._in_order(order, own_lengths, with_neighbour), sequences)
            if self.share_prefixes is True or neighbours.heaviest <= max(heaviest_apart, self.micro_batch_tokens or 0):
                choices.insert(0, neighbours)
        best = min(choices, key=lambda load: load.slowest_rank)
        return (
            Grouping(best.by_rank, best.heaviest, best.shared_lengths) if sum(best.shared_lengths) >= least else apart
        )

    def by_length(self, lengths: Sequence[int]) -> list[list[list[int]]]:
        """Packed micro-batches get about equally many tokens. Padded ones get samples of like length."""
        if self.micro_batch_tokens:
            return self._dealt(fill_evenly(lengths, self.micro_batch_tokens, self._multiple, self.packed))
        count = self._count(len(lengths))
        longest_first = sorted(range(len(lengths)), key=lambda i: -lengths[i])
        if self.packed:
            return self._dealt(_balanced_by_size(longest_first, lengths, self._size, count))
        return self._dealt(_in_equal_runs(longest_first, count))

    def _in_order(self, order: list[int], lengths: Sequence[int], shared: Sequence[int]) -> list[list[list[int]]]:
        if not self.micro_batch_tokens:
            return self._dealt(_in_equal_runs(order, self._count(len(order))))
        runs = fill_in_order([lengths[i] for i in order], shared, self.micro_batch_tokens, self._multiple)
        return self._dealt([[order[i] for i in run] for run in runs])

    def _count(self, samples: int) -> int:
        """Of the micro-batches on all ranks."""
        return round_up(math.ceil(samples / self._size), self._multiple)

    def _dealt(self, groups: list[list[int]]) -> list[list[list[int]]]:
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
    """Each sample joins the lightest group that has fewer than `size`. The heaviest group decides the peak memory."""
    groups: list[list[int]] = [[] for _ in range(count)]
    with_room = [(0, number) for number in range(count)]
    for index in order:
        tokens, number = heapq.heappop(with_room)
        groups[number].append(index)
        if len(groups[number]) < size:
            heapq.heappush(with_room, (tokens + lengths[index], number))
    return groups


def fill_in_order(lengths: Sequence[int], shared: Sequence[int], budget: int, multiple: int) -> list[list[int]]:
    """As `fill_evenly`, but of neighbours. A sample costs `shared` tokens less when it follows the one before it."""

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
    # The lowest limit that needs no more groups evens them out.
    limits = range(min(max(lengths), budget), budget + 1)
    groups = filled_to(limits[bisect_left(limits, True, key=lambda limit: len(filled_to(limit)) <= count)])
    return groups + [[] for _ in range(count - len(groups))]


def fill_evenly(lengths: Sequence[int], budget: int, multiple: int, packed: bool) -> list[list[int]]:
    """Groups of at most `budget` tokens, padding included, in a number that `multiple` divides. Some may be empty.

    A sample that is longer than the budget has a group to itself.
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
    """Each sample joins the lightest group, so that no rank or pipeline stage waits long for another."""
    groups: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
    for index in order:
        tokens, members = groups[0]
        if members and tokens + lengths[index] > budget:
            return None
        heapq.heapreplace(groups, (tokens + lengths[index], [*members, index]))
    return [members for _, members in sorted(groups, reverse=True)]


def _by_length(order: Sequence[int], lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Samples of like length go together, which wastes the least on padding."""
    groups: list[list[int]] = []
    for index in order:
        if not groups or (len(groups[-1]) + 1) * lengths[groups[-1][0]] > budget:
            groups.append([])
        groups[-1].append(index)
    return groups
