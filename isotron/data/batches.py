"""Weights first, split afterwards: a global batch fixes each token's weight before it is cut up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from isotron.data.samples import LANGUAGE_MODELLING, NO_LABEL, Sample
from isotron.errors import IsotronError
from isotron.losses import TokenBatch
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
        return sum(sample.num_tokens for sample in self.samples)

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each sample starts when all are packed into one row, and the end."""
        return np.cumsum([0, *(len(sample.tokens) for sample in self.samples)])

    def unscored(self, device: torch.device) -> TokenBatch:
        """All samples in one packed row, with their records' fields."""
        samples = self.samples
        mask = torch.from_numpy(np.concatenate([each.labels[LANGUAGE_MODELLING] != NO_LABEL for each in samples]))[None]
        owners = torch.arange(len(samples)).repeat_interleave(torch.from_numpy(np.diff(self.starts)))[None]
        sequences = torch.from_numpy(np.concatenate([sample.sequence_index for sample in samples]))[None]
        fields = {name: self._field(name, mask).to(device) for name in samples[0].fields}
        return TokenBatch(torch.zeros(mask.shape, device=device), mask.to(device), owners, sequences.to(device), fields)

    def _field(self, name: str, mask: Tensor) -> Tensor:
        values = [sample.fields[name] for sample in self.samples]
        if odd := [
            each for each, value in zip(self.samples, values, strict=True) if np.ndim(value) != np.ndim(values[0])
        ]:
            raise IsotronError(
                f"The field {name!r} is a list in only one of {self.samples[0].origin} and {odd[0].origin}."
            )
        numbers = torch.from_numpy(np.hstack(values)).float()
        return torch.zeros(mask.shape).masked_scatter(mask, numbers) if np.ndim(values[0]) else numbers
