"""What the networks share."""

from typing import Any

from torch import Tensor, nn

from isotron.parallel import mcore


class Network:
    """Comes before megatron-core's class among the bases."""

    config: Any
    tp_group: Any
    training: bool
    window_size: int | None = None
    """Where all layers have one."""
    exchanges_tokens = False
    """Whether its experts lie on several ranks."""

    def optional_parameters(self) -> list[nn.Parameter]:
        """List the parameters whose gradients do not arrive equally often in every micro-batch."""
        return []

    def _set_attention_backend(self) -> None:
        """megatron-core would set Transformer Engine's environment variables for the whole process."""

    def _like_hidden_states(self, whole: Tensor) -> Tensor:
        """From `[rows, length, hidden]` to `[length, rows, hidden]`, or this rank's part under sequence parallelism."""
        hidden = whole.transpose(0, 1).contiguous()
        if self.config.sequence_parallel:
            return mcore.tensor_parallel.scatter_to_sequence_parallel_region(hidden, self.tp_group)
        return hidden

    def _whole_sequence(self, hidden: Tensor) -> Tensor:
        """The inverse, which is the same on every tensor rank."""
        if self.config.sequence_parallel:
            hidden = mcore.tensor_parallel.gather_from_sequence_parallel_region(hidden, False, self.tp_group)
        return hidden.transpose(0, 1)

    def _block_input(self, embedded: Tensor, dropout: nn.Module) -> Tensor:
        """The last step of an embedding whose own dropout `without_dropout` removed."""
        hidden = dropout(embedded)
        # Below frozen embeddings, recomputed layers would have no graph, and so no gradient.
        # Ranks that exchange tokens must all go back through the same layers, with pictures or without.
        needs_graph = self.config.recompute_granularity == "full" or self.exchanges_tokens
        if self.training and needs_graph and not hidden.requires_grad:
            return hidden.detach().requires_grad_()
        return hidden


def without_dropout(embedding: Any) -> None:
    """So that a network can add to the embeddings before `_block_input` drops any."""
    embedding.embedding_dropout = nn.Identity()
