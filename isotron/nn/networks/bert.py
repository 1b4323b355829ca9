"""megatron-core's `BertModel`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from isotron.configs.architecture import BertArchitecture
from isotron.data.batching.micro_batches import MicroBatch, Targets
from isotron.data.samples import LANGUAGE_MODELLING, SENTENCE_ORDER
from isotron.nn.attention.masks import bidirectional_mask
from isotron.nn.blocks import block_spec
from isotron.nn.dropout import Dropout
from isotron.nn.heads import Head, Scores
from isotron.nn.last_layer import LastLayer
from isotron.nn.layers import Stage, hidden_dropout, transformer_config
from isotron.nn.networks.common import Network, without_dropout
from isotron.nn.norms import Norm
from isotron.nn.output_layer import at_targets, full_logits, score
from isotron.parallel import mcore
from isotron.parallel.patches import groups_by_default, rebound


def _word_head(hidden_size: int, config: Any) -> nn.Module:
    """With the stack's own norm and activation. It sees whole sequences, so no rank's gradient is partial."""
    config = replace(config, sequence_parallel=False)
    # megatron-core's head may refuse any norm but LayerNorm, so the norm is replaced afterwards.
    head = mcore.BertLMHead(hidden_size, replace(config, normalization="LayerNorm"))
    head.layer_norm = Norm(config, hidden_size, config.layernorm_epsilon)
    head.gelu = config.activation_func
    return head


class Pooler(Head):
    """For a BERT without the sentence head. As a head, LoRA trains it whole."""

    name = "pooler"

    def __init__(self, architecture: BertArchitecture) -> None:
        super().__init__(architecture)
        self.dense = nn.Linear(architecture.hidden_size, architecture.hidden_size)


class BertNetwork(Network, mcore.BertModel):
    def __init__(self, architecture: BertArchitecture, stage: Stage, head: type[Head] | None = None) -> None:
        config = transformer_config(architecture, stage)
        post_norm = architecture.transformer_block_type == "post_ln"
        is_tied = architecture.share_embeddings_and_output_weights and architecture.add_lm_head
        with groups_by_default(stage.groups), rebound(mcore.bert_model, BertLMHead=_word_head):
            super().__init__(
                config,
                num_tokentypes=architecture.num_tokentypes,
                transformer_layer_spec=block_spec(architecture, config, stage, causal=False, post_norm=post_norm),
                vocab_size=stage.padded(architecture.vocab_size),
                max_sequence_length=architecture.max_position_embeddings,
                pre_process=stage.is_first,
                post_process=stage.is_last,
                share_embeddings_and_output_weights=is_tied,
                add_binary_head=architecture.bert_binary_head,
                vp_stage=stage.virtual_index,
                pg_collection=stage.groups.for_megatron(),
            )
        self._architecture = architecture
        self._last_layer = LastLayer(self.encoder, is_causal=False) if self.post_process else None
        self._head_name = None if head is None else head.name
        self._is_pooled = architecture.head is not None and architecture.head.task == "classify"
        if self.post_process:
            self._set_heads(head)
        if self.post_process and architecture.post_ln_final_norm:
            self.encoder.final_layernorm = Norm(config, config.hidden_size, config.layernorm_epsilon)
        if self.pre_process:
            without_dropout(self.embedding)
            self.embedding_dropout = hidden_dropout(config)
            norm = Norm(config, config.hidden_size, config.layernorm_epsilon) if post_norm else nn.Identity()
            self.embedding.layernorm = norm

    def _set_heads(self, head: type[Head] | None) -> None:
        architecture = self._architecture
        if not architecture.add_lm_head:
            del self.lm_head, self.output_layer
        elif architecture.lm_head_activation == "gelu":
            self.lm_head.gelu = nn.functional.gelu
        if architecture.add_pooler and not architecture.bert_binary_head:
            # One that nothing reads is kept only so that the model can be exported whole.
            self.pooler = Pooler(architecture).requires_grad_(self._is_pooled)
        if head is not None:
            self.add_module(head.name, head(architecture))
            has_labels = architecture.head is not None and bool(architecture.head.labels)
            self.head_dropout = Dropout(self.config.hidden_dropout if has_labels else 0.0)

    def forward(self, batch: MicroBatch) -> Tensor | dict[str, Scores]:
        hidden = self._encode(batch, for_targets=True)
        if self._last_layer is None:
            return hidden
        hidden = self._whole_sequence(hidden)
        located = {term: self._last_layer.located(targets) for term, targets in batch.targets.items()}
        if self.task_head is not None:
            ((term, targets),) = batch.targets.items()
            features = self.head_input(at_targets(hidden, located[term]))
            return {term: self.task_head.score(self.head_dropout.at(targets.index, features), targets)}
        words = located[LANGUAGE_MODELLING]
        scores = {LANGUAGE_MODELLING: score(self.lm_head(at_targets(hidden, words)), words, *self._output_layer)}
        if SENTENCE_ORDER in located:
            scores[SENTENCE_ORDER] = self._score_order(hidden, located[SENTENCE_ORDER])
        return scores

    @property
    def task_head(self) -> Head | None:
        return None if self._head_name is None else getattr(self, self._head_name)

    def head_input(self, hidden: Tensor) -> Tensor:
        return self._pooled(hidden) if self._is_pooled else hidden

    def hidden_states(self, batch: MicroBatch) -> Tensor:
        return self._whole_sequence(self._encode(batch))

    def word_logits(self, hidden: Tensor) -> Tensor:
        return full_logits(self.lm_head(hidden), *self._output_layer)

    def logits(self, batch: MicroBatch) -> Tensor | tuple[Tensor, Tensor | None]:
        hidden = self.hidden_states(batch)
        if self._architecture.add_lm_head:
            return self.word_logits(hidden), self._order_logits(hidden[:, 0]) if self.add_binary_head else None
        if self.task_head is None:
            return hidden
        rows, length, _ = hidden.shape
        read = torch.arange(0, rows * length, length if self._is_pooled else 1, device=hidden.device)
        outputs = self.task_head(self.head_dropout.at(read, self.head_input(hidden.flatten(0, 1)[read])))
        return outputs if self._is_pooled else outputs.unflatten(0, (rows, length))

    def _encode(self, batch: MicroBatch, for_targets: bool = False) -> Tensor:
        """Run the layers. With `for_targets`, the last one may leave out the positions that have no target."""
        rows = batch.rows
        hidden = None
        if self.pre_process:
            types = torch.zeros_like(rows.tokens) if rows.token_types is None else rows.token_types
            positions = rows.positions + self._architecture.position_offset
            embedded = self.embedding.layernorm(self.embedding(rows.tokens, positions, types))
            hidden = self._block_input(embedded, self.embedding_dropout)
        mask = bidirectional_mask(rows, rows)
        if self._last_layer:
            self._last_layer.narrow(batch if for_targets else None, mask)
        return self.encoder(hidden_states=hidden, attention_mask=mask)

    def _score_order(self, hidden: Tensor, targets: Targets) -> Scores:
        logits = self._order_logits(at_targets(hidden, targets)).float()
        losses = nn.functional.cross_entropy(logits, targets.labels, reduction="none")
        return Scores(-losses, logits.argmax(1) == targets.labels)

    def _order_logits(self, first_tokens: Tensor) -> Tensor:
        """From `[samples, hidden]` to `[samples, 2]`."""
        return self.binary_head(self._pooled(first_tokens))

    def _pooled(self, first_tokens: Tensor) -> Tensor:
        return self.pooler.dense(first_tokens).tanh()

    @property
    def _output_layer(self) -> tuple[Tensor, int, Any, Tensor]:
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        return weight, self._architecture.vocab_size, self.tp_group, self.output_layer.bias

    def _sanity_check_attention_and_get_attn_mask_dimension(self) -> str:
        """It knows only megatron-core's own attention."""
        return "b1ss"
