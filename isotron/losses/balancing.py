"""The load-balancing loss of one expert layer, as plain tensor code."""

from torch import Tensor


def balancing_loss(counts: Tensor, prob_sums: Tensor, topk: int) -> Tensor:
    """Compute `E * sum(f * P)`, where f is each expert's share of the routed tokens and P its mean probability.

    Both arguments have the E experts as their last dimension. `counts` must cover all tokens that are balanced
    together. The loss is linear in `prob_sums`, so sums over some of the tokens give just their part of it.
    """
    tokens = (counts.sum(-1, keepdim=True) / topk).clamp(min=1)
    shares = counts / (topk * tokens)
    return counts.shape[-1] * (shares * prob_sums / tokens).sum(-1)
