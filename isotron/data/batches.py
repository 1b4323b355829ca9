"""Weights first, split afterwards: a global batch fixes each token's weight, and is then cut up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotron.data.samples import FILLER, IMAGE_TOKEN, NO_LABEL, Sample
from isotron.losses.weights import group_of_sample, token_weights


@dataclass(frozen=True)
class TermWeights:
    """One term of the loss over a global batch. Both tensors have an entry for each sample."""

    supervised: Tensor
    token_weight: Tensor
    divisor: int
    """How many samples, tokens or groups the term averages. It lets several batches be pooled into one value."""


@dataclass(frozen=True)
class GlobalBatch:
    """The samples of one optimizer step. Every rank holds all of them, and so knows every divisor."""

    samples: Sequence[Sample]
    terms: Mapping[str, TermWeights]
    set_name: str = ""

    @classmethod
    def weigh(
        cls, samples: Sequence[Sample], reduction: str, micro_batch_size: int, set_name: str = ""
    ) -> "GlobalBatch":
        groups = group_of_sample(torch.arange(len(samples)), reduction, micro_batch_size)
        terms = {}
        for term in samples[0].labels:
            supervised = torch.tensor([sample.supervised(term) for sample in samples])
            weights, valid_groups = token_weights(supervised, groups)
            divisor = supervised.sum() if reduction == "per_token" else valid_groups
            terms[term] = TermWeights(supervised, weights, int(divisor))
        return cls(samples, terms, set_name)

    @property
    def is_empty(self) -> bool:
        return not any(term.divisor for term in self.terms.values())

    @property
    def num_tokens(self) -> int:
        return sum(len(each) for sample in self.samples for each in (sample.tokens, sample.source) if each is not None)


@dataclass(frozen=True)
class Rows:
    """A network's input: one row for each sample, or all samples packed into one row.

    The tensors are `[rows, length]`. Under context parallelism they hold only this rank's `columns`,
    except for `segments`, which attention needs whole.
    """

    tokens: Tensor
    positions: Tensor
    sample_index: Tensor
    segments: Tensor
    columns: Tensor
    is_packed: bool
    token_types: Tensor | None = None
    image_features: Tensor | None = None
    """At a picture's positions, which of the micro-batch's image features goes there. Elsewhere -1."""


@dataclass(frozen=True)
class Targets:
    """The supervised positions of one term, as indices into the flattened rows, and what belongs to each."""

    index: Tensor
    labels: Tensor
    weights: Tensor


@dataclass(frozen=True)
class MicroBatch:
    rows: Rows
    targets: Mapping[str, Targets]
    source: Rows | None = None
    images: Sequence[Callable[[], np.ndarray]] = ()

    def to(self, device: torch.device) -> "MicroBatch":
        """Segments and columns stay on the host, where attention can read them without waiting for the device."""

        def moved(part: Any) -> Any:
            names = [name for name, value in vars(part).items() if isinstance(value, Tensor)]
            on_device = {name: getattr(part, name).to(device) for name in names if name not in ("segments", "columns")}
            return replace(part, **on_device)

        targets = {term: moved(targets) for term, targets in self.targets.items()}
        return MicroBatch(moved(self.rows), targets, self.source and moved(self.source), self.images)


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
        rows = self._rows(samples, indices)
        targets = {}
        for term, weights in batch.terms.items():
            labels = self._lay_out([sample.labels[term] for sample in samples], NO_LABEL)
            labels = labels[:, rows.columns].flatten()
            index = torch.nonzero(labels != NO_LABEL).flatten()
            targets[term] = Targets(index, labels[index], weights.token_weight[rows.sample_index.flatten()[index]])
        source = None
        if batch.samples[0].source is not None:
            sources = [Sample(origin="", tokens=each.source, labels={}) for each in samples if each.source is not None]
            source = self._rows(sources, indices)
        return MicroBatch(rows, targets, source, [image for sample in samples for image in sample.images])

    def _rows(self, samples: Sequence[Sample], indices: Sequence[int]) -> Rows:
        positions, owners, segments, next_segment = [], [], [], 0
        for index, sample in zip(indices, samples, strict=True):
            length = len(sample.tokens)
            positions.append(np.arange(length) if sample.positions is None else sample.positions)
            owners.append(np.full(length, index))
            own = np.zeros(length, int) if sample.segments is None else sample.segments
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
            sample_index=self._lay_out(owners, FILLER)[:, columns],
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


def context_columns(length: int, rank: int, size: int) -> Tensor:
    """A context rank's columns: an early chunk and a late one, which evens out causal attention's cost."""
    if size == 1:
        return torch.arange(length)
    return torch.arange(length).view(2 * size, -1)[[rank, 2 * size - 1 - rank]].flatten()


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
