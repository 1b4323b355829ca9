"""Cuts a global batch into one rank's micro-batches, padded or packed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotron.data.batches import GlobalBatch
from isotron.data.budget import fill_evenly
from isotron.data.samples import FILLER, IMAGE_TOKEN, NO_LABEL, Sample

_ON_HOST = ("segments", "columns", "samples", "sample_index")  # They are read without waiting for the device.


@dataclass(frozen=True)
class Rows:
    """A network's input: one row for each sample, or all samples packed into one row.

    The tensors are `[rows, length]`. Under context parallelism they hold only this rank's `columns`,
    except for `segments`, which attention needs whole.
    """

    tokens: Tensor
    positions: Tensor
    segments: Tensor
    columns: Tensor
    is_packed: bool
    is_ring: bool = False
    token_types: Tensor | None = None
    image_features: Tensor | None = None
    """At a picture's positions, which of the micro-batch's image features goes there. Elsewhere -1."""


@dataclass(frozen=True)
class Targets:
    """This rank's supervised positions of one term, as indices into its flattened rows, and their labels."""

    index: Tensor
    labels: Tensor
    whole_index: Tensor
    """The same positions, in rows that context parallelism has not cut."""
    mask: Tensor
    """In those rows, the supervised positions of all context ranks."""


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    rows: Rows
    targets: Mapping[str, Targets]
    source: Rows | None
    images: Sequence[Callable[[], np.ndarray]]
    samples: Tensor
    """Its samples' numbers in the global batch. The rest is for each position of the uncut rows."""
    sample_index: Tensor
    sequence_index: Tensor
    places: Tensor
    """Where the position is when the global batch is packed into one row."""

    def to(self, device: torch.device) -> "MicroBatch":
        def moved(part: Any) -> Any:
            names = [name for name, value in vars(part).items() if isinstance(value, Tensor) and name not in _ON_HOST]
            return replace(part, **{name: getattr(part, name).to(device, non_blocking=True) for name in names})

        targets = {term: moved(targets) for term, targets in self.targets.items()}
        return replace(moved(self), rows=moved(self.rows), targets=targets, source=self.source and moved(self.source))


