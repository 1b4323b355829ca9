"""The scores that a network returns, and the heads that a task may put in place of its output layer."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from isotron.configs.architecture import Architecture
from isotron.data.batching.micro_batches import Targets


@dataclass(frozen=True)
class Scores:
    """A network's result for one term of the loss. Each tensor has an entry for every supervised position."""

    values: Tensor
    """The label's log-probability, in fp32."""
    correct: Tensor
    """True where no other label is more probable."""
    outputs: Tensor | None = None
    """The head's outputs that whole-set metrics need, such as its predictions."""
    weighted_values: Tensor | None = None
    """The values to compute the loss from, if class weights act inside them. `values` then only reports."""

    def spread(self, targets: Targets) -> "Scores":
        """Copy the scores of a shared prefix to every sample that has it."""
        return self if targets.copies is None else Scores(self.values[targets.copies], self.correct[targets.copies])


class Head(nn.Module):
    """A task's output layer on a GPT or a BERT. It is replicated on all tensor ranks, and LoRA trains it in full."""

    name: ClassVar[str]
    """The prefix of its weights' names."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()

    def forward(self, hidden: Tensor) -> Tensor:
        """Compute fp32 outputs from hidden states `[..., hidden]`. Calling the model returns these."""
        raise NotImplementedError

    def score(self, hidden: Tensor, targets: Targets) -> Scores:
        """Compute the objective's `batch.scores` from the hidden states at the supervised positions."""
        return Scores(self(hidden), torch.zeros_like(targets.labels))
