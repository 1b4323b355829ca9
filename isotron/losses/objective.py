"""What a model is trained to lower. An objective writes terms; weighing and adding them is the engine's work."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from torch import Tensor

from isotron.losses.token_batch import TokenBatch

Terms = Tensor | tuple[Tensor, Mapping[str, Tensor]]
"""The terms of the loss, alone or with metrics by name."""


class Scorer(Protocol):
    def __call__(self, *, reference: bool = False, completions: Sequence[int] | None = None) -> TokenBatch:
        """Runs the model over the global batch, without gradients or dropout.

        With `reference`, it has the weights that the run started from. With `completions`, sample `i` is its own
        prompt followed by the completion of sample `completions[i]`.
        """


class Objective(ABC):
    unit: Literal["token", "sample"] = "token"
    """Whether there is a term for each token, `[rows, length]`, or for each sample, `[num_samples]`."""
    fields: Sequence[str] = ()
    """The record's fields that it reads: each a number, or a list with a number for each supervised token."""
    binary_fields: Sequence[str] = ()
    """Those of `fields` that must be true or false."""
    pairs: bool = False
    """Whether a record is a chosen and a rejected completion."""
    needs_reference: bool = False
    """Whether it compares the model with a reference. `prepare` then gives its log-probs as `reference`."""

    def prepare(self, batch: TokenBatch, score: Scorer) -> Mapping[str, Tensor]:
        """An optional first pass over the whole global batch, which has no scores yet. Returns further fields.

        To override it and keep the reference, include what `super().prepare` returns.
        """
        return {"reference": score(reference=True).log_probs} if self.needs_reference else {}

    @abstractmethod
    def __call__(self, batch: TokenBatch) -> Terms:
        """A sample's terms must depend on that sample alone. What depends on others belongs in `prepare`.

        Each metric is per token or per sample. It is averaged over those that are supervised and not NaN.
        """


def has_first_pass(objective: Objective) -> bool:
    return objective.needs_reference or type(objective).prepare is not Objective.prepare


class CrossEntropy(Objective):
    """The supervised loss."""

    def __call__(self, batch: TokenBatch) -> Terms:
        return -batch.log_probs
