"""A Slurm batch script for a job, which goes on from its checkpoint whenever it is requeued."""

import shlex
from collections.abc import Sequence

from isotron.configs.job import Job
from isotron.engine.parallel.cluster import Cluster
from isotron.planning.machine import MIB

_HOST_MEMORY_MARGIN = 1.25

_SCRIPT = """#!/bin/bash
#SBATCH --job-name={name}
#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node={tasks}
#SBATCH --cpus-per-task=4
#SBATCH {resources}
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# Ten minutes before the time limit, have the ranks save and exit. When preempted, they get SIGTERM from Slurm.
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


def sbatch_script(job: Job, cluster: Cluster, arguments: Sequence[str], peak_bytes: int) -> str:
    """`arguments` are those of `isotron train`."""
    tasks = cluster.ranks_per_node
    if cluster.accelerator == "cuda":
        # A checkpoint passes through the host's memory, so the job asks for all of it.
        resources = f"--gpus-per-node={tasks} --mem=0"
    else:
        resources = f"--mem={int(tasks * peak_bytes * _HOST_MEMORY_MARGIN / MIB)}M"
    needed = ("create_checkpoint_callback", "resume_if_exists")
    resuming = [f"exp_manager.{key}=true" for key in needed if not getattr(job.exp_manager, key)]
    return _SCRIPT.format(
        name=job.recipe,
        nodes=cluster.num_nodes,
        tasks=tasks,
        resources=resources,
        arguments=" \\\n  ".join(_lines([*arguments, *resuming])),
    )


def _lines(arguments: Sequence[str]) -> list[str]:
    """Quoted for the shell. An option's value stays on its line."""
    lines: list[str] = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if before.startswith("-") and not argument.startswith("-"):
            lines[-1] += f" {shlex.quote(argument)}"
        else:
            lines.append(shlex.quote(argument))
    return lines
