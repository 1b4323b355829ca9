"""Commands in processes of their own: launchers, signals and kills."""

import os
import signal
import socket
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.support.covering import slow_except
from tests.support.processes import Python, run_isotron
from tests.support.runs import QUIET, UNEVEN_ROWS, final_weights, logged, on_rows, train, write_jsonl

ISOTRON = ["-m", "isotron"]
ROOT = Path(__file__).parents[2]
RUN = ["--config-name", "gpt_sft", "exp_manager.explicit_log_dir=run"]

# A user's script, with no __main__ guard. It kills its own process at a given step, or while saving it.
SCRIPT = """
import os, signal, sys
import torch
from lightning.pytorch import Callback
import isotron
from isotron.models import MegatronGPTModel

moment, step = os.environ.get("KILL_AT", "never 0").split()

def die(now):
    if now == moment and trainer.global_step == int(step):
        os.kill(os.getpid(), signal.SIGKILL)

class Killer(Callback):
    def on_train_batch_end(self, *args):
        die("step")

save = torch.save
torch.save = lambda *args, **kwargs: (save(*args, **kwargs), isinstance(args[0], torch.Tensor) and die("save"))

cfg = isotron.load_recipe("gpt_sft", sys.argv[1:])
trainer = isotron.build_trainer(cfg, callbacks=[Killer()])
trainer.fit(MegatronGPTModel(cfg.model, trainer))
"""

ON_ONE_PRETEND_GPU = """
from unittest.mock import patch
from isotron.commands.main import main
from tests.support.pretend_gpu import pretend_gpu

with pretend_gpu(), patch("torch.cuda.device_count", lambda: 1):
    main()
"""


@pytest.fixture
def job():
    rows = on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS), batch_size=3)
    return [*QUIET, *rows, "model.num_layers=2", "trainer.max_steps=4", "trainer.val_check_interval=2"]


