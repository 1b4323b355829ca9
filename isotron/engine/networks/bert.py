"""megatron-core's `BertModel`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from isotron.configs.architecture import BertArchitecture
from isotron.data.batching.micro_batches import MicroBatch, Targets
from isotron.data.samples import LANGUAGE_MODELLING, SENTENCE_ORDER
from isotron.engine.compat import mcore
from isotron.engine.compat.adapter import groups_by_default, rebound
from isotron.engine.networks.common import Network, without_dropout
from isotron.engine.nn.attention.masks import bidirectional_mask
from isotron.engine.nn.layers import Stage, block_spec, hidden_dropout, transformer_config
from isotron.engine.nn.norms import Norm
from isotron.engine.nn.output_layer import Scores, at_targets, full_logits, score


def _word_head(hidden_size: int, config: Any) -> nn.Module:
    """With the stack's own norm and activation. It sees whole sequences, so no rank's gradient is partial."""
    config = replace(config, sequence_parallel=False)
    # megatron-core's head may refuse any norm but LayerNorm, so the norm is replaced afterwards.
    head = mcore.BertLMHead(hidden_size, replace(config, normalization="LayerNorm"))
    head.layer_norm = Norm(config, hidden_size, config.layernorm_epsilon)
    head.gelu = config.activation_func
    return head


class BertNetwork(Network, mcore.BertModel):
    def __init__(self, architecture: BertArchitecture, stage: Stage) -> None:
        config = transformer_config(architecture, stage)
        post_norm = architecture.transformer_block_type == "post_ln"
        with groups_by_default(stage.groups), rebound(mcore.bert_model, BertLMHead=_word_head):
            super().__init__(
                config,
                num_tokentypes=architecture.num_tokentypes,
                transformer_layer_spec=block_spec(config, stage, causal=False, post_norm=post_norm),
                vocab_size=stage.padded(architecture.vocab_size),
                max_sequence_length=architecture.max_position_embeddings,
                pre_process=stage.is_first,
                post_process=stage.is_last,
                share_embeddings_and_output_weights=architecture.share_embeddings_and_output_weights,
                add_binary_head=architecture.bert_binary_head,
                vp_stage=stage.virtual_index,
                pg_collection=stage.groups.for_megatron(),
            )
        self._vocab_size = architecture.vocab_size
        if self.post_process and architecture.lm_head_activation == "gelu":
            self.lm_head.gelu = nn.functional.gelu
        if self.post_process and architecture.post_ln_final_norm:
            self.encoder.final_layernorm = Norm(config, config.hidden_size, config.layernorm_epsilon)
        if self.pre_process:
            without_dropout(self.embedding)
            self.embedding_dropout = hidden_dropout(config)
            norm = Norm(config, config.hidden_size, config.layernorm_epsilon) if post_norm else nn.Identity()
            self.embedding.layernorm = norm

    def forward(self, batch: MicroBatch) -> Tensor | dict[str, Scores]:
        hidden = self._encode(batch)
        if not self.post_process:
            return hidden
        hidden = self._whole_sequence(hidden)
        words = batch.targets[LANGUAGE_MODELLING]
        scores = {LANGUAGE_MODELLING: score(self.lm_head(at_targets(hidden, words)), words, *self._output_layer)}
        if SENTENCE_ORDER in batch.targets:
            scores[SENTENCE_ORDER] = self._score_order(hidden, batch.targets[SENTENCE_ORDER])
        return scores

    def hidden_states(self, batch: MicroBatch) -> Tensor:
        return self._whole_sequence(self._encode(batch))

    def word_logits(self, hidden: Tensor) -> Tensor:
        return full_logits(self.lm_head(hidden), *self._output_layer)

    def logits(self, batch: MicroBatch) -> tuple[Tensor, Tensor | None]:
        hidden = self.hidden_states(batch)
        return self.word_logits(hidden), self._order_logits(hidden[:, 0]) if self.add_binary_head else None

    def _encode(self, batch: MicroBatch) -> Tensor:
        rows = batch.rows
        hidden = None
        if self.pre_process:
            types = torch.zeros_like(rows.tokens) if rows.token_types is None else rows.token_types
            embedded = self.embedding.layernorm(self.embedding(rows.tokens, rows.positions, types))
            hidden = self._block_input(embedded, self.embedding_dropout)
        return self.encoder(hidden_states=hidden, attention_mask=bidirectional_mask(rows, rows))

    def _score_order(self, hidden: Tensor, targets: Targets) -> Scores:
        logits = self._order_logits(at_targets(hidden, targets)).float()
        losses = nn.functional.cross_entropy(logits, targets.labels, reduction="none")
        return Scores(-losses, logits.argmax(1) == targets.labels)

    def _order_logits(self, first_tokens: Tensor) -> Tensor:
        """From `[samples, hidden]` to `[samples, 2]`."""
        return self.binary_head(self.pooler.dense(first_tokens).tanh())

    @property
    def _output_layer(self) -> tuple[Tensor, int, Any, Tensor]:
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        return weight, self._vocab_size, self.tp_group, self.output_layer.bias

    def _sanity_check_attention_and_get_attn_mask_dimension(self) -> str:
        """It knows only megatron-core's own attention."""
        return "b1ss"
