import subprocess
import sys
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from isotron.losses import TokenBatch, loss_weights, masked_loss, per_sample_losses, weighted_loss

NAN, INF = float("nan"), float("inf")
# One token of loss 4, three of loss 1, and a fully masked sample.
LOSSES = torch.tensor([[4.0, 9, 9], [1, 1, 1], [9, 9, 9]])
MASK = torch.tensor([[1, 0, 0], [1, 1, 1], [0, 0, 0]])

samples = st.lists(
    st.lists(st.tuples(st.floats(0, 20, width=32), st.booleans()), min_size=1, max_size=6), min_size=1, max_size=7
)
reductions = st.sampled_from(["per_sample", "per_token"])


def by_definition(batch, reduction):
    kept = [losses for sample in batch if (losses := [loss for loss, supervised in sample if supervised])]
    if reduction == "per_token":
        return sum(map(sum, kept)) / max(sum(map(len, kept)), 1)
    return sum(sum(losses) / len(losses) for losses in kept) / max(len(kept), 1)


def padded(batch):
    rows = torch.tensor([sample + [(NAN, False)] * (6 - len(sample)) for sample in batch])
    return rows[..., 0], rows[..., 1]


def packed(batch):
    """With a last token of filler whose mask is wrongly on."""
    tokens = [(loss, mask, index) for index, sample in enumerate(batch) for loss, mask in sample]
    row = torch.tensor([[*tokens, (NAN, True, -1)]])
    return row[..., 0], row[..., 1], row[..., 2].long()


def test_each_reduction_by_hand():
    assert masked_loss(LOSSES, MASK) == pytest.approx(2.5)
    assert masked_loss(LOSSES, MASK, "per_token") == pytest.approx(1.75)
    assert per_sample_losses(LOSSES, MASK).tolist() == [4, 1, 0]
    torch.testing.assert_close(loss_weights(MASK), torch.tensor([[1 / 2, 0, 0], [1 / 6] * 3, [0, 0, 0]]))


@pytest.mark.parametrize(("size", "expected"), [(1, 2.5), (2, 1.75)])
def test_micro_batch_mean_depends_on_the_size_and_warns(size, expected):
    with pytest.warns(UserWarning, match="depend on micro_batch_size"):
        assert masked_loss(LOSSES, MASK, "micro_batch_mean", micro_batch_size=size) == pytest.approx(expected)


@given(samples, reductions)
def test_padded_and_packed_rows_follow_the_definition(batch, reduction):
    losses, mask, index = packed(batch)
    expected = pytest.approx(by_definition(batch, reduction), rel=1e-5, abs=1e-30)
    assert masked_loss(*padded(batch), reduction) == expected
    assert masked_loss(losses, mask, reduction, sample_index=index) == expected
    assert masked_loss(losses, mask, reduction, sample_index=torch.where(index < 0, -1, index * 1000)) == expected
    torch.testing.assert_close(per_sample_losses(losses, mask, sample_index=index), per_sample_losses(*padded(batch)))


@given(samples, reductions, st.randoms(use_true_random=False))
def test_the_pieces_of_any_split_add_up_in_loss_and_gradient(batch, reduction, random):
    losses, mask = padded(batch)
    losses.requires_grad_()
    whole = masked_loss(losses, mask, reduction)
    weights = loss_weights(mask, reduction).flatten()

    order = random.sample(range(losses.numel()), losses.numel())
    cuts = [0, *sorted(random.choices(range(len(order)), k=4)), len(order)]
    pieces = [order[start:stop] for start, stop in pairwise(cuts)]
    total = sum(weighted_loss(losses.flatten()[piece], weights[piece]) for piece in pieces)

    torch.testing.assert_close(total, whole)
    torch.testing.assert_close(torch.autograd.grad(total, losses), torch.autograd.grad(whole, losses))


@pytest.mark.parametrize("reduction", ["per_sample", "per_token"])
def test_an_empty_batch_gives_zero_and_keeps_the_graph(reduction):
    losses = torch.full((2, 3), NAN, requires_grad=True)
    loss = masked_loss(losses, torch.zeros(2, 3), reduction)
    loss.backward()
    assert loss == 0
    assert losses.grad.eq(0).all()


def test_only_supervised_positions_can_make_the_loss_non_finite():
    losses = torch.tensor([[2, NAN, INF]], requires_grad=True)
    loss = masked_loss(losses, torch.tensor([[1, 0, 0]]))
    loss.backward()
    assert (loss.item(), losses.grad.tolist()) == (2, [[1, 0, 0]])
    assert masked_loss(losses, torch.tensor([[1, 1, 0]])).isnan()


def test_half_precision_inputs_are_summed_in_fp32():
    losses, mask = torch.full((1, 70_000), 3.0).half(), torch.ones(1, 70_000).half()
    assert masked_loss(losses, mask).dtype == torch.float32
    assert masked_loss(losses, mask) == pytest.approx(3, rel=1e-6)
    assert per_sample_losses(losses, mask).item() == 3


def test_nothing_reads_a_value_from_the_device():
    """Meta tensors have no values, so any branch or synchronisation would raise."""
    losses, mask, index = LOSSES.to("meta"), MASK.to("meta"), MASK.to("meta")
    assert masked_loss(losses, mask, sample_index=index).shape == ()
    assert per_sample_losses(losses, mask, sample_index=index, num_samples=2).shape == (2,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: masked_loss(LOSSES, MASK, "mean"), "Unknown reduction 'mean'"),
        (lambda: masked_loss(LOSSES, MASK, "micro_batch_mean"), "needs a positive micro_batch_size"),
        (lambda: masked_loss(LOSSES, MASK[:1]), r"loss_mask has \(1, 3\)"),
        (lambda: loss_weights(MASK[0]), "or a sample_index"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_module_needs_only_torch():
    others = "{'megatron', 'lightning', 'hydra', 'transformers'}"
    subprocess.run(
        [sys.executable, "-c", f"import sys, isotron.losses; assert not {others} & set(sys.modules)"], check=True
    )


@pytest.mark.parametrize(
    ("scores", "mask", "sample_index"),
    [
        ([[9, 4, 9], [9, 9, 9], [1, 2, 3]], [[0, 1, 0], [0, 0, 0], [1, 1, 1]], [[0, 0, -1], [1, -1, -1], [2, 2, 2]]),
        ([[9, 4, 9, 1, 2, 3, torch.nan]], [[0, 1, 0, 1, 1, 1, 1]], [[0, 0, 1, 2, 2, 2, -1]]),
    ],
)
def test_padded_and_packed_rows_answer_alike(scores, mask, sample_index):
    batch = TokenBatch(torch.tensor(scores).float(), torch.tensor(mask), torch.tensor(sample_index))
    assert (batch.num_samples, batch.valid.tolist()) == (3, [True, False, True])
    assert batch.sum_per_sample(batch.scores).tolist() == [4, 0, 6]
    assert batch.last_token(batch.scores).tolist() == [4, 0, 3]
    assert batch.per_token(torch.tensor([5, 6, 7]))[batch.mask].tolist() == [5, 7, 7, 7]
