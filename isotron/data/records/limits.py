"""The limits on records and the files that hold them. docs/limits.md states them for users."""

from collections.abc import Mapping
from typing import Any

MAX_RECORD_CHARACTERS = 2**24
MAX_ROW_BYTES = 2**27
"""The size limit for a Parquet or Arrow row, which may hold whole images."""
MAX_FIELDS = 100_000
MAX_NESTING = 100
MAX_VALUES = 2_000_000
"""The limit on the texts, numbers, lists and objects in a record, at any depth."""
MAX_ITEMS = 10_000
"""The limit on each of a record's lists of turns, parts, tools, calls, segments, images or documents."""
MAX_WORDS = 250_000
MAX_COPIES = 250_000
"""The limit on the documents and fields that are repeated across the samples of one record."""
MAX_LABEL_CHARACTERS = 1_000
MAX_EXPANSION = 500
"""The highest compression ratio for a file that expands to more than `ANY_EXPANSION_UP_TO` bytes."""
ANY_EXPANSION_UP_TO = 2**26

_CONTAINERS = (list, tuple, Mapping)

TOO_LARGE = f"has more than {MAX_RECORD_CHARACTERS:,} characters, which is the limit for a record."
TOO_DEEP = f"is nested more than {MAX_NESTING} deep, which is the limit."
EXPANDS_TOO_FAR = f"the file expands to more than {MAX_EXPANSION} times its size, which is the limit."


def too_many(things: str, limit: int) -> str:
    return f"has more than {limit:,} {things}, which is the limit."


def expands_too_far(expanded: int, stored: int) -> bool:
    return expanded > max(ANY_EXPANSION_UP_TO, MAX_EXPANSION * stored)


def size_problem(value: Any) -> str | None:
    """Describe the limit that a list or an object exceeds, if any. This does not recurse, so any depth is safe."""
    level: list[Any] = [[value]]
    count = -1
    for _ in range(MAX_NESTING + 1):
        count += sum(map(len, level))
        if count > MAX_VALUES:
            return too_many("values", MAX_VALUES)
        children = (child for each in level for child in (each.values() if isinstance(each, Mapping) else each))
        level = [child for child in children if not isinstance(child, str) and isinstance(child, _CONTAINERS)]
        if not level:
            return None
    return TOO_DEEP
