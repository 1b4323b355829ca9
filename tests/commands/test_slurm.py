"""Slurm's launches, through its environment variables, and Hydra's submitit launcher with its local executor."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import isotron
from isotron.configs.job import parse_job
from isotron.configs.trainer import TrainerConfig
from isotron.errors import IsotronError
from isotron.parallel.cluster import Cluster
from isotron.training.trainer import bare_trainer
from tests.support.covering import slow_except
from tests.support.processes import run_isotron
from tests.support.runs import QUIET, logged, train

ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "16", "SLURM_NNODES": "2", "SLURM_NODELIST": "127.0.0.1"}
TASK = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "11", "SLURM_LOCALID": "3", "SLURM_NODEID": "1"}
JOB = [*QUIET, "model.num_layers=1", "trainer.max_steps=2", "trainer.limit_val_batches=0"]
SUBMITIT = ["train", "--config-name", "gpt_sft", "--multirun", "hydra/launcher=submitit_local"]


@pytest.fixture
def slurm(monkeypatch):
    def enter(variables, gpus=0):
        for name, value in (ALLOCATION | variables).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)

    return enter


@pytest.mark.parametrize("name", ["bash", "interactive", "train"])
@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        pytest.param(TASK, 16, id="a task"),
        pytest.param(TASK | {"ENVIRONMENT": "BATCH"}, 16, id="a batch script's task"),
        pytest.param({}, 1, id="salloc's shell on the login node"),
        pytest.param(TASK | {"SLURM_STEP_ID": "4294967290", "SLURM_PROCID": "0"}, 1, id="salloc's shell on a node"),
        pytest.param({"ENVIRONMENT": "BATCH", "SLURM_PROCID": "0"}, 1, id="a batch script"),
    ],
)
def test_only_what_srun_started_is_one_of_several_ranks(slurm, name, variables, ranks):
    slurm(variables | {"SLURM_JOB_NAME": name})
    assert Cluster.resolve(TrainerConfig()).world_size == ranks


def test_a_command_in_the_shell_of_srun_pty_is_alone_but_the_tasks_that_it_starts_are_not():
    environment = os.environ | ALLOCATION | TASK | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(os.getpid())}
    ask = "from isotron.parallel.slurm import launched_tasks; print(launched_tasks())"

    def tasks(code):
        options = {"env": environment, "capture_output": True, "text": True, "start_new_session": True}
        return subprocess.run([sys.executable, "-c", code], check=True, **options).stdout.strip()

    ends = pty.openpty()
    take_terminal = f"import fcntl, termios; fcntl.ioctl(t := open({os.ttyname(ends[1])!r}), termios.TIOCSCTTY, 0)"
    try:
        assert tasks(f"{take_terminal}; {ask}") == "None"
        assert tasks(ask) == "(8, 2)"
    finally:
        for end in ends:
            os.close(end)


@pytest.mark.parametrize(("gpus", "index"), [(1, 0), (8, 3)])
def test_a_task_takes_its_own_gpu_whether_or_not_it_sees_the_others(slurm, gpus, index):
    slurm(TASK | {"SLURM_GPUS_PER_TASK": "1", "SLURM_GPUS_ON_NODE": str(gpus)}, gpus)
    overrides = ["trainer.accelerator=gpu", "trainer.precision=bf16", "trainer.devices=8", "trainer.num_nodes=2"]
    trainer = bare_trainer(parse_job(isotron.load_recipe("gpt_sft", overrides)))
    assert (trainer.world_size, trainer.global_rank, trainer.strategy.run.world.cluster.world_size) == (16, 11, 16)
    assert trainer.strategy.root_device == torch.device("cuda", index)


def test_tasks_that_would_share_a_gpu_are_refused(slurm):
    slurm(TASK | {"SLURM_GPUS_ON_NODE": "1"}, gpus=1)
    with pytest.raises(IsotronError, match=r"trainer\.devices is 8, but 1 GPUs are visible"):
        Cluster.resolve(TrainerConfig(precision=32))


@pytest.mark.parametrize("forks", slow_except([True, False], [True]))
def test_the_tasks_of_a_submitit_job_train_as_one_and_leave_their_logs(forks):
    job = [*JOB, "hydra.launcher.tasks_per_node=2", "exp_manager.explicit_log_dir=run"]
    result = run_isotron(*SUBMITIT, *job, forks=forks)
    assert result.returncode == 0, result.stderr
    assert "data 2" in next(Path("multirun").rglob("*_0_log.err")).read_text()
    train("gpt_sft", "plain", *JOB)
    for name in ("reduced_train_loss", "grad_norm"):
        (folder,) = {path.parent for path in Path("run").rglob("metrics.jsonl")}
        assert logged(folder, name) == pytest.approx(logged("plain", name), rel=1e-5)


def test_a_mistake_in_a_submitit_job_reaches_the_command():
    result = run_isotron(*SUBMITIT, "model.micro_batchsize=1,2")
    assert result.returncode == 1
    assert "Did you mean model.micro_batch_size?" in result.stderr
    assert "Traceback" not in result.stderr
