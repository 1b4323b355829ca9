"""The real training step against transformers."""

import math

import pytest
import torch

from isotron.models import MegatronGPTModel
from tests.support import reference
from tests.support.runs import UNEVEN_ROWS, on_rows, take_steps, tiles_of, validate, write_jsonl


@pytest.fixture
def rows():
    return on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS))


@pytest.mark.parametrize("name", reference.TINY_MODELS)
def test_every_family_has_the_logits_loss_and_gradient_of_transformers(name, tmp_path, rows):
    folder = reference.save_tiny_model(name, tmp_path / name)
    tokens = torch.randint(reference.VOCAB_SIZE, (2, 50), generator=torch.Generator().manual_seed(0))
    reference.assert_close(MegatronGPTModel.restore_from(folder)(tokens), reference.load(folder)(tokens).logits)

    expected = reference.expected_step(folder, UNEVEN_ROWS)
    for packed in ("true", "false"):
        (step,) = take_steps(
            "gpt_sft", f"model.restore_from_path={folder}", f"model.data.packed_sequence={packed}", *rows
        )
        expected.check(step)


@pytest.mark.parametrize("reduction", ["per_sample", "per_token"])
@pytest.mark.parametrize("packed", ["true", "false"])
@pytest.mark.parametrize("micro_batch_size", [1, 2, 3, 16])
def test_the_split_changes_nothing(llama, rows, reduction, packed, micro_batch_size):
    split = [f"model.micro_batch_size={micro_batch_size}", f"model.data.packed_sequence={packed}"]
    (step,) = take_steps(
        "gpt_sft", f"model.restore_from_path={llama}", f"model.loss.reduction={reduction}", *split, *rows
    )
    reference.expected_step(llama, UNEVEN_ROWS, reduction).check(step)


def test_micro_batch_mean_fails_the_same_comparison_and_follows_nemo(llama, rows, caplog):
    buggy = ["model.loss.reduction=micro_batch_mean", "model.micro_batch_size=4"]
    (step,) = take_steps("gpt_sft", f"model.restore_from_path={llama}", *buggy, *rows)
    for reduction in ("per_sample", "per_token"):
        with pytest.raises(AssertionError):
            reference.expected_step(llama, UNEVEN_ROWS, reduction).check(step)

    model = reference.load(llama)
    losses = reference.answer_losses(model, llama, UNEVEN_ROWS)
    nemo = (torch.cat(losses[:4]).mean() + torch.cat(losses[4:]).mean()) / 2
    reference.Expected.of(nemo, model, llama).check(step)
    assert "depend on micro_batch_size" in caplog.text


def test_a_short_last_batch_is_averaged_over_its_own_samples(llama, rows):
    steps = take_steps(
        "gpt_sft", f"model.restore_from_path={llama}", *rows, "model.global_batch_size=5", "model.optim.lr=0", steps=2
    )
    reference.expected_step(llama, UNEVEN_ROWS[5:]).check(steps[1])


def test_logits_exist_only_at_supervised_positions_and_a_tile_at_a_time(llama, rows):
    with tiles_of(7, 100) as shapes:
        (step,) = take_steps("gpt_sft", f"model.restore_from_path={llama}", *rows)
    reference.expected_step(llama, UNEVEN_ROWS).check(step)

    supervised = sum(map(len, reference.answer_losses(reference.load(llama), llama, UNEVEN_ROWS)))
    sizes = [shape.numel() for shape in shapes]
    assert (max(sizes), sum(sizes)) == (700, 2 * supervised * reference.VOCAB_SIZE)  # Forward and backward.


def test_the_tiles_that_fit_are_kept_and_the_others_computed_again(llama, rows):
    def computed(kept_bytes):
        with tiles_of(7, 100, kept_bytes) as shapes:
            (step,) = take_steps("gpt_sft", f"model.restore_from_path={llama}", *rows, "model.micro_batch_size=64")
        reference.expected_step(llama, UNEVEN_ROWS).check(step)
        return sum(shape.numel() for shape in shapes)

    once = computed(2**30)
    assert computed(3 * 700 * 4) == 2 * once - 3 * 700


def test_vocabulary_padding_takes_no_probability(rows):
    metrics = validate("gpt_sft", "model.init_method_std=1e-12", "model.make_vocab_size_divisible_by=1000", *rows)
    assert metrics["val_loss"] == pytest.approx(math.log(258), rel=1e-6)


@pytest.mark.parametrize("granularity", ["full", "selective"])
def test_recompute_repeats_the_dropout(llama, rows, granularity):
    common = [f"model.restore_from_path={llama}", "model.hidden_dropout=0.2", "model.attention_dropout=0.2", *rows]
    (plain,) = take_steps("gpt_sft", *common)
    (recomputed,) = take_steps("gpt_sft", *common, f"model.activations_checkpoint_granularity={granularity}")
    reference.Expected(plain.loss, plain.gradient).check(recomputed)
    assert plain.loss != pytest.approx(reference.expected_step(llama, UNEVEN_ROWS).loss, rel=1e-3)


@pytest.mark.parametrize("optimizer", ["fused_adam", "distributed_fused_adam"])
def test_three_clipped_updates_equal_torch_adamw(llama, rows, optimizer):
    settings = ["model.optim.lr=1e-3", "model.optim.weight_decay=0.5", "model.optim.eps=1e-3", "model.optim.sched=null"]
    steps = take_steps(
        "gpt_sft", f"model.restore_from_path={llama}", f"model.optim.name={optimizer}", *settings, *rows, steps=4
    )
    model = reference.load(llama)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": decay}
        for n, decay in ((1, 0), (2, 0.5))
    ]
    adam = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.98), eps=1e-3)  # That eps lets a wrong scale show.
    for step in steps:
        adam.zero_grad()
        reference.Expected.of(reference.reduce(reference.answer_losses(model, llama, UNEVEN_ROWS)), model, llama).check(
            step
        )
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
        adam.step()


def test_the_norm_of_a_large_gradient_is_exact(rows):
    (step,) = take_steps("gpt_sft", "model.vocab_size=200000", "model.num_layers=1", *rows)
    reference.Expected(step.loss, step.gradient).check(step, tolerance=1e-6)
