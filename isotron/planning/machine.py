"""The memory that a rank may use, and the part of it that is taken before the model is built.

Nothing here depends on what is free or in use at the moment, so the same job always comes to the same choice.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from isotron.configs.layout import Layout
from isotron.parallel.cluster import Cluster

MIB = 2**20
GIB = 2**30

_ASSUMED_GPU_GIB = 79  # What CUDA reports of an A100 or an H100 of 80 GB.
_CUDA_CONTEXT = 2 * GIB  # With NCCL's buffers. Neither is in torch's count.
_CUDA_ALLOCATOR_WASTE = 0.05
_MARGIN_WITHOUT_RETRY = 0.05  # Where the model is split over ranks, running out of memory costs a restart.
_HOST_MARGIN = 0.15  # A CPU rank that takes too much is killed and gets no retry, so it leaves room for error.
_HOST_ROUNDING = 256 * MIB  # Machines of one kind differ by a little.

_LIBRARIES = 620 * MIB
_CUDA_BUILD_OF_TORCH = 280 * MIB
_BYTES_PER_VOCABULARY_ENTRY = 1024
_UNTOUCHED_AFTER_FORK = 65 * MIB  # A forked rank has no pages of the libraries' start-up code.


@dataclass(frozen=True)
class Capacity:
    total_bytes: int
    on_gpu: bool
    origin: str
    is_assumed: bool = False

    @classmethod
    def of(cls, cluster: Cluster, given_gib: float | None) -> "Capacity":
        on_gpu = cluster.accelerator == "cuda"
        if given_gib:
            return cls(int(given_gib * GIB), on_gpu, "from device_memory_gib")
        if not on_gpu:
            is_elsewhere = cluster.num_nodes > 1 and cluster.launcher is None
            return cls(_host_memory() // cluster.ranks_per_node, on_gpu, "its share of this machine", is_elsewhere)
        if not torch.cuda.is_available():
            return cls(_ASSUMED_GPU_GIB * GIB, on_gpu, "assumed", is_assumed=True)
        device = torch.cuda.current_device()
        total = torch.cuda.get_device_properties(device).total_memory
        return cls(total, on_gpu, f"as on this {torch.cuda.get_device_name(device)}")

    @property
    def usable_bytes(self) -> int:
        """The highest estimate that counts as fitting."""
        if not self.on_gpu:
            return self.total_bytes
        return max(int((self.total_bytes - _CUDA_CONTEXT) * (1 - _CUDA_ALLOCATOR_WASTE)), 0)

    def fillable_bytes(self, layout: Layout) -> int:
        """Return the highest estimate that a job will choose for itself."""
        if not self.on_gpu:
            return int(self.total_bytes * (1 - _HOST_MARGIN))
        return int(self.usable_bytes * (1 if layout.is_data_parallel_only else 1 - _MARGIN_WITHOUT_RETRY))


def idle_rank_bytes(cluster: Cluster, vocab_size: int) -> int:
    """Estimate the resident memory of a CPU rank that has loaded the libraries and the tokenizer."""
    is_forked = cluster.world_size > 1 and cluster.num_nodes == 1
    libraries = _LIBRARIES + (_CUDA_BUILD_OF_TORCH if torch.version.cuda else 0)
    return libraries + vocab_size * _BYTES_PER_VOCABULARY_ENTRY - (_UNTOUCHED_AFTER_FORK if is_forked else 0)


def gib(size: float) -> str:
    return f"{size / GIB:,.2f} GiB"


def _host_memory() -> int:
    limits = [psutil.virtual_memory().total // _HOST_ROUNDING * _HOST_ROUNDING]
    for path in _limit_files():
        with suppress(OSError, ValueError):  # There is no such file, or it says "max".
            limits.append(int(path.read_text()))
    return min(limits)


def _limit_files() -> list[Path]:
    """List the memory limits of this process's control groups and their parents, which containers and Slurm set."""
    membership = Path("/proc/self/cgroup")
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # Version 2 names no controller.
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(group.lstrip("/"))
            files += [Path("/sys/fs/cgroup", controllers, folder, name) for folder in (own, *own.parents)]
    return files
