"""The encoder-only network, with its pretraining heads or a task's head.

A relative bias is one small weight that every layer reads. Only the first pipeline stage holds it. It travels to the
later stages at the end of the hidden states, and its gradient returns the same way, so there is no copy to keep equal.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isotron.configs.architecture import BertArchitecture
from isotron.data.batching.micro_batches import MicroBatch, Rows, Targets
from isotron.data.batching.transfer import to_device
from isotron.data.samples import LANGUAGE_MODELLING, SENTENCE_ORDER
from isotron.nn.attention.masks import bidirectional_mask, located_mask
from isotron.nn.attention.scoring import Bias
from isotron.nn.attention_layers import RelativeBias, bias_by_distance
from isotron.nn.blocks import block_spec
from isotron.nn.dropout import Dropout
from isotron.nn.heads import Head, Scores
from isotron.nn.last_layer import LastLayer
from isotron.nn.layers import Stage, hidden_dropout, torch_norm_class, transformer_config
from isotron.nn.networks.bert_heads import Pooler, WordHead, segment_means
from isotron.nn.networks.common import Network
from isotron.nn.output_layer import at_targets


class BertNetwork(Network):
    def __init__(self, architecture: BertArchitecture, stage: Stage, head: type[Head] | None = None) -> None:
        config = transformer_config(architecture, stage)
        is_tied = architecture.share_embeddings_and_output_weights and architecture.add_lm_head
        super().__init__(config, stage, architecture.vocab_size, is_tied)
        self._architecture = architecture
        self._context_group = stage.groups.context
        self._head_name = None if head is None else head.name
        self._is_classifier = architecture.head is not None and architecture.head.task == "classify"
        self._takes_means = self._is_classifier and architecture.classifier_pooling == "mean"
        self._pools = self._is_classifier or (architecture.pooler_in_every_head and architecture.has_pooler)
        heads = architecture.num_attention_heads // self.tp_group.size()
        self._bias_shape = architecture.relative_attention_num_buckets or 0, heads
        norm = partial(torch_norm_class(architecture), config, config.hidden_size, config.layernorm_epsilon)
        if self.pre_process:
            positions = architecture.max_position_embeddings if architecture.has_learned_positions else None
            self.embedding = self._build_embedding(positions, architecture.num_tokentypes)
            self.embedding.layernorm = norm() if architecture.has_embedding_norm else nn.Identity()
            if architecture.has_relative_bias:
                reach = architecture.relative_attention_max_distance
                self.embedding.relative_bias = RelativeBias(self._bias_shape, reach, bidirectional=True)
            self.embedding_dropout = hidden_dropout(config)
        post_norm = architecture.transformer_block_type == "post_ln"
        spec = block_spec(architecture, config, stage, causal=False, post_norm=post_norm)
        self.encoder = self._build_stack(config, spec)
        self._last_layer = LastLayer(self.encoder, is_causal=False) if self.post_process else None
        if self.post_process:
            if architecture.post_ln_final_norm:
                self.encoder.final_layernorm = norm()
            self._add_heads(head, stage.settings.classifier_dropout)
        self._tie_across_stages(stage)

    def _add_heads(self, head: type[Head] | None, own_dropout: float | None) -> None:
        architecture = self._architecture
        if architecture.add_lm_head:
            if not architecture.pooler_in_every_head:
                self.lm_head = WordHead(architecture, self.config)
            self.output_layer = self._build_output_layer(architecture.output_bias)
        if architecture.bert_binary_head:
            self.binary_head = nn.Linear(architecture.hidden_size, 2)
        if architecture.has_pooler:  # An unused pooler is kept only so that the model can be exported whole.
            self.pooler = Pooler(architecture, self.config).requires_grad_(self._pools or architecture.bert_binary_head)
        if head is not None:
            self.add_module(head.name, head(architecture))
            prob = self.config.hidden_dropout if own_dropout is None else own_dropout
            self.pooler_dropout = Dropout(prob if architecture.pooler_dropout else 0.0)
            self.head_dropout = Dropout(prob if architecture.has_labels else 0.0)

    def set_input_tensor(self, received: Sequence[Any]) -> None:
        (self._received,) = received

    def extra_length(self, num_rows: int) -> int:
        return math.ceil(math.prod(self._bias_shape) / (num_rows * self.config.hidden_size))

    def optional_parameters(self) -> list[nn.Parameter]:
        """List the relative bias. It gets a gradient for each recomputed layer, and that number may vary."""
        return [module.weight for module in self.modules() if isinstance(module, RelativeBias)]

    def forward(self, batch: MicroBatch) -> Tensor | dict[str, Scores]:
        hidden = self._encode(batch, for_targets=True)
        if self._last_layer is None:
            return hidden
        hidden = self._whole_sequence(hidden)
        if self.task_head is not None:
            ((term, targets),) = batch.targets.items()
            return {term: self.task_head.score(self._head_input(hidden, batch.rows, targets.index), targets)}
        located = {term: self._last_layer.located(targets) for term, targets in batch.targets.items()}
        words = located[LANGUAGE_MODELLING]
        scores = {LANGUAGE_MODELLING: self._output().score(self._word_features(at_targets(hidden, words)), words)}
        if SENTENCE_ORDER in located:
            scores[SENTENCE_ORDER] = self._score_order(hidden, located[SENTENCE_ORDER])
        return scores

    def head_logits(self, batch: MicroBatch, index: Tensor) -> Tensor:
        """Compute the task head's outputs at a sorted `index` into the flattened rows, which is on the host.

        The last layer runs only where the head needs it.
        """
        assert self.task_head is not None
        hidden = self._whole_sequence(self._encode(replace(batch, supervised_columns=index), for_targets=True))
        return self.task_head(self._head_input(hidden, batch.rows, to_device(index, hidden.device)))

    def hidden_states(self, batch: MicroBatch) -> Tensor:
        return self._whole_sequence(self._encode(batch))

    def word_logits(self, hidden: Tensor) -> Tensor:
        return self._output().logits(self._word_features(hidden))

    def logits(self, batch: MicroBatch) -> Tensor | tuple[Tensor, Tensor | None]:
        if self.task_head is not None:
            rows, length = batch.rows.tokens.shape
            outputs = self.head_logits(batch, torch.arange(0, rows * length, length if self._is_classifier else 1))
            return outputs if self._is_classifier else outputs.unflatten(0, (rows, length))
        hidden = self.hidden_states(batch)
        if not self._architecture.add_lm_head:
            return hidden
        order = self._order_logits(hidden[:, 0]) if self._architecture.bert_binary_head else None
        return self.word_logits(hidden), order

    def _encode(self, batch: MicroBatch, for_targets: bool = False) -> Tensor:
        """Run the layers. With `for_targets`, the last one may leave out the positions that have no target."""
        architecture = self._architecture
        rows = batch.rows
        hidden, bias_weight = self._embed(rows) if self.pre_process else self._unpack(self._received)
        self.encoder.set_input_tensor(None if self.pre_process else hidden)
        needs_distances = architecture.has_relative_bias or architecture.window_size is not None
        mask = located_mask(rows) if needs_distances else bidirectional_mask(rows, rows)
        if self._last_layer:
            self._last_layer.narrow(batch if for_targets and not self._takes_means else None, mask)
        inputs: dict[str, Any] = {}
        if bias_weight is not None:
            table = partial(bias_by_distance, bias_weight, architecture.relative_attention_max_distance, True)
            inputs["attention_bias"] = Bias(table, is_shared=self.config.recompute_granularity is None)
        if not architecture.has_learned_positions:  # A new object, so its cached angles last one pass.
            inputs["rotary_pos_emb"] = rows.positions.view_as(rows.positions)
        hidden = self.encoder(hidden_states=hidden, attention_mask=mask, **inputs)
        return hidden if self.post_process or bias_weight is None else self._pack(hidden, bias_weight)

    def _embed(self, rows: Rows) -> tuple[Tensor, Tensor | None]:
        """Return the first layer's input, and the relative bias's weight if there is one."""
        architecture = self._architecture
        types = None
        if architecture.num_tokentypes:
            types = torch.zeros_like(rows.tokens) if rows.token_types is None else rows.token_types
        embedded = self.embedding(rows.tokens, rows.positions + architecture.position_offset, types)
        hidden = self._block_input(self.embedding.layernorm(embedded), self.embedding_dropout)
        return hidden, self.embedding.relative_bias.weight if architecture.has_relative_bias else None

    def _pack(self, hidden: Tensor, bias_weight: Tensor) -> Tensor:
        """Append the relative bias's weight to the hidden states, for the next pipeline stage."""
        _, rows, width = hidden.shape
        padded = nn.functional.pad(bias_weight.flatten(), (0, -bias_weight.numel() % (rows * width)))
        return torch.cat([hidden, padded.view(-1, rows, width)])

    def _unpack(self, received: Tensor) -> tuple[Tensor, Tensor | None]:
        if not (extra := self.extra_length(received.shape[1])):
            return received, None
        return received[:-extra], received[-extra:].flatten()[: math.prod(self._bias_shape)].view(self._bias_shape)

    def _head_input(self, hidden: Tensor, rows: Rows, index: Tensor) -> Tensor:
        """Compute the task head's input at `index`, from the hidden states of the latest pass."""
        assert self._last_layer is not None
        if self._takes_means:
            features = segment_means(hidden, rows, index, self._context_group)
        else:
            features = hidden.flatten(0, 1).index_select(0, self._last_layer.located_index(index))
        if self._is_classifier:
            features = self.pooler_dropout.at(index, features)
        return self.head_dropout.at(index, self.pooler(features) if self._pools else features)

    def _word_features(self, hidden: Tensor) -> Tensor:
        return self.pooler(hidden) if self._architecture.pooler_in_every_head else self.lm_head(hidden)

    def _score_order(self, hidden: Tensor, targets: Targets) -> Scores:
        logits = self._order_logits(at_targets(hidden, targets)).float()
        losses = nn.functional.cross_entropy(logits, targets.labels, reduction="none")
        return Scores(-losses, logits.argmax(1) == targets.labels)

    def _order_logits(self, first_tokens: Tensor) -> Tensor:
        """Map `[samples, hidden]` to `[samples, 2]`."""
        return self.binary_head(self.pooler(first_tokens))
