"""The interface for training objectives. An objective computes loss terms, and the engine weights and sums them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from torch import Tensor

from isotron.losses.token_batch import TokenBatch

Terms = Tensor | tuple[Tensor, Mapping[str, Tensor]]
"""The terms of the loss, alone or with metrics by name."""


class Scorer(Protocol):
    def __call__(self, *, reference: bool = False, completions: Sequence[int] | None = None) -> TokenBatch:
        """Run the model over the global batch, without gradients or dropout.

        With `reference`, use the weights that the run started from. With `completions`, sample `i` is its own prompt
        followed by the completion of sample `completions[i]`.
        """


class Objective(ABC):
    unit: Literal["token", "sample"] = "token"
    """The unit of a term: one for each token, `[rows, length]`, or one for each sample, `[num_samples]`."""
    fields: Sequence[str] = ()
    """The record fields to read. Each is a number, or a list with a number for each supervised token."""
    binary_fields: Sequence[str] = ()
    """The subset of `fields` that must be true or false."""
    pairs: bool = False
    """True if each record has a chosen and a rejected completion."""
    needs_reference: bool = False
    """True if the objective uses a reference model. `prepare` then adds its log-probs as the field `reference`."""

    def prepare(self, batch: TokenBatch, score: Scorer) -> Mapping[str, Tensor]:
        """Run an optional first pass over the global batch, which has no scores yet, and return extra fields.

        To override it and keep the reference, include what `super().prepare` returns.
        """
        return {"reference": score(reference=True).log_probs} if self.needs_reference else {}

    @abstractmethod
    def __call__(self, batch: TokenBatch) -> Terms:
        """Compute the terms. Each must depend on its own sample alone; anything else belongs in `prepare`.

        Each metric is per token or per sample. It is averaged over those that are supervised and not NaN.
        """


def has_first_pass(objective: Objective) -> bool:
    return objective.needs_reference or type(objective).prepare is not Objective.prepare


class CrossEntropy(Objective):
    """The standard supervised loss: each token's negative log-probability."""

    def __call__(self, batch: TokenBatch) -> Terms:
        return -batch.log_probs
