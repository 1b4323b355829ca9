"""With no key for the split, a job chooses its micro-batches, its recompute and its optimizer."""

import logging
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from string import ascii_letters
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch
import transformers

from isotron import IsotronError
from isotron.commands.main import main
from isotron.commands.plan.planner import make_plan
from isotron.configs.job import RECIPES, parse_job
from isotron.data.batching.budget import Budget
from isotron.engine.step import Engine
from isotron.models import MegatronGPTModel
from isotron.parallel import mcore
from isotron.planning.budgets import BudgetChooser
from isotron.planning.machine import GIB
from isotron.runs.identity import job_id
from isotron.training.budgeting import Budgeting
from isotron.training.callbacks.probe import relative_error
from tests.support import balancing, reference
from tests.support.composing import load_recipe
from tests.support.pretend_gpu import pretend_gpu
from tests.support.ranks import CP2, PP2, TP2, run_cases
from tests.support.recipes import RECIPE_TASKS
from tests.support.runs import (
    CHOSEN,
    UNEVEN_ROWS,
    bare_model,
    final_weights,
    on_rows,
    only_on_cpu,
    take_steps,
    train,
    write_jsonl,
)

pytestmark = only_on_cpu

LLAMA_8B = transformers.LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
LONG_ROW = {"input": "Repeat.", "output": "again and " * 39 + "once more"}
# Only the last of three steps has the long row.
ROWS = [*UNEVEN_ROWS, *UNEVEN_ROWS, *UNEVEN_ROWS[1:], LONG_ROW]


@pytest.fixture
def job(llama):
    data = [*on_rows(write_jsonl("rows.jsonl", ROWS)), "model.data.train_ds.max_seq_length=512"]
    return [f"model.restore_from_path={llama}", *data, *CHOSEN]


@pytest.fixture
def passes(monkeypatch):
    """For each pass through the schedule, its micro-batches' tokens and the layers that it recomputes."""
    seen = []
    run_schedule = Engine._run_schedule

    def watched(engine, batch, *args):
        (stack,) = (each for each in engine.chunks.modules() if isinstance(each, mcore.TransformerBlock))
        layers = stack.config.recompute_num_layers if stack.config.recompute_granularity else 0
        seen.append(SimpleNamespace(tokens=[each.num_tokens for each in batch.micro_batches], recomputed=layers))
        return run_schedule(engine, batch, *args)

    monkeypatch.setattr(Engine, "_run_schedule", watched)
    return seen


def plan_of(recipe, *overrides):
    return make_plan(parse_job(load_recipe(recipe, overrides), is_planned=True))


def memory_for(job, tokens, recomputed_layers=0, trains=True):
    """The key for a device that has just room for such micro-batches."""
    plan = plan_of("gpt_sft", "trainer.precision=32", "trainer.accelerator=cpu", *job)
    memory = replace(plan.layouts._chooser.memory, trains=trains)
    share = plan.capacity.fillable_bytes(plan.own.config) / plan.capacity.total_bytes
    return f"device_memory_gib={(memory.bound(plan.own.config, tokens, recomputed_layers).bytes + 100) / share / GIB}"


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_fills_by_tokens_and_equals_transformers(tmp_path, recipe):
    defaults = load_recipe(recipe).model
    assert (defaults.micro_batch_size, defaults.micro_batch_tokens, defaults.optim.name) == (None, None, "auto")
    task = RECIPE_TASKS[recipe](tmp_path)
    task.expected_step().check(take_steps(recipe, *task.overrides, *CHOSEN)[0])


def test_with_room_a_step_is_one_micro_batch_and_the_run_says_so(job, passes, caplog):
    caplog.set_level(logging.INFO, "isotron")
    train("gpt_sft", "run", *job, "device_memory_gib=64")
    assert {(len(each.tokens), each.recomputed) for each in passes} == {(1, 0)}
    assert "Micro-batches: up to 8,192 tokens, without recompute, chosen for 64.00 GiB a rank" in caplog.text


def test_only_the_step_with_a_long_sample_recomputes_and_only_as_much_as_it_needs(llama, job, passes):
    steps = take_steps("gpt_sft", *job, memory_for(job, 406, recomputed_layers=2), "model.optim.lr=0", steps=3)
    assert [each.recomputed for each in passes] == [0, 0, 2]
    for step, first in zip(steps, (0, 7, 14), strict=True):
        reference.expected_step(llama, ROWS[first : first + 7]).check(step)


@pytest.mark.parametrize("recipe", ["bert_pretrain", "bert_embed", "t5_sft", "neva_pretrain", "experts"])
def test_every_model_can_recompute_some_layers_for_a_step(tmp_path, monkeypatch, recipe):
    monkeypatch.setattr(BudgetChooser, "choose", lambda *_: Budget(100, recomputed_layers=2))
    task = (RECIPE_TASKS | {"experts": balancing.Experts})[recipe](tmp_path)
    with patch.object(mcore.tensor_parallel, "checkpoint", wraps=mcore.tensor_parallel.checkpoint) as recompute:
        task.expected_step().check(take_steps(task.recipe, *task.overrides, *CHOSEN)[0])
    assert recompute.called


