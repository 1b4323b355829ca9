"""Real ranks, of which one stalls or gets a signal. The job always ends, and says which rank was at fault."""

import multiprocessing
import os
import re
import signal
import socket
import sys
import threading
import time
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from lightning.pytorch import Callback

from isotron import IsotronError
from isotron.checkpoint import save_load as checkpoint
from isotron.commands.launch.ranks import run_on_ranks
from isotron.engine.step import Engine
from isotron.generation.decoding import Decoder
from isotron.models.base import MegatronModel
from isotron.parallel import watchdog
from isotron.runs.data_module import DataModule
from tests.support.processes import start_fork_server
from tests.support.ranks import TP2, run_cases
from tests.support.resuming import assert_same_run, nine_steps, steps_kept
from tests.support.runs import logged, only_on_cpu, train
from tests.training.test_signals import ANSWERS, signalled_in

pytestmark = only_on_cpu


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def stop_after_sigterm():
    """Stall this rank, and signal the other one as Slurm would, while it waits in a collective."""
    os.kill(int(Path("pid-0").read_text()), signal.SIGTERM)
    stop()


def hang():
    threading.Event().wait()


PLACES = {"a step": (Engine, "forward_backward"), "a checkpoint": (checkpoint, "write_chunks"), "a disk": (os, "fsync")}


def train_and_stall(settings, victim, place, stall):
    """Stall after the checkpoint of step 2. The timeout is short only from then on, so a slow start is no stall."""
    rank = os.environ.get("RANK") or os.environ["SLURM_PROCID"]
    Path(f"pid-{rank}").write_text(str(os.getpid()))
    watchdog._MOST_SECONDS_BETWEEN_BEATS = 0.1
    watchdog._SECONDS_AFTER_A_SIGNAL = watchdog._LEAST_SECONDS_ON_DISK = 2

    class Stalling(Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step == 3:
                trainer.strategy.run.checkpointer.finish()
                if stall is not stop_after_sigterm:
                    trainer.strategy.run.world.watchdog._timeout = 2
                if int(rank) == victim:
                    setattr(*PLACES[place], lambda *_: stall())

    train("gpt_sft", "run", *settings, "trainer.validate_at_start=false", callbacks=[Stalling()])


def blame(rank):
    return f"Rank {rank} (host {socket.gethostname()}, pid {Path(f'pid-{rank}').read_text()})"


@pytest.mark.parametrize(
    ("place", "stall", "fault"),
    [
        ("a step", stop, "stopped responding"),
        ("a checkpoint", stop_after_sigterm, "stopped responding"),
        ("a disk", hang, "got no answer from the disk"),
    ],
)
def test_a_stalled_rank_is_named_and_ends_the_job(monkeypatch, place, stall, fault):
    monkeypatch.setattr("isotron.commands.launch.ranks._GRACE_SECONDS", 0.2)
    with pytest.raises(IsotronError) as failure:
        run_on_ranks(train_and_stall, 2, nine_steps(), 1, place, stall)
    assert str(failure.value).startswith(f"{blame(1)} {fault}")
    assert steps_kept("run") == [2]


def test_the_heartbeat_outlives_an_instruction_that_has_no_line(monkeypatch):
    """Python 3.11 often switches threads at such a jump, at the end of a loop."""
    dog = watchdog.Watchdog(timedelta(minutes=30))
    dog._thread_id = 1
    monkeypatch.setattr(sys, "_current_frames", lambda: {1: SimpleNamespace(f_code=hang.__code__, f_lineno=None)})
    assert dog._activity() == "working"


def as_slurm_task(variables, work):
    os.environ.update(variables)
    with Path(f"log-{variables['SLURM_PROCID']}").open("w") as sys.stderr:
        os.dup2(sys.stderr.fileno(), 2)
        work()


def test_without_our_launcher_the_rank_that_hosts_the_store_is_named_and_killed():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = {"SLURM_NTASKS": "2", "SLURM_NNODES": "1", "SLURM_NODEID": "0", "SLURM_STEP_ID": "0"}
    shared |= {"SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": port, "SLURM_JOB_NAME": "job"}
    work = partial(train_and_stall, nine_steps(), 0, "a checkpoint", stop)
    start_fork_server()
    start = multiprocessing.get_context("forkserver").Process
    tasks = [start(target=as_slurm_task, args=(shared | {"SLURM_PROCID": i, "SLURM_LOCALID": i}, work)) for i in "01"]
    try:
        for task in tasks:
            task.start()
        for task in tasks:
            task.join(200)
        assert [task.exitcode for task in tasks] == [-signal.SIGKILL, 1]
    finally:
        for task in tasks:
            task.kill()
    log = Path("log-1").read_text()
    assert f"Error: {blame(0)} stopped responding" in log
    assert not re.search("Traceback|Rank 1", log)


def signal_one_rank(settings, folder, *instant):
    if os.environ["RANK"] == "0" or not instant:
        return train("gpt_sft", folder, *settings).global_step
    with signalled_in(*instant):
        return train("gpt_sft", folder, *settings).global_step


@pytest.mark.parametrize("layout", [[], [TP2]], ids=["data", "tensor"])
def test_all_ranks_leave_a_validation_when_one_is_signalled(layout):
    settings = [*nine_steps(), *ANSWERS, *layout, "trainer.max_steps=2", "trainer.validate_at_start=false"]
    attempt = partial(signal_one_rank, settings)
    cases = {
        "whole": partial(attempt, "whole"),
        "scoring": partial(attempt, "broken", MegatronModel, "validation_step"),
        "generating": partial(attempt, "broken", Decoder, "advance"),
        "scores": partial(logged, "broken", "val_loss"),
        "resumed": partial(attempt, "broken"),
    }
    results = run_cases(2, cases)
    assert [results[name] for name in cases] == [[2, 2]] * 3 + [[{}, {}], [2, 2]]
    assert_same_run("broken", "whole")


def signal_the_job(settings, owner, name):
    """Send SIGTERM to every process of the job, twice, as `timeout` does and as Slurm may."""
    original = getattr(owner, name)

    def signalling(*arguments):
        setattr(owner, name, original)
        server = psutil.Process().parent()
        for pid in [multiprocessing.parent_process().pid, server.pid] * 2:
            os.kill(pid, signal.SIGTERM)
            time.sleep(0.1)
        return original(*arguments)

    if os.environ["RANK"] == "0":
        setattr(owner, name, signalling)
    train("gpt_sft", "run", *settings, "trainer.max_steps=100000", "trainer.val_check_interval=100000")


@pytest.mark.parametrize(("instant", "is_saved"), [((DataModule, "prepare"), False), (PLACES["a step"], True)])
def test_a_signal_to_every_process_of_a_job_ends_it_cleanly(instant, is_saved):
    assert run_on_ranks(signal_the_job, 2, nine_steps(), *instant)
    assert bool(steps_kept("run")) == is_saved
