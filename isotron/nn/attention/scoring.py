"""The operations on attention's scores, apart from masking."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Protocol, Self

import torch
from torch import Tensor


class DropoutMask(Protocol):
    """The parts of `dropout.Mask` that attention uses."""

    @property
    def places(self) -> Tensor: ...
    @property
    def seed(self) -> int: ...
    @property
    def prob(self) -> float: ...
    def apply(self, values: Tensor, first_channel: int = 0) -> Tensor: ...
    def of_queries(self, start: int, stop: int) -> Self: ...


class Bias:
    """A bias that depends on how far a key is from its query."""

    def __init__(self, by_distance: Callable[[], Tensor], is_shared: bool = False) -> None:
        """`by_distance` computes `[heads, 2 * reach + 1]`, from -reach to reach. Farther keys take the outer entries.

        With `is_shared`, each form is computed once for all layers. Recomputed layers each need a graph of their own.
        """
        self.by_distance = cache(by_distance) if is_shared else by_distance
        self._dense: dict[tuple[int, int, int, torch.dtype], Tensor] | None = {} if is_shared else None

    def dense(self, queries: int, keys: int, dtype: torch.dtype, trailing: int = 0) -> Tensor:
        """Return the bias of one block, `[1, heads, queries, keys]`. `trailing` keys come after its last query."""
        known = {} if self._dense is None else self._dense
        if (name := (queries, keys, trailing, dtype)) not in known:
            table = self.by_distance()
            reach = table.shape[1] // 2
            distances = torch.arange(trailing + 1 - keys, trailing + queries, device=table.device).clamp(-reach, reach)
            # Every row is the same run of distances, shifted by one. CUDA's fused kernels need it contiguous.
            rows = table[:, distances + reach].to(dtype).unfold(1, keys, 1).flip(1)
            known[name] = rows[None].contiguous()
        return known[name]


@dataclass(frozen=True)
class Scoring:
    """The steps from the matmul of queries and keys to the weights of the values, in their order."""

    scale: float | None = None
    """The factor on the scores. The default is the inverse square root of the head size."""
    cap: float | None = None
    """Scores become `cap * tanh(scores / cap)`."""
    bias: Bias | None = None
    sinks: Tensor | None = None
    """One extra logit in each head's softmax, which has no value vector."""
    dropout: DropoutMask | None = None
    """A mask for `[heads, queries]`, with all rows concatenated. A channel is a key's position in its block."""
