"""Cuts a global batch into one rank's micro-batches, padded or packed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotron.data.batches import GlobalBatch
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
    data_rank: int = 0
    data_size: int = 1
    context_rank: int = 0
    context_size: int = 1
    length_multiple: int = 1
    """What the length of a rank's rows must be a multiple of."""
    count_multiple: int = 1
    """What the number of micro-batches must be a multiple of."""

    def split(self, batch: GlobalBatch) -> list[MicroBatch]:
        """Every rank gets the same number of micro-batches, of filler alone if need be."""
        shares = np.array_split(np.arange(len(batch.samples)), self.data_size)
        size = self.micro_batch_size
        count = _round_up(_round_up(len(shares[0]), size) // size, self.count_multiple)
        own = shares[self.data_rank].tolist()
        return [self.collate(batch, own[i * size : (i + 1) * size]) for i in range(count)]

    def collate(self, batch: GlobalBatch, indices: Sequence[int]) -> MicroBatch:
        samples = [batch.samples[i] for i in indices]
        rows, source = self._rows(samples), None
        if batch.samples[0].source is not None:
            source = self._rows(
                [Sample(origin="", tokens=s.source, labels={}) for s in samples if s.source is not None]
            )
        return MicroBatch(
            rows=rows,
            targets={
                term: self._targets([each.labels[term] for each in samples], rows.columns) for term in batch.terms
            },
            source=source,
            images=[image for sample in samples for image in sample.images],
            samples=torch.tensor(indices, dtype=torch.long),
            sample_index=self._lay_out([np.full(len(each.tokens), i) for i, each in enumerate(samples)], FILLER),
            sequence_index=self._lay_out([sample.sequence_index for sample in samples], 0),
            places=self._lay_out([np.arange(batch.starts[i], batch.starts[i + 1]) for i in indices], FILLER),
        )

    def _targets(self, labels: Sequence[np.ndarray], columns: Tensor) -> Targets:
        whole = self._lay_out(labels, NO_LABEL)
        own = whole[:, columns].flatten()
        index = torch.nonzero(own != NO_LABEL).flatten()
        whole_index = index // len(columns) * whole.shape[1] + columns[index % len(columns)]
        return Targets(index, own[index], whole_index, whole != NO_LABEL)

    def _rows(self, samples: Sequence[Sample]) -> Rows:
        positions, segments, next_segment = [], [], 0
        for sample in samples:
            positions.append(np.arange(len(sample.tokens)) if sample.positions is None else sample.positions)
            own = sample.sequence_index
            segments.append(np.where(own == FILLER, FILLER, next_segment + own))
            next_segment += own.max() + 1

        whole_segments = self._lay_out(segments, FILLER)
        columns = context_columns(whole_segments.shape[1], self.context_rank, self.context_size)
        tokens = self._lay_out([sample.tokens for sample in samples], 0)
        is_image = tokens == IMAGE_TOKEN
        features = torch.where(is_image, is_image.flatten().cumsum(0).view_as(tokens) - 1, -1)
        types = [sample.token_types for sample in samples if sample.token_types is not None]
        return Rows(
            tokens=tokens.clamp(min=0)[:, columns],
            positions=self._lay_out(positions, 0)[:, columns],
            segments=whole_segments,
            columns=columns,
            is_packed=self.packed,
            token_types=self._lay_out(types, 0)[:, columns] if types else None,
            image_features=features[:, columns] if is_image.any() else None,
        )

    def _lay_out(self, arrays: Sequence[np.ndarray], fill: int) -> Tensor:
        if self.packed and arrays:
            arrays = [np.concatenate(arrays)]
        multiple = self.length_multiple * (2 * self.context_size if self.context_size > 1 else 1)
        rows = np.full((max(len(arrays), 1), _round_up(max(map(len, arrays), default=1), multiple)), fill)
        for row, array in zip(rows, arrays, strict=False):
            row[: len(array)] = array
        return torch.from_numpy(rows)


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
