"""The global batch, which fixes each token's loss weight before the batch is split.

Its samples are lazy: their counts are known up front, and only the rank that needs their tokens builds them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import overload

import numpy as np
import torch
from torch import Tensor

from isotron.data.batching.budget import Budget
from isotron.data.batching.micro_batches import MicroBatch
from isotron.data.batching.transfer import to_device
from isotron.data.samples import NO_LABEL, CountedDataset, Counts, Dataset, Sample, main_term, mask_of, run_lengths
from isotron.errors import IsotronError
from isotron.losses import TokenBatch
from isotron.losses.weights import group_of_sample, relative_weights, reweighted, token_weights


class LazySample(ABC):
    counts: Counts
    _sample: Sample | None = None

    @abstractmethod
    def _build(self) -> Sample: ...

    @property
    def sample(self) -> Sample:
        if self._sample is None:
            self._sample = self._build()
        return self._sample

    @property
    def origin(self) -> str:
        return self.sample.origin

    @property
    def fields(self) -> Mapping[str, float | np.ndarray]:
        return self.sample.fields

    @property
    def is_masked(self) -> bool:
        return not self.counts.num_targets

    @property
    def mask(self) -> np.ndarray:
        """A mask of the positions that carry the main loss term."""
        runs = self.counts.mask_runs
        return main_term(self.sample.labels) != NO_LABEL if runs is None else mask_of(runs)

    def sequences(self) -> list[np.ndarray]:
        """Return the token sequences in which to look for shared prefixes."""
        return self.sample.sequences()


class _Built(LazySample):
    def __init__(self, sample: Sample) -> None:
        self._given = sample
        self.counts = sample.counts()

    def _build(self) -> Sample:
        return self._given


class _Unbuilt(LazySample):
    def __init__(self, dataset: CountedDataset, index: int, epoch: int | None) -> None:
        self._dataset = dataset
        self._index = index
        self._epoch = epoch
        self.counts = dataset.counts(index, epoch)

    def _build(self) -> Sample:
        return self._dataset.sample(self._index, self._epoch)

    @property
    def origin(self) -> str:
        return self._dataset.origin(self._index)

    @property
    def fields(self) -> Mapping[str, float | np.ndarray]:
        return self._dataset.fields(self._index)

    def sequences(self) -> list[np.ndarray]:
        # A record's last token may be only a label, and not an input.
        sequences = self._dataset.sequences(self._index, self._epoch)
        return [ids[:length] for ids, length in zip(sequences, self.counts.segments, strict=False)]


class SwappedCompletion(LazySample):
    """One sample's prompt and another's completion, without fields. If either is fully masked, nothing is swapped."""

    def __init__(self, own: LazySample, donor: LazySample, max_length: int | None) -> None:
        self._own = own
        self._donor = donor
        self._max_length = max_length
        if own.is_masked or donor.is_masked:
            self.counts = own.counts
        elif len(own.counts.segments) > 1:  # The masks alone do not determine its segments.
            self.counts = self.sample.counts()
        else:
            self.counts = self._counted()

    def _build(self) -> Sample:
        own, donor = self._own.sample, self._donor.sample
        if own.is_masked or donor.is_masked:
            return replace(own, fields={})
        term = next(iter(own.labels))
        stop, start = (int(np.argmax(each.labels[term] != NO_LABEL)) for each in (own, donor))
        tokens = np.append(own.tokens[: stop + 1], donor.tokens[start + 1 :])[: self._max_length]
        labels = np.append(own.labels[term][:stop], donor.labels[term][start:])[: self._max_length]
        return replace(own, tokens=tokens, labels={term: labels}, fields={}, target_weights=None)

    @property
    def fields(self) -> Mapping[str, float | np.ndarray]:
        return {}

    def sequences(self) -> list[np.ndarray]:
        if self._own.is_masked or self._donor.is_masked:
            return self._own.sequences()
        if len(self._own.counts.segments) > 1:
            return super().sequences()
        prompt = self._own.sequences()[0][: self._own.mask.argmax() + 1]
        completion = self._donor.sequences()[0][self._donor.mask.argmax() + 1 :]
        return [np.append(prompt, completion)[: self._max_length]]

    def _counted(self) -> Counts:
        own = self._own.mask
        donor_mask = self._donor.mask
        mask = np.append(own[: own.argmax()], donor_mask[donor_mask.argmax() :])[: self._max_length]
        term = next(iter(self._own.counts.supervised))
        return self._own.counts._replace(
            positions=len(mask), supervised={term: int(mask.sum())}, segments=[len(mask)], mask_runs=run_lengths(mask)
        )


def lazy_sample(dataset: Dataset, index: int, epoch: int | None) -> LazySample:
    """Return a lazy sample. If the dataset cannot count a sample without building it, build it now."""
    if isinstance(dataset, CountedDataset):
        return _Unbuilt(dataset, index, epoch)
    return _Built(dataset.sample(index, epoch))


class LazySamples(Sequence[Sample]):
    """A sequence of samples, each of which is built on first access."""

    def __init__(self, lazy: Sequence[LazySample]) -> None:
        self.lazy = lazy

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "LazySamples":
        return samples if isinstance(samples, LazySamples) else cls([_Built(sample) for sample in samples])

    def __len__(self) -> int:
        return len(self.lazy)

    @overload
    def __getitem__(self, index: int) -> Sample: ...

    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...

    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        return [each.sample for each in self.lazy[index]] if isinstance(index, slice) else self.lazy[index].sample

    def __iter__(self) -> Iterator[Sample]:
        return (each.sample for each in self.lazy)


@dataclass(frozen=True)
class TermWeights:
    """The weights of one loss term over a global batch. Each tensor has an entry for each sample."""

    supervised: Tensor
    token_weight: Tensor
    """The mean weight of the sample's tokens. `MicroBatch.relative_weights` says how each token differs from it."""
    sample_weight: Tensor
    """The weight that the data gives the sample, relative to the batch's heaviest. It is 0 for a masked sample."""
    divisor: float
    """The samples, tokens or groups that the term averages over, each counted with its relative weight."""
    log_scale: float = 0.0
    """The logarithm of the heaviest sample's weight. Pooling batches needs it and the divisor."""

    @classmethod
    def of(cls, counts: Sequence[Counts], term: str, reduction: str, groups: Tensor) -> "TermWeights":
        supervised = torch.tensor([each.supervised[term] for each in counts])
        weights, valid_groups = token_weights(supervised, groups)
        divisor = int(supervised.sum() if reduction == "per_token" else valid_groups)
        is_main = term == next(iter(counts[0].supervised))
        factors = [(each.weight, each.mean_target_weight if is_main else 1.0) for each in counts]
        if set(factors) == {(1.0, 1.0)}:
            return cls(supervised, weights, (supervised > 0).float(), divisor)
        scales, log_scale = relative_weights(supervised > 0, *torch.tensor(factors, dtype=torch.float64).T)
        weights, mean_scale = reweighted(weights, supervised, scales)
        return cls(supervised, weights, scales.float(), divisor * float(mean_scale), float(log_scale))

    @property
    def sample_share(self) -> Tensor:
        """Each sample's share of the loss, for an objective that has a term for each sample."""
        return self.sample_weight / (self.divisor or 1)


