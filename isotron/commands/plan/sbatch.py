"""A Slurm batch script for a job, which resumes from its checkpoint whenever it is requeued."""

import math
import shlex
from collections.abc import Sequence

from isotron.commands.plan.planner import Plan
from isotron.configs.secrets import STAND_IN
from isotron.configs.trainer import TrainerConfig
from isotron.planning.layouts import Choice
from isotron.planning.machine import MIB, gib
from isotron.planning.timing import duration

_HOST_MEMORY_MARGIN = 1.25
_SLOW_WRITE_RATE = 2e8  # Bytes a second, for each node.
_LEAST_NOTICE_SECONDS = 600
_MOST_NOTICE_SECONDS = 3600
_MOST_SECONDS_BETWEEN_CHECKPOINTS = 1800

_CHECK = '\n: "${{{0}:?This script leaves out a secret. Export it before sbatch.}}"\n'
_SCRIPT = """#!/bin/bash
#SBATCH --job-name={name}
#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node={tasks}
#SBATCH --cpus-per-task=4
#SBATCH {resources}
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@{notice}
#SBATCH --requeue
#SBATCH --open-mode=append
{checks}
# {minutes} minutes before the time limit, have the ranks save and exit.
# When preempted, they get SIGTERM, and unless the partition has a GraceTime, only about 30 s to save {checkpoint}.
# If that is too short, the run resumes from the previous checkpoint. One is written every {interval}.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap : TERM

srun --kill-on-bad-exit isotron train \\
  {arguments} &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done  # A signal ends a wait early.
wait "$step"
status=$?

if "$out_of_time"; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
"""


def sbatch_script(plan: Plan, arguments: Sequence[str], choice: Choice) -> str:
    """Write the script for `arguments`, which are those of `isotron train`."""
    job = plan.job
    cluster = plan.cluster
    tasks = cluster.ranks_per_node
    if cluster.accelerator == "cuda":
        # A checkpoint passes through the host's memory, so the job asks for all of it.
        resources = f"--gpus-per-node={tasks} --mem=0"
    else:
        resources = f"--mem={int(tasks * choice.peak.bytes * _HOST_MEMORY_MARGIN / MIB)}M"
    needed = ("create_checkpoint_callback", "resume_if_exists")
    resuming = [f"exp_manager.{key}=true" for key in needed if not getattr(job.exp_manager, key)]
    interval = job.trainer.validation_interval(plan.steps_per_epoch or plan.steps or 1)
    most_steps = max(int(_MOST_SECONDS_BETWEEN_CHECKPOINTS / choice.step_seconds), 1)
    if interval > most_steps and job.trainer.val_check_interval == TrainerConfig.val_check_interval:
        interval = most_steps
        resuming.append(f"trainer.val_check_interval={interval}")
    stored = 4 * (plan.weights.trained + plan.weights.optimizer_state)  # In fp32.
    saving = 2 * choice.step_seconds + stored / (cluster.num_nodes * _SLOW_WRITE_RATE)
    notice = min(max(60 * math.ceil(saving / 60), _LEAST_NOTICE_SECONDS), _MOST_NOTICE_SECONDS)
    return _SCRIPT.format(
        checks="".join(map(_CHECK.format, dict.fromkeys(STAND_IN.findall(" ".join(arguments))))),
        notice=notice,
        minutes=notice // 60,
        checkpoint=gib(stored),
        interval=f"{interval:,} steps, or about {duration(interval * choice.step_seconds)}",
        name=job.recipe,
        nodes=cluster.num_nodes,
        tasks=tasks,
        resources=resources,
        arguments=" \\\n  ".join(_lines([*arguments, *resuming])),
    )


def _lines(arguments: Sequence[str]) -> list[str]:
    """Quote the arguments for the shell, one to a line. An option's value stays on its line."""
    lines: list[str] = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if before.startswith("-") and not argument.startswith("-"):
            lines[-1] += f" {shlex.quote(argument)}"
        else:
            lines.append(shlex.quote(argument))
    return lines
