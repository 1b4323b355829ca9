"""Splits a global batch into one rank's micro-batches, padded or packed."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.grouping import Grouper, round_up
from isotron.data.batching.micro_batches import MicroBatch, Rows, Targets
from isotron.data.batching.prefixes import Forest
from isotron.data.samples import FILLER, IMAGE_TOKEN, NO_LABEL, Sample, main_term

_DECODING_THREADS = 8


@dataclass(frozen=True, kw_only=True)
class Splitter(Grouper):
    """Groups a batch's samples, and collates the groups that belong to this rank."""

    data_rank: int = 0
    context_rank: int = 0
    context_size: int = 1
    cuts_each_segment: bool = False
    """True splits each segment of a packed row over context ranks, for ring attention. False splits the row."""
    length_multiple: int = 1
    """The length of a rank's rows must be a multiple of this."""
    loads_images: bool = True

    def cut(self, batch: GlobalBatch) -> GlobalBatch:
        """Return the batch with this rank's micro-batches. Padding-only ones give all ranks the same number."""
        grouping = self.group(batch)
        shares = bool(grouping.shared_lengths)
        micro_batches = [self.collate(batch, group, shares) for group in grouping.by_rank[self.data_rank]]
        return replace(
            batch,
            micro_batches=micro_batches,
            shared_lengths=grouping.shared_lengths,
            heaviest_micro_batch=grouping.heaviest,
        )

    def split(self, batch: GlobalBatch) -> Sequence[MicroBatch]:
        return self.cut(batch).micro_batches or []

    def collate(self, batch: GlobalBatch, indices: Sequence[int], shares_prefixes: bool = False) -> MicroBatch:
        samples = [batch.samples[i] for i in indices]
        source = None
        own_columns = None
        grid = self._grid(samples)
        if batch.counts[0].source is not None:
            sources = [Sample(origin="", tokens=each.source, labels={}) for each in samples if each.source is not None]
            source = self._rows(sources, indices, self._grid(sources))
        labels = {term: grid.filled([each.labels[term] for each in samples], NO_LABEL) for term in batch.terms}
        if shares_prefixes and samples:
            rows, own_columns = self._shared_row(samples, grid)
            targets = {term: _shared_targets(labels[term], own_columns) for term in labels}
        else:
            rows = self._rows(samples, indices, grid)
            targets = {term: _targets(labels[term], grid.columns) for term in labels}
        sample_index = grid.filled([np.full(len(each.tokens), i) for i, each in enumerate(samples)], FILLER)
        if vectors := [sample.label_vector for sample in samples if sample.label_vector is not None]:
            by_sample = torch.from_numpy(np.stack(vectors))
            targets = {
                term: replace(own, vectors=by_sample[sample_index.flatten()[own.whole_index]])
                for term, own in targets.items()
            }
            if (weights := samples[0].positive_weights) is not None:
                targets = {term: replace(own, positive_weights=torch.tensor(weights)) for term, own in targets.items()}
        has_weights = any(sample.target_weights is not None for sample in samples)
        return MicroBatch(
            rows=rows,
            targets=targets,
            source=source,
            pixels=_pixels(samples) if self.loads_images else None,
            samples=torch.tensor(indices, dtype=torch.long),
            sample_index=sample_index,
            sequence_index=grid.filled([sample.side_index for sample in samples], 0),
            batch_positions=grid.filled([np.arange(batch.starts[i], batch.starts[i + 1]) for i in indices], FILLER),
            supervised_columns=torch.cat(
                [torch.zeros(0, dtype=torch.long), *(each.index for each in targets.values())]
            ).unique(),
            own_columns=own_columns,
            relative_weights=grid.filled(list(map(_relative_weights, samples)), 0).float() if has_weights else None,
        )

    def _shared_row(self, samples: Sequence[Sample], whole: "_Grid") -> tuple[Rows, Tensor]:
        """Return the row with shared prefixes, and this rank's column (or -1) for each position of the samples."""
        forest = Forest.of(samples)
        packing = replace(self, packed=True)
        grid = packing._grid([forest.row])
        rows = replace(packing._rows([forest.row], [0], grid), branches=torch.from_numpy(forest.branches))
        own_columns = np.full(grid.index.shape[1], -1)
        own_columns[grid.columns.numpy()] = np.arange(len(grid.columns))
        return rows, whole.filled([own_columns[forest.columns]], -1)

    def _rows(self, samples: Sequence[Sample], numbers: Sequence[int], grid: "_Grid") -> Rows:
        places = [(number << 32) + np.arange(len(each.tokens)) for number, each in zip(numbers, samples, strict=True)]
        segments = grid.filled(_segments(samples), FILLER)
        tokens = grid.filled([each.tokens for each in samples], 0)
        is_image = tokens == IMAGE_TOKEN
        features = torch.where(is_image, is_image.flatten().cumsum(0).view_as(tokens) - 1, -1)
        types = [sample.token_types for sample in samples if sample.token_types is not None]
        return Rows(
            tokens=tokens.clamp(min=0)[:, grid.columns],
            positions=grid.filled([each.position_ids for each in samples], 0)[:, grid.columns],
            # Ring padding joins the segment before it, whose tokens never see it under causal attention.
            segments=segments.cummax(1).values if self.cuts_each_segment else segments,
            columns=grid.columns,
            places=grid.filled(places, 0)[:, grid.columns],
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
        widths = [round_up(max(length if self.packed else max(lengths), 1), multiple) for length in lengths]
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
    """Indices into the concatenated samples, `[rows, length]`, with -1 for padding."""
    columns: Tensor

    def filled(self, arrays: Sequence[np.ndarray], padding: int) -> Tensor:
        return torch.from_numpy(np.concatenate([*arrays, [padding]])[self.index])


def _segments(samples: Sequence[Sample]) -> list[np.ndarray]:
    """Number the segments consecutively across the samples."""
    own = [sample.sequence_index for sample in samples]
    firsts = accumulate((each.max() + 1 for each in own), initial=0)
    return [np.where(each == FILLER, FILLER, first + each) for each, first in zip(own, firsts, strict=False)]


def _relative_weights(sample: Sample) -> np.ndarray:
    """Divide each supervised position's weight by the sample's mean, which is part of its weight in the batch."""
    relative = np.ones(len(sample.tokens))
    if sample.target_weights is not None and sample.target_weights.any():
        ratios = sample.target_weights / sample.target_weights.max()
        relative[main_term(sample.labels) != NO_LABEL] = ratios / ratios.mean()
    return relative


def _pixels(samples: Sequence[Sample]) -> Tensor | None:
    loaders = [load for sample in samples for load in sample.images]
    if not loaders:
        return None
    with ThreadPoolExecutor(min(len(loaders), _DECODING_THREADS)) as pool:  # Pillow releases the GIL.
        return torch.from_numpy(np.stack(list(pool.map(lambda load: load(), loaders))))


def _targets(whole: Tensor, columns: Tensor) -> Targets:
    own = whole[:, columns].flatten()
    index = torch.nonzero(own != NO_LABEL).flatten()
    whole_index = index // len(columns) * whole.shape[1] + columns[index % len(columns)]
    return Targets(index, own[index], whole_index, whole != NO_LABEL)


def _shared_targets(whole: Tensor, own_columns: Tensor) -> Targets:
    """Build the targets of a row with shared prefixes. A prefix's last token may have a label for each sample."""
    mask = whole != NO_LABEL
    whole_index = torch.nonzero((mask & (own_columns >= 0)).flatten()).flatten()
    pairs = (own_columns.flatten()[whole_index] << 32) + whole.flatten()[whole_index]
    distinct, copies = pairs.unique(return_inverse=True)
    return Targets(distinct >> 32, distinct % 2**32, whole_index, mask, copies)


def unweighted_batch(samples: Sequence[Sample], packed: bool = False) -> MicroBatch:
    """Collate samples for a direct call of the network, with no loss."""
    return Splitter(micro_batch_size=len(samples), packed=packed).collate(GlobalBatch(samples, {}), range(len(samples)))


def context_columns(length: int, rank: int, size: int) -> Tensor:
    """Return a context rank's columns: an early chunk and a late one, which balances causal attention's cost."""
    if size == 1:
        return torch.arange(length)
    return torch.arange(length).view(2 * size, -1)[[rank, 2 * size - 1 - rank]].flatten()
