"""A kernel that fails or differs is replaced at start-up, and the step is none the worse."""

import logging
import os
from unittest.mock import patch

import pytest
import torch

from isotron import IsotronError
from isotron.configs.model import Settings
from isotron.engine.compat import mcore
from isotron.engine.compat.backend import Backend
from isotron.engine.nn import kernels
from tests.support import balancing, pretend_kernels, pretend_transformer_engine
from tests.support.pretend_gpu import pretend_gpu
from tests.support.pretend_runs import BF16, GPU, KERNELS_OWN_DRAW, second_step
from tests.support.pretend_triton import HAS_TRITON
from tests.support.runs import only_on_cpu, train
from tests.support.tasks import TASKS

pytestmark = only_on_cpu

KERNELS = {kernel.name: kernel for kernel in vars(kernels).values() if isinstance(kernel, kernels.Kernel)}
IN_TRITON = {"RoPE", "SwiGLU", "dropout", "cross-entropy", "cross-entropy's gradient"}
TINY = ["model.num_layers=1", "model.global_batch_size=1", "model.data.seq_length=16", KERNELS_OWN_DRAW]


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return TASKS["gpt"](tmp_path_factory.mktemp("gpt"))


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return balancing.Experts(tmp_path_factory.mktemp("experts"))


def replaced(kernel, fused):
    return patch.dict(vars(kernel), fused=fused)


def test_all_kernels_pass_unless_triton_is_missing(experts, caplog):
    outcome = second_step(experts.recipe, *experts.overrides, BF16, "model.hidden_dropout=0.1")
    missing = set() if HAS_TRITON else IN_TRITON
    assert set(outcome.backend.fused_kernels) == KERNELS.keys() - missing
    assert caplog.text.count("The check of") == caplog.text.count("No module named 'triton'") == len(missing)


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "dropout"])
def test_a_kernel_that_differs_is_replaced(task, experts, caplog, name):
    kernel = KERNELS[name]
    task = experts if kernel is kernels.grouped_product else task
    with replaced(kernel, lambda first, *rest: kernel.plain(1.2 * first, *rest).mul_(1.2)):
        outcome = second_step(task.recipe, *task.overrides, BF16)
    assert f"The check of the fused {name} failed, so the plain code stands in. Its output is off by" in caplog.text
    assert name not in outcome.backend.fused_kernels
    task.check_rounding(outcome.step, torch.bfloat16)


def test_a_dropout_kernel_that_draws_other_masks_is_replaced(caplog):
    def reseeded(values, places, seed, *rest):
        return kernels.dropout.plain(values, places, seed + 1, *rest)

    with replaced(kernels.dropout, reseeded):
        outcome = second_step("gpt_pretrain", BF16, *TINY)
    assert "The check of the fused dropout failed" in caplog.text
    assert "dropout" not in outcome.backend.fused_kernels


def test_a_kernel_whose_gradient_alone_differs_is_replaced(task, caplog):
    def steeper(both):
        return kernels.swiglu.plain(2 * both - both.detach())

    with replaced(kernels.swiglu, steeper):
        outcome = second_step(task.recipe, *task.overrides)
    assert "fused SwiGLU failed, so the plain code stands in. Its gradient is off by 1.0e+00" in caplog.text
    task.expected_step().check(outcome.step)


def test_attention_that_forgets_its_dropout_in_the_backward_pass_is_replaced(caplog):
    backward = torch.ops.aten._flash_attention_backward.default
    forgetful = {backward: lambda given: pretend_kernels.flash_backward(given | {"dropout_p": 0.0})}
    with patch.dict(pretend_kernels.KERNELS, forgetful):
        outcome = second_step("gpt_pretrain", BF16, *TINY)
    assert "Its gradient with dropout is off by" in caplog.text
    assert (outcome.flash_calls, outcome.backend.unfused_attention) == (0, "the fused kernel failed its check")


