"""What a task may put on top of a GPT or a BERT, in place of the output layer that predicts tokens."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from isotron.configs.architecture import Architecture
from isotron.data.batching.micro_batches import Targets
from isotron.nn.output_layer import Scores


class Head(nn.Module):
    """Each tensor rank holds it whole, and LoRA trains it whole."""

    name: ClassVar[str]
    """What its weights' names start with."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()

    def forward(self, hidden: Tensor) -> Tensor:
        """The outputs for hidden states `[..., hidden]`, in fp32. Calling the model gives these."""
        raise NotImplementedError

    def score(self, hidden: Tensor, targets: Targets) -> Scores:
        """What the objective finds in `batch.scores`, from the hidden states at the supervised positions."""
        return Scores(self(hidden), torch.zeros_like(targets.labels))
