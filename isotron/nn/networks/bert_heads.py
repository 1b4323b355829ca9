"""The layers between an encoder's last hidden states and its output layer or its classifier."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from isotron.configs.architecture import BertArchitecture
from isotron.data.batching.micro_batches import Rows
from isotron.data.batching.transfer import to_device
from isotron.data.samples import FILLER
from isotron.nn.heads import Head
from isotron.nn.layers import ACTIVATIONS, torch_norm_class
from isotron.parallel import mcore
from isotron.parallel.groups import with_summed_gradient


class WordHead(nn.Module):
    """The layers before the output layer."""

    def __init__(self, architecture: BertArchitecture, config: Any) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.activation = nn.functional.gelu if architecture.lm_head_activation == "gelu" else config.activation_func
        self.layer_norm = _head_norm(architecture, config)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layer_norm(self.activation(self.dense(hidden)))


class Pooler(Head):
    """The layers before a classifier or the sentence head. It is a `Head` so that LoRA trains it whole."""

    name = "pooler"

    def __init__(self, architecture: BertArchitecture, config: Any) -> None:
        super().__init__(architecture)
        self.dense = nn.Linear(config.hidden_size, config.hidden_size, architecture.pooler_bias)
        self.activation = ACTIVATIONS[architecture.pooler_activation]
        self.layer_norm = _head_norm(architecture, config) if architecture.pooler_in_every_head else nn.Identity()

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layer_norm(self.activation(self.dense(hidden)))


def _head_norm(architecture: BertArchitecture, config: Any) -> nn.Module:
    """Build a norm for a head. Heads see whole sequences, so no tensor rank's gradient is partial."""
    whole = replace(config, sequence_parallel=False)
    return torch_norm_class(architecture)(whole, config.hidden_size, config.layernorm_epsilon)


def segment_means(hidden: Tensor, rows: Rows, index: Tensor, context: ProcessGroup) -> Tensor:
    """Average `[rows, length, hidden]` over the segment of each position in `index`, which counts flattened rows.

    Context ranks each have a part of a segment, so they must all call this, even with an empty `index`.
    """
    numbers = rows.segments - FILLER  # Filler becomes 0.
    lengths = to_device(numbers.flatten().bincount(), hidden.device)
    own = to_device(numbers[:, rows.columns].flatten(), hidden.device)
    states = hidden.flatten(0, 1).to(torch.promote_types(hidden.dtype, torch.float32))
    sums = states.new_zeros(len(lengths), states.shape[1]).index_add(0, own, states)
    sums = with_summed_gradient(mcore.tensor_parallel.reduce_from_tensor_model_parallel_region(sums, context), context)
    return (sums[own[index]] / lengths[own[index], None]).to(hidden.dtype)
