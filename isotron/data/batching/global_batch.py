"""The global batch, which fixes each token's loss weight before the batch is split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from isotron.data.batching.budget import Budget
from isotron.data.batching.lazy_samples import LazySample, LazySamples
from isotron.data.batching.micro_batches import MicroBatch
from isotron.data.batching.transfer import to_device
from isotron.data.samples import Counts, Dataset, Sample
from isotron.errors import IsotronError
from isotron.losses import TokenBatch
from isotron.losses.weights import group_of_sample, token_weights


@dataclass(frozen=True)
class TermWeights:
    """The weights of one loss term over a global batch. Both tensors have an entry for each sample."""

    supervised: Tensor
    token_weight: Tensor
    divisor: int
    """The number of samples, tokens or groups that the term averages over. It is needed to pool batches."""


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
        terms = {}
        for term in counts[0].supervised:
            supervised = torch.tensor([each.supervised[term] for each in counts])
            weights, valid_groups = token_weights(supervised, groups)
            divisor = supervised.sum() if reduction == "per_token" else valid_groups
            terms[term] = TermWeights(supervised, weights, int(divisor))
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
