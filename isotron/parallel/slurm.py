"""Reads this process's place in a Slurm job from the environment."""

import os

import psutil

from isotron.errors import IsotronError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # The batch script and salloc's shell have step numbers from here up.
_GPU_BINDINGS = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND")


def launched_tasks() -> tuple[int, int] | None:
    """Return the tasks per node and the nodes, if srun started this process as one of several, under any job name."""
    tasks = int(os.environ.get("SLURM_NTASKS", 1))
    if tasks == 1 or not _is_a_task():
        return None
    nodes = int(os.environ.get("SLURM_NNODES", 1))
    if tasks % nodes:
        raise IsotronError(f"Slurm started {tasks} tasks on {nodes} nodes. Use --ntasks-per-node.")
    return tasks // nodes, nodes


def has_gpu_for_each(tasks_per_node: int) -> bool:
    """Tell whether each task has a GPU of its own, when this task sees fewer GPUs than its node has tasks."""
    if any(os.environ.get(name) and ("GPU" in name or "gpu" in os.environ[name]) for name in _GPU_BINDINGS):
        return True
    # A wrapper script may have bound them, so assume that it has, unless Slurm counts too few GPUs.
    return int(os.environ.get("SLURM_GPUS_ON_NODE", tasks_per_node)) >= tasks_per_node


def _is_a_task() -> bool:
    """Tell a task from a batch script or an interactive shell, which see the allocation's sizes but run alone."""
    environ = os.environ
    if "SLURM_PROCID" not in environ or environ.get("SLURM_STEP_NUM_TASKS") == "1":
        return False
    if "SLURM_STEP_ID" not in environ:
        return environ.get("ENVIRONMENT") != "BATCH"
    return 0 <= int(environ["SLURM_STEP_ID"]) < _FIRST_SPECIAL_STEP and not _is_typed_into_a_shell()


def _is_typed_into_a_shell() -> bool:
    """Detect the shell of `srun --pty bash`. Tasks started from there inherit its variables, but have no terminal."""
    is_the_task_itself = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in os.environ and not is_the_task_itself and psutil.Process().terminal() is not None
