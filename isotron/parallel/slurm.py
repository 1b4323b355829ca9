"""What Slurm's environment variables say about this process."""

import os

import psutil

from isotron.errors import IsotronError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # The batch script and salloc's shell have step numbers from here up.
_GPU_BINDINGS = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND")


def launched_tasks() -> tuple[int, int] | None:
    """The tasks on each node and the nodes, if srun started this process as one of several. Any job name will do."""
    tasks = int(os.environ.get("SLURM_NTASKS", 1))
    if tasks == 1 or not _is_a_task():
        return None
    nodes = int(os.environ.get("SLURM_NNODES", 1))
    if tasks % nodes:
        raise IsotronError(f"Slurm started {tasks} tasks on {nodes} nodes. Use --ntasks-per-node.")
    return tasks // nodes, nodes


def has_gpu_for_each(tasks_per_node: int) -> bool:
    """For a task that sees fewer GPUs than its node has tasks: whether the others see other ones."""
    if any(os.environ.get(name) and ("GPU" in name or "gpu" in os.environ[name]) for name in _GPU_BINDINGS):
        return True
    # A wrapper script may have bound them, so only Slurm's own count tells against it.
    return int(os.environ.get("SLURM_GPUS_ON_NODE", tasks_per_node)) >= tasks_per_node


def _is_a_task() -> bool:
    """A batch script and an interactive shell have the allocation's sizes too, but each is a single process."""
    environ = os.environ
    if "SLURM_PROCID" not in environ or environ.get("SLURM_STEP_NUM_TASKS") == "1":
        return False
    if "SLURM_STEP_ID" not in environ:
        return environ.get("ENVIRONMENT") != "BATCH"
    return 0 <= int(environ["SLURM_STEP_ID"]) < _FIRST_SPECIAL_STEP and not _is_typed_into_a_shell()


def _is_typed_into_a_shell() -> bool:
    """That of `srun --pty bash`. Tasks that srun starts from there inherit its variables, but have no terminal."""
    is_the_task_itself = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in os.environ and not is_the_task_itself and psutil.Process().terminal() is not None
