"""The code that only a GPU reaches: against stand-ins for its kernels and, under `make test-gpu`, for real."""

from functools import partial

import pytest
import safetensors.torch
import torch

from isotron import IsotronError
from isotron.configs.model import Settings
from isotron.engine import mcore
from isotron.engine.adapter import megatron_on
from isotron.engine.backend import Backend
from isotron.engine.ledger import Ledger
from isotron.engine.randomness import dropout_rng
from isotron.training.probe import relative_error
from tests.support import reference
from tests.support.cuda_stand_ins import as_if_on_cuda
from tests.support.ranks import CP2, PP2, SP, TP2, run_cases
from tests.support.runs import ON_GPU, UNEVEN_ROWS, bare_model, final_weights, on_rows, take_steps, train, write_jsonl
from tests.support.tasks import TASKS

with_stand_ins = pytest.mark.skipif(ON_GPU, reason="The real kernels are at hand.")
if_installed = pytest.mark.skipif(not mcore.has_transformer_engine(), reason="Transformer Engine is not installed.")
on_each_back_end = pytest.mark.parametrize(
    "transformer_engine", ["false", *[pytest.param("true", marks=if_installed)] * ON_GPU]
)
MODELS = ["gpt", "bert", "t5", "neva"]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return {name: TASKS[name](tmp_path_factory.mktemp(name)) for name in MODELS}


def step_with_stand_ins(transformer_engine, recipe, *overrides):
    with as_if_on_cuda(transformer_engine) as calls:
        return take_steps(recipe, *overrides)[0], set(calls)


@with_stand_ins
@pytest.mark.parametrize("transformer_engine", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_each_back_end_is_called_rightly_and_names_its_weights_alike(tasks, name, transformer_engine):
    step, called = step_with_stand_ins(transformer_engine, tasks[name].recipe, *tasks[name].overrides)
    tasks[name].expected_step().check(step)
    kernel = "thd" if transformer_engine else "varlen_attn"
    assert (kernel in called) != (transformer_engine and name == "t5")  # Its bias leaves only cross-attention.
    assert ({"TEColumnParallelLinear", "TERowParallelLinear"} <= called) == transformer_engine


@with_stand_ins
@pytest.mark.parametrize("transformer_engine", [False, True])
def test_the_kernels_are_told_of_a_sliding_window(tmp_path, transformer_engine):
    folder, rows = reference.save_tiny_model("mistral-window", tmp_path / "m"), write_jsonl("rows.jsonl", UNEVEN_ROWS)
    step, _ = step_with_stand_ins(transformer_engine, "gpt_sft", f"model.restore_from_path={folder}", *on_rows(rows))
    reference.expected_step(folder, UNEVEN_ROWS).check(step)


@with_stand_ins
def test_rows_are_cut_as_transformer_engines_ring_attention_expects(tasks):
    layouts = {("gpt", "ring"): [CP2], ("neva", "ring"): [CP2], ("gpt", "thd"): [TP2, SP]}
    cases = {
        key: partial(step_with_stand_ins, True, tasks[key[0]].recipe, *tasks[key[0]].overrides, *layout)
        for key, layout in layouts.items()
    }
    results = run_cases(2, cases)
    for name, kernel in cases:
        step, called = results[name, kernel][0]
        assert kernel in called
        tasks[name].expected_step().check(step)


@with_stand_ins
def test_a_checkpoint_resumes_with_the_other_back_end(tasks):
    job = [*tasks["gpt"].overrides, "trainer.max_steps=2", "model.optim.eps=1e-2"]
    train("gpt_sft", "plain", *job)
    with as_if_on_cuda(True):
        train("gpt_sft", "mixed", *job, "exp_manager.max_time_per_run=00:00:00:00")
    train("gpt_sft", "mixed", *job)
    torch.testing.assert_close(*(safetensors.torch.load(final_weights(name)) for name in ("mixed", "plain")))


@with_stand_ins
@pytest.mark.parametrize("packed", ["true", "false"])
@pytest.mark.parametrize("recipe", ["gpt_sft", "gpt_reward", "bert_pretrain", "t5_sft", "neva_sft"])
def test_no_micro_batch_reads_a_value_from_the_device(recipe, packed):
    """Tensors on the meta device have no values, so reading one raises."""
    model, meta = bare_model(recipe, f"model.data.packed_sequence={packed}"), torch.device("meta")
    engine, batch = model._engine, model._feed.training.batch(0)
    ledger, network = Ledger(batch, model._blueprint.objective, {}, engine.groups, meta), engine.chunks[0].to(meta)
    with megatron_on(torch.device("cpu")), dropout_rng(0, 0, engine.groups, meta):
        for micro_batch in (each.to(meta) for each in engine._splitter.split(batch)):
            ledger.add(micro_batch, network(micro_batch)).backward()
    assert network.embedding.word_embeddings.weight.grad.is_meta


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


@on_each_back_end
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("16", torch.float16)])
@pytest.mark.parametrize("name", MODELS)
def test_half_precision_rounds_the_gradient_as_in_transformers(tasks, name, precision, dtype, transformer_engine):
    task, settings = tasks[name], [f"trainer.precision={precision}", f"model.transformer_engine={transformer_engine}"]
    (step,) = take_steps(task.recipe, *task.overrides, *settings, "model.native_amp_init_scale=256")
    assert_rounded_as_in_transformers(step, task, dtype)


@on_each_back_end
def test_half_precision_on_two_ranks(tasks, transformer_engine):
    task, settings = tasks["gpt"], ["trainer.precision=bf16", f"model.transformer_engine={transformer_engine}"]
    layouts = [(TP2, SP), (CP2,), (PP2,)]
    results = run_cases(
        2, {each: partial(take_steps, task.recipe, *task.overrides, *settings, *each) for each in layouts}
    )
    for layout in layouts:
        assert_rounded_as_in_transformers(results[layout][0][0], task, torch.bfloat16)


def assert_rounded_as_in_transformers(step, task, dtype):
    model, exact = task.load().to(dtype), task.expected_step().gradient
    loss = 256 * sum(map(reference.reduce, task.losses(model, "train")))
    scaled = reference.Expected.of(loss, model, task.source, task.recipe).gradient
    theirs = {key: tensor.float() / 256 for key, tensor in scaled.items()}
    assert relative_error(step.gradient, exact) < 2 * relative_error(theirs, exact)