def steps_that_recompute(layers_by_step, *job):
    with patch.object(Budgeting, "at", lambda _, step: Budget(90, layers_by_step[step % len(layers_by_step)])):
        return take_steps(*job, *CHOSEN, "model.optim.lr=0", steps=len(layers_by_step))


def test_recompute_may_change_from_step_to_step_at_any_layout():
    overlapped = ["model.optim.overlap_grad_sync=true", "model.optim.bucket_cap_mb=0.02"]
    lora = ["model.peft.peft_scheme=lora"]
    jobs = {f"{recipe} DP2": (recipe, overlapped) for recipe in ("gpt_sft", "t5_sft")}
    jobs |= {f"{recipe} PP2": (recipe, [PP2]) for recipe in ("gpt_sft", "t5_sft", "bert_classify")}
    cases = {
        name: partial(steps_that_recompute, (0, 2, 0), recipe, *layout, *lora * (PP2 in layout))
        for name, (recipe, layout) in jobs.items()
    }
    results = run_cases(2, cases)
    for name, (recipe, layout) in jobs.items():
        expected = steps_that_recompute((0, 0, 0), recipe, *lora * (PP2 in layout))
        for step, plain in zip(results[name][0], expected, strict=True):
            assert relative_error(step.gradient, plain.gradient) < reference.TOLERANCE, name


def test_less_memory_gives_smaller_micro_batches(llama, passes):
    job = [f"model.restore_from_path={llama}", *on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS)), *CHOSEN]
    (step,) = take_steps("gpt_sft", *job, memory_for(job, 80))
    assert 40 < max(passes[0].tokens) <= 80
    assert passes[0].recomputed == 0
    reference.expected_step(llama, UNEVEN_ROWS).check(step)


def test_validation_and_scoring_need_no_room_for_a_backward_pass(llama, job, passes):
    model = bare_model("gpt_sft", *job, memory_for(job, 1024, trains=False))
    model.trainer.validate(model, verbose=False)
    assert model._runtime.engine.budget.tokens == 1024
    MegatronGPTModel.restore_from(llama).score([row for row in ROWS if row["output"]])
    assert [len(each.tokens) for each in passes] == [1] * 4


@pytest.mark.parametrize(
    ("keys", "counts", "recomputed"),
    [
        (["model.micro_batch_size=2"], 4, 0),
        (["model.micro_batch_tokens=1"], 7, 0),
        (["model.loss.reduction=micro_batch_mean"], 2, 0),
        (["model.activations_checkpoint_granularity=full"], 1, 1),
    ],
)
def test_the_users_keys_are_kept(job, passes, keys, counts, recomputed):
    take_steps("gpt_sft", *job, *keys)
    assert (len(passes[0].tokens), passes[0].recomputed) == (counts, recomputed)


def test_recompute_that_is_switched_off_stays_off(job, passes):
    memory = memory_for(job, 406, recomputed_layers=2)
    take_steps("gpt_sft", *job, memory, "model.activations_checkpoint_granularity=null", steps=3)
    assert [each.recomputed for each in passes] == [0, 0, 0]


@pytest.mark.parametrize(("recipe", "size"), [("gpt_sft", 4), ("bert_classify", 16)])
def test_micro_batch_mean_keeps_its_size_and_its_run_folder(recipe, size):
    null, given, other = (
        parse_job(load_recipe(recipe, ["model.loss.reduction=micro_batch_mean", f"model.micro_batch_size={each}"]))
        for each in ("null", size, 2)
    )
    assert null.model.micro_batch_size == size
    assert job_id(null) == job_id(given) != job_id(other)


def test_the_choice_ignores_the_runs_length_and_the_free_memory(job, monkeypatch):
    job += [memory_for(job, 406, recomputed_layers=2), "model.optim.sched.max_steps=4"]
    train("gpt_sft", "whole", *job, "trainer.max_steps=4")
    short = train("gpt_sft", "extended", *job, "trainer.max_steps=1")
    crowded = psutil.virtual_memory()._replace(available=0, free=0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: crowded)
    longer = train("gpt_sft", "extended", *job, "trainer.max_steps=4")
    assert short._runtime.engine.budget == longer._runtime.engine.budget
    assert final_weights("extended") == final_weights("whole")


def test_padded_rows_get_a_budget_that_wastes_little():
    rows = [{"input": "a", "output": "b" * length} for length in [900] + [30] * 15]
    shape = ["model.hidden_size=512", "model.num_layers=2", *on_rows(write_jsonl("rows.jsonl", rows), 16)]
    packed, padded = (plan_of("gpt_sft", *shape, f"model.data.packed_sequence={on}").own for on in ("true", "false"))
    assert padded.budget.tokens < 2 * 900 < packed.budget.tokens


