"""Groups samples into micro-batches by their tokens. The loss does not care, so this is for speed alone."""

import heapq
from collections.abc import Sequence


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
