"""Computes each token's final weight in the loss before the batch is split, and reduces per-token losses with them.

All three reductions are one formula: gather the samples into groups, take the token mean inside each
group, and average the groups that have a supervised token. They differ only in what a group is.
Weights from the data multiply each token's share, and the shares are then scaled to sum to 1 again.
Nothing here branches on a tensor's values.
"""

import warnings

import torch
from torch import Tensor

MICRO_BATCH_MEAN_WARNING = (
    "The micro_batch_mean reduction makes the loss and the gradient depend on micro_batch_size. "
    "Use it only to reproduce a NeMo 1 curve."
)


def loss_weights(
    loss_mask: Tensor,
    reduction: str = "per_sample",
    *,
    sample_index: Tensor | None = None,
    micro_batch_size: int | None = None,
    sample_weight: Tensor | None = None,
    token_weight: Tensor | None = None,
) -> Tensor:
    """Compute the fp32 weight of every token in a global batch. The weights sum to 1, or to 0 if all are masked.

    Args:
        loss_mask: `[batch, sequence]`, non-zero at supervised tokens.
        reduction: `per_sample`, `per_token` or `micro_batch_mean`.
        sample_index: for packed rows, each token's sample, and -1 for padding. By default a row is a sample.
        micro_batch_size: the number of samples in a group of `micro_batch_mean`. The other reductions ignore it.
        sample_weight: a weight for each sample, `[samples]`.
        token_weight: a weight for each token, in the shape of `loss_mask`.

    Both weights multiply the share that the reduction gives a token, so only their ratios matter. A weight of 0
    masks. A negative or non-finite weight on a supervised token makes the result NaN.
    """
    factors = _token_factors(loss_mask, sample_index, sample_weight, token_weight)
    supervised, sample_index = supervised_tokens(loss_mask, sample_index)
    for factor in factors:
        supervised &= factor != 0
    groups = group_of_sample(sample_index, reduction, micro_batch_size)
    if reduction == "micro_batch_mean":
        warnings.warn(MICRO_BATCH_MEAN_WARNING, stacklevel=2)
    weights, _ = token_weights(supervised.flatten().long(), groups.flatten())
    if factors:
        scales, _ = relative_weights(supervised.flatten(), *(factor.flatten() for factor in factors))
        weights, _ = reweighted(weights, supervised.flatten(), scales)
    return weights.view(loss_mask.shape)


def _token_factors(
    loss_mask: Tensor, sample_index: Tensor | None, sample_weight: Tensor | None, token_weight: Tensor | None
) -> list[Tensor]:
    """Return the given weights, each in the shape of `loss_mask`."""
    factors = []
    if sample_weight is not None:
        if sample_weight.ndim != 1 or (sample_index is None and len(sample_weight) != len(loss_mask)):
            raise ValueError(
                f"sample_weight has shape {tuple(sample_weight.shape)}, but should have one number for each sample."
            )
        factors.append(sample_weight[supervised_tokens(loss_mask, sample_index)[1].clamp(min=0)])
    if token_weight is not None:
        require_same_shape(loss_mask=loss_mask, token_weight=token_weight)
        factors.append(token_weight)
    return factors


def supervised_tokens(loss_mask: Tensor, sample_index: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the mask of supervised tokens and each token's sample index, for padded or packed rows."""
    if sample_index is None:
        if loss_mask.ndim != 2:
            raise ValueError(
                f"loss_mask has shape {tuple(loss_mask.shape)}. Give [batch, sequence], or a sample_index."
            )
        sample_index = torch.arange(len(loss_mask), device=loss_mask.device)[:, None].expand_as(loss_mask)
    require_same_shape(loss_mask=loss_mask, sample_index=sample_index)
    return (loss_mask != 0) & (sample_index >= 0), sample_index.long()


def group_of_sample(sample_index: Tensor, reduction: str, micro_batch_size: int | None) -> Tensor:
    if reduction == "per_sample":
        return sample_index
    if reduction == "per_token":
        return torch.zeros_like(sample_index)
    if reduction != "micro_batch_mean":
        raise ValueError(f"Unknown reduction {reduction!r}. Use per_sample, per_token or micro_batch_mean.")
    if micro_batch_size is None or micro_batch_size < 1:
        raise ValueError("The micro_batch_mean reduction needs a positive micro_batch_size.")
    return sample_index // micro_batch_size


def token_weights(counts: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return the per-token weight of each run of `counts[i]` tokens in `groups[i]`, and the valid group count."""
    # Sorting gives each group a slot without asking the device how many groups there are.
    slots = torch.searchsorted(groups.sort().values, groups.contiguous())
    group_sizes = torch.zeros_like(counts).index_add_(0, slots, counts)
    valid_groups = (group_sizes > 0).sum()
    divisors = (group_sizes[slots] * valid_groups).clamp(min=1)
    return (counts > 0).float() / divisors.float(), valid_groups


def relative_weights(is_valid: Tensor, *factors: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply `factors`, and divide by the largest valid product. Return the ratios and that product's logarithm.

    Adding logarithms in fp64 keeps any finite weights from overflowing or underflowing.
    """
    logs = torch.where(is_valid, torch.stack([factor.double().log() for factor in factors]).sum(0), -torch.inf)
    largest = logs.max().nan_to_num(torch.nan, torch.inf, 0)
    return (logs - largest).exp(), largest


def reweighted(weights: Tensor, counts: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply the result of `token_weights` by `scales`. Return weights that sum to 1 again, and the mean scale."""
    products = weights.double() * scales
    mean_scale = (products * counts).sum()
    return (products / torch.where(mean_scale == 0, 1, mean_scale)).float(), mean_scale


def require_same_shape(**tensors: Tensor) -> None:
    # Broadcasting would turn a transposed or unshifted argument into a plausible wrong number.
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        shapes = " and ".join(f"{name} has {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"The shapes must be equal, but {shapes}.")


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
    sample_weight: Tensor | None = None,
    token_weight: Tensor | None = None,
) -> Tensor:
    """Compute the loss of a whole batch, or 0 if every token is masked. See `loss_weights` for the arguments."""
    require_same_shape(token_losses=token_losses, loss_mask=loss_mask)
    weights = loss_weights(
        loss_mask,
        reduction,
        sample_index=sample_index,
        micro_batch_size=micro_batch_size,
        sample_weight=sample_weight,
        token_weight=token_weight,
    )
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
