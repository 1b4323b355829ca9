"""Two real ranks, killed at any instant. Set ISOTRON_TEST_KILLS for more kills than the default."""

import os
import random
import re
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from isotron import IsotronError, atomic
from isotron.checkpoint import save_load as checkpoint
from isotron.commands.launch import ranks
from isotron.commands.launch.ranks import run_on_ranks
from isotron.parallel import watchdog
from isotron.training import runtime, start
from tests.support.processes import Python
from tests.support.ranks import DISTRIBUTED
from tests.support.resuming import CrashError, assert_same_run, nine_steps, runner, steps_kept
from tests.support.runs import only_on_cpu, train

KILLS = int(os.environ.get("ISOTRON_TEST_KILLS", 4))
MOMENTS = {
    "the start": (start, "forget_after"),
    "a resume": (runtime, "checkpoint_weights"),
    "a step": (checkpoint.Engine, "forward_backward"),
    "a checkpoint's tensors": (checkpoint, "write_chunks"),
    "a checkpoint's metadata": (checkpoint, "write_metadata"),
    "a publication": (atomic, "publish"),
    "a pruning": (atomic, "retire"),
    "the last save": (runtime, "write_saved_model"),
}
"""A kill comes a random while after one of these begins, so that the short ones get their share."""


def run_until_killed(folder, settings, victim, moment, call, delay):
    owner, name = MOMENTS[moment]
    original = getattr(owner, name)
    calls = iter(range(10**6))
    Path(f"{folder}.pid{os.environ['RANK']}").write_text(str(os.getpid()))

    def kill():
        os.kill(int(Path(f"{folder}.pid{victim}").read_text()), signal.SIGKILL)

    def watched(*arguments, **options):
        if next(calls) == call:
            threading.Timer(delay, kill).start()
        return original(*arguments, **options)

    if os.environ["RANK"] == "0":
        setattr(owner, name, watched)
    train("gpt_sft", folder, *settings)
    os._exit(0)  # Before a timer can outlive the other rank.


@only_on_cpu
@pytest.mark.timeout(120 * KILLS)
def test_a_run_that_is_killed_at_random_instants_ends_bit_identical(monkeypatch):
    monkeypatch.setattr(ranks, "_GRACE_SECONDS", 0.2)
    settings = [*nine_steps(), DISTRIBUTED, "trainer.precision=bf16"]
    draw = random.Random(0)
    run_on_ranks(partial(train, "gpt_sft", "whole", *settings), 2)
    kills = []
    runs = 0
    while len(kills) < KILLS:
        folder = f"broken-{runs}"
        moment = draw.choice(list(MOMENTS))
        call = draw.randrange(3) if moment not in ("the start", "a resume", "the last save") else 0
        try:
            run_on_ranks(run_until_killed, 2, folder, settings, draw.randrange(2), moment, call, draw.expovariate(200))
        except IsotronError as error:
            kills.append((moment, str(error).partition(",")[0]))
            continue
        assert_same_run(folder, "whole")
        runs += 1
    run_on_ranks(partial(train, "gpt_sft", f"broken-{runs}", *settings), 2)
    assert_same_run(f"broken-{runs}", "whole")
    assert {message[7:] for _, message in kills} == {"was killed by SIGKILL"}
    print(
        f"{len(kills)} kills over {runs + 1} runs:",
        {moment: [each for each, _ in kills].count(moment) for moment in MOMENTS},
    )


@pytest.mark.parametrize("last_file", [".job", "config.yaml", "metrics.jsonl"])
def test_a_run_that_dies_between_its_first_files_starts_again(monkeypatch, last_file):
    publish = atomic.publish

    def publish_and_die(draft, path):
        publish(draft, path)
        if path.name == last_file:
            raise CrashError

    run = runner()
    monkeypatch.setattr(atomic, "publish", publish_and_die)
    with pytest.raises(CrashError):
        run("run", "trainer.max_steps=2")
    monkeypatch.setattr(atomic, "publish", publish)
    run("run", "trainer.max_steps=2")
    assert steps_kept("run") == [2]


class SlowCheckpoint(Callback):
    def on_train_start(self, trainer, model):
        write = checkpoint.write_chunks

        def slowly(*arguments):
            checkpoint.write_chunks = write
            time.sleep(7)
            return write(*arguments)

        checkpoint.write_chunks = slowly if trainer.is_global_zero else write


class SlowEnding(Callback):
    def on_train_end(self, trainer, model):
        if trainer.is_global_zero:
            time.sleep(7)
        trainer.strategy.barrier()


class Straggler(Callback):
    def on_train_batch_start(self, trainer, *args):
        if trainer.is_global_zero:
            time.sleep(600)


def with_a_short_timeout(folder, callback):
    watchdog._MOST_SECONDS_BETWEEN_BEATS = 0.2
    train(
        "gpt_sft",
        folder,
        "trainer.max_steps=2",
        "trainer.val_check_interval=1",
        "trainer.limit_val_batches=0",
        "trainer.distributed_timeout_minutes=0.1",
        callbacks=[callback],
    )


def launch(callback):
    ranks._GRACE_SECONDS = 0.2
    run_on_ranks(with_a_short_timeout, 2, callback.__name__, callback())


@only_on_cpu
def test_the_timeout_ends_a_step_that_hangs_but_no_wait_for_rank_0():
    """The three jobs mostly sleep, so they run side by side."""

    def job(callback):
        return Python("-c", f"import {__name__} as tests; tests.launch(tests.{callback})")

    with job("SlowCheckpoint") as writing, job("SlowEnding") as ending, job("Straggler") as hung:
        for patient in (writing.finish(), ending.finish()):
            assert patient.returncode == 0, patient.stderr
        assert re.search(r"IsotronError: Rank 0 \(host .*\) kept the others waiting for too long", hung.finish().stderr)
    assert Path("SlowCheckpoint/model").exists()
    assert Path("SlowEnding/model").exists()
