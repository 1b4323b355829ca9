"""Supports sweeps whose jobs Hydra's submitit launcher runs in other processes, perhaps on other machines."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from omegaconf import OmegaConf

from isotron.errors import IsotronError

_RESOLVER = "isotron_sweep_folder"
_HYDRAS_FOLDER = "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}"


def is_elsewhere(launcher_class: str) -> bool:
    return not launcher_class.endswith(".BasicLauncher")


@contextmanager
def sweep_folder(scratch: str) -> Iterator[str]:
    """Yield a value for `hydra.sweep.dir`. submitit keeps its jobs and logs there, so all nodes must reach it."""

    def choose(launcher_class: str, lasting: str) -> str:
        return lasting if is_elsewhere(launcher_class) else scratch

    OmegaConf.register_new_resolver(_RESOLVER, choose, replace=True)
    try:
        yield f"${{{_RESOLVER}:${{hydra.launcher._target_}},{_HYDRAS_FOLDER}}}"
    finally:
        OmegaConf.clear_resolver(_RESOLVER)


def join_local_tasks() -> None:
    """Join the tasks of submitit's local executor into one job, as Slurm's variables do on a cluster."""
    environ = os.environ
    tasks = environ.get("SUBMITIT_LOCAL_NTASKS", "1")
    if tasks == "1":
        return
    from isotron.parallel.cluster import RENDEZVOUS_FILE

    rank = environ["SUBMITIT_LOCAL_GLOBALID"]
    job = environ["SUBMITIT_LOCAL_JOB_ID"]
    environ[RENDEZVOUS_FILE] = str(Path(environ["SUBMITIT_FOLDER"].replace("%j", job), f"{job}_rendezvous"))
    environ.update(WORLD_SIZE=tasks, LOCAL_WORLD_SIZE=tasks, RANK=rank, LOCAL_RANK=rank, NODE_RANK="0")


@contextmanager
def explained_job_failures() -> Iterator[None]:
    """Report a failed job without this process's traceback. submitit's message has the end of the job's log."""
    try:
        yield
    except RuntimeError as error:
        if not type(error).__module__.startswith("submitit."):
            raise
        raise IsotronError(f"A job of the sweep did not finish. {error}") from error
