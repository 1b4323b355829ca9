"""Turns a mask's table of blocks into the forms that the attention kernels take."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from isotron.data.batching.transfer import to_device
from isotron.nn.attention.masks import causal_bias, window_bias

MAX_GATHERED_ROWS = 4
"""The most keys to gather at a time, in row lengths. Gathering copies a prefix's keys for each of its branches."""


@dataclass(frozen=True)
class Sequences:
    """The blocks as variable-length kernels take them, with all rows concatenated."""

    query_offsets: Tensor
    key_offsets: Tensor
    max_queries: int
    max_keys: int
    key_index: Tensor | None = None
    """The keys to gather first, where blocks share keys or leave some out."""
    key_lengths: Tensor | None = None
    """Each block's number of keys, if the keys are read in place and have gaps between the blocks."""

    def gathered(self, keys: Tensor) -> Tensor:
        """Gather concatenated keys or values. A key's gradients from all its blocks are summed in fp32."""
        if self.key_index is None:
            return keys
        wide = keys.to(torch.promote_types(keys.dtype, torch.float32)) if keys.requires_grad else keys
        return wide.index_select(0, self.key_index).to(keys.dtype)


@dataclass(frozen=True, eq=False)
class Blocks:
    """A mask, and the forms of it that the kernels need. Each form is made once for all layers."""

    table: np.ndarray
    """The mask's first four columns."""
    row_length: int
    """The length of a row of keys. In a cache, not all of it is in use."""
    is_causal: bool
    window: int | None
    device: torch.device
    located: np.ndarray | None = None
    """The mask's fifth column, if it has one."""
    _sights: dict[tuple[int, int, int, torch.dtype], Tensor] = field(default_factory=dict)

    @staticmethod
    def of(mask: Tensor, row_length: int, is_causal: bool, window: int | None, device: torch.device) -> "Blocks":
        # Tensors that are made in inference mode cannot be used for training.
        is_inference = torch.is_inference_mode_enabled()
        return _cached_blocks(
            mask.numpy().tobytes(), mask.shape[1], row_length, is_causal, window, device, is_inference
        )

    @cached_property
    def keys_in_use(self) -> int:
        return int(self.table[:, 3].max())

    @cached_property
    def has_prefixes(self) -> bool:
        return not self.table[:, 1].all()

    @cached_property
    def is_square(self) -> bool:
        """True if every block has a query for each of its keys, and every key is in one block."""
        counts, _, lengths, total = self.flat_lines()
        return bool((counts == lengths).all() and counts.sum() == total)

    @cached_property
    def trailing(self) -> np.ndarray:
        """The number of each block's keys that come after its last query."""
        return np.zeros_like(self.sizes[0]) if self.located is None else self.located

    @cached_property
    def hides_keys(self) -> bool:
        """True if some block is longer than the window."""
        return self.window is not None and bool(self.sizes[1].max() > self.window)

    @cached_property
    def has_shifted_window(self) -> bool:
        """True if flash attention would misplace the window, since it puts a block's last query at its last key."""
        return self.hides_keys and bool(self.trailing.any())

    @cached_property
    def repeats_keys(self) -> bool:
        """True if a kernel that needs each block's keys contiguous would copy them many times."""
        return self.has_prefixes or bool(self.sizes[1].sum() > MAX_GATHERED_ROWS * self.flat_lines()[3])

    @cached_property
    def sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each block's number of queries and of keys, those of its prefix included."""
        _, counts, starts, stops = self.table.T
        is_block = counts > 0
        return counts[is_block], np.diff((stops - starts).cumsum()[is_block], prepend=0)

    @cached_property
    def parts(self) -> list["Blocks"]:
        """Runs of blocks that each gather at most about `MAX_GATHERED_ROWS` rows of keys."""
        if not self.has_prefixes:
            return [self]
        last_lines = self.table[:, 1].nonzero()[0]
        first_lines = np.append(0, last_lines[:-1] + 1)
        cuts = []
        gathered = 0
        for first, last, keys in zip(first_lines, last_lines, self.sizes[1], strict=True):
            gathered += keys
            if first < last and gathered > MAX_GATHERED_ROWS * self.row_length:
                cuts.append(first)
                gathered = keys
        return [replace(self, table=table) for table in np.split(self.table, cuts)] if cuts else [self]

    def each(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Split `[rows, length, heads, channels]` into each block's `[1, length, heads, channels]`."""
        counts, lengths = (sizes.tolist() for sizes in self.sizes)
        # One split, not a slice for each block: every slice's gradient would be as large as the whole row.
        keys, values = (self.sequences.gathered(each.flatten(0, 1))[None].split(lengths, 1) for each in (key, value))
        return zip(query.flatten(0, 1)[None].split(counts, 1), keys, values, strict=True)

    def first_in_window(self, queries: int, keys: int) -> int:
        """Return the first key that any of a block's queries sees."""
        return max(keys - queries - self.window + 1, 0) if self.window else 0

    def sight(self, queries: int, keys: int, dtype: torch.dtype, trailing: int = 0) -> Tensor:
        """Return a block's additive mask. It is cached, because each layer saves it for its backward pass."""
        if (name := (queries, keys, trailing, dtype)) not in self._sights:
            self._sights[name] = (
                window_bias(queries, keys, keys - trailing - queries, self.window, self.device, dtype)
                if self.window and not self.is_causal
                else causal_bias(queries, keys, self.window, self.device, dtype)
            )
        return self._sights[name]

    @cached_property
    def sequences(self) -> Sequences:
        """The form for keys that are consecutive, or are gathered so that they are."""
        _, starts, lengths, total = self.flat_lines()
        offsets = _offsets(lengths)
        key_index = None
        if offsets[-1] != total or (starts != offsets[:-1]).any():
            key_index = self.on_device(np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths))
        queries, keys = self.sizes
        return Sequences(
            self.on_device(_offsets(queries)),
            self.on_device(_offsets(keys)),
            int(queries.max()),
            int(keys.max()),
            key_index,
        )

    @cached_property
    def sequences_in_place(self) -> Sequences:
        """The form for a cache, which is too large to gather for each token. It has no backward pass."""
        counts, starts, lengths, total = self.flat_lines()
        return Sequences(
            self.on_device(_offsets(counts)),
            self.on_device(np.append(starts, total)),
            int(counts.max()),
            int(lengths.max()),
            key_lengths=self.on_device(lengths),
        )

    @cached_property
    def dense(self) -> Tensor | None:
        """The boolean mask, `[rows, 1, queries, keys]`, or None where `is_causal` alone describes it."""
        assert self.is_causal or not self.hides_keys
        rows, counts, starts, stops = self.table.T
        num_rows = rows[-1] + 1
        num_keys = self.keys_in_use
        is_whole = len(rows) == num_rows and not starts.any() and (stops == num_keys).all()
        if is_whole and (not self.is_causal or (counts[0] in (1, num_keys) and num_keys <= (self.window or num_keys))):
            return None
        first_key = np.repeat(starts, counts)
        stop_key = np.repeat(stops, counts)
        if self.is_causal:
            stop_key -= np.repeat(counts.cumsum(), counts) - np.arange(1, counts.sum() + 1)
        if self.window:
            first_key = np.maximum(first_key, stop_key - self.window)
        first, stop = self.on_device(np.stack([first_key, stop_key])).view(2, num_rows, 1, -1, 1)
        keys = torch.arange(num_keys, device=self.device)
        return (keys >= first) & (keys < stop)

    def flat_lines(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """Return each line's number of queries, first key and number of keys, and the total number of keys."""
        rows, counts, starts, stops = self.table.T
        return counts, rows * self.row_length + starts, stops - starts, (rows[-1] + 1) * self.row_length

    def on_device(self, numbers: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(numbers.astype(np.int32, order="C")), self.device)


@lru_cache(maxsize=4)  # An encoder-decoder has three masks at a time.
def _cached_blocks(
    table: bytes,
    width: int,
    row_length: int,
    is_causal: bool,
    window: int | None,
    device: torch.device,
    is_inference: bool,
) -> Blocks:
    lines = np.frombuffer(table, np.int64).reshape(-1, width)
    if width > 4:
        return Blocks(lines[:, :4], row_length, is_causal, window, device, lines[:, 4])
    if window and not lines[:, 1].all():
        lines = _prefixes_within(window, lines)
    return Blocks(lines, row_length, is_causal, window, device)


def _prefixes_within(window: int, table: np.ndarray) -> np.ndarray:
    """Trim each block's prefix to the keys that its first query sees, so that no others are gathered."""
    lines = table.tolist()
    reach = 0
    for line in reversed(lines):
        _, count, start, stop = line
        if count:
            reach = window - 1 + count
        else:
            line[2] = max(start, stop - max(reach, 0))
        reach -= stop - start
    return np.array(lines)


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return np.append(0, lengths.cumsum())
