"""A signal at any instant leaves a whole checkpoint or a whole model, and the resumed run ends as an unbroken one."""

import os
import shutil
import signal
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest
from lightning.pytorch import Callback

from isotron.checkpoint import save_load as checkpoint
from isotron.commands.launch import jobs
from isotron.commands.main import main
from isotron.convert.checkpoint.manifest import Manifest
from isotron.engine.step import Engine
from isotron.generation.decoding import Decoder
from isotron.models.base import MegatronModel
from isotron.runs.data_module import DataModule
from isotron.training import runtime, signals
from isotron.training.run import Run
from tests.support.resuming import CrashError, assert_same_run, nine_steps, steps_kept
from tests.support.runs import QUIET, logged

NO_CHECKPOINTS = "exp_manager.create_checkpoint_callback=false"
STOPPING = "exp_manager.early_stopping_callback_params"
ANSWERS = ["model.data.validation_ds.metric.name=exact_string_match", "model.data.validation_ds.tokens_to_generate=20"]


@pytest.fixture(autouse=True)
def hosts_handlers():
    """The host program's handlers must get no signal during a run, and must be back after it."""
    received = []

    def handler(number, frame):
        received.append(number)

    before = {number: signal.signal(number, handler) for number in (signal.SIGTERM, signal.SIGINT)}
    yield
    assert [signal.signal(number, earlier) for number, earlier in before.items()] == [handler, handler]
    assert not received


@contextmanager
def signalled_in(owner, name, call=0, number=signal.SIGTERM):
    """Send a signal as a function is called for the `call`th time, from 0. Yields the calls that follow."""
    original, calls, later = getattr(owner, name), count(), []

    def signalling(*arguments, **options):
        if (this := next(calls)) == call:
            signal.raise_signal(number)
        elif this > call:
            later.append(this)
        return original(*arguments, **options)

    with patch.object(owner, name, signalling):
        yield later
    assert next(calls) > call, f"{name} was not called that often."


def scores_kept(folder):
    manifests = map(Manifest.read, Path(folder, "checkpoints").glob("step-*"))
    return {manifest.global_step: manifest.metrics.get("val_loss") for manifest in manifests}


def test_a_run_that_is_signalled_at_every_kind_of_instant_ends_as_an_unbroken_one(run):
    run("whole")
    # Each validation has three batches. The instant, the step that is then saved, and whether it has its score.
    instants = [
        ((DataModule, "prepare"), None, None),
        ((MegatronModel, "configure_model", 0, signal.SIGINT), None, None),
        ((MegatronModel, "validation_step", 1), None, None),
        ((Engine, "forward_backward", 0, signal.SIGINT), 1, False),
        ((runtime, "checkpoint_weights"), None, None),
        ((Engine, "forward_backward"), 2, False),
        ((MegatronModel, "validation_step"), 2, False),
        ((MegatronModel, "on_save_checkpoint"), 2, True),
        ((MegatronModel, "validation_step", 1, signal.SIGINT), 4, False),
        ((MegatronModel, "on_validation_epoch_end", 1), 6, True),
        ((Engine, "forward_backward", 2), 9, False),
    ]
    for instant, step, is_scored in instants:
        with signalled_in(*instant) as later_calls:
            if step is None:
                with pytest.raises(SystemExit, match=r"^0$"):
                    run("broken")
            else:
                assert run("broken").global_step == step, instant
                assert steps_kept("broken")[-1] == step
                assert (step in logged("broken", "val_loss")) == (scores_kept("broken")[step] is not None) == is_scored
        assert not later_calls, instant
        assert not Path("broken/model").exists()
    run("broken")
    assert_same_run("broken", "whole")
    assert scores_kept("broken") == scores_kept("whole")


def test_a_signal_in_the_last_saves_or_after_them_leaves_the_model(run):
    run("whole", "trainer.max_steps=2")
    instants = {
        "checkpoint": ((checkpoint, "write_chunks"), []),
        "model": ((runtime, "write_saved_model"), []),
        "only-model": ((runtime, "write_saved_model", 0, signal.SIGINT), [NO_CHECKPOINTS]),
        "teardown": ((Run, "close_folder"), []),
    }
    for folder, (instant, settings) in instants.items():
        with signalled_in(*instant):
            run(folder, "trainer.max_steps=2", *settings)
        assert_same_run(folder, "whole")


class Closeness(Callback):
    """Logs a metric that is highest at step 4."""

    def on_validation_epoch_end(self, trainer, model):
        model.log("closeness", -float(abs(trainer.global_step - 4)))
        assert "closeness" in trainer.callback_metrics  # Reading it makes Lightning keep it.


