"""megatron-core's `T5Model`. In a pipeline the encoder is one stage and the decoder the other."""

from typing import Any

from torch import Tensor, nn

from isotron.configs.architecture import EncoderDecoderArchitecture, EncoderDecoderStack
from isotron.data.batching.micro_batches import MicroBatch, Rows
from isotron.nn.attention.masks import bidirectional_mask, causal_mask
from isotron.nn.attention.scoring import Bias
from isotron.nn.blocks import block_spec
from isotron.nn.heads import Scores
from isotron.nn.layers import Stage, hidden_dropout, transformer_config
from isotron.nn.networks.common import Network, without_dropout
from isotron.nn.output_layer import at_targets, full_logits, score
from isotron.nn.positions import RelativeBias
from isotron.nn.token_rows import output_token_rows
from isotron.parallel import mcore
from isotron.parallel.patches import groups_by_default


class EncoderDecoderNetwork(Network, mcore.T5Model):
    def __init__(self, architecture: EncoderDecoderArchitecture, stage: Stage) -> None:
        encoder, decoder = (_config(stack, stage) for stack in (architecture.encoder, architecture.decoder))
        with groups_by_default(stage.groups):
            super().__init__(
                decoder,
                encoder,
                block_spec(architecture.encoder, encoder, stage, causal=False),
                block_spec(architecture.decoder, decoder, stage, cross_attention=True),
                vocab_size=stage.padded(architecture.vocab_size),
                max_sequence_length=architecture.max_position_embeddings,
                share_embeddings_and_output_weights=architecture.share_decoder_tokens_head_embeddings,
                position_embedding_type="none",
                add_encoder=stage.is_first,
                add_decoder=stage.is_last,
                pg_collection=stage.groups.for_megatron(),
            )
        self._architecture = architecture
        without_dropout(self.embedding)
        self.embedding_dropout = hidden_dropout(decoder)
        self.source_dropout = hidden_dropout(encoder)
        self.source_dropout.of_source = True
        del self.lm_head  # It only wraps `output_layer`.
        if not architecture.tokens_head_bias:
            self.output_layer.bias = None
        if stage.is_first:
            self.encoder_positions = self._positions(architecture.encoder, bidirectional=True)
        if stage.is_last:
            self.decoder_positions = self._positions(architecture.decoder, bidirectional=False)
        else:
            del self.output_layer
        if stage.groups.pipeline.size() > 1:
            # Both stages embed tokens. These marks make megatron-core add up the two gradients, and count them once.
            self.share_embeddings_and_output_weights = True
            vars(self.embedding.word_embeddings.weight).update(shared_embedding=True, shared=stage.is_last)

    def optional_parameters(self) -> list[nn.Parameter]:
        """A relative bias gets its gradient once for each recomputed layer, which may differ from step to step."""
        return [module.weight for module in self.children() if isinstance(module, RelativeBias)]

    def forward(self, batch: MicroBatch) -> Tensor | dict[str, Scores]:
        assert batch.source is not None
        encoded = self._encode(batch.source) if self.add_encoder else self.encoder_hidden_state
        if not self.add_decoder:
            return encoded
        ((term, targets),) = batch.targets.items()
        hidden = at_targets(self._decode_rows(batch.rows, batch.source, encoded), targets)
        return {term: score(hidden, targets, *self._output_layer, token_rows=output_token_rows(self))}

    def logits(self, batch: MicroBatch) -> Tensor:
        assert batch.source is not None
        return self.word_logits(self._decode_rows(batch.rows, batch.source, self._encode(batch.source)))

    def word_logits(self, hidden: Tensor) -> Tensor:
        return full_logits(hidden, *self._output_layer, token_rows=output_token_rows(self))

    def prefill(self, batch: MicroBatch, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states, and the mask over the source that later steps need."""
        assert batch.source is not None
        rows = batch.rows
        source_mask = bidirectional_mask(batch.rows, batch.source)
        return self._decode(rows.tokens, rows.positions, mask, self._encode(batch.source), source_mask), source_mask

    def decode_step(self, tokens: Tensor, positions: Tensor, mask: Tensor, context: Tensor) -> Tensor:
        # Cross-attention has cached the source's keys and values, so there is no more of the source to give it.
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
        if stack.position_embedding_type == "relative":
            return RelativeBias(stack, bidirectional, self.tp_group.size())
        return nn.Embedding(self._architecture.max_position_embeddings, stack.hidden_size)

    @property
    def _output_layer(self) -> tuple[Tensor, int, Any, Tensor | None]:
        tied = self._architecture.share_decoder_tokens_head_embeddings
        weight = self.embedding.word_embeddings.weight if tied else self.output_layer.weight
        return weight, self._architecture.vocab_size, self.tp_group, self.output_layer.bias


def _config(stack: EncoderDecoderStack, stage: Stage) -> Any:
    scale = None if stack.normalize_attention_scores else 1.0
    # Each stack is whole on its stage, embeddings and final norm included.
    return transformer_config(stack, stage, softmax_scale=scale, pipeline_model_parallel_size=1)
