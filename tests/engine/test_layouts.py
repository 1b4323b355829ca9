"""Every parallel layout against transformers and against one process, in real processes."""

import math
from functools import cache

import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file

from isotron import IsotronError
from isotron.training.callbacks.probe import relative_error
from tests.support import dropout, reference
from tests.support.covering import pairs, slow_except
from tests.support.ranks import CP2, DISTRIBUTED, INTERLEAVED, PP2, RECOMPUTE, SP, TP2
from tests.support.runs import (
    BRANCHING_ROWS,
    UNEVEN_ROWS,
    bare_model,
    logged,
    on_rows,
    take_steps,
    tiles_of,
    train,
    validate,
    write_jsonl,
)

LAYOUTS = {
    "DP2": (2, []),
    "DP2 distributed optimizer": (2, [DISTRIBUTED]),
    "TP2": (2, [TP2]),
    "TP2 SP": (2, [TP2, SP]),
    "PP2": (2, [PP2]),
    "PP2 interleaved": (2, [PP2, INTERLEAVED]),
    "CP2": (2, [CP2]),
    "DP3": (3, []),
    "DP3 distributed optimizer": (3, [DISTRIBUTED]),
    "TP2 x PP2 SP interleaved recompute": (4, [TP2, PP2, SP, INTERLEAVED, RECOMPUTE]),
    "TP2 x CP2 SP": (4, [TP2, CP2, SP]),
    "DP2 x CP2 distributed optimizer": (4, [CP2, DISTRIBUTED]),
    "DP2 x PP2": (4, [PP2]),
    "CP4": (4, ["model.context_parallel_size=4"]),
    "PP4": (4, ["model.pipeline_model_parallel_size=4"]),
    "PP2 uneven recompute": (2, [PP2, "model.num_layers_in_last_pipeline_stage=1", RECOMPUTE]),
    "PP3 uneven": (3, ["model.pipeline_model_parallel_size=3", "model.num_layers_in_first_pipeline_stage=2"]),
}
# Learned positions, tied and with biases; untied with norms inside attention; a sliding window.
STEPS = {
    "gpt2": ("gpt2", "true"),
    "gpt2 padded": ("gpt2", "false"),
    "qwen3": ("qwen3", "true"),
    "window": ("mistral-window", "true"),
    "llama padded": ("llama", "false"),
}
# Tensor ranks meet biases and norms, stages meet tied and untied weights, and context ranks meet each kind of position.
QUICK_STEPS = {
    "DP2": ["llama padded"],
    "DP2 distributed optimizer": ["gpt2"],
    "TP2": ["gpt2 padded", "qwen3"],
    "TP2 SP": ["qwen3", "llama padded"],
    "PP2": ["gpt2 padded", "qwen3"],
    "PP2 interleaved": ["llama padded"],
    "CP2": ["gpt2 padded", "qwen3"],
    "DP3": ["qwen3"],
    "DP3 distributed optimizer": ["window"],
    "TP2 x PP2 SP interleaved recompute": ["gpt2"],
    "TP2 x CP2 SP": ["window"],
    "DP2 x CP2 distributed optimizer": ["llama padded"],
    "DP2 x PP2": ["gpt2 padded"],
    "CP4": ["window"],
    "PP4": ["llama padded"],
    "PP2 uneven recompute": ["window"],
    "PP3 uneven": ["gpt2"],
}
DROPOUT = ["model.hidden_dropout=0.2", "model.attention_dropout=0.2"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    write_jsonl(folder / "rows.jsonl", UNEVEN_ROWS)
    write_jsonl(folder / "branching.jsonl", BRANCHING_ROWS)
    for name in dict(STEPS.values()):
        reference.save_tiny_model(name, folder / name)
    return folder


def one_step(folder, model, packed, *layout):
    split = ["model.micro_batch_size=2", f"model.data.packed_sequence={packed}", "model.make_vocab_size_divisible_by=1"]
    return take_steps(
        "gpt_sft", f"model.restore_from_path={folder / model}", *on_rows(folder / "rows.jsonl"), *split, *layout
    )[0]


def shared_step(folder, *layout):
    split = ["model.micro_batch_size=4", "model.data.share_prefixes=true", "model.make_vocab_size_divisible_by=1"]
    data = on_rows(folder / "branching.jsonl", len(BRANCHING_ROWS))
    return take_steps("gpt_sft", f"model.restore_from_path={folder / 'mistral-window'}", *data, *split, *layout)[0]


def whole_run(folder, name, *overrides):
    """Train from random weights. Each epoch ends with a batch of one sample, so some ranks get only filler."""
    settings = [
        "model.data.train_ds.shuffle=true",
        "model.activation=swiglu",
        "model.optim.lr=1e-3",
        "model.optim.eps=1e-4",
    ]
    settings += ["trainer.max_steps=6", "trainer.val_check_interval=3", "trainer.log_every_n_steps=2"]
    model = train("gpt_sft", folder / name, *on_rows(folder / "rows.jsonl", 3), *settings, *overrides)
    return model._run.metrics.latest


def dropping_last(folder, *layout):
    return validate("gpt_sft", *on_rows(folder / "rows.jsonl", 3), "model.data.validation_drop_last=true", *layout)


def start_run(folder, name, *layout):
    for _ in range(2):  # One step each time.
        whole_run(folder, name, "exp_manager.max_time_per_run=00:00:00:00", *layout)


def uniform_loss(folder):
    """The second tensor rank holds nothing but padding."""
    sizes = ["model.init_method_std=1e-12", "model.make_vocab_size_divisible_by=300"]
    return validate("gpt_sft", *on_rows(folder / "rows.jsonl"), *sizes, TP2)["val_loss"]


def chunk_sizes(folder, *layout):
    with tiles_of(5, 100) as shapes:
        one_step(folder, "llama", "true", *layout)
    return [shape.numel() for shape in shapes]


def poisoned(folder, *layout):
    class Poison(Callback):
        def on_train_start(self, trainer, model):
            if trainer.global_rank == 1:
                next(model.parameters()).data.fill_(float("nan"))

    model = bare_model("gpt_sft", *on_rows(folder / "rows.jsonl"), *layout, callbacks=[Poison()])
    with pytest.raises(IsotronError) as error:
        model.trainer.fit(model)
    return str(error.value)


def norms_after_dropout(folder):
    model = bare_model("gpt_sft", *on_rows(folder / "rows.jsonl"), "trainer.max_steps=3", *DROPOUT, TP2)
    model.trainer.fit(model)
    return torch.cat([parameter.detach().cpu() for name, parameter in model.named_parameters() if "layernorm" in name])


@pytest.fixture(scope="module")
def at_layout(on_ranks, folder):
    def call(name, function, *arguments):
        ranks, layout = LAYOUTS[name]
        return on_ranks(ranks, function, folder, *arguments, *layout)

    return call


@pytest.fixture(scope="module")
def expected(folder):
    return cache(lambda model: reference.expected_step(folder / model, UNEVEN_ROWS))


@pytest.fixture(scope="module")
def expected_with_dropout(folder):
    return dropout.expected_step(folder / "gpt2", UNEVEN_ROWS, 0.2)


@pytest.fixture(scope="module")
def expected_shared(folder):
    return reference.expected_step(folder / "mistral-window", BRANCHING_ROWS)


@pytest.fixture(scope="module")
def plain_run(folder):
    whole_run(folder, "plain")
    return folder / "plain"


def assert_same_run(run, plain_run):
    for name in ("reduced_train_loss", "grad_norm", "val_loss", "val_token_loss"):
        assert logged(run, name) == pytest.approx(logged(plain_run, name), rel=reference.TOLERANCE)
    for name in ("lr", "consumed_samples", "val_samples", "val_tokens", "val_masked_samples", "val_dropped_samples"):
        assert logged(run, name) == logged(plain_run, name)
    ours, theirs = (load_file(each / "model" / "model_weights.safetensors") for each in (run, plain_run))
    assert relative_error(ours, theirs) < reference.TOLERANCE


@pytest.mark.parametrize(("name", "step"), pairs(STEPS, {name: QUICK_STEPS[name] for name in LAYOUTS}))
def test_loss_and_gradient_equal_transformers(at_layout, expected, name, step):
    model, packed = STEPS[step]
    first, *others = at_layout(name, one_step, model, packed)
    expected(model).check(first)
    assert {(step.loss, step.grad_norm) for step in others} == {(first.loss, first.grad_norm)}


@pytest.mark.parametrize(
    "name", slow_except(LAYOUTS, ["CP2", "DP3 distributed optimizer", "TP2 x PP2 SP interleaved recompute"])
)
def test_a_run_logs_and_saves_what_one_process_does(at_layout, folder, plain_run, name):
    by_rank = at_layout(name, whole_run, name)
    assert len({metrics["val_loss"] for metrics in by_rank}) == 1
    assert_same_run(folder / name, plain_run)


@pytest.mark.parametrize("name", slow_except(LAYOUTS, ["DP3", "PP2 interleaved", "TP2 x CP2 SP"]))
def test_drop_last_counts_are_exact(at_layout, folder, name):
    expected = dropping_last(folder)
    assert (expected["val_samples"], expected["val_masked_samples"], expected["val_dropped_samples"]) == (4, 2, 1)
    for metrics in at_layout(name, dropping_last):
        assert metrics == pytest.approx(expected, rel=reference.TOLERANCE)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        pytest.param("TP2 SP", "one rank", marks=pytest.mark.slow),
        pytest.param("TP2 SP", "PP2", marks=pytest.mark.slow),
        ("TP2 SP", "DP2 distributed optimizer"),
        pytest.param("DP2 distributed optimizer", "one rank", marks=pytest.mark.slow),
        ("DP2 distributed optimizer", "PP2"),
    ],
)
def test_a_run_resumes_at_another_layout_with_its_optimizer_state(at_layout, folder, plain_run, first, then):
    name = f"{first} to {then}"
    at_layout(first, start_run, name)
    assert list(logged(folder / name, "lr")) == [2]
    if then in LAYOUTS:
        at_layout(then, whole_run, name)
    else:
        whole_run(folder, name)
    assert_same_run(folder / name, plain_run)


