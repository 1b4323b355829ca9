"""The public loss functions with weights, against sums that are written out."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from isotron.losses import loss_weights, masked_loss, weighted_loss

LOSSES = torch.tensor([[4.0, torch.nan, 9.0], [1.0, 2.0, 3.0], [7.0, 7.0, 7.0], [5.0, 6.0, 8.0]])
MASK = torch.tensor([[1, 0, 0], [1, 1, 1], [0, 0, 0], [0, 1, 1]])
WEIGHTS = torch.tensor([2.0, 0.5, 100.0, 1.0], dtype=torch.float64)


@pytest.mark.parametrize("scale", [1, 1e-310, 1e306])
def test_sample_weights_give_a_weighted_mean_at_any_scale(scale):
    per_sample = (2 * 4 + 0.5 * 2 + 7) / (2 + 0.5 + 1)
    per_token = (2 * 4 + 0.5 * 6 + 14) / (2 + 0.5 * 3 + 2)
    for reduction, expected in (("per_sample", per_sample), ("per_token", per_token)):
        assert masked_loss(LOSSES, MASK, reduction, sample_weight=scale * WEIGHTS).item() == pytest.approx(expected)


def test_micro_batch_mean_weights_each_tokens_share_of_its_group():
    with pytest.warns(UserWarning, match="micro_batch_mean"):
        loss = masked_loss(LOSSES, MASK, "micro_batch_mean", micro_batch_size=2, sample_weight=WEIGHTS)
    assert loss.item() == pytest.approx(((2 * 4 + 0.5 * 6) / 4 + 14 / 2) / ((2 + 0.5 * 3) / 4 + 1))


def test_token_weights_give_torchs_class_weights():
    generator = torch.Generator().manual_seed(0)
    logits, labels = torch.randn(4, 3, 5, generator=generator), torch.randint(5, (4, 3), generator=generator)
    by_class = torch.tensor([0.1, 3.0, 0.0, 1.0, 7.0])
    losses = cross_entropy(logits.mT, labels, reduction="none")
    expected = cross_entropy(logits.mT, labels.masked_fill(MASK == 0, -100), weight=by_class)
    torch.testing.assert_close(masked_loss(losses, MASK, "per_token", token_weight=by_class[labels]), expected)


def test_packed_rows_and_their_slices_give_the_same_loss():
    by_token = torch.tensor([1.0, 3.0, 0.25]).expand(4, 3)
    owners = torch.arange(4).repeat_interleave(3).masked_fill(MASK.flatten() == 0, -1)
    weights = loss_weights(MASK.flatten(), sample_index=owners, sample_weight=WEIGHTS, token_weight=by_token.flatten())
    loss = sum(map(weighted_loss, LOSSES.flatten().split(5), weights.split(5)))
    products = 2 + 0.5 * (1 + 3 + 0.25) / 3 + (3 + 0.25) / 2
    assert loss.item() == pytest.approx((2 * 4 + 0.5 * (1 + 6 + 0.75) / 3 + (18 + 2) / 2) / products)


def test_a_weight_of_zero_masks():
    assert torch.equal(loss_weights(torch.ones(4, 3), token_weight=MASK), loss_weights(MASK))
    assert masked_loss(LOSSES, MASK, sample_weight=torch.zeros(4)) == 0


@pytest.mark.parametrize("bad", [-1.0, torch.nan, torch.inf])
def test_a_bad_weight_gives_no_plausible_loss(bad):
    assert masked_loss(LOSSES, MASK, sample_weight=torch.tensor([1.0, bad, 1.0, 1.0])).isnan()
    assert masked_loss(LOSSES, MASK, sample_weight=torch.tensor([1.0, 1.0, bad, 1.0])).isfinite()


@pytest.mark.parametrize("given", [{"sample_weight": torch.ones(5)}, {"token_weight": torch.ones(3)}])
def test_weights_are_never_broadcast(given):
    with pytest.raises(ValueError, match=next(iter(given))):
        loss_weights(MASK, **given)
