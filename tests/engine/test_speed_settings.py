"""Optimizations compute the same results as the plain code."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from isotron import IsotronError
from isotron.data.batching.grouping import fill_evenly
from isotron.nn import cpu_kernels
from tests.support import reference
from tests.support.runs import UNEVEN_ROWS, final_weights, logged, on_rows, take_steps, train, write_jsonl


@pytest.fixture
def job(llama):
    return [f"model.restore_from_path={llama}", *on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS))]


@given(st.lists(st.integers(1, 60), min_size=1, max_size=40), st.integers(1, 100), st.integers(1, 4), st.booleans())
def test_a_token_budget_places_every_sample_once_and_is_kept(lengths, budget, multiple, packed):
    groups = fill_evenly(lengths, budget, multiple, packed)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    assert len(groups) % multiple == 0
    for sizes in ([lengths[index] for index in group] for group in groups if len(group) > 1):
        assert (sum(sizes) if packed else len(sizes) * max(sizes)) <= budget


def test_a_token_budget_evens_out_the_ranks():
    lengths = [50, 40, 10, 5, 3, 2]
    assert [sum(lengths[i] for i in group) for group in fill_evenly(lengths, 100, 2, True)] == [55, 55]


def test_a_token_budget_is_refused_with_micro_batch_mean(job):
    with pytest.raises(IsotronError, match=r"micro_batch_tokens must be null"):
        take_steps("gpt_sft", *job, "model.micro_batch_tokens=64", "model.loss.reduction=micro_batch_mean")


def test_products_on_onednn_give_the_same_step(llama, job, monkeypatch):
    """Tiny models stay below the size at which it takes over."""
    monkeypatch.setattr(cpu_kernels, "_ONEDNN_FROM", 0)
    monkeypatch.setattr(cpu_kernels, "_PREFERS_ONEDNN", torch.backends.mkldnn.is_available())
    reference.expected_step(llama, UNEVEN_ROWS).check(take_steps("gpt_sft", *job)[0])


@pytest.mark.parametrize("threads", [1, 4, 7])
@pytest.mark.parametrize("rows", [0, 1, 5])
def test_a_matmul_of_few_rows_is_shared_among_any_number_of_threads(monkeypatch, rows, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    left, right = (
        torch.randint(9, (rows + 514, 256), generator=torch.Generator().manual_seed(0)).float().split([rows, 514])
    )
    with torch.no_grad():
        assert torch.equal(cpu_kernels.matmul(left, right), left @ right.T)


def test_plain_attention_equals_torchs_with_grouped_queries():
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(2, heads, 5, 8, generator=generator, requires_grad=True) for heads in (6, 2, 2)]
    mask = torch.ones(5, 5, dtype=torch.bool).tril()
    ours = cpu_kernels.attended_values(cpu_kernels.attention_probs(*inputs[:2], mask.float().log(), None), inputs[2])
    theirs = functional.scaled_dot_product_attention(*inputs, mask, enable_gqa=True)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (ours, theirs)))


def test_fp16_skips_steps_until_the_scale_fits_and_resumes_with_that_scale(job):
    job += ["trainer.precision=16", f"model.native_amp_init_scale={2**20}", "model.hysteresis=1", "trainer.max_steps=8"]
    train("gpt_sft", "whole", *job)
    scales, losses = logged("whole", "loss_scale"), logged("whole", "reduced_train_loss")
    assert (scales[1], scales[2], losses[2]) == (2**20, 2**19, losses[1])
    assert scales[7] == scales[8]
    assert losses[8] < losses[1]
    assert math.isfinite(logged("whole", "grad_norm")[8])

    for limit in ("00:00:00:00", "null"):
        train("gpt_sft", "resumed", *job, f"exp_manager.max_time_per_run={limit}")
    assert (logged("resumed", "loss_scale"), final_weights("resumed")) == (scales, final_weights("whole"))
