"""All ranks of a job: how they connect, and how they wait for each other."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.utilities.distributed import _init_dist_connection

from isotron.configs.trainer import TrainerConfig
from isotron.errors import IsotronError
from isotron.parallel.cluster import RENDEZVOUS_FILE, Cluster
from isotron.parallel.groups import on_first_rank, on_loopback, waiting_group
from isotron.parallel.watchdog import Watchdog

T = TypeVar("T")


class World:
    def __init__(self, config: TrainerConfig) -> None:
        self.cluster = Cluster.resolve(config)
        self.timeout = timedelta(minutes=config.distributed_timeout_minutes)
        self.watchdog = Watchdog(self.timeout)

    @property
    def waiting(self) -> dist.ProcessGroup:
        """A group of all ranks that has no timeout, for waiting on a rank that reads or writes files."""
        return waiting_group(self.cluster.is_one_machine)

    @property
    def has_other_ranks(self) -> bool:
        """True if this process is connected to other ranks. A process that has yet to start them is not."""
        return dist.is_initialized() and self.cluster.world_size > 1

    def connect(self, environment: ClusterEnvironment, backend: str) -> None:
        """Create the default process group, or check the one that the host program has created."""
        size = environment.world_size()
        if dist.is_initialized():
            if dist.get_world_size() != size:
                raise IsotronError(
                    f"This process is already one of {dist.get_world_size()} ranks, but the trainer is set up "
                    f"for {size}. Set trainer.devices and trainer.num_nodes to match."
                )
            return
        self.cluster.share_cores()
        with on_loopback(self.cluster.is_one_machine):
            if size > 1 and RENDEZVOUS_FILE not in os.environ:
                # DDPStrategy would also pass `device_id`, which makes NCCL serialize a pipeline's sends.
                _init_dist_connection(environment, backend, timeout=self.timeout)
                return
            store = dist.HashStore() if size == 1 else dist.FileStore(os.environ[RENDEZVOUS_FILE])
            rank = environment.global_rank()
            dist.init_process_group(backend, store=store, timeout=self.timeout, rank=rank, world_size=size)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())

    def barrier(self) -> None:
        if self.has_other_ranks:
            dist.all_reduce(torch.zeros(1), group=self.waiting)

    def on_first_rank(self, action: Callable[[], T]) -> T:
        """Call `action` on rank 0, and give every rank its result or its error."""
        return on_first_rank(action, self.waiting)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Watch for stalled ranks during one call of the trainer."""
        self.watchdog = Watchdog(self.timeout)
        with self.watchdog.watching():
            yield
            self.barrier()  # A rank that left earlier would seem to have stalled.