@pytest.mark.parametrize("saving", [[], [NO_CHECKPOINTS]], ids=["checkpoints", "none"])
def test_early_stopping_counts_and_keeps_the_same_steps_after_abandoned_validations(run, saving):
    job = [*saving, "trainer.max_steps=20", "trainer.validate_at_start=false"]
    job += ["exp_manager.create_early_stopping_callback=true", f"{STOPPING}.monitor=closeness"]
    job += [f"{STOPPING}.mode=max", f"{STOPPING}.patience=2"]
    run("whole", *job, callbacks=[Closeness()])
    for call, step in ((3, 4), (3, 6), (3, 8)):
        with signalled_in(MegatronModel, "validation_step", call):
            run("broken", *job, callbacks=[Closeness()])
        assert not Path("broken/model").exists()
        assert steps_kept("broken")[-1] == step
    assert run("broken", *job, callbacks=[Closeness()]).global_step == 8
    assert_same_run("broken", "whole")
    assert logged("broken", "closeness") == logged("whole", "closeness")
    assert steps_kept("broken") == steps_kept("whole")


def test_a_signal_cuts_generation_short_and_no_score_of_it_is_kept(run):
    job = [*ANSWERS, "trainer.max_steps=2", "trainer.validate_at_start=false"]
    run("whole", *job, callbacks=[Closeness()])
    with signalled_in(Decoder, "advance") as later_tokens:
        run("broken", *job, callbacks=[Closeness()])
    assert len(later_tokens) < 8
    saved = Manifest.read(Path("broken/checkpoints/step-00000002")).metrics
    for name in ("val_loss", "val_exact_string_match", "closeness"):
        assert name not in saved
        assert not logged("broken", name)
    run("broken", *job, callbacks=[Closeness()])
    for name in ("val_loss", "val_exact_string_match", "closeness"):
        assert logged("broken", name) == logged("whole", name) != {}


def test_the_time_limit_cuts_a_validation_short_but_every_start_gets_further(run):
    class RunsOutOfTime(Callback):
        def on_validation_batch_end(self, trainer, *args):
            batches.append(trainer.global_step)
            trainer.lightning_module._run.interruption._deadline = 0

    batches = []
    job = ["trainer.validate_at_start=false", "exp_manager.max_time_per_run=01:00:00:00"]
    run("run", *job, callbacks=[RunsOutOfTime()])
    assert (batches, logged("run", "val_loss")) == ([2], {})
    assert run("run", *job, callbacks=[RunsOutOfTime()]).global_step == 3
    assert list(logged("run", "val_loss")) == [2]


def test_a_kill_while_a_stopped_step_is_saved_with_its_scores_loses_nothing(run):
    job = ["trainer.max_steps=2", "trainer.validate_at_start=false"]
    run("whole", *job)
    with signalled_in(MegatronModel, "validation_step"):
        run("broken", *job)
    with patch.object(checkpoint, "write_chunks", side_effect=CrashError), pytest.raises(CrashError):
        run("broken", *job)
    shutil.copytree("whole/model", "broken/model")  # As in a run that was extended.
    Path("broken/checkpoints/step-00000002").rename("broken/checkpoints/.step-00000002.replaced")
    with patch.object(Engine, "forward_backward", side_effect=AssertionError("A step was taken again.")):
        run("broken", *job)
    assert_same_run("broken", "whole")


def test_a_second_ctrl_c_stops_at_once(run):
    class Twice(Callback):
        def on_train_batch_start(self, *args):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(SystemExit, match=r"^1$"):
        run("run", callbacks=[Twice()])
    assert not steps_kept("run")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_can_be_terminated_and_its_signals_are_not_the_runs():
    """A user's metric or callback may start a pool of workers, and a pool ends its workers with SIGTERM."""
    numbers = [signal.SIGTERM]
    with signals.handled(numbers, lambda *_: None), signals.noticed_at_once(numbers, lambda _: None):
        if (worker := os.fork()) == 0:
            if signal.set_wakeup_fd(-1) == -1:
                signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        status = os.waitpid(worker, 0)[1]
    assert os.waitstatus_to_exitcode(status) == -signal.SIGTERM


def test_submitit_requeues_only_once_the_run_is_saved(run, monkeypatch):
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "local")
    saved_when_requeued = []
    before = signal.signal(signal.SIGUSR2, lambda *_: saved_when_requeued.append(steps_kept("run")))
    try:
        with signalled_in(Engine, "forward_backward", 0, signal.SIGUSR2):
            run("run")
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert saved_when_requeued == [[1]]


def test_the_command_exits_cleanly_before_its_trainer_runs_and_says_how_to_resume(capsys):
    arguments = ["train", "-cn", "gpt_sft", *QUIET, *nine_steps(), NO_CHECKPOINTS, "exp_manager.explicit_log_dir=run"]
    for instant in ((jobs, "build_model"), (Engine, "forward_backward")):
        with signalled_in(*instant), pytest.raises(SystemExit) as stop:
            main(arguments)
        assert not stop.value.code
    assert "Stopped at step 1 of 9. Run the same command to resume." in capsys.readouterr().out
