"""Running out of memory costs a retry, and the step that is taken again has the same gradient."""

import ctypes
import logging
import re
import resource
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from torch.multiprocessing.reductions import StorageWeakRef

from isotron import IsotronError
from isotron.commands.launch.ranks import run_on_ranks
from isotron.data.batching.budget import Budget
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.splitter import Splitter
from isotron.data.samples import next_token_sample
from isotron.engine.schedule import Failure
from isotron.models import MegatronGPTModel
from isotron.parallel import mcore
from isotron.planning.budgets import BudgetChooser
from isotron.training.callbacks.probe import GradientProbe, relative_error
from tests.support import balancing, reference
from tests.support.covering import slow_except
from tests.support.ranks import PP2, TP2, run_cases
from tests.support.recipes import RECIPE_TASKS
from tests.support.runs import (
    CHOSEN,
    UNEVEN_ROWS,
    bare_model,
    final_weights,
    logged,
    on_rows,
    only_on_cpu,
    take_steps,
    train,
    write_jsonl,
)

pytestmark = only_on_cpu

OVERLAPPED = ["model.optim.overlap_grad_sync=true", "model.optim.bucket_cap_mb=0.02"]
GATHERED = [*OVERLAPPED, "model.optim.overlap_param_sync=true"]
# The rank that fails, the step from which it does, the pass, and the job's keys.
ON_TWO_RANKS = {
    "forward": ("gpt_sft", 1, 0, "forward", []),
    "backward, replicated": ("gpt_sft", 0, 0, "backward", ["model.optim.name=fused_adam"]),
    "overlapped, first step": ("gpt_sft", 1, 0, "backward", OVERLAPPED),
    "overlapped, forward": ("gpt_sft", 1, 1, "forward", OVERLAPPED),
    "overlapped, some buckets sent": ("gpt_sft", 1, 1, "backward", GATHERED),
    "weights still on their way": ("gpt_sft", 1, 1, "forward", [*GATHERED, "model.optim.bucket_cap_mb=0.002"]),
    "pictures": ("neva_sft", 1, 1, "backward", OVERLAPPED),
    "reference pass": ("gpt_dpo", 1, 0, "forward", []),
    "embeddings": ("bert_embed", 0, 0, "backward", []),
    "experts": ("experts", 1, 1, "forward", OVERLAPPED),
}
WIDE_ROWS = [{"input": f"{n}.", "output": "ab" * (n % 4 and 50 + 2 * n)} for n in range(32)]


class SmallDevice(Callback):
    """The third layer fails on micro-batches of more than `most_tokens`, or of more than one sample."""

    def __init__(self, most_tokens=None, rank=0, from_step=0, when="forward", spares_recompute=False):
        self._rank, self._from_step, self._when = rank, from_step, when
        self._most_tokens, self._spares_recompute = most_tokens, spares_recompute
        self.failures = 0

    def on_fit_start(self, trainer, model):
        self._trainer = trainer
        self.attach(model)

    def attach(self, model):
        layers = [each for each in model.modules() if isinstance(each, mcore.TransformerLayer)]
        model.network[0].register_forward_pre_hook(lambda chunk, inputs: setattr(self, "_batch", inputs[0]))
        layers[len(layers) // 2].register_forward_hook(self._after_layer)

    def _after_layer(self, layer, inputs, outputs):
        batch, trainer = self._batch, getattr(self, "_trainer", None)
        is_large = batch.num_tokens > self._most_tokens if self._most_tokens else len(batch.samples) > 1
        is_due = trainer is None or (trainer.global_rank == self._rank and trainer.global_step >= self._from_step)
        if not is_large or not is_due or (self._spares_recompute and layer.config.recompute_granularity):
            return
        if self._when == "forward":
            self._fail()
        elif outputs[0].requires_grad:
            outputs[0].register_hook(self._fail)

    def _fail(self, *_):
        self.failures += 1
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


class AddressLimit(Callback):
    """While the second step computes its gradient, the kernel refuses one rank more than 350 MiB of new memory."""

    def __init__(self, rank):
        self._rank = rank

    def on_train_batch_start(self, trainer, *args):
        if (trainer.global_rank, trainer.global_step) == (self._rank, 1):
            ctypes.CDLL(None).malloc_trim(0)
            limit = psutil.Process().memory_info().vms + 350 * 2**20
            resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))

    def on_before_optimizer_step(self, *args):
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)


