"""The base class of all networks: embeddings, stacks of layers and the output layer, on one pipeline stage."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from isotron.nn.heads import Head
from isotron.nn.layers import Stage
from isotron.nn.output_layer import OutputLayer
from isotron.parallel import mcore


class Network(nn.Module):
    """One chunk of a model. megatron-core's schedule finds several of these attributes by name."""

    model_type = mcore.ModelType.encoder_or_decoder
    embedding: Any
    output_layer: Any
    window_size: int | None = None
    """The attention window, if every layer has one."""
    _head_name: str | None = None
    exchanges_tokens = False
    """True if the experts are spread over several ranks."""

    def __init__(self, config: Any, stage: Stage, vocab_size: int, is_tied: bool) -> None:
        super().__init__()
        self.config = config
        self.pre_process = stage.is_first
        self.post_process = stage.is_last
        self.vp_stage = stage.chunk if stage.settings.chunks_per_rank > 1 else None
        self.share_embeddings_and_output_weights = is_tied
        self.pg_collection = stage.groups.for_megatron()
        self.tp_group = stage.groups.tensor
        self.vocab_size = vocab_size
        self._padded_vocab_size = stage.padded(vocab_size)

    def set_input_tensor(self, received: Sequence[Tensor | None]) -> None:
        """Take the hidden states that the previous pipeline stage has sent."""
        (stack,) = (module for module in self.children() if isinstance(module, mcore.TransformerBlock))
        stack.set_input_tensor(*received)

    def extra_length(self, num_rows: int) -> int:
        """Count the positions that a pipeline stage appends to its hidden states, to send something else along."""
        return 0

    def shared_embedding_or_output_weight(self) -> Tensor:
        return self.embedding.word_embeddings.weight if self.pre_process else self.output_layer.weight

    @property
    def task_head(self) -> Head | None:
        return None if self._head_name is None else getattr(self, self._head_name)

    def optional_parameters(self) -> list[nn.Parameter]:
        """List the parameters whose gradients do not arrive equally often in every micro-batch."""
        return []

    def _build_embedding(self, max_positions: int | None, token_types: int = 0) -> Any:
        """Build the embeddings without dropout, so that a network can add to them before `_block_input` applies it."""
        embedding = mcore.LanguageModelEmbedding(
            self.config,
            self._padded_vocab_size,
            max_positions,
            position_embedding_type="learned_absolute" if max_positions else "none",
            num_tokentypes=token_types,
            tp_group=self.tp_group,
        )
        embedding.embedding_dropout = nn.Identity()
        return embedding

    def _build_stack(self, config: Any, spec: Any) -> Any:
        return mcore.TransformerBlock(
            config,
            spec,
            pre_process=self.pre_process,
            post_process=self.post_process,
            pg_collection=self.pg_collection,
            vp_stage=self.vp_stage,
        )

    def _build_output_layer(self, bias: bool = False) -> Any:
        """Build the module that holds the output weight, unless the embeddings do. `OutputLayer` does the matmul."""
        return mcore.tensor_parallel.ColumnParallelLinear(
            self.config.hidden_size,
            self._padded_vocab_size,
            config=self.config,
            init_method=None,
            bias=bias,
            skip_weight_param_allocation=self.pre_process and self.share_embeddings_and_output_weights,
            tp_group=self.tp_group,
        )

    def _tie_across_stages(self, stage: Stage) -> None:
        """Mark both stages' copies of the embeddings, so that megatron-core sums their gradients and counts one."""
        if self.share_embeddings_and_output_weights and stage.is_first != stage.is_last:
            vars(self.shared_embedding_or_output_weight()).update(shared_embedding=True, shared=stage.is_last)

    def _output(self, cap: float | None = None) -> OutputLayer:
        """Collect the output layer's weights, which are the embeddings' if it has none of its own."""
        holder = self.embedding.word_embeddings if self.output_layer.weight is None else self.output_layer
        token_rows = getattr(holder, "token_rows", None)
        return OutputLayer(holder.weight, self.vocab_size, self.tp_group, self.output_layer.bias, cap, token_rows)

    def _like_hidden_states(self, whole: Tensor) -> Tensor:
        """Transpose to `[length, rows, hidden]`. Under sequence parallelism, keep only this rank's part."""
        hidden = whole.transpose(0, 1).contiguous()
        if self.config.sequence_parallel:
            return mcore.tensor_parallel.scatter_to_sequence_parallel_region(hidden, self.tp_group)
        return hidden

    def _whole_sequence(self, hidden: Tensor) -> Tensor:
        """Undo `_like_hidden_states`. Every tensor rank gets the same `[rows, length, hidden]`."""
        if self.config.sequence_parallel:
            hidden = mcore.tensor_parallel.gather_from_sequence_parallel_region(hidden, False, self.tp_group)
        return hidden.transpose(0, 1)

    def _block_input(self, embedded: Tensor, dropout: nn.Module) -> Tensor:
        """Apply the embeddings' dropout, and start the autograd graph here if the layers need one."""
        hidden = dropout(embedded)
        # Above frozen embeddings, recomputed layers would have no graph, and so no gradient.
        # Ranks that exchange tokens must all run backward through the same layers, with images or without.
        needs_graph = self.config.recompute_granularity == "full" or self.exchanges_tokens
        if self.training and needs_graph and not hidden.requires_grad:
            return hidden.detach().requires_grad_()
        return hidden
