"""A kernel that fails or differs is replaced at start-up, and the step is none the worse."""

import logging
import os
import re
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from isotron import IsotronError
from isotron.configs.model import Settings
from isotron.nn import kernels
from isotron.nn.attention.fused import TransformerEngineAttention
from isotron.nn.kernel_checks.selection import check_kernels
from isotron.nn.layers import Backend
from isotron.parallel import mcore
from isotron.parallel.groups import Groups
from tests.support import balancing, pretend_kernels, pretend_transformer_engine, pretend_triton
from tests.support.pretend_gpu import pretend_gpu
from tests.support.pretend_runs import BF16, GPU, KERNELS_OWN_DRAW, second_step
from tests.support.pretend_triton import HAS_TRITON, with_triton
from tests.support.runs import bare_model, only_on_cpu, train
from tests.support.tasks import TASKS

pytestmark = only_on_cpu

KERNELS = {kernel.name: kernel for kernel in vars(kernels).values() if isinstance(kernel, kernels.Kernel)}
IN_TRITON = {
    "RoPE",
    "SwiGLU",
    "dropout",
    "cross-entropy",
    "cross-entropy's gradient",
    "tiled attention",
    "expert dispatch",
}
TINY_SFT = ["model.num_layers=1", "model.global_batch_size=1"]
TINY = [*TINY_SFT, "model.data.seq_length=16", *KERNELS_OWN_DRAW]


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return TASKS["gpt"](tmp_path_factory.mktemp("gpt"))


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return balancing.Experts(tmp_path_factory.mktemp("experts"))


def replaced(kernel, fused):
    return patch.dict(vars(kernel), fused=fused)


@contextmanager
def broken(names, spoil):
    """Give each of these kernels a fused form that is its plain code, spoiled."""
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(replaced(KERNELS[name], spoil(KERNELS[name].plain)))
        yield


def test_all_kernels_pass_unless_triton_is_missing(experts, caplog):
    outcome = second_step(experts.recipe, *experts.overrides, BF16, "model.hidden_dropout=0.1")
    missing = set() if HAS_TRITON else IN_TRITON
    assert set(outcome.backend.fused_kernels) == KERNELS.keys() - missing
    assert caplog.text.count("The check of") == caplog.text.count("No module named 'triton'") == len(missing)


@pytest.mark.parametrize(
    "names", [["attention"], sorted(KERNELS.keys() - {"attention", "dropout"})], ids=["flash", "the rest"]
)
def test_kernels_that_differ_are_replaced(experts, caplog, names):
    """Flash attention fails alone, so that the tiled kernel takes its place."""
    with broken(names, lambda plain: lambda first, *rest: plain(1.2 * first, *rest).mul_(1.2)):
        outcome = second_step(experts.recipe, *experts.overrides, BF16)
    for name in names:
        assert re.search(f"of the fused {name} failed, so .*the plain code stands in. Its output is", caplog.text)
        assert name not in outcome.backend.fused_kernels
    experts.check_rounding(outcome.step, torch.bfloat16)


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


def test_a_teacher_that_passes_does_not_switch_on_a_kernel_that_failed_for_its_student(caplog):
    def wrong_at_width_32(hidden, gain, eps):
        return kernels.rms_norm.plain(hidden, gain, eps) * (2 if len(gain) == 32 else 1)

    def fused_at(width):
        overrides = "trainer.accelerator=cpu", "model.normalization=rmsnorm", f"model.hidden_size={width}"
        spec = bare_model("gpt_sft", *TINY_SFT, *overrides)._spec
        settings = spec.config, spec.architecture, Groups.alone(), torch.device("cuda", 0), torch.float32
        return check_kernels(Backend(), *settings).fused_kernels

    with replaced(kernels.rms_norm, wrong_at_width_32):
        with pretend_gpu():
            assert "RMSNorm" in fused_at(64)
        with pretend_gpu():
            assert "RMSNorm" not in fused_at(32)
            assert "RMSNorm" not in fused_at(64)
            assert not kernels.rms_norm.is_trusted(torch.ones(1, device="cuda"))
    assert "It failed for an earlier model in this process" in caplog.text


def test_attention_that_forgets_its_dropout_in_the_backward_pass_is_replaced(caplog):
    backward = torch.ops.aten._flash_attention_backward.default
    forgetful = {backward: lambda given: pretend_kernels.flash_backward(given | {"dropout_p": 0.0})}
    with patch.dict(pretend_kernels.KERNELS, forgetful):
        outcome = second_step("gpt_pretrain", BF16, *TINY)
    assert "Its gradient with dropout is off by" in caplog.text
    assert (outcome.flash_calls, outcome.tiled_calls) == (0, HAS_TRITON)
    both_failed = "flash attention failed its check, and the tiled kernel failed its check"
    assert outcome.backend.unfused_attention == (None if HAS_TRITON else both_failed)


