"""Loss scaling for a custom training loop around megatron-core's `forward_backward_func`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from torch import Tensor

P = ParamSpec("P")


def undo_megatron_averaging(
    loss_fn: Callable[P, tuple[Tensor, Any]],
    *,
    num_microbatches: int,
    context_parallel_size: int,
    replicated_over_cp: bool,
) -> Callable[P, tuple[Tensor, Any]]:
    """Wrap a loss function that returns `(loss, report)`, so that the gradient is that of the losses' plain sum.

    The schedule multiplies such a loss by the context-parallel size and divides it by the number of micro-batches.
    Set `calculate_per_token_loss=True`, or DDP averages over ranks as well.

    Args:
        num_microbatches: what `forward_backward_func` is given in this step.
        replicated_over_cp: whether every context rank computes the whole loss, from values that were gathered by a
            collective that adds up the ranks' gradients. The loss then counts once, and not once for each rank.
    """
    for name, count in (("num_microbatches", num_microbatches), ("context_parallel_size", context_parallel_size)):
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} is {count!r}, but should be a positive integer.")
    if not isinstance(replicated_over_cp, bool):
        raise ValueError(f"replicated_over_cp is {replicated_over_cp!r}, but should be True or False.")
    scale = num_microbatches / context_parallel_size / (context_parallel_size if replicated_over_cp else 1)

    @wraps(loss_fn)
    def scaled(*args: P.args, **kwargs: P.kwargs) -> tuple[Tensor, Any]:
        result = loss_fn(*args, **kwargs)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError("The loss function should return (loss, report). Megatron scales no other form this way.")
        return result[0] * scale, result[1]  # Return a new tensor, because the schedule scales it in place.

    return scaled