@dataclass(frozen=True, kw_only=True)
class Splitter:
    """Cuts out one rank's micro-batches."""

    micro_batch_size: int
    packed: bool
    micro_batch_tokens: int | None = None
    data_rank: int = 0
    data_size: int = 1
    context_rank: int = 0
    context_size: int = 1
    cuts_each_segment: bool = False
    """Whether context ranks share each segment of a packed row, as ring attention needs, or the row as a whole."""
    length_multiple: int = 1
    """What the length of a rank's rows must be a multiple of."""
    count_multiple: int = 1
    """What the number of micro-batches must be a multiple of."""

    def split(self, batch: GlobalBatch) -> list[MicroBatch]:
        """Every rank gets the same number of micro-batches, of filler alone if need be."""
        if self.micro_batch_tokens:
            lengths = [sample.num_tokens for sample in batch.samples]
            groups = fill_evenly(lengths, self.micro_batch_tokens, self.data_size * self.count_multiple, self.packed)
            return [self.collate(batch, group) for group in groups[self.data_rank :: self.data_size]]
        shares = np.array_split(np.arange(len(batch.samples)), self.data_size)
        size = self.micro_batch_size
        count = _round_up(_round_up(len(shares[0]), size) // size, self.count_multiple)
        own = shares[self.data_rank].tolist()
        return [self.collate(batch, own[i * size : (i + 1) * size]) for i in range(count)]

    def collate(self, batch: GlobalBatch, indices: Sequence[int]) -> MicroBatch:
        samples, source = [batch.samples[i] for i in indices], None
        grid = self._grid(samples)
        if batch.samples[0].source is not None:
            sources = [Sample(origin="", tokens=each.source, labels={}) for each in samples if each.source is not None]
            source = self._rows(sources, self._grid(sources))
        return MicroBatch(
            rows=self._rows(samples, grid),
            targets={term: _targets([each.labels[term] for each in samples], grid) for term in batch.terms},
            source=source,
            images=[image for sample in samples for image in sample.images],
            samples=torch.tensor(indices, dtype=torch.long),
            sample_index=grid.filled([np.full(len(each.tokens), i) for i, each in enumerate(samples)], FILLER),
            sequence_index=grid.filled([sample.sequence_index for sample in samples], 0),
            places=grid.filled([np.arange(batch.starts[i], batch.starts[i + 1]) for i in indices], FILLER),
        )

    def _rows(self, samples: Sequence[Sample], grid: "_Grid") -> Rows:
        positions = [np.arange(len(each.tokens)) if each.positions is None else each.positions for each in samples]
        segments, tokens = grid.filled(_segments(samples), FILLER), grid.filled([each.tokens for each in samples], 0)
        is_image = tokens == IMAGE_TOKEN
        features = torch.where(is_image, is_image.flatten().cumsum(0).view_as(tokens) - 1, -1)
        types = [sample.token_types for sample in samples if sample.token_types is not None]
        return Rows(
            tokens=tokens.clamp(min=0)[:, grid.columns],
            positions=grid.filled(positions, 0)[:, grid.columns],
            # Padding within a ring belongs to the segment before it, which under causal attention never sees it.
            segments=segments.cummax(1).values if self.cuts_each_segment else segments,
            columns=grid.columns,
            is_packed=self.packed,
            is_ring=self.cuts_each_segment,
            token_types=grid.filled(types, 0)[:, grid.columns] if types else None,
            image_features=features[:, grid.columns] if is_image.any() else None,
        )

    def _grid(self, samples: Sequence[Sample]) -> "_Grid":
        lengths = [len(sample.tokens) for sample in samples] or [0]
        if self.cuts_each_segment and samples:
            lengths = np.bincount(np.concatenate(_segments(samples))).tolist()
        elif self.packed:
            lengths = [sum(lengths)]
        multiple = self.length_multiple * (2 * self.context_size if self.context_size > 1 else 1)
        widths = [_round_up(max(length if self.packed else max(lengths), 1), multiple) for length in lengths]
        runs = [
            np.pad(np.arange(stop - length, stop), (0, width - length), constant_values=FILLER)
            for length, stop, width in zip(lengths, accumulate(lengths), widths, strict=True)
        ]
        columns = [context_columns(width, self.context_rank, self.context_size) for width in widths]
        if not self.packed:
            return _Grid(np.stack(runs), columns[0])
        shifted = [own + start for own, start in zip(columns, accumulate(widths, initial=0), strict=False)]
        return _Grid(np.concatenate(runs)[None], torch.cat(shifted))


@dataclass(frozen=True)
class _Grid:
    index: np.ndarray
    """`[rows, length]`: which of the samples' positions, counted end to end, goes where. -1 is padding."""
    columns: Tensor

    def filled(self, arrays: Sequence[np.ndarray], padding: int) -> Tensor:
        return torch.from_numpy(np.concatenate([*arrays, [padding]])[self.index])


def _segments(samples: Sequence[Sample]) -> list[np.ndarray]:
    """Numbered on from one sample to the next."""
    own = [sample.sequence_index for sample in samples]
    firsts = accumulate((each.max() + 1 for each in own), initial=0)
    return [np.where(each == FILLER, FILLER, first + each) for each, first in zip(own, firsts, strict=False)]


def _targets(labels: Sequence[np.ndarray], grid: _Grid) -> Targets:
    whole, columns = grid.filled(labels, NO_LABEL), grid.columns
    own = whole[:, columns].flatten()
    index = torch.nonzero(own != NO_LABEL).flatten()
    whole_index = index // len(columns) * whole.shape[1] + columns[index % len(columns)]
    return Targets(index, own[index], whole_index, whole != NO_LABEL)


def unweighted_batch(samples: Sequence[Sample], packed: bool = False) -> MicroBatch:
    """For a network that is called directly, with no loss."""
    return Splitter(micro_batch_size=len(samples), packed=packed).collate(GlobalBatch(samples, {}), range(len(samples)))


def context_columns(length: int, rank: int, size: int) -> Tensor:
    """A context rank's columns: an early chunk and a late one, which evens out causal attention's cost."""
    if size == 1:
        return torch.arange(length)
    return torch.arange(length).view(2 * size, -1)[[rank, 2 * size - 1 - rank]].flatten()


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
