"""How much memory a rank may use, and how much of it is gone before there is a model."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from isotron.engine.parallel.cluster import Cluster

MIB = 2**20
GIB = 2**30

_ASSUMED_GPU_GIB = 79  # What CUDA reports of an A100 or an H100 of 80 GB.
_CUDA_CONTEXT = 2 * GIB  # With NCCL's buffers. Neither is in torch's count.
_CUDA_ALLOCATOR_WASTE = 0.05
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_LOADED_IN_TRAINING = 35 * MIB  # The pages of torch's kernels, and the modules that are imported late.
_UNTOUCHED_AFTER_FORK = 65 * MIB  # A forked rank has no pages of the libraries' start-up code.


@dataclass(frozen=True)
class Capacity:
    total_bytes: int
    usable_bytes: int
    origin: str
    is_assumed: bool

    @classmethod
    def of(cls, cluster: Cluster, given_gib: float | None) -> "Capacity":
        on_gpu = cluster.accelerator == "cuda"
        is_assumed = False
        if given_gib:
            total = int(given_gib * GIB)
            origin = "from device_memory_gib"
        elif not on_gpu:
            total = _host_memory() // cluster.ranks_per_node
            origin = "its share of this machine"
            is_assumed = cluster.num_nodes > 1
        elif torch.cuda.is_available():
            total = torch.cuda.get_device_properties(0).total_memory
            origin = f"as on this {torch.cuda.get_device_name(0)}"
        else:
            total = _ASSUMED_GPU_GIB * GIB
            origin = "assumed"
            is_assumed = True
        usable = max(int((total - _CUDA_CONTEXT) * (1 - _CUDA_ALLOCATOR_WASTE)), 0) if on_gpu else total
        return cls(total, usable, origin, is_assumed)


def idle_rank_bytes(cluster: Cluster) -> int:
    """For a CPU rank. Call it once the tokenizer and the data are open: this process then holds what a rank would."""
    is_forked = cluster.world_size > 1 and cluster.num_nodes == 1
    return psutil.Process().memory_info().rss + _LOADED_IN_TRAINING - (_UNTOUCHED_AFTER_FORK if is_forked else 0)


def _host_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for name in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # There is no such file, or it says "max".
            limits.append(int(Path(name).read_text()))
    return min(limits)
