"""The load-balancing loss of one expert layer, as plain tensor code."""

from torch import Tensor


def balancing_loss(counts: Tensor, prob_sums: Tensor, topk: int) -> Tensor:
    """`E * sum(f * P)`, where f is each expert's share of the choices, and P its mean probability.

    Both arguments end with the E experts. `counts` must be those of all the tokens that are balanced together.
    The loss is linear in `prob_sums`, so the sums of only some of them give just their part of it.
    """
    tokens = (counts.sum(-1, keepdim=True) / topk).clamp(min=1)
    shares = counts / (topk * tokens)
    return counts.shape[-1] * (shares * prob_sums / tokens).sum(-1)
