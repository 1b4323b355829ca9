"""Attention masks, as tables of the keys that each query sees.

The `attention_mask` that megatron-core passes from layer to layer is a table of blocks, `[blocks, 4]`, on the host.
A block is a run of queries in one segment: its row, its number of queries, and the start and stop of its keys.
The blocks cover all queries in order. Under causal attention, a block's last query lines up with its last key.
A line with no queries is a shared prefix: the next block sees that line's keys before its own.

Bidirectional attention with a window or a bias must know where its queries are among the keys. Its table has a fifth
column, the *trailing* keys: the number of the block's keys that come after its last query.

The table has to be a tensor, because activation recompute saves it as one.
"""

import numpy as np
import torch
from torch import Tensor

from isotron.data.batching.micro_batches import Rows
from isotron.data.samples import FILLER


def causal_mask(rows: Rows) -> Tensor:
    """Build the mask in which each token sees itself and the earlier tokens of its segment."""
    # Padding on the right counts as part of the segment before it, so that most padded rows are simply causal.
    segments = rows.segments if rows.is_packed else rows.segments.cummax(1).values
    every_column = torch.arange(segments.shape[1])
    columns = every_column if rows.is_ring else rows.columns
    is_first = segments != segments.roll(1, 1)
    if rows.branches is not None:
        is_first[0, rows.branches[:, 0]] = True
    all_starts = torch.where(is_first, every_column, 0).cummax(1).values
    starts = all_starts[:, columns]
    # A block ends with its segment, or where a context rank's columns jump to its second chunk.
    row, last, counts = _runs((starts.diff() != 0) | (columns.diff() != 1))
    table = torch.stack([row, counts, starts[row, last], columns[last] + 1], dim=1)
    return table if rows.branches is None else _with_prefixes(table, rows.branches, all_starts[0].numpy())


def _with_prefixes(table: Tensor, branches: Tensor, run_starts: np.ndarray) -> Tensor:
    """Insert, before each block, a line for each run of keys on the path from its tree's root to its branch."""
    parents = dict(branches.tolist())
    lines = []
    for block in table.tolist():
        path = [block]
        while (parent := parents.get(path[-1][2])) is not None:
            path.append([0, 0, int(run_starts[parent]), parent + 1])
        lines += reversed(path)
    return torch.tensor(lines)


def bidirectional_mask(queries: Rows, keys: Rows) -> Tensor:
    """Build the mask in which each query sees its whole segment. Filler must see something, so it sees the last."""
    segments = queries.segments[:, queries.columns]
    row, last, counts = _runs(segments.diff() != 0)
    numbers = segments[row, last]
    numbers = torch.where(numbers == FILLER, keys.segments[row, -1], numbers)
    is_seen = keys.segments[row] == numbers[:, None]
    starts = is_seen.int().argmax(1)
    return torch.stack([row, counts, starts, starts + is_seen.sum(1)], dim=1)


def located_mask(rows: Rows) -> Tensor:
    """Build the mask in which each token sees its whole segment, with trailing keys. Filler sees the filler by it."""
    segments, columns = rows.segments, rows.columns
    length = segments.shape[1]
    every_column = torch.arange(length)
    starts = torch.where(segments != segments.roll(1, 1), every_column, 0).cummax(1).values[:, columns]
    stops = torch.where(segments != segments.roll(-1, 1), every_column + 1, length).flip(1).cummin(1).values.flip(1)
    row, last, counts = _runs((starts.diff() != 0) | (columns.diff() != 1))
    stop = stops[row, columns[last]]
    return torch.stack([row, counts, starts[row, last], stop, stop - 1 - columns[last]], dim=1)


def decoding_mask(starts: Tensor, stops: Tensor) -> Tensor:
    """Build the mask for one query in each row, which sees the keys from its start to its stop."""
    return torch.stack([torch.arange(len(starts)), torch.ones_like(starts), starts, stops], dim=1)


def causal_bias(queries: int, keys: int, window: int | None, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Build the additive causal mask, `[queries, keys]`, where the queries are the last of the keys."""
    unseen = torch.full((queries, keys), -torch.inf, device=device, dtype=dtype)
    if window is None:
        return unseen.triu_(keys - queries + 1)
    return unseen.triu(keys - queries + 1) + unseen.tril_(keys - queries - window)


def window_bias(queries: int, keys: int, first: int, window: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Build the additive mask of a bidirectional window, `[queries, keys]`. The first query is at the key `first`."""
    unseen = torch.full((queries, keys), -torch.inf, device=device, dtype=dtype)
    return unseen.triu(first + window) + unseen.tril_(first - window)


def window_sides(window: int | None, is_causal: bool) -> tuple[int, int] | None:
    """Return how many keys a query sees behind it and ahead of it, which is how the libraries take a window."""
    return None if window is None else (window - 1, 0 if is_causal else window - 1)


def reversed_causal_bias(
    queries: int, keys: int, window: int | None, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Build `causal_bias` with the queries reversed. Each row is the one before it shifted, so all view one vector."""
    added = torch.full((queries + keys - 1,), -torch.inf, device=device, dtype=dtype)
    added[max(keys - (window or keys), 0) : keys] = 0
    return added.unfold(0, keys, 1)


def _runs(changes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each run's row, last column and length. `changes` marks the columns after which another run begins."""
    is_last = torch.nn.functional.pad(changes, (0, 1), value=True)
    ends = is_last.flatten().nonzero()[:, 0]
    width = is_last.shape[1]
    return ends // width, ends % width, ends.diff(prepend=torch.tensor([-1]))
