"""A task in one file can make its own batch, and learn from a frozen model of another width and depth."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file

from isotron import IsotronError, tasks
from isotron.commands.main import main
from isotron.commands.plan.planner import make_plan
from isotron.configs.job import parse_job
from isotron.engine.loss_accumulator import LossAccumulator
from isotron.seeding import derive_seed
from tests.support import reference
from tests.support.composing import load_recipe
from tests.support.ranks import CP2, PP2, SP, TP2, run_cases
from tests.support.runs import QUIET, final_weights, on_rows, take_steps, train, validate, write_jsonl
from tests.tasks.distillation import ANSWERS, DistillationTask
from tests.tasks.specs import bare_spec

SEED = 7
ROWS = [
    {"input": "Name a colour.", "output": "Red"},
    {"input": "Say nothing.", "output": ""},
    {"input": "?", "output": "one two three"},
]
LAYOUTS = {"data": [], "tensor": [TP2, SP], "pipeline": [PP2], "context": [CP2]}


def registered():
    return patch.object(tasks, "TASKS", [DistillationTask, *tasks.TASKS])


@pytest.fixture(autouse=True)
def _register():
    with registered():
        yield


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    return reference.save_tiny_model("gpt2", folder, n_embd=48, n_layer=2, n_head=6)


@pytest.fixture(scope="module")
def job(llama, teacher, tmp_path_factory):
    return [
        f"model.restore_from_path={llama}",
        f"model.objective={{_target_: tests.tasks.distillation.Imitation, teacher: {teacher}}}",
        f"model.seed={SEED}",
        *on_rows(write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS), len(ROWS)),
    ]


def loss_of_transformers(policy, teacher, tokenizer, step):
    """Sample each answer without a cache, and score it alone."""
    losses = []
    for number, row in enumerate(row for row in ROWS for _ in range(ANSWERS)):
        if not row["output"]:
            continue
        generator = torch.Generator().manual_seed(derive_seed(SEED, step, number))
        prompt = tokenizer.encode(row["input"], add_special_tokens=False)
        ids = torch.tensor(prompt)
        while len(ids) <= len(prompt) + len(row["output"]) and ids[-1] != tokenizer.eos_token_id:
            probs = policy(ids[None]).logits[0, -1].detach().softmax(0).float()
            ids = torch.cat([ids, probs.multinomial(1, generator=generator)])
        own, taught = (
            model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[len(prompt) - 1 :]
            for model in (policy, teacher)
        )
        losses.append(((own - taught.detach()).square() / 2).mean())
    return torch.stack(losses).mean()


@pytest.fixture(scope="module")
def expected(llama, teacher):
    """The first step, and the validation loss before it."""
    policy = reference.load(llama)
    loss = partial(
        loss_of_transformers, policy, reference.load(teacher), transformers.AutoTokenizer.from_pretrained(llama)
    )
    return reference.Expected.of(loss(0), policy, llama), loss(None).item()


@pytest.mark.parametrize("split", [["model.micro_batch_size=1"], ["model.data.packed_sequence=false"]])
def test_the_step_is_that_of_one_sample_at_a_time(job, expected, split):
    expected[0].check(*take_steps("gpt_sft", *job, *split))


def steps_on_a_rank(*overrides):
    with registered():
        return take_steps("gpt_sft", *overrides, "trainer.devices=2")


def test_the_step_is_the_same_on_two_ranks(job, expected):
    results = run_cases(2, {name: partial(steps_on_a_rank, *job, *keys) for name, keys in LAYOUTS.items()})
    for name in LAYOUTS:
        expected[0].check(*results[name][0])


def test_validation_scores_the_batch_that_the_task_made(job, expected):
    metrics = validate("gpt_sft", *job)
    assert metrics["val_loss"] == pytest.approx(expected[1], rel=reference.TOLERANCE)
    assert (metrics["val_samples"], metrics["val_masked_samples"]) == (2 * ANSWERS, ANSWERS)


def test_a_step_that_runs_out_of_memory_keeps_its_batch(job, expected, caplog):
    add = LossAccumulator.add

    def add_if_small(self, micro_batch, output):
        if len(micro_batch.samples) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return add(self, micro_batch, output)

    spy = patch.object(DistillationTask, "make_batch", autospec=True, side_effect=DistillationTask.make_batch)
    with patch.object(LossAccumulator, "add", add_if_small), spy as make_batch:
        expected[0].check(*take_steps("gpt_sft", *job))
    assert "Trying again" in caplog.text
    assert make_batch.call_count == 1


def test_a_run_resumes_exactly_saves_no_teacher_and_refuses_another(job, llama, teacher):
    shutil.copytree(teacher, "teacher")
    job = [*job, "model.objective.teacher=teacher", "model.optim.sched=null", "trainer.limit_val_batches=0"]
    train("gpt_sft", "whole", *job, "trainer.max_steps=2")
    train("gpt_sft", "parts", *job, "trainer.max_steps=1")
    with patch.object(DistillationTask, "make_batch", autospec=True, side_effect=DistillationTask.make_batch) as spy:
        train("gpt_sft", "parts", *job, "trainer.max_steps=2")
    assert [call.args[-1] for call in spy.call_args_list] == [1]
    assert final_weights("parts") == final_weights("whole")
    saved = load_file("parts/model/model_weights.safetensors")
    assert sum(map(torch.numel, saved.values())) == reference.load(llama).num_parameters()

    reference.save_tiny_model("gpt2", "teacher", n_embd=48, n_layer=4, n_head=6)
    with pytest.raises(IsotronError, match=r"model.objective.teacher \(its weights\) was"):
        train("gpt_sft", "parts", *job, "trainer.max_steps=3")


def test_sample_losses_has_a_row_for_each_answer(job):
    main(
        [
            "validate",
            "--config-name=gpt_sft",
            *job,
            *QUIET,
            "write_sample_losses=true",
            "exp_manager.explicit_log_dir=scored",
        ]
    )
    rows = [json.loads(line) for line in Path("scored/sample_losses.jsonl").read_text().splitlines()]
    assert sorted(row["line"] for row in rows) == [1, 1, 2, 2, 3, 3]
    assert all(row["text"].startswith(ROWS[row["line"] - 1]["input"][:-1]) for row in rows)


def test_the_plan_counts_the_teacher(job, teacher):
    keys = [*QUIET, *job, "model.make_vocab_size_divisible_by=1"]
    plan = make_plan(parse_job(load_recipe("gpt_sft", keys), is_planned=True))
    assert plan.own.peak.parts["frozen models"] == 4 * reference.load(teacher).num_parameters()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model.objective.teacher=nowhere"], r"does not exist \(model.objective.teacher\)"),
        (["model.pipeline_model_parallel_size=4", "trainer.devices=4"], r"model.objective.teacher: .* cannot be split"),
    ],
)
def test_a_teacher_that_cannot_be_used_is_named(job, keys, message):
    with pytest.raises(IsotronError, match=message):
        _ = bare_spec("gpt_sft", *job, *keys).frozen_models


def test_importing_the_tasks_imports_no_training_stack():
    code = "import sys, isotron.tasks; print(sorted({'megatron', 'lightning'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
