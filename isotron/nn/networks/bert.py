"""The encoder-only network, with its pretraining heads or a task's head."""

from dataclasses import replace
from functools import partial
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
from isotron.nn.networks.common import Network
from isotron.nn.norms import Norm
from isotron.nn.output_layer import at_targets


class WordHead(nn.Module):
    """The layers before the output layer. They see whole sequences, so no rank's gradient is partial."""

    def __init__(self, architecture: BertArchitecture, config: Any) -> None:
        super().__init__()
        size = config.hidden_size
        self.dense = nn.Linear(size, size)
        self.activation = nn.functional.gelu if architecture.lm_head_activation == "gelu" else config.activation_func
        self.layer_norm = Norm(replace(config, sequence_parallel=False), size, config.layernorm_epsilon)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layer_norm(self.activation(self.dense(hidden)))


class Pooler(Head):
    """The pooler of a BERT without the sentence head. It is a `Head` so that LoRA trains it whole."""

    name = "pooler"

    def __init__(self, architecture: BertArchitecture) -> None:
        super().__init__(architecture)
        self.dense = nn.Linear(architecture.hidden_size, architecture.hidden_size)


class BertNetwork(Network):
    def __init__(self, architecture: BertArchitecture, stage: Stage, head: type[Head] | None = None) -> None:
        config = transformer_config(architecture, stage)
        post_norm = architecture.transformer_block_type == "post_ln"
        is_tied = architecture.share_embeddings_and_output_weights and architecture.add_lm_head
        super().__init__(config, stage, architecture.vocab_size, is_tied)
        self._architecture = architecture
        self._head_name = None if head is None else head.name
        self._is_pooled = architecture.head is not None and architecture.head.task == "classify"
        norm = partial(Norm, config, config.hidden_size, config.layernorm_epsilon)
        if self.pre_process:
            self.embedding = self._build_embedding(architecture.max_position_embeddings, architecture.num_tokentypes)
            self.embedding.layernorm = norm() if post_norm else nn.Identity()
            self.embedding_dropout = hidden_dropout(config)
        spec = block_spec(architecture, config, stage, causal=False, post_norm=post_norm)
        self.encoder = self._build_stack(config, spec)
        self._last_layer = LastLayer(self.encoder, is_causal=False) if self.post_process else None
        if self.post_process:
            if architecture.post_ln_final_norm:
                self.encoder.final_layernorm = norm()
            self._add_heads(head)
        self._tie_across_stages(stage)

    def _add_heads(self, head: type[Head] | None) -> None:
        architecture = self._architecture
        size = architecture.hidden_size
        if architecture.add_lm_head:
            self.lm_head = WordHead(architecture, self.config)
            self.output_layer = self._build_output_layer(bias=True)
        if architecture.bert_binary_head:
            self.binary_head = nn.Linear(size, 2)
            self.pooler: Any = nn.ModuleDict({"dense": nn.Linear(size, size)})
        elif architecture.add_pooler:  # An unused pooler is kept only so that the model can be exported whole.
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
        scores = {LANGUAGE_MODELLING: self._output().score(self.lm_head(at_targets(hidden, words)), words)}
        if SENTENCE_ORDER in located:
            scores[SENTENCE_ORDER] = self._score_order(hidden, located[SENTENCE_ORDER])
        return scores

    def head_input(self, hidden: Tensor) -> Tensor:
        return self._pooled(hidden) if self._is_pooled else hidden

    def hidden_states(self, batch: MicroBatch) -> Tensor:
        return self._whole_sequence(self._encode(batch))

    def word_logits(self, hidden: Tensor) -> Tensor:
        return self._output().logits(self.lm_head(hidden))

    def logits(self, batch: MicroBatch) -> Tensor | tuple[Tensor, Tensor | None]:
        hidden = self.hidden_states(batch)
        if self._architecture.add_lm_head:
            order = self._order_logits(hidden[:, 0]) if self._architecture.bert_binary_head else None
            return self.word_logits(hidden), order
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
        """Map `[samples, hidden]` to `[samples, 2]`."""
        return self.binary_head(self._pooled(first_tokens))

    def _pooled(self, first_tokens: Tensor) -> Tensor:
        return self.pooler.dense(first_tokens).tanh()
