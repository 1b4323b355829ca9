"""T5's attention bias, which depends on how far a key is from its query."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from isotron.configs.architecture import EncoderDecoderStack
from isotron.engine.compat import mcore


class RelativeBias(nn.Module):
    """Each tensor rank holds the columns of its own heads."""

    def __init__(self, stack: EncoderDecoderStack, bidirectional: bool, tensor_size: int) -> None:
        super().__init__()
        self._buckets = (bidirectional, stack.relative_attention_num_buckets, stack.relative_attention_max_distance)
        heads = stack.num_attention_heads // tensor_size
        self.weight = nn.Parameter(torch.empty(stack.relative_attention_num_buckets, heads))

    def lookup(self, is_recomputed: bool) -> Callable[[int, int], Tensor]:
        """For one pass through the layers. Recomputed layers each need a graph of their own, so they share nothing."""
        return self.forward if is_recomputed else cache(self.forward)

    def forward(self, queries: int, keys: int) -> Tensor:
        """`[1, heads, queries, keys]`, where the queries are the last of the keys' positions."""
        distances = torch.arange(1 - keys, queries, device=self.weight.device)
        buckets = mcore.RelativePositionEmbedding._relative_position_bucket(None, distances, *self._buckets)
        # Every row is the same run of distances, shifted by one.
        bias = self.weight[buckets].T.unfold(1, keys, 1).flip(1)[None]
        return bias.contiguous()  # CUDA's fused kernels refuse any other layout.
