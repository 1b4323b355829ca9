"""Cuts a mask's blocks into the tiles that the programs of the Triton attention kernels work on.

All rows are concatenated. A *span* is a range of queries that may see a range of keys: first query, query stop, first
key, key stop, and the shift that takes its keys' indices to their positions in the sample. Within a span, causality
and the window follow from positions. A tile is a range of queries, or of keys, with the spans inside it.

A forest of prefixes is laid out depth first, so all branches of a prefix make one span with it, and no key is copied.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from isotron.nn.attention.blocks import Blocks

_QUERIES, _KEYS, _SHIFT = 0, 2, 4
"""Columns of a table of spans. A range's stop is in the column after its start."""
_UNLIMITED = 2**30


@dataclass(frozen=True)
class Tiles:
    bounds: Tensor
    """`[tiles, 4]`: the start and stop of each tile's own tokens, and of its lines in `spans`."""
    spans: Tensor


class Tiling:
    """The tiles of one mask, of at most `height` queries and `width` keys. They are built once for all layers."""

    def __init__(self, blocks: Blocks, num_keys: int, height: int, width: int) -> None:
        self._blocks = blocks
        self._width = width
        self.behind = blocks.window - 1 if blocks.window else _UNLIMITED
        self.ahead = 0 if blocks.is_causal else self.behind
        """The farthest that a key may be behind its query, and ahead of it."""

        counts, key_counts = blocks.sizes
        positions = _ranges(counts) + (key_counts - blocks.trailing - counts).repeat(counts)
        self.positions = blocks.on_device(positions)
        """Each query's position, counted from the first key of its block."""

        lines = _lines(blocks)
        # Between two of these edges, all keys are in the same blocks.
        self._run_edges = np.unique(np.append([0, num_keys], lines[:, _KEYS : _KEYS + 2]))
        spans = _joined(_cut(lines, _KEYS, self._run_edges)[0])
        edges = _subdivided(_tree_edges(spans, len(positions)), height)
        self._spans = self._visible(_cut(spans, _QUERIES, edges)[0], positions)
        self.query_tiles = self._tiles(self._spans, _QUERIES, edges)

    @cached_property
    def key_tiles(self) -> Tiles:
        """The tiles of the backward pass. Keys that no query sees have tiles too, without spans."""
        edges = _subdivided(self._run_edges, self._width)
        spans, tile = _cut(self._spans, _KEYS, edges)
        spans[:, _KEYS], spans[:, _KEYS + 1] = edges[tile], edges[tile + 1]
        return self._tiles(_joined(spans), _KEYS, edges)

    def _visible(self, spans: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Drop the keys that causality or the window hides from all queries of a span."""
        positions = np.append(positions, 0)  # reduceat needs an element at the last stop.
        ranges = spans[:, _QUERIES : _QUERIES + 2].flatten()
        first = np.minimum.reduceat(positions, ranges)[::2] - self.behind
        last = np.maximum.reduceat(positions, ranges)[::2] + self.ahead
        first -= first % 4  # A dropout draw serves four keys.
        spans[:, _KEYS] = np.maximum(spans[:, _KEYS], first - spans[:, _SHIFT])
        spans[:, _KEYS + 1] = np.minimum(spans[:, _KEYS + 1], last + 1 - spans[:, _SHIFT])
        return spans[spans[:, _KEYS] < spans[:, _KEYS + 1]]

    def _tiles(self, spans: np.ndarray, axis: int, edges: np.ndarray) -> Tiles:
        """Group the spans by tile. The tiles with the most work come first, so that the GPU ends on short ones."""
        spans = spans[spans[:, axis].argsort(kind="stable")]
        lines = spans[:, axis].searchsorted(edges)
        other = _KEYS if axis == _QUERIES else _QUERIES
        work = np.diff(np.append(0, (spans[:, other + 1] - spans[:, other]).cumsum())[lines])
        bounds = np.stack([edges[:-1], edges[1:], lines[:-1], lines[1:]], 1)[(-work).argsort(kind="stable")]
        return Tiles(self._blocks.on_device(bounds), self._blocks.on_device(spans))


def _lines(blocks: Blocks) -> np.ndarray:
    """Return a span for each line of the mask that has keys."""
    counts, starts, lengths, _ = blocks.flat_lines()
    block = (counts > 0).cumsum() - (counts > 0)  # A prefix's line belongs to the next block.
    queries, keys = (np.append(0, sizes.cumsum()) for sizes in blocks.sizes)
    first_positions = lengths.cumsum() - lengths - keys[block]
    spans = np.stack([queries[block], queries[block + 1], starts, starts + lengths, first_positions - starts], 1)
    return spans[lengths > 0]


def _tree_edges(spans: np.ndarray, num_queries: int) -> np.ndarray:
    """Return the edges between queries that no span crosses. Separate samples then get separate tiles."""
    starts, stops = spans[spans[:, _QUERIES].argsort(), _QUERIES : _QUERIES + 2].T
    reached = np.maximum.accumulate(stops)
    return np.concatenate([[0], starts[1:][starts[1:] >= reached[:-1]], [num_queries]])


def _cut(spans: np.ndarray, axis: int, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut the spans at `edges` along one axis. Return the pieces, and the index of the edge before each."""
    first = edges.searchsorted(spans[:, axis], "right") - 1
    counts = edges.searchsorted(spans[:, axis + 1]) - first
    pieces = spans.repeat(counts, 0)
    before = first.repeat(counts) + _ranges(counts)
    pieces[:, axis] = np.maximum(pieces[:, axis], edges[before])
    pieces[:, axis + 1] = np.minimum(pieces[:, axis + 1], edges[before + 1])
    return pieces, before


def _joined(spans: np.ndarray) -> np.ndarray:
    """Join the spans that have the same keys and adjacent queries."""
    spans = spans[np.lexsort((spans[:, _QUERIES], spans[:, _KEYS]))]
    continues = (spans[1:, _KEYS:] == spans[:-1, _KEYS:]).all(1) & (spans[1:, _QUERIES] == spans[:-1, _QUERIES + 1])
    joined = spans[np.append(True, ~continues)]
    joined[:, _QUERIES + 1] = spans[np.append(~continues, True), _QUERIES + 1]
    return joined


def _subdivided(edges: np.ndarray, size: int) -> np.ndarray:
    """Add an edge every `size` tokens after each of `edges`."""
    counts = -(-np.diff(edges) // size)
    return np.append(edges[:-1].repeat(counts) + size * _ranges(counts), edges[-1])


def _ranges(counts: np.ndarray) -> np.ndarray:
    """Concatenate `range(count)` for each of `counts`."""
    return np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
