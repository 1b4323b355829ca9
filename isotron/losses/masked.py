"""Reduces per-token losses to one number. Nothing here branches on a tensor's values."""

import torch
from torch import Tensor

from isotron.losses.weights import loss_weights, require_same_shape, supervised_tokens


def weighted_loss(token_losses: Tensor, weights: Tensor) -> Tensor:
    """Compute a micro-batch's share of the loss from its slice of `loss_weights`. Shares sum to `masked_loss`."""
    require_same_shape(token_losses=token_losses, weights=weights)
    return (weights * _only_where(weights != 0, token_losses)).sum()


def masked_loss(
    token_losses: Tensor,
    loss_mask: Tensor,
    reduction: str = "per_sample",
    *,
    sample_index: Tensor | None = None,
    micro_batch_size: int | None = None,
) -> Tensor:
    """Compute the loss of a whole batch, or 0 if every token is masked. See `loss_weights` for the arguments."""
    require_same_shape(token_losses=token_losses, loss_mask=loss_mask)
    weights = loss_weights(loss_mask, reduction, sample_index=sample_index, micro_batch_size=micro_batch_size)
    return weighted_loss(token_losses, weights)


def per_sample_losses(
    token_losses: Tensor, loss_mask: Tensor, *, sample_index: Tensor | None = None, num_samples: int | None = None
) -> Tensor:
    """Compute each sample's mean loss over its supervised tokens, or 0 for a fully masked sample.

    For packed rows, passing `num_samples` avoids a device synchronization to find the highest `sample_index`.
    """
    require_same_shape(token_losses=token_losses, loss_mask=loss_mask)
    if num_samples is None:
        num_samples = len(loss_mask) if sample_index is None else int(sample_index.max()) + 1
    supervised, sample_index = supervised_tokens(loss_mask, sample_index)
    losses = _only_where(supervised, token_losses).flatten()
    slots = sample_index.flatten().clamp(min=-1) + 1  # Slot 0 collects the padding.
    sums = losses.new_zeros(num_samples + 1).index_add(0, slots, losses)
    counts = slots.new_zeros(num_samples + 1).index_add(0, slots, supervised.flatten().long())
    return (sums / counts.clamp(min=1))[1:]


def _only_where(keep: Tensor, token_losses: Tensor) -> Tensor:
    # Select and do not multiply, because 0 * NaN is NaN.
    wide = token_losses.to(torch.promote_types(token_losses.dtype, torch.float32))
    return torch.where(keep, wide, 0)