def blind_beyond_one_tile(attend):
    """Wrap attention so that it reads no value of a row after the 256th, as if its loop over tiles ended early."""

    def blind(query, key, value, *rest):
        is_read = torch.arange(value.shape[1], device=value.device) < 256
        return attend(query, key, value * is_read[:, None, None], *rest)

    return blind


def test_attention_that_is_wrong_only_beyond_its_first_tile_is_replaced(caplog):
    names = ["attention", "attention in generation", "tiled attention"]
    with broken(names, blind_beyond_one_tile):
        outcome = second_step("gpt_sft", BF16, *TINY_SFT)
    for name in names:
        assert f"The check of the fused {name} failed" in caplog.text
        assert name not in outcome.backend.fused_kernels


def test_transformer_engines_attention_is_checked_beyond_its_first_tile(caplog):
    forward = TransformerEngineAttention.forward

    def blind(self, *arguments):
        return blind_beyond_one_tile(partial(forward, self))(*arguments)

    with patch.object(TransformerEngineAttention, "forward", blind):
        outcome = second_step("gpt_sft", BF16, *TINY_SFT, transformer_engine=True)
    assert "Transformer Engine's attention failed, so torch's stands in. Its output is off by" in caplog.text
    assert not outcome.backend.transformer_engine_attention


@pytest.mark.parametrize(
    ("feature", "recipe", "settings"),
    [
        ("cap", "gpt_sft", [*TINY_SFT, "model.attn_logit_softcapping=50"]),
        ("dropout", "gpt_sft", [*TINY_SFT, "model.attention_dropout=0.1"]),
        ("bias", "t5_sft", ["model.encoder.num_layers=1", "model.decoder.num_layers=1", "model.global_batch_size=1"]),
    ],
)
def test_tiled_attention_that_ignores_a_feature_of_the_job_is_replaced(caplog, feature, recipe, settings):
    kernel = kernels.tiled_attention
    with replaced(kernel, lambda *given: kernel.plain(*given[:4], replace(given[4], **{feature: None}))):
        outcome = second_step(recipe, BF16, *settings)
    assert "The check of the fused tiled attention failed, so the plain code stands in. Its output is" in caplog.text
    assert outcome.backend.unfused_attention.endswith("and the tiled kernel failed its check")


@with_triton
def test_the_attention_kernels_themselves_pass_their_check():
    """Elsewhere plain code stands in for them during the check, because the interpreter is slow."""
    job = [*TINY_SFT, "model.num_attention_heads=1", "model.attention_dropout=0.1", "model.attn_logit_softcapping=50"]
    with pretend_gpu():
        pretend_triton.stand_ins.clear()
        model = train("gpt_sft", "run", GPU, BF16, *job, "trainer.max_steps=1", "trainer.limit_val_batches=0")
        assert "tiled attention" in model._runtime.engine.backend.fused_kernels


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


OLD_GPU = "needs an Ampere GPU or a newer one"
PADDING_HELPS = "With model.data.packed_sequence=false it takes one"


@pytest.mark.parametrize(
    ("settings", "capability", "of_flash", "of_tiles", "padding_helps"),
    [
        (["trainer.precision=16"], (7, 5), OLD_GPU, OLD_GPU, True),
        (["trainer.precision=32"], (7, 5), "has no fp32", OLD_GPU, True),
        (["model.kv_channels=520"], (9, 0), "takes heads of at most 256 channels", "takes heads of at most 512", True),
        (["model.attn_logit_softcapping=50"], (9, 0), "cannot cap the scores", "failed its check", False),
        (["model.attention_dropout=0.1"], (9, 0), "has no exact dropout", "failed its check", False),
    ],
)
def test_what_needs_a_loop_is_named_at_start_up(caplog, settings, capability, of_flash, of_tiles, padding_helps):
    caplog.set_level(logging.INFO, "isotron")
    job = [GPU, BF16, *TINY_SFT, *settings, "trainer.max_steps=1", "trainer.limit_val_batches=0"]
    with pretend_gpu(capability) as record, replaced(kernels.tiled_attention, None):
        train("gpt_sft", "run", *job)
    assert f"a call for each sample, because flash attention {of_flash}, and the tiled kernel {of_tiles}" in caplog.text
    assert (PADDING_HELPS in caplog.text) == padding_helps
    assert not record.faults


@pytest.mark.parametrize("is_exact", [True, False])
def test_only_dropout_that_follows_the_split_is_warned_of(caplog, is_exact):
    job = [*TINY, f"model.exact_attention_dropout={is_exact}", "trainer.max_steps=1", "trainer.limit_val_batches=0"]
    with pretend_gpu():
        train("gpt_pretrain", "run", GPU, BF16, *job)
    assert ("so the masks change with the split" in caplog.text) != is_exact
    assert any(call["dropout_p"] == 0.1 for call in pretend_kernels.calls) != is_exact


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