def steps_with(callback, recipe, *overrides, steps=3):
    """Take steps that all have the same weights and samples. Return them, their budgets and the failure count."""
    probe = GradientProbe()
    job = [f"trainer.max_steps={steps}", "trainer.limit_val_batches=0", "model.optim.lr=0", *overrides]
    model = bare_model(recipe, *job, callbacks=[callback, probe])
    loader = model._runtime.data.training
    loader.batch = lambda step: type(loader).batch(loader, 0)
    model.trainer.fit(model)
    return (
        probe.steps,
        [model._runtime.budgeting.at(step) for step in range(steps)],
        getattr(callback, "failures", None),
    )


@pytest.fixture
def job(llama):
    return [f"model.restore_from_path={llama}", *on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS)), *CHOSEN]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    kinds = RECIPE_TASKS | {"experts": balancing.Experts}
    return {name: kinds[name](tmp_path_factory.mktemp(name)) for name in {case[0] for case in ON_TWO_RANKS.values()}}


@pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's limit on the address space.")
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_real_allocation_failure_is_survived_with_the_same_gradient(tmp_path, ranks):
    source = reference.save_tiny_model("llama", tmp_path / "m", intermediate_size=8192, num_hidden_layers=2)
    rows = on_rows(write_jsonl(tmp_path / "rows.jsonl", WIDE_ROWS), len(WIDE_ROWS))
    job = [f"model.restore_from_path={source}", *rows, *CHOSEN, "model.data.train_ds.max_seq_length=512"]
    case = partial(steps_with, AddressLimit(ranks - 1), "gpt_sft", *job, steps=2)
    results = run_cases(ranks, {"limited": case})["limited"]
    for _, (before, after), _ in results:
        assert after.tokens < 2000 < 4000 < before.tokens
    unlimited, limited = results[0][0]
    assert relative_error(limited.gradient, unlimited.gradient) < reference.TOLERANCE
    reference.expected_step(source, WIDE_ROWS).check(limited)


@pytest.mark.parametrize("part", ["self_attention", "mlp"])
@pytest.mark.parametrize("kind", ["gpt_sft", "bert_embed", "experts"])
def test_a_pass_that_fails_inside_a_layer_leaves_no_activations_behind(tasks, kind, part):
    activations, failures, were_freed = [], [], []

    def before_first_layer(module, inputs):
        if torch.is_grad_enabled():
            if failures and not were_freed:
                were_freed.append(activations[-1].expired())
            activations.append(StorageWeakRef(inputs[0].untyped_storage()))

    def fail_once(*_):
        if torch.is_grad_enabled() and not failures:
            failures.append(part)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    class Failing(Callback):
        def on_fit_start(self, trainer, model):
            layers = [each for each in model.modules() if isinstance(each, mcore.TransformerLayer)]
            layers[0].self_attention.linear_proj.register_forward_pre_hook(before_first_layer)
            getattr(layers[-1], part).register_forward_hook(fail_once)

    steps_with(Failing(), tasks[kind].recipe, *tasks[kind].overrides, *CHOSEN, steps=1)
    assert were_freed == [True]


