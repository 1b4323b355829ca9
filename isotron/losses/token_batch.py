"""The batch type that objectives see. Its methods work the same for padded and packed rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from isotron.losses.weights import require_same_shape


@dataclass(frozen=True)
class TokenBatch:
    """Whole samples, as `[rows, length]` tensors. A value per sample is a tensor of shape `[num_samples]`."""

    scores: Tensor
    """The model's output where `mask` is set, and 0 elsewhere: a log-probability, or a reward model's reward."""
    mask: Tensor
    """True at supervised tokens."""
    sample_index: Tensor
    """Each token's sample index, or -1 for padding. Keep it on the host to avoid a sync in `num_samples`."""
    sequence_index: Tensor | None = None
    """Each token's sequence within its sample. In a preference pair, 0 is the chosen one and 1 the rejected."""
    fields: Mapping[str, Tensor] = field(default_factory=dict)
    """The record's extra fields and what `prepare` returned: each per token, per sample, or a single number."""

    def __post_init__(self) -> None:
        require_same_shape(scores=self.scores, mask=self.mask, sample_index=self.sample_index)
        object.__setattr__(self, "mask", (self.mask != 0) & (self._slots > 0))

    @property
    def log_probs(self) -> Tensor:
        """The `scores` of a language model: the log-probability of each position's label."""
        return self.scores

    @cached_property
    def num_samples(self) -> int:
        return int(self.sample_index.max()) + 1

    @property
    def valid(self) -> Tensor:
        """A mask of the samples that have a supervised token."""
        return self.sum_per_sample(self.mask) > 0

    def sum_per_sample(self, values: Tensor) -> Tensor:
        """Sum `values` over each sample's supervised tokens, in fp32 or wider."""
        require_same_shape(values=values, mask=self.mask)
        # Sum in fp64, because a pair's margin is a small difference between totals in the hundreds.
        kept = torch.where(self.mask, values.double(), 0).flatten()
        sums = kept.new_zeros(self.num_samples + 1).index_add(0, self._slots.flatten(), kept)
        return sums[1:].to(torch.promote_types(values.dtype, torch.float32))

    def last_token(self, values: Tensor) -> Tensor:
        """Return the value at each sample's last supervised token, or 0 if it has none."""
        order = torch.arange(self.mask.numel(), device=self.mask.device).view_as(self.mask)
        last = order.new_full([self.num_samples + 1], -1)
        last.scatter_reduce_(0, self._slots.flatten(), torch.where(self.mask, order, -1).flatten(), "amax")
        return self.sum_per_sample(torch.where(order == last[self._slots], values, 0))

    def per_token(self, values: Tensor) -> Tensor:
        """Give each token its sample's value, and padding 0."""
        if values.shape != (self.num_samples,):
            raise ValueError(f"The batch has {self.num_samples} samples, but values has shape {tuple(values.shape)}.")
        spread = torch.cat([values.new_zeros(1), values])[self._slots]
        return torch.where(self.mask, spread, spread.detach())  # This blocks NaN gradients from masked tokens.

    def sequence(self, index: int) -> "TokenBatch":
        """Return the same samples with only sequence `index` of each supervised."""
        sequences = torch.zeros_like(self._slots) if self.sequence_index is None else self.sequence_index
        return replace(self, mask=self.mask & (sequences == index))

    @cached_property
    def _slots(self) -> Tensor:
        """Each token's sample index plus one, so that slot 0 collects the padding."""
        return self.sample_index.to(self.scores.device, torch.long, non_blocking=True).clamp(min=-1) + 1
