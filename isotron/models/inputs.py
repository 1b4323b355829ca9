"""The tensors of a direct call to a model, as samples."""

import numpy as np
import torch
from torch import Tensor

from isotron.configs.architecture import Architecture
from isotron.data.samples import FILLER, Sample
from isotron.errors import IsotronError


def padded_samples(input_ids: Tensor, attention_mask: Tensor | None, architecture: Architecture) -> list[Sample]:
    """Padding stays in place, where no real token sees it."""
    if input_ids.ndim != 2 or not input_ids.numel() or input_ids.is_floating_point():
        raise IsotronError(f"Token ids should be integers of shape [batch, sequence], not {tuple(input_ids.shape)}.")
    if architecture.has_learned_positions and input_ids.shape[1] > architecture.max_position_embeddings:
        raise IsotronError(f"The model has {architecture.max_position_embeddings} positions, not {input_ids.shape[1]}.")
    if input_ids.min() < 0 or input_ids.max() >= architecture.vocab_size:
        raise IsotronError(f"Token ids must lie between 0 and {architecture.vocab_size - 1}.")
    is_padding = torch.zeros_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask == 0
    if is_padding.shape != input_ids.shape or is_padding[:, 0].any() or (is_padding[:, :-1] > is_padding[:, 1:]).any():
        raise IsotronError("An attention mask should have the tokens' shape, and be 0 only for padding on the right.")
    return [
        Sample(origin="", tokens=tokens, labels={}, segments=np.where(padding, FILLER, 0))
        for tokens, padding in zip(input_ids.cpu().numpy(), is_padding.cpu().numpy(), strict=True)
    ]