@pytest.mark.parametrize("name", slow_except(ON_TWO_RANKS, ON_TWO_RANKS.keys() - {"overlapped, forward"}))
def test_one_of_two_ranks_fails_and_both_take_the_step_again(tasks, on_ranks, name):
    kind, rank, from_step, when, keys = ON_TWO_RANKS[name]
    device = SmallDevice(rank=rank, from_step=from_step, when=when)
    job = [tasks[kind].recipe, *tasks[kind].overrides, *CHOSEN, *keys]
    results = on_ranks(2, steps_with, device, *job, steps=from_step + 2)
    assert [bool(failures) for *_, failures in results] == [rank == 0, rank == 1]
    assert results[0][1] == results[1][1]
    expected = tasks[kind].expected_step()
    for step in results[0][0]:
        expected.check(step)


@pytest.mark.parametrize("keys", [[], ["model.micro_batch_size=4", "model.loss.reduction=micro_batch_mean"]])
def test_a_retry_keeps_the_dropout_and_the_reduction(job, keys, caplog):
    job += ["model.hidden_dropout=0.2", "model.attention_dropout=0.2", *keys]
    (expected,) = take_steps("gpt_sft", *job)
    (step,), _, failures = steps_with(SmallDevice(70, when="backward"), "gpt_sft", *job, steps=1)
    assert failures == caplog.text.count("Trying again with micro-batches of up to") > 0
    assert step.loss == pytest.approx(expected.loss, rel=reference.TOLERANCE)
    assert relative_error(step.gradient, expected.gradient) < reference.TOLERANCE


def test_a_single_sample_is_recomputed_before_it_is_given_up(llama, job):
    (step,), (budget,), _ = steps_with(SmallDevice(50, spares_recompute=True, when="forward"), "gpt_sft", *job, steps=1)
    assert budget.recomputed_layers == 4
    reference.expected_step(llama, UNEVEN_ROWS).check(step)


def test_a_single_sample_that_cannot_fit_is_named_and_the_run_remembers_nothing(job):
    with pytest.raises(IsotronError, match=r"rows\.jsonl:7 has 60 tokens, and does not fit even alone"):
        train("gpt_sft", "run", *job, "trainer.limit_val_batches=0", callbacks=[SmallDevice(50)])
    assert not Path("run/out_of_memory.jsonl").exists()


def test_validation_and_scoring_try_again_too(llama, job):
    train("gpt_sft", "roomy", *job)
    train("gpt_sft", "small", *job, callbacks=[SmallDevice(70)])
    assert logged("small", "val_loss") == pytest.approx(logged("roomy", "val_loss"), rel=reference.TOLERANCE)

    model = MegatronGPTModel.restore_from(llama)
    expected = model.score(UNEVEN_ROWS)
    (device := SmallDevice(70)).attach(model)
    assert model.score(UNEVEN_ROWS) == pytest.approx(expected, rel=reference.TOLERANCE)
    failures = device.failures
    model.score(UNEVEN_ROWS)
    assert device.failures == failures > 0


def test_the_run_remembers_from_which_step_on_and_resumes_bit_for_bit(job, caplog):
    caplog.set_level(logging.INFO, "isotron")
    job += [
        "trainer.max_steps=5",
        "trainer.val_check_interval=1",
        "exp_manager.checkpoint_callback_params.save_last_k=-1",
    ]
    train("gpt_sft", "run", *job, callbacks=[SmallDevice(70, from_step=3, when="backward")])
    whole = final_weights("run")
    for step in range(2, 6):
        Path(f"run/checkpoints/step-{step:08}").rename(f"step-{step}")
    with Path("run/out_of_memory.jsonl").open("a") as file:
        file.write('{"global_step": 0, "sett')
    train("gpt_sft", "run", *job, callbacks=[device := SmallDevice(70, from_step=3, when="backward")])
    assert (device.failures, final_weights("run")) == (0, whole)
    assert "has run out of memory before, so from step 4 on it takes up to" in caplog.text

    other_layout = train("gpt_sft", "run", *job, "trainer.max_steps=6", "model.activations_checkpoint_granularity=full")
    assert other_layout._runtime.engine.budget == Budget(8192)


