"""megatron-core's `GPTModel`."""

from typing import Any

import torch
from torch import Tensor, nn

from isotron.configs.architecture import GPTArchitecture
from isotron.data.micro_batches import MicroBatch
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
            block_spec(config, stage),
            vocab_size=stage.padded(architecture.vocab_size),
            max_sequence_length=architecture.max_position_embeddings,
            pre_process=stage.is_first,
            post_process=stage.is_last,
            share_embeddings_and_output_weights=architecture.share_embeddings_and_output_weights
            and not architecture.reward_head,
            position_embedding_type="none" if rotary else "learned_absolute",
            pg_collection=stage.groups.for_megatron(),
            vp_stage=stage.virtual_index,
        )
        self._architecture, self._rotary, self.window_size = architecture, rotary, architecture.window_size
        if self.pre_process:
            without_dropout(self.embedding)
        if self.post_process and architecture.reward_head:
            del self.output_layer
            self.reward_head = nn.Linear(config.hidden_size, 1, bias=False)

    def forward(self, batch: MicroBatch) -> Tensor | dict[str, Scores]:
        hidden = self._decode_rows(batch)
        if not self.post_process:
            return hidden
        targets = batch.targets[LANGUAGE_MODELLING]
        hidden = at_targets(self._whole_sequence(hidden), targets)
        if self._architecture.reward_head:
            return {LANGUAGE_MODELLING: Scores(self._rewards(hidden), torch.zeros_like(targets.labels))}
        return {LANGUAGE_MODELLING: score(hidden, targets, *self._output_layer)}

    def logits(self, batch: MicroBatch) -> Tensor:
        hidden = self._whole_sequence(self._decode_rows(batch))
        return self._rewards(hidden) if self._architecture.reward_head else self.word_logits(hidden)

    def word_logits(self, hidden: Tensor) -> Tensor:
        return full_logits(hidden, *self._output_layer)

    def start_decoding(self, batch: MicroBatch, mask: Tensor | None) -> tuple[Tensor, None]:
        return self._whole_sequence(self._decode(self.embed(batch), batch.rows.positions, mask)), None

    def go_on_decoding(self, tokens: Tensor, positions: Tensor, mask: Tensor | None, context: None) -> Tensor:
        return self._whole_sequence(self._decode(self.embedding(tokens, positions), positions, mask))

    def embed(self, batch: MicroBatch) -> Tensor:
        return self.embedding(batch.rows.tokens, batch.rows.positions)

    def _decode(self, embedded: Tensor | None, positions: Tensor, mask: Tensor | None) -> Tensor:
        return self.decoder(
            hidden_states=None if embedded is None else self._block_input(embedded),
            attention_mask=mask,
            rotary_pos_emb=self._rotary.angles(positions) if self._rotary else None,
        )

    def _decode_rows(self, batch: MicroBatch) -> Tensor:
        mask = causal_mask(batch.rows, self.window_size)
        return self._decode(self.embed(batch) if self.pre_process else None, batch.rows.positions, mask)

    def _rewards(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden.float(), self.reward_head.weight.float())[..., 0]

    @property
    def _output_layer(self) -> tuple[Tensor, int, Any]:
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        return weight, self._architecture.vocab_size, self.tp_group
