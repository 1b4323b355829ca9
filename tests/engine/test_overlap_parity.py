"""Overlapping communication with computation changes no gradient, and no weight that anyone can see."""

from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch import Callback
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as Bucket

import isotron
from isotron.configs.job import parse_job
from isotron.runs.identity import job_id
from isotron.training.callbacks.probe import GradientProbe, relative_error
from tests.support import reference
from tests.support.covering import slow_except
from tests.support.objectives import OBJECTIVE_TASKS
from tests.support.ranks import CP2, DISTRIBUTED, INTERLEAVED, PP2, RECOMPUTE, SP, TP2
from tests.support.runs import bare_model, take_steps
from tests.support.tasks import TASKS

GRADS, PARAMS = "model.optim.overlap_grad_sync=true", "model.optim.overlap_param_sync=true"
BOTH = [GRADS, PARAMS, DISTRIBUTED]
OFF = ["model.optim.overlap_grad_sync=false", "model.optim.overlap_param_sync=false", DISTRIBUTED]
LORA = ["model.peft.peft_scheme=lora", "model.peft.lora_tuning.row_init_method=xavier"]
FROZEN = ["model.mm_cfg.llm.freeze=true", "model.mm_cfg.vision_encoder.freeze=true"]
# For each case: its task, what is trained, its ranks, and how they share the work. The tiny GPT has tied weights.
CASES = {
    "gradients alone": ("gpt", [], 2, [GRADS]),
    "weights alone": ("gpt", [], 2, [PARAMS, DISTRIBUTED]),
    "both": ("gpt", [], 2, BOTH),
    "context ranks": ("gpt", [], 2, [*BOTH, CP2]),
    "LoRA": ("gpt", LORA, 2, [*BOTH, RECOMPUTE]),
    "a reference": ("dpo", [], 2, BOTH),
    "a reward head": ("reward", [], 2, BOTH),
    "BERT": ("bert", [], 2, BOTH),
    "T5 with a recomputed bias": ("flan-t5", [], 2, [*BOTH, RECOMPUTE]),
    "ranks without pictures": ("neva", [], 2, BOTH),
    "a projector alone": ("neva", FROZEN, 2, BOTH),
    "pictures and LoRA": ("neva", LORA, 2, [GRADS]),
    "stages": ("gpt", [], 4, [*BOTH, PP2]),
    "interleaved stages": ("neva", [], 4, [*BOTH, PP2, INTERLEAVED]),
    "tensor ranks": ("gpt", [], 4, [*BOTH, TP2, SP]),
}
# Batches of three: at some steps, a rank's last micro-batch has text alone or filler alone.
STEPS, JOB = 4, ["model.global_batch_size=3", "model.micro_batch_size=1", "model.optim.lr=1e-3", "model.optim.eps=1e-2"]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    kinds = TASKS | OBJECTIVE_TASKS
    return {name: kinds[name](tmp_path_factory.mktemp(name)) for name in {task for task, *_ in CASES.values()}}


class Watcher(Callback):
    """Counts the reductions that start inside a backward pass, and the gathers that outlast their step."""

    def __init__(self):
        self.early_reductions = self.late_gathers = 0

    def reduce(self, start, bucket, *args, **kwargs):
        self.early_reductions += torch._C._current_graph_task_id() != -1
        return start(bucket, *args, **kwargs)

    def on_train_batch_end(self, trainer, model, *args):
        buckets = [bucket for chunk in model._runtime.engine.with_gradient_buffers() for bucket in chunk.bucket_groups]
        self.late_gathers += sum(bucket.param_gather_handle is not None for bucket in buckets)
        if trainer.global_step == STEPS:
            self.weights = torch.cat([parameter.detach().flatten().cpu() for parameter in model.parameters()])
            assert not any(bucket.param_gather_handle for bucket in buckets)


def overlapped(task, *overrides):
    probe, watcher, start = GradientProbe(), Watcher(), Bucket.start_grad_sync
    settings = [f"trainer.max_steps={STEPS}", "trainer.limit_val_batches=0", "model.optim.bucket_cap_mb=0.01"]
    model = bare_model(task.recipe, *task.overrides, *JOB, *settings, *overrides, callbacks=[probe, watcher])
    with patch.object(Bucket, "start_grad_sync", lambda *args, **kwargs: watcher.reduce(start, *args, **kwargs)):
        model.trainer.fit(model)
    return probe.steps, SimpleNamespace(
        **{name: vars(watcher)[name] for name in ("early_reductions", "late_gathers", "weights")}
    )


@pytest.fixture(scope="module")
def on_one_rank(tasks):
    return cache(lambda name, *keys: take_steps(tasks[name].recipe, *tasks[name].overrides, *JOB, *keys, steps=STEPS))


@pytest.mark.parametrize("name", slow_except(CASES, CASES.keys() - {"both", "stages"}))
def test_every_step_equals_that_of_one_rank(tasks, on_ranks, on_one_rank, name):
    task, trained, ranks, layout = CASES[name]
    steps, watcher = on_ranks(ranks, overlapped, tasks[task], *trained, *layout)[0]
    for step, expected in zip(steps, on_one_rank(task, *trained), strict=True):
        reference.Expected(expected.loss, expected.gradient).check(step)
    # A projector is the last to get its gradient, so there is nothing to hide its reduction behind.
    assert bool(watcher.early_reductions) == (GRADS in layout and trained != FROZEN)
    assert bool(watcher.late_gathers) == (PARAMS in layout)


def test_a_callback_sees_the_weights_of_the_step(tasks, on_ranks):
    (_, plain), _ = on_ranks(2, overlapped, tasks["gpt"], *OFF)
    assert (plain.early_reductions, plain.late_gathers) == (0, 0)
    for _, watcher in on_ranks(2, overlapped, tasks["gpt"], *BOTH):
        assert relative_error({"": watcher.weights}, {"": plain.weights}) < 1e-6


def test_the_keys_are_no_part_of_a_runs_identity():
    plain, fast = (
        parse_job(isotron.load_recipe("gpt_sft", keys)) for keys in ([], [*BOTH, "+model.optim.bucket_cap_mb=5"])
    )
    assert job_id(plain) == job_id(fast)
    assert fast.note is None


def test_gathering_without_the_distributed_optimizer_is_named(caplog):
    take_steps("gpt_sft", PARAMS, "model.num_layers=1")
    assert "model.optim.overlap_param_sync has no effect without" in caplog.text
