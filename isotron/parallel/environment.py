"""Environment variables that CUDA, Triton and gloo read. This module imports nothing that could start them."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from isotron.configs.job import Job


def configure_cuda(job: Job) -> None:
    """Set the environment variables that a job on GPUs needs, unless the user has set them."""
    if job.trainer.accelerator == "cpu":
        return
    if job.model.tensor_model_parallel_size > 1 or job.model.context_parallel_size > 1:
        # With one queue, kernels start in the order of their launches, so a collective starts ahead of the matmul
        # that it overlaps with.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        # Each packed micro-batch has tensors of new sizes, which segments of a fixed size would not fit.
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if _is_on_a_cluster() and not os.environ.keys() & {"TRITON_CACHE_DIR", "TRITON_HOME"}:
        # The default is in the home folder. On NFS, a node that replaces a file there breaks other nodes' reads.
        os.environ["TRITON_CACHE_DIR"] = str(_private_local_folder())


@contextmanager
def variable_set(name: str, value: str) -> Iterator[None]:
    """Set one variable for the block. The others stay untouched, since threads may be reading them."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before


def _is_on_a_cluster() -> bool:
    ranks = os.environ.get("WORLD_SIZE")
    return "SLURM_JOB_ID" in os.environ or os.environ.get("LOCAL_WORLD_SIZE", ranks) != ranks


def _private_local_folder() -> Path:
    """Return a folder on this node that only this user can write to, because Triton loads code from it."""
    folder = Path(tempfile.gettempdir(), f"isotron-triton-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700)
    except FileExistsError:
        status = folder.lstat()
        if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
            return Path(tempfile.mkdtemp(prefix="isotron-triton-"))
    return folder
