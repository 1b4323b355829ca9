"""megatron-core's `GPTModel`."""

from typing import Any

from torch import Tensor

from isotron.configs.architecture import GPTArchitecture
from isotron.data.batches import MicroBatch
from isotron.data.samples import LANGUAGE_MODELLING
from isotron.engine import mcore
from isotron.engine.attention import causal_mask
from isotron.engine.layers import Stage, block_spec, transformer_config
from isotron.engine.networks.common import Network, without_dropout
from isotron.engine.output_layer import Scores, at_targets, full_logits, score
from isotron.engine.rotary import Rotary


class GPTNetwork(Network, mcore.GPTModel):
    def __init__(self, architecture: GPTArchitecture, stage: Stage) -> None:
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
            block_spec(config),
            vocab_size=stage.padded(architecture.vocab_size),
            max_sequence_length=architecture.max_position_embeddings,
            pre_process=stage.is_first,
            post_process=stage.is_last,
            share_embeddings_and_output_weights=architecture.share_embeddings_and_output_weights,
            position_embedding_type="none" if rotary else "learned_absolute",
            pg_collection=stage.groups.for_megatron(),
            vp_stage=stage.virtual_index,
        )
        self._architecture, self._rotary = architecture, rotary
        if self.pre_process:
            without_dropout(self.embedding)

    def forward(self, batch: MicroBatch) -> Tensor | dict[str, Scores]:
        hidden = self._decode_rows(batch)
        if not self.post_process:
            return hidden
        targets = batch.targets[LANGUAGE_MODELLING]
        hidden = at_targets(self._whole_sequence(hidden), targets)
        return {LANGUAGE_MODELLING: score(hidden, targets, *self._output_layer)}

    def logits(self, batch: MicroBatch) -> Tensor:
        return self.word_logits(self._whole_sequence(self._decode_rows(batch)))

    def word_logits(self, hidden: Tensor) -> Tensor:
        return full_logits(hidden, *self._output_layer)

    def embed(self, batch: MicroBatch) -> Tensor:
        return self.embedding(batch.rows.tokens, batch.rows.positions)

    def decode(self, embedded: Tensor | None, positions: Tensor, mask: Tensor | None) -> Tensor:
        return self.decoder(
            hidden_states=None if embedded is None else self._block_input(embedded),
            attention_mask=mask,
            rotary_pos_emb=self._rotary.angles(positions) if self._rotary else None,
        )

    def _decode_rows(self, batch: MicroBatch) -> Tensor:
        mask = causal_mask(batch.rows, self._architecture.window_size)
        return self.decode(self.embed(batch) if self.pre_process else None, batch.rows.positions, mask)

    @property
    def _output_layer(self) -> tuple[Tensor, int, Any]:
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        return weight, self._architecture.vocab_size, self.tp_group