@pytest.fixture
def start():
    """Start `python` with the given arguments. What is left of it and its children is killed after the test."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Python(*arguments, **options))


def finish(process, code=0):
    result = process.finish()
    output = result.stdout + result.stderr
    assert result.returncode == code, output
    return output


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def assert_like_one_process(job):
    train("gpt_sft", "plain", *job)
    for name in ("reduced_train_loss", "grad_norm", "val_loss", "val_samples"):
        assert logged("run", name) == pytest.approx(logged("plain", name), rel=1e-5)


def test_a_run_killed_between_saves_and_during_one_ends_bit_identical(job, start):
    job += ["model.hidden_dropout=0.1", "model.attention_dropout=0.1", "model.data.train_ds.shuffle=true"]
    job.append("trainer.max_steps=8")
    Path("script.py").write_text(SCRIPT)
    script = ["script.py", *job]
    finish(start(*script, "exp_manager.explicit_log_dir=whole"))

    script.append("exp_manager.explicit_log_dir=run")
    finish(start(*script, env={"KILL_AT": "step 3"}), -signal.SIGKILL)
    finish(start(*script, env={"KILL_AT": "save 6"}), -signal.SIGKILL)
    assert Path("run/checkpoints/.step-00000006.partial/__0_0.distcp").exists()
    assert not Path("run/checkpoints/step-00000006").exists()
    finish(start(*script))

    assert final_weights("run") == final_weights("whole")
    for name in ("reduced_train_loss", "grad_norm", "lr", "val_loss"):
        assert logged("run", name) == logged("whole", name)


def test_ranks_stop_together_however_the_run_ends_and_resume_exactly(job, start):
    job += ["model.hidden_dropout=0.1", "trainer.devices=2", "trainer.max_steps=45", "trainer.val_check_interval=7"]
    job.append("model.num_layers=1")
    whole = run_isotron("train", *RUN, *job, "exp_manager.explicit_log_dir=whole")
    assert whole.returncode == 0, whole.stderr
    assert (whole.stdout + whole.stderr).count(
        "have an all-zero loss mask"
    ) == 2  # The training set's and the validation set's.

    def running_past(step):
        process, metrics = start(*ISOTRON, "train", *RUN, *job), Path("run/metrics.jsonl")
        row = f'"global_step": {step},'
        wait_until(lambda: not process.is_running() or (metrics.exists() and row in metrics.read_text()))
        assert process.is_running(), process.finish()
        helpers = psutil.Process(process.pid).children()
        return process, sorted((rank for helper in helpers for rank in helper.children()), key=lambda rank: rank.pid)

    process, _ = running_past(2)
    os.kill(process.pid, signal.SIGTERM)
    assert "Run the same command to resume" in finish(process)
    stopped_at = max(logged("run", "lr"))
    assert Path(f"run/checkpoints/step-{stopped_at:08d}").exists()

    process, ranks = running_past(stopped_at + 2)
    ranks[1].kill()
    output = finish(process, 1)
    assert "Rank 1 was killed by SIGKILL, so all ranks were stopped" in output
    assert "Traceback" not in output

    process, ranks = running_past(max(logged("run", "lr")) + 2)
    os.kill(process.pid, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, ranks)))
    assert not Path("run/model").exists()

    finish(start(*ISOTRON, "train", *RUN, *job))
    assert final_weights("run") == final_weights("whole")
    assert logged("run", "reduced_train_loss") == logged("whole", "reduced_train_loss")


@pytest.mark.parametrize(("per_node", "forks"), slow_except([(1, True), (1, False), (2, False)], [(1, True)]))
def test_two_torchrun_agents_as_two_nodes(job, start, per_node, forks):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", f"--nproc-per-node={per_node}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = [ROOT / "scripts" / "megatron_gpt_finetuning.py", RUN[-1], *job, "model.tensor_model_parallel_size=2"]
    agents = [start(*torchrun, f"--node-rank={node}", *script, forks=forks) for node in range(2)]
    first, second = map(finish, agents)
    assert ("data 2 x tensor 2" if per_node == 2 else "tensor 2") in first
    assert "all-zero" not in second
    assert_like_one_process(job)


def two_slurm_tasks(start, arguments, **variables):
    shared = {"SLURM_NTASKS": "2", "SLURM_NNODES": "1", "SLURM_NODEID": "0", "SLURM_STEP_ID": "0", **variables}
    shared |= {"SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": free_port()}
    tasks = [start(*arguments, env=shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in "01"]
    first, _ = map(finish, tasks)
    return first


def test_two_slurm_tasks_under_salloc(job, start):
    assert "data 2" in two_slurm_tasks(start, [*ISOTRON, "train", *RUN, *job], SLURM_JOB_NAME="bash")
    assert_like_one_process(job)


def test_two_slurm_tasks_that_each_see_one_gpu(job, start):
    job.append("trainer.max_steps=2")
    Path("script.py").write_text(ON_ONE_PRETEND_GPU)
    arguments = ["script.py", "train", *RUN, *job, "trainer.accelerator=gpu"]
    arguments.append("exp_manager.create_checkpoint_callback=false")
    output = two_slurm_tasks(start, arguments, SLURM_JOB_NAME="job", SLURM_GPUS_PER_TASK="1")
    assert "Running on cuda in float32, data 2" in output
    assert_like_one_process(job)


@pytest.mark.parametrize("forks", slow_except([True, False], [True]))
def test_a_users_script_starts_its_own_ranks(job, start, forks):
    Path("script.py").write_text(SCRIPT)
    finish(start("script.py", RUN[-1], *job, "trainer.devices=2", "model.pipeline_model_parallel_size=2", forks=forks))
    assert_like_one_process(job)


def test_verify_passes_and_names_what_it_skipped(job):
    experts = ["model.num_moe_experts=4", "model.moe_aux_loss_coeff=1"]
    result = run_isotron("verify", *RUN[:2], *job, *experts, "trainer.devices=2", "model.num_layers=1")
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    layouts = ["one rank", "DP2", "TP2", "TP2, sequence parallel", "CP2", "DP2, distributed optimizer"]
    for layout in [*layouts, "DP2, EP2", "CP2, EP2", "DP2, EP2, distributed optimizer"]:
        assert any(line.startswith(f"{layout}  ") and line.split()[-1] == "ok" for line in lines)
    assert "Skipped PP2: model.pipeline_model_parallel_size (2) must divide model.num_layers (1)." in lines
    assert "Skipped DP2 x CP2: It needs trainer.devices=4." in lines
