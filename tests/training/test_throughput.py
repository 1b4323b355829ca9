"""Data is ready before it is asked for, and the logged rates count what they should."""

import threading
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.flop_counter import FlopCounterMode

from isotron import IsotronError
from isotron.data.batching import loaders
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.loaders import TrainingLoader
from isotron.data.samples import LANGUAGE_MODELLING
from isotron.engine.flops import training_flops
from isotron.tasks.image_chat import ImageChatFormatter
from isotron.training import metrics
from tests.support.runs import bare_model, logged, take_steps, train
from tests.support.tasks import TASKS

SHORT = ["trainer.limit_val_batches=0", "model.num_layers=1"]


def prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("isotron-prefetch")]


def test_the_next_batch_and_its_pictures_are_made_during_this_step(tmp_path, monkeypatch):
    task, load, loaded = TASKS["neva"](tmp_path), ImageChatFormatter._load, []

    def recorded(self, origin, name):
        loaded.append((name, threading.current_thread() is threading.main_thread()))
        return load(self, origin, name)

    class Patient(Callback):
        def on_before_optimizer_step(self, trainer, model, optimizer):
            ((index, future),) = model._run._prefetcher._ahead.values()
            pictures = sum(len(each.pixels) for each in future.result().micro_batches)
            assert (index, pictures) == (trainer.global_step + 1, 5)  # The next step starts a new epoch.

    monkeypatch.setattr(ImageChatFormatter, "_load", recorded)
    model = bare_model(task.recipe, *task.overrides, "trainer.max_steps=2", SHORT[0], callbacks=[Patient()])
    model.trainer.fit(model)
    assert [on_main_thread for _, on_main_thread in loaded] == [False] * 3 * 5
    assert not prefetch_threads()


@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_a_run_that_fails_leaves_no_thread_reading_its_data(stage):
    class Failing(Callback):
        def on_train_batch_end(self, *args):
            assert len(prefetch_threads()) == 1
            raise ZeroDivisionError

        on_validation_batch_end = on_train_batch_end

    model = bare_model("gpt_sft", "trainer.validate_at_start=false", "model.num_layers=1", callbacks=[Failing()])
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            getattr(model.trainer, stage)(model)
        assert not prefetch_threads()
        assert len(next(iter(model.train_dataloader())).samples) == 8


def test_a_batch_that_cannot_be_made_stops_the_run_at_its_own_step(monkeypatch):
    batch = TrainingLoader.batch

    def failing(self, step):
        if step == 2:
            raise IsotronError("The third is bad.")
        return batch(self, step)

    monkeypatch.setattr(TrainingLoader, "batch", failing)
    assert train("gpt_sft", "short", *SHORT, "trainer.max_steps=2").global_step == 2
    with pytest.raises(IsotronError, match="The third is bad"):
        train("gpt_sft", "long", *SHORT, "trainer.max_steps=4")
    assert list(logged("long", "lr")) == [1, 2]


def test_the_loaders_work_before_and_after_a_run():
    model = bare_model("gpt_sft", "trainer.max_steps=1", "trainer.limit_val_batches=1", "model.num_layers=1")
    for _ in range(2):
        assert [len(next(iter(each)).samples) for each in (model.train_dataloader(), model.val_dataloader())] == [8, 8]
        model.trainer.fit(model)


def test_tokens_per_second_counts_the_wait_for_data_and_not_validation(monkeypatch):
    """On a clock that only loading and validation move."""
    clock, observed = SimpleNamespace(now=0.0, tokens=[]), TrainingLoader.observed

    def slow(self, batch):
        clock.now += 2
        clock.tokens.append(batch.num_tokens)
        return observed(self, batch)

    class SlowValidation(Callback):
        def on_validation_end(self, *args):
            clock.now += 100

    monkeypatch.setattr(TrainingLoader, "observed", slow)
    for module in (loaders, metrics):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    job = ["trainer.max_steps=2", "trainer.val_check_interval=1", "trainer.limit_val_batches=1", "model.num_layers=1"]
    train("gpt_sft", "run", *job, callbacks=[SlowValidation()])
    assert logged("run", "tokens_per_second") == {1: clock.tokens[0] / 2, 2: clock.tokens[1] / 2}


@pytest.mark.parametrize(("recipe", "has_first_pass"), [("gpt_sft", False), ("gpt_reward", False), ("gpt_dpo", True)])
def test_only_an_objective_that_prepares_makes_a_first_pass(monkeypatch, recipe, has_first_pass):
    calls, unscored = [], GlobalBatch.unscored
    monkeypatch.setattr(GlobalBatch, "unscored", lambda *args: calls.append(args) or unscored(*args))
    take_steps(recipe, "model.num_layers=1")
    assert bool(calls) == has_first_pass


@pytest.mark.parametrize("name", ["gpt", "bert", "flan-t5"])
def test_the_flops_are_those_that_torch_counts_in_transformers(tmp_path, name):
    task = TASKS[name](tmp_path)
    model, theirs = bare_model(task.recipe, *task.overrides), task.load()
    architecture, samples = model._spec.architecture, model._runtime.data.training.batch(0).samples
    sample = max(samples, key=lambda each: len(each.tokens))
    tokens, length = torch.tensor(sample.tokens)[None], len(sample.tokens)
    inputs = {"input_ids": tokens}
    if name == "flan-t5":
        inputs = {"input_ids": torch.tensor(sample.source)[None], "decoder_input_ids": tokens}
    with FlopCounterMode(display=False) as counter:
        theirs(**inputs)[0].sum().backward()

    # transformers also predicts unsupervised tokens, and computes the scores that a causal mask hides.
    top = architecture.decoder if name == "flan-t5" else architecture
    needless = top.hidden_size * architecture.vocab_size * (length - sample.supervised(LANGUAGE_MODELLING))
    if name == "bert":
        needless += top.hidden_size**2 * length  # Its word head, which the count leaves out.
    else:
        needless += top.num_layers * top.num_attention_heads * top.kv_channels * length * (length - 1)
    ours = training_flops(GlobalBatch.weighted([sample], "per_sample", 1), architecture, model._runtime.config)
    assert ours == pytest.approx(counter.get_total_flops() - 6 * needless, rel=1e-3)
