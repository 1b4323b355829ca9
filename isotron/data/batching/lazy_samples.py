"""Lazy samples, whose counts are known up front and whose tokens are built only by the rank that needs them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import overload

import numpy as np

from isotron.data.samples import NO_LABEL, CountedDataset, Counts, Dataset, Sample, main_term, mask_of, run_lengths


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


class Exchanged(LazySample):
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
        return replace(own, tokens=tokens, labels={term: labels}, fields={})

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
