"""Switches activation recompute on for a single step. megatron-core reads these settings in each forward pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from isotron.parallel import mcore
from isotron.parallel.patches import rebound


@contextmanager
def recomputing(chunks: nn.ModuleList, layers: int) -> Iterator[None]:
    """Recompute the first `layers` layers of each stack in the backward pass. With 0, the config's keys hold."""
    settings = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": layers}
    with ExitStack() as stack:
        if layers:
            blocks = [module for module in chunks.modules() if isinstance(module, mcore.TransformerBlock)]
            for module in (*chunks, *blocks):  # A network's config may be that of a stack on another stage.
                stack.enter_context(rebound(module.config, **settings))
        yield
