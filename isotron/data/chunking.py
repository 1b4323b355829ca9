"""Splits a stream into lists, for work that is faster on many items at once."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def in_batches(
    items: Iterable[T], size: int = 1024, size_of: Callable[[T], int] = lambda _: 0, max_total_size: int = 2**22
) -> Iterator[list[T]]:
    """Yield lists of up to `size` items. A list ends early at `max_total_size`, which bounds memory use."""
    batch = []
    total_size = 0
    for item in items:
        batch.append(item)
        total_size += size_of(item)
        if len(batch) == size or total_size >= max_total_size:
            yield batch
            batch = []
            total_size = 0
    if batch:
        yield batch
