"""T5's attention bias, which depends on how far a key is from its query."""

import torch
from torch import Tensor, nn

from isotron.configs.architecture import EncoderDecoderStack
from isotron.parallel import mcore


class RelativeBias(nn.Module):
    """Each tensor rank holds the columns of its own heads."""

    def __init__(self, stack: EncoderDecoderStack, bidirectional: bool, tensor_size: int) -> None:
        super().__init__()
        self._reach = stack.relative_attention_max_distance
        self._buckets = (bidirectional, stack.relative_attention_num_buckets, self._reach)
        heads = stack.num_attention_heads // tensor_size
        self.weight = nn.Parameter(torch.empty(stack.relative_attention_num_buckets, heads))

    def forward(self) -> Tensor:
        """Return the table that `Bias` takes. It is in fp32, so that a bucket's many gradients are added in fp32."""
        distances = torch.arange(-self._reach, self._reach + 1, device=self.weight.device)
        buckets = mcore.RelativePositionEmbedding._relative_position_bucket(None, distances, *self._buckets)
        return self.weight.to(torch.promote_types(self.weight.dtype, torch.float32)).T[:, buckets]
