"""The T5-style network. In a pipeline, the encoder is one stage and the decoder the other."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from isotron.configs.architecture import EncoderDecoderArchitecture, EncoderDecoderStack
from isotron.data.batching.micro_batches import MicroBatch, Rows
from isotron.nn.attention.masks import bidirectional_mask, causal_mask
from isotron.nn.attention.scoring import Bias
from isotron.nn.attention_layers import RelativeBias
from isotron.nn.blocks import block_spec
from isotron.nn.heads import Scores
from isotron.nn.layers import Stage, hidden_dropout, transformer_config
from isotron.nn.networks.common import Network
from isotron.nn.output_layer import at_targets
from isotron.parallel.patches import default_tensor_group


class EncoderDecoderNetwork(Network):
    def __init__(self, architecture: EncoderDecoderArchitecture, stage: Stage) -> None:
        encoder, decoder = (_config(stack, stage) for stack in (architecture.encoder, architecture.decoder))
        super().__init__(decoder, stage, architecture.vocab_size, architecture.share_decoder_tokens_head_embeddings)
        self._architecture = architecture
        self.pre_process = self.post_process = True  # Each stack is whole, with its embeddings and its final norm.
        self.add_encoder = stage.is_first
        self.add_decoder = stage.is_last
        self.embedding = self._build_embedding(max_positions=None)
        self.encoder: Any = None
        self.decoder: Any = None
        if self.add_encoder:
            self.encoder = self._build_stack(encoder, block_spec(architecture.encoder, encoder, stage, causal=False))
        if self.add_decoder:
            spec = block_spec(architecture.decoder, decoder, stage, cross_attention=True)
            with default_tensor_group(self.tp_group):
                self.decoder = self._build_stack(decoder, spec)
            self.output_layer = self._build_output_layer(architecture.tokens_head_bias)
        self.embedding_dropout = hidden_dropout(decoder)
        self.source_dropout = hidden_dropout(encoder)
        self.source_dropout.of_source = True
        if self.add_encoder:
            self.encoder_positions = self._positions(architecture.encoder, bidirectional=True)
        if self.add_decoder:
            self.decoder_positions = self._positions(architecture.decoder, bidirectional=False)
        self.share_embeddings_and_output_weights = True  # Both stages embed tokens, even with an untied output layer.
        self._tie_across_stages(stage)

    def set_input_tensor(self, received: Sequence[Any]) -> None:
        (self._encoded,) = received

    def optional_parameters(self) -> list[nn.Parameter]:
        """List the relative biases. Each gets a gradient for each recomputed layer, and that number may vary."""
        return [module.weight for module in self.children() if isinstance(module, RelativeBias)]

    def forward(self, batch: MicroBatch) -> Tensor | dict[str, Scores]:
        assert batch.source is not None
        encoded = self._encode(batch.source) if self.add_encoder else self._encoded
        if not self.add_decoder:
            return encoded
        ((term, targets),) = batch.targets.items()
        hidden = at_targets(self._decode_rows(batch.rows, batch.source, encoded), targets)
        return {term: self._output().score(hidden, targets)}

    def logits(self, batch: MicroBatch) -> Tensor:
        assert batch.source is not None
        return self.word_logits(self._decode_rows(batch.rows, batch.source, self._encode(batch.source)))

    def word_logits(self, hidden: Tensor) -> Tensor:
        return self._output().logits(hidden)

    def prefill(self, batch: MicroBatch, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the hidden states, and the mask over the source that later steps need."""
        assert batch.source is not None
        rows = batch.rows
        source_mask = bidirectional_mask(batch.rows, batch.source)
        return self._decode(rows.tokens, rows.positions, mask, self._encode(batch.source), source_mask), source_mask

    def decode_step(self, tokens: Tensor, positions: Tensor, mask: Tensor, context: Tensor) -> Tensor:
        # Cross-attention has cached the source's keys and values, so it gets an empty source.
        nothing = self.embedding.word_embeddings.weight.new_empty(0, len(tokens), self.config.hidden_size)
        return self._decode(tokens, positions, mask, nothing, context)

    def _encode(self, source: Rows) -> Tensor:
        inputs = self._inputs(
            self.encoder, source.tokens, source.positions, self.encoder_positions, self.source_dropout
        )
        return self.encoder(**inputs, attention_mask=bidirectional_mask(source, source))

    def _decode(self, tokens: Tensor, positions: Tensor, mask: Tensor, encoded: Tensor, source_mask: Tensor) -> Tensor:
        inputs = self._inputs(self.decoder, tokens, positions, self.decoder_positions, self.embedding_dropout)
        hidden = self.decoder(**inputs, attention_mask=mask, context=encoded, context_mask=source_mask)
        scale = self.config.hidden_size**-0.5 if self._architecture.scale_decoder_outputs else 1
        return self._whole_sequence(hidden) * scale

    def _decode_rows(self, rows: Rows, source: Rows, encoded: Tensor) -> Tensor:
        return self._decode(rows.tokens, rows.positions, causal_mask(rows), encoded, bidirectional_mask(rows, source))

    def _inputs(
        self, stack: Any, tokens: Tensor, positions: Tensor, position_table: nn.Module, dropout: nn.Module
    ) -> dict[str, Any]:
        hidden = self.embedding(tokens, positions)
        bias = None
        if isinstance(position_table, RelativeBias):
            bias = Bias(position_table, is_shared=stack.config.recompute_granularity is None)
        else:
            hidden = hidden + self._like_hidden_states(position_table(positions))
        return {"hidden_states": self._block_input(hidden, dropout), "attention_bias": bias}

    def _positions(self, stack: EncoderDecoderStack, bidirectional: bool) -> nn.Module:
        if stack.has_relative_bias:
            shape = stack.relative_attention_num_buckets, stack.num_attention_heads // self.tp_group.size()
            return RelativeBias(shape, stack.relative_attention_max_distance, bidirectional)
        return nn.Embedding(self._architecture.max_position_embeddings, stack.hidden_size)


def _config(stack: EncoderDecoderStack, stage: Stage) -> Any:
    scale = None if stack.normalize_attention_scores else 1.0
    return transformer_config(stack, stage, softmax_scale=scale, pipeline_model_parallel_size=1)