def test_a_rank_of_nothing_but_vocabulary_padding_takes_no_probability(on_ranks, folder):
    assert on_ranks(2, uniform_loss, folder) == pytest.approx([math.log(258)] * 2, rel=1e-6)


@pytest.mark.parametrize("name", ["TP2", "CP2"])
def test_the_output_layer_stays_chunked_and_supervised_only(at_layout, name):
    supervised = sum(len(f" {row['output']}".encode()) - (not row["input"]) for row in UNEVEN_ROWS if row["output"])
    first, second = at_layout(name, chunk_sizes)
    assert min(len(first), len(second)) > 0
    assert (max(first + second), sum(first + second)) == (500, 2 * supervised * reference.VOCAB_SIZE)


@pytest.mark.parametrize("name", ["DP2", "PP2"])
def test_a_nan_on_one_rank_stops_them_all(at_layout, name):
    assert all("Step 1 was not taken" in message for message in at_layout(name, poisoned))


def test_dropout_keeps_tensor_ranks_in_step(on_ranks, folder):
    assert torch.equal(*on_ranks(2, norms_after_dropout, folder))


@pytest.mark.parametrize(
    "name", slow_except(LAYOUTS, ["DP2", "TP2", "PP2 interleaved", "PP2 uneven recompute", "TP2 x CP2 SP"])
)
def test_a_step_with_dropout_equals_transformers_with_the_same_masks(at_layout, expected_with_dropout, name):
    expected_with_dropout.check(at_layout(name, one_step, "gpt2", "true", *DROPOUT)[0])


@pytest.mark.parametrize("name", slow_except(LAYOUTS, ["DP2", "TP2 SP", "PP2 uneven recompute", "CP2"]))
def test_a_step_with_shared_prefixes_equals_transformers(at_layout, expected_shared, name):
    expected_shared.check(at_layout(name, shared_step)[0])


def test_bf16_runs_across_stages(at_layout, folder, plain_run):
    at_layout("PP2", whole_run, "bf16", "trainer.precision=bf16", DISTRIBUTED)
    assert logged(folder / "bf16", "val_loss") == pytest.approx(logged(plain_run, "val_loss"), rel=1e-2)


def test_uneven_interleaved_stages_give_the_step_of_one_rank(on_ranks):
    job = ["gpt_sft", "model.num_layers=6", "model.micro_batch_size=2"]
    stages = [PP2, INTERLEAVED, "model.num_layers_in_last_pipeline_stage=2"]
    (step,) = on_ranks(2, take_steps, *job, *stages)[0]
    assert relative_error(step.gradient, take_steps(*job)[0].gradient) < reference.TOLERANCE
