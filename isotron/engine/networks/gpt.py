"""megatron-core's `GPTModel`."""

from typing import Any

from torch import Tensor

from isotron.configs.architecture import GPTArchitecture
from isotron.data.batching.micro_batches import MicroBatch
from isotron.engine.compat import mcore
from isotron.engine.networks.common import Network, without_dropout
from isotron.engine.nn.attention.masks import causal_mask
from isotron.engine.nn.heads import Head
from isotron.engine.nn.layers import Stage, block_spec, hidden_dropout, transformer_config
from isotron.engine.nn.output_layer import Scores, at_targets, full_logits, score
from isotron.engine.nn.rotary import Rotary


class GPTNetwork(Network, mcore.GPTModel):
    def __init__(self, architecture: GPTArchitecture, stage: Stage, head: type[Head] | None = None) -> None:
        is_tied = architecture.share_embeddings_and_output_weights and head is None
        rotary = Rotary(architecture) if architecture.position_embedding_type == "rope" else None
        config = transformer_config(
            architecture,
            stage,
            add_qkv_bias=architecture.qkv_bias,
            qk_layernorm=architecture.qk_layernorm,
            softmax_scale=rotary.softmax_scale if rotary else None,
            window_size=(architecture.window_size - 1, 0) if architecture.window_size else None,
        )
        super().__init__(
            config,
            block_spec(config, stage),
            vocab_size=stage.padded(architecture.vocab_size),
            max_sequence_length=architecture.max_position_embeddings,
            pre_process=stage.is_first,
            post_process=stage.is_last,
            share_embeddings_and_output_weights=is_tied,
            position_embedding_type="none" if rotary else "learned_absolute",
            pg_collection=stage.groups.for_megatron(),
            vp_stage=stage.virtual_index,
        )
        self._architecture = architecture
        self._rotary = rotary
        self.window_size = architecture.window_size
        if self.pre_process:
            without_dropout(self.embedding)
            self.embedding_dropout = hidden_dropout(config)
        self._head_name = None if head is None else head.name
        if self.post_process and head is not None:
            del self.output_layer
            self.add_module(head.name, head(architecture))

    def forward(self, batch: MicroBatch) -> Tensor | dict[str, Scores]:
        hidden = self._decode_rows(batch)
        if not self.post_process:
            return hidden
        ((term, targets),) = batch.targets.items()
        hidden = at_targets(self._whole_sequence(hidden), targets)
        if self._head is not None:
            return {term: self._head.score(hidden, targets)}
        return {term: score(hidden, targets, *self._output_layer)}

    def logits(self, batch: MicroBatch) -> Tensor:
        hidden = self._whole_sequence(self._decode_rows(batch))
        return self.word_logits(hidden) if self._head is None else self._head(hidden)

    def word_logits(self, hidden: Tensor) -> Tensor:
        return full_logits(hidden, *self._output_layer)

    def prefill(self, batch: MicroBatch, mask: Tensor) -> tuple[Tensor, None]:
        return self._whole_sequence(self._decode(self.embed(batch), batch.rows.positions, mask)), None

    def decode_step(self, tokens: Tensor, positions: Tensor, mask: Tensor, context: None) -> Tensor:
        return self._whole_sequence(self._decode(self.embedding(tokens, positions), positions, mask))

    def embed(self, batch: MicroBatch) -> Tensor:
        return self.embedding(batch.rows.tokens, batch.rows.positions)

    def _decode(self, embedded: Tensor | None, positions: Tensor, mask: Tensor) -> Tensor:
        return self.decoder(
            hidden_states=None if embedded is None else self._block_input(embedded, self.embedding_dropout),
            attention_mask=mask,
            rotary_pos_emb=self._rotary.angles(positions) if self._rotary else None,
        )

    def _decode_rows(self, batch: MicroBatch) -> Tensor:
        mask = causal_mask(batch.rows)
        return self._decode(self.embed(batch) if self.pre_process else None, batch.rows.positions, mask)

    @property
    def _head(self) -> Head | None:
        return None if self._head_name is None else getattr(self, self._head_name)

    @property
    def _output_layer(self) -> tuple[Tensor, int, Any]:
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        return weight, self._architecture.vocab_size, self.tp_group