def test_a_shared_prefix_gets_larger_micro_batches_so_that_it_runs_less_often():
    def budget(start):
        rows = [{"input": f"{start}{letter}", "output": "b" * 200} for letter in ascii_letters[:16]]
        return plan_of("gpt_sft", "model.hidden_size=1024", *on_rows(write_jsonl("rows.jsonl", rows), 16)).own.budget

    assert budget("").tokens < 16 * 200 + 500 < budget("a" * 500).tokens


def test_a_pipeline_gets_enough_micro_batches_to_fill_it():
    LLAMA_8B.save_pretrained("shape")
    job = ["model.restore_from_path=shape", "model.data.seq_length=512", "model.global_batch_size=32"]
    job += ["trainer.accelerator=gpu", "trainer.devices=4", "device_memory_gib=1000"]
    assert plan_of("gpt_pretrain", *job, "model.pipeline_model_parallel_size=4").own.budget.tokens <= 2048
    assert plan_of("gpt_pretrain", *job, "model.tensor_model_parallel_size=4").own.budget.tokens > 4096


def test_an_8b_model_fits_eight_gpus_with_no_key():
    LLAMA_8B.save_pretrained("shape")
    job = ["model.restore_from_path=shape", "trainer.accelerator=gpu", "trainer.devices=8"]
    short, long = (plan_of("gpt_sft", *job, f"model.data.train_ds.max_seq_length={each}") for each in (1024, 8192))
    assert short.own_fits
    assert long.own_fits
    assert (short.own.budget.tokens > 1024, short.own.budget.recomputed_layers) == (True, 0)
    assert 0 < long.own.budget.recomputed_layers < 32


def is_sharded(*overrides):
    model = bare_model("gpt_sft", *CHOSEN, "trainer.max_steps=1", "trainer.limit_val_batches=0", *overrides)
    model.trainer.fit(model)
    return model._runtime.engine.with_gradient_buffers()[0].ddp_config.use_distributed_optimizer


def budget_on_unlike_devices():
    with pretend_gpu():
        size = SimpleNamespace(total_memory=(2.2, 79)[torch.distributed.get_rank() == 0] * GIB)
        torch.cuda.get_device_properties = lambda *_: size
        model = bare_model("gpt_sft", *CHOSEN, "trainer.accelerator=gpu")
        model._runtime.choose_budget(model._run.world, "fit")
    return model._runtime.budgeting.at(0)


def test_the_optimizer_is_sharded_where_ranks_hold_the_same_weights_and_all_ranks_choose_alike():
    layouts = {"DP": [], "CP": [CP2], "TP": [TP2], "PP": [PP2], "set": ["model.optim.name=fused_adam"]}
    cases = {name: partial(is_sharded, *keys) for name, keys in layouts.items()}
    results = run_cases(2, cases | {"unlike": budget_on_unlike_devices})
    assert [name for name in layouts if results[name][0]] == ["DP", "CP"]
    assert not is_sharded()
    first, second = results["unlike"]
    assert first == second
    assert first.tokens < 65536


def test_a_job_that_cannot_fit_is_refused_before_its_weights_with_a_layout_that_fits():
    """The folder has no weights at all."""
    reference.save_tiny_model("llama", Path("model"))
    config = transformers.LlamaConfig(vocab_size=512, hidden_size=1024, num_hidden_layers=8, num_attention_heads=8)
    config.save_pretrained("model")
    Path("model/model.safetensors").unlink()
    job = ["model.restore_from_path=model", *on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS)), "trainer.precision=32"]
    job += ["trainer.accelerator=cpu", "trainer.devices=4", "device_memory_gib=3.2"]
    with pytest.raises(SystemExit, match=r"(?s)does not fit.*has 3\.20 GiB \(from device_memory_gib\)") as refusal:
        main(["train", "--config-name", "gpt_sft", *job])
    assert not Path("isotron_experiments").exists()
    overrides = re.search(r"This one fits: (.*)", str(refusal.value))[1].split()
    assert plan_of("gpt_sft", *job, *overrides).own_fits


def test_a_sample_that_cannot_fit_is_named_before_training():
    rows = [*UNEVEN_ROWS * 50, {"input": "Long.", "output": "x" * 30000}]
    job = [*on_rows(write_jsonl("rows.jsonl", rows)), "model.data.train_ds.max_seq_length=32768", *CHOSEN]
    with pytest.raises(IsotronError, match=r"The longest sample is rows\.jsonl:351, with 30,005 tokens"):
        train("gpt_sft", "run", *job, "model.ffn_hidden_size=16384", "device_memory_gib=3")