@dataclass(frozen=True)
class GlobalBatch:
    """The samples of one optimizer step. Every rank has the counts of all of them, and so knows every divisor."""

    samples: Sequence[Sample]
    """Samples from a loader are built on access. Use `counts` or `lazy` for batch-wide statistics."""
    terms: Mapping[str, TermWeights]
    dataset_name: str = ""
    datasets: Sequence[Dataset] = ()
    """The dataset that each sample came from, if a loader made the batch."""
    is_for_evaluation: bool = False
    """True if the batch is known to run without dropout."""
    micro_batches: Sequence[MicroBatch] | None = None
    """This rank's micro-batches. This field and those below are set when the batch is split."""
    shared_lengths: Sequence[int] | None = None
    """The lengths of the shared prefixes that the ranks do not run again, or None if sharing is off."""
    heaviest_micro_batch: int = 0
    """The number of tokens in the largest micro-batch of any rank."""
    budget: Budget | None = None
    """The budget that the engine split the batch for."""

    @classmethod
    def weighted(
        cls, samples: Sequence[Sample], reduction: str, micro_batch_size: int | None, dataset_name: str = ""
    ) -> "GlobalBatch":
        samples = LazySamples.of(samples)
        counts = [each.counts for each in samples.lazy]
        groups = group_of_sample(torch.arange(len(samples)), reduction, micro_batch_size)
        terms = {term: TermWeights.of(counts, term, reduction, groups) for term in counts[0].supervised}
        return cls(samples, terms, dataset_name)

    @cached_property
    def lazy(self) -> Sequence[LazySample]:
        return LazySamples.of(self.samples).lazy

    @cached_property
    def counts(self) -> list[Counts]:
        return [each.counts for each in self.lazy]

    @property
    def origins(self) -> list[str]:
        return [each.origin for each in self.lazy]

    @property
    def is_empty(self) -> bool:
        return not any(term.divisor for term in self.terms.values())

    @property
    def num_tokens(self) -> int:
        return sum(each.num_tokens for each in self.counts)

    @cached_property
    def starts(self) -> np.ndarray:
        """The offset of each sample when all are packed into one row, followed by the total length."""
        return np.cumsum([0, *(each.positions for each in self.counts)])

    def unscored(self, device: torch.device) -> TokenBatch:
        """Pack all samples into one row, with their records' fields and with scores of zero."""
        mask = torch.from_numpy(np.concatenate([each.mask for each in self.lazy]))[None]
        owners = torch.arange(len(self.samples)).repeat_interleave(torch.from_numpy(np.diff(self.starts)))[None]
        sequences = torch.from_numpy(np.concatenate([each.side_index for each in self.counts]))[None]
        fields = {name: to_device(self._field(name, mask), device) for name in self._fields[0]}
        scores = torch.zeros(mask.shape, device=device)
        owners = owners.pin_memory() if device.type == "cuda" else owners  # It stays on the host, and is copied later.
        return TokenBatch(scores, to_device(mask, device), owners, to_device(sequences, device), fields)

    @cached_property
    def _fields(self) -> list[Mapping[str, float | np.ndarray]]:
        first = self.lazy[0].fields
        return [each.fields for each in self.lazy] if first else [first]

    def _field(self, name: str, mask: Tensor) -> Tensor:
        values = [fields[name] for fields in self._fields]
        odd = [each for each, value in zip(self.lazy, values, strict=True) if np.ndim(value) != np.ndim(values[0])]
        if odd:
            raise IsotronError(
                f"The field {name!r} is a list in only one of {self.lazy[0].origin} and {odd[0].origin}."
            )
        numbers = torch.from_numpy(np.hstack(values)).float()
        return torch.zeros(mask.shape).masked_scatter(mask, numbers) if np.ndim(values[0]) else numbers