def test_a_stored_failure_is_read_and_a_line_that_was_cut_short_spoils_no_other(job):
    """The first line is in the first format of this file, and must stay as it is."""
    job += ["trainer.limit_val_batches=0", "device_memory_gib=64", "trainer.max_steps=2"]
    train("gpt_sft", "run", *job, "exp_manager.max_time_per_run=00:00:00:00")
    Path("run/out_of_memory.jsonl").write_text(
        '{"global_step": 0, "setting": {"trains": true, "ranks": 1, "dtype": "float32", "memory_gib": 64, '
        '"optimizer": "auto", "packed": true}, "tokens": 300, "samples": 7, "origin": "rows.jsonl:1", '
        '"in_training": true, "can_recompute": true}\n{"global_step": 0, "sett'
    )
    assert train("gpt_sft", "run", *job)._runtime.engine.budget.tokens == 150
    lowered = train("gpt_sft", "run", *job, "trainer.max_steps=3", callbacks=[SmallDevice(80)])._runtime.engine.budget
    assert train("gpt_sft", "run", *job, "trainer.max_steps=4")._runtime.engine.budget == lowered
    assert lowered.tokens < 80


def test_a_pair_is_recomputed_by_the_tokens_that_it_runs_with_its_prompt_shared(monkeypatch):
    monkeypatch.setattr(BudgetChooser, "choose", lambda *_: Budget(8192, recomputed_layers=4, recompute_above=80))
    rows = write_jsonl("pairs.jsonl", [{"prompt": "a" * 50, "chosen": "bcd", "rejected": "efg"}])
    device = SmallDevice(40, when="backward", spares_recompute=True)
    _, (budget,), failures = steps_with(device, "gpt_dpo", *on_rows(rows, 1), *CHOSEN, steps=1)
    assert (failures, budget.recompute_above < 40) == (1, True)


def test_a_pipeline_recomputes_for_a_long_sample_before_it_splits_the_short_ones_beside_it():
    samples = [next_token_sample(f"row {n}", np.ones(n + 1, int), np.ones(n + 1, bool)) for n in (500, 20, 30)]
    batch = GlobalBatch.weighted(samples, "per_sample", 1)
    in_flight = Splitter(micro_batch_tokens=400, packed=True).split(batch)
    first, second = (Failure.among(in_flight, batch, True, can_recompute) for can_recompute in (True, False))
    assert (first.origin, first.tokens, second.samples, second.tokens) == ("row 500", 500, 2, 50)


def test_another_error_is_not_taken_for_a_lack_of_memory(job):
    class Broken(SmallDevice):
        def _fail(self, *_):
            raise RuntimeError("Something else")

    with pytest.raises(RuntimeError, match="Something else"):
        steps_with(Broken(), "gpt_sft", *job)


def train_on_a_small_device(*job):
    train("gpt_sft", "run", *job, callbacks=[SmallDevice(80, rank=1, from_step=1, when="backward")])
    if dist.get_rank() == 0:
        Path("finished").touch()


@pytest.mark.parametrize("layout", slow_except([TP2, PP2], [PP2]))
def test_other_layouts_stop_and_the_same_command_resumes_with_a_smaller_budget(job, layout):
    job += ["trainer.max_steps=3", "trainer.val_check_interval=1", "model.optim.eps=1e-2"]
    train("gpt_sft", "one rank", *job)
    job += [layout, "model.micro_batch_tokens=150"]
    with pytest.raises(
        IsotronError, match="Run the same command again: it resumes with micro-batches of up to"
    ) as stop:
        run_on_ranks(train_on_a_small_device, 2, *job)
    assert int(re.search(r"up to (\d+) tokens", str(stop.value))[1]) <= 75
    run_on_ranks(train_on_a_small_device, 2, *job)
    assert Path("finished").exists()
    for name in ("reduced_train_loss", "grad_norm"):
        assert logged("run", name) == pytest.approx(logged("one rank", name), rel=reference.TOLERANCE)