def test_torchs_attention_stands_in_where_transformer_engine_has_no_kernel(caplog):
    real = pretend_transformer_engine.Attention.forward

    def without_windows_and_dropout(self, *args, **kwargs):
        has_fallback = os.environ.get("NVTE_UNFUSED_ATTN") != "0"  # A quadratic one, with the right numbers.
        if self.config.window_size and self.config.attention_dropout and not has_fallback:
            raise ValueError("No dot product attention backend is available")
        return real(self, *args, **kwargs)

    with patch.object(pretend_transformer_engine.Attention, "forward", without_windows_and_dropout):
        assert second_step("gpt_pretrain", BF16, *TINY, transformer_engine=True).flash_calls == 0
        outcome = second_step("gpt_pretrain", BF16, *TINY, "model.window_size=4", transformer_engine=True)
    assert "Transformer Engine's attention failed, so torch's stands in. ValueError: No dot" in caplog.text
    assert (str(outcome.backend), outcome.flash_calls) == ("Transformer Engine's layers but torch's attention", 1)


def test_transformer_engine_is_left_out_if_its_norm_differs(caplog):
    with patch.object(
        pretend_transformer_engine, "norm", lambda config, hidden_size, eps: torch.nn.RMSNorm(hidden_size)
    ):
        outcome = second_step("gpt_pretrain", BF16, *TINY, transformer_engine=True)
    assert "The check of Transformer Engine's layers failed" in caplog.text
    assert not outcome.backend.transformer_engine


@pytest.mark.parametrize(
    ("recipe", "setting", "capability", "reason"),
    [
        ("gpt_sft", "trainer.precision=32", (9, 0), "has no fp32"),
        ("gpt_sft", "trainer.precision=16", (7, 5), "needs an Ampere GPU or a newer one"),
        ("gpt_sft", "model.kv_channels=264", (9, 0), "takes heads of at most 256 channels"),
        ("gpt_sft", "model.attn_logit_softcapping=50", (9, 0), "cannot cap the scores"),
        ("t5_sft", BF16, (9, 0), "takes no relative bias"),
    ],
)
def test_what_needs_a_loop_is_named_at_start_up(caplog, recipe, setting, capability, reason):
    caplog.set_level(logging.INFO, "isotron")
    with pretend_gpu(capability) as record:
        train(recipe, "run", GPU, BF16, setting, "trainer.max_steps=1", "trainer.limit_val_batches=0")
    assert f"Attention takes a call for each sample, because the fused kernel {reason}." in caplog.text
    assert not record.faults


@pytest.mark.parametrize(("exact", "words"), [(True, "is exact"), (False, "is the fused kernel's own draw")])
def test_the_draw_of_attention_dropout_is_named_at_start_up(caplog, exact, words):
    job = [*TINY, f"model.exact_attention_dropout={exact}", "trainer.max_steps=1", "trainer.limit_val_batches=0"]
    with pretend_gpu():
        train("gpt_pretrain", "run", GPU, BF16, *job)
    assert f"Attention dropout {words}" in caplog.text


@pytest.mark.parametrize(
    ("installed", "setting", "dtype", "expected"),
    [
        (True, None, torch.bfloat16, True),
        (True, None, torch.float32, False),
        (True, True, torch.float32, True),
        (True, False, torch.bfloat16, False),
        (False, None, torch.bfloat16, False),
    ],
)
def test_the_choice_of_back_end(monkeypatch, installed, setting, dtype, expected):
    monkeypatch.setattr(mcore, "has_transformer_engine", lambda: installed)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    assert Backend.choose(Settings(transformer_engine=setting), "cuda", dtype).transformer_engine is expected


def test_a_missing_transformer_engine_is_named(monkeypatch):
    monkeypatch.setattr(mcore, "has_transformer_engine", lambda: False)
    with pytest.raises(IsotronError, match=r"Install isotron\[gpu\]"):
        Backend.choose(Settings(transformer_engine=True), "cuda", torch.bfloat16)
