"""torch's random streams during a step. They follow from the step's seed, so checkpoints need not store them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from isotron.parallel import mcore
from isotron.parallel.groups import Groups
from isotron.parallel.patches import rebound
from isotron.seeding import derive_seed


def borrowed_rng(device: torch.device) -> AbstractContextManager[None]:
    """Restore the caller's random state when the block ends."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextmanager
def kernel_rng(seed: int, groups: Groups, device: torch.device) -> Iterator[None]:
    """Seed the streams that flash attention's own dropout uses, and that megatron-core forks."""
    # Tensor ranks share the default stream, for activations that they all hold, and differ in the tracked one.
    shared_seed = derive_seed(seed, groups.pipeline.rank(), groups.replicas.rank())
    tracker = mcore.tensor_parallel.get_cuda_rng_tracker()
    with borrowed_rng(device), rebound(tracker, **vars(tracker)):  # The host program gets its tracker back.
        tracker.reset()
        tracker.add("model-parallel-rng", derive_seed(shared_seed, groups.tensor.rank()))
        (torch.cuda if device.type == "cuda" else torch.default_generator).manual_seed(shared_seed)
        yield
