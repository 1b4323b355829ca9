"""torch's random streams during a step. They follow from the step's seed, so a checkpoint need hold nothing more."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from isotron.parallel import mcore
from isotron.parallel.groups import Groups
from isotron.seeding import derive_seed


def borrowed_rng(device: torch.device) -> AbstractContextManager[None]:
    """The caller's random streams go on afterwards as if nothing had been drawn."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextmanager
def kernel_rng(seed: int, groups: Groups, device: torch.device) -> Iterator[None]:
    """For a fused attention kernel that draws its own dropout, and for megatron-core, which forks these streams."""
    # Tensor ranks share the default stream, for activations that they all hold, and differ in the tracked one.
    shared_seed = derive_seed(seed, groups.pipeline.rank(), groups.replicas.rank())
    tracker = mcore.tensor_parallel.get_cuda_rng_tracker()
    hosts_state = dict(vars(tracker))
    try:
        with borrowed_rng(device):
            tracker.reset()
            tracker.add("model-parallel-rng", derive_seed(shared_seed, groups.tensor.rank()))
            (torch.cuda if device.type == "cuda" else torch.default_generator).manual_seed(shared_seed)
            yield
    finally:
        vars(tracker).update(hosts_state)
