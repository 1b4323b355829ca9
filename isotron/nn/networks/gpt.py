"""The decoder-only network."""

from typing import Any

import torch
from torch import Tensor

from isotron.configs.architecture import GPTArchitecture
from isotron.data.batching.micro_batches import MicroBatch
from isotron.nn.attention.masks import causal_mask
from isotron.nn.blocks import block_spec
from isotron.nn.heads import Head, Scores
from isotron.nn.last_layer import LastLayer
from isotron.nn.layers import Stage, hidden_dropout, transformer_config
from isotron.nn.networks.common import Network
from isotron.nn.output_layer import at_targets


class GPTNetwork(Network):
    def __init__(self, architecture: GPTArchitecture, stage: Stage, head: type[Head] | None = None) -> None:
        is_tied = architecture.share_embeddings_and_output_weights and head is None
        config = transformer_config(
            architecture,
            stage,
            add_qkv_bias=architecture.qkv_bias,
            # megatron-core sums these norms' gradients over the tensor ranks, which suits only those of one head.
            qk_layernorm=architecture.qk_layernorm and not architecture.qk_layernorm_across_heads,
            layernorm_zero_centered_gamma=architecture.layernorm_zero_centered_gamma,
        )
        super().__init__(config, stage, architecture.vocab_size, is_tied)
        self._architecture = architecture
        self.window_size = architecture.window_size if architecture.window_attn_skip_freq is None else None
        self.exchanges_tokens = stage.groups.expert.size() > 1
        if self.pre_process:
            positions = architecture.max_position_embeddings if architecture.has_learned_positions else None
            self.embedding = self._build_embedding(positions)
            if architecture.embedding_multiplier != 1:
                self.embedding.word_embeddings.register_forward_hook(self._scale_embeddings)
            self.embedding_dropout = hidden_dropout(config)
        self.decoder = self._build_stack(config, block_spec(architecture, config, stage))
        self._last_layer = LastLayer(self.decoder, is_causal=True) if self.post_process else None
        self._head_name = None if head is None else head.name
        if self.post_process and head is None:
            self.output_layer = self._build_output_layer()
        elif self.post_process and head is not None:
            self.add_module(head.name, head(architecture))
        self._tie_across_stages(stage)

    def forward(self, batch: MicroBatch) -> Tensor | dict[str, Scores]:
        hidden = self._decode_rows(batch, for_targets=bool(batch.targets))
        if self._last_layer is None:
            return hidden
        if not batch.targets:  # A first pass, which is for the routers alone.
            return {}
        ((term, targets),) = batch.targets.items()
        hidden = at_targets(self._whole_sequence(hidden), self._last_layer.located(targets))
        if self.task_head is not None:
            return {term: self.task_head.score(hidden, targets)}
        return {term: self._output(self._architecture.final_logit_softcapping).score(self._scaled(hidden), targets)}

    def logits(self, batch: MicroBatch) -> Tensor:
        hidden = self._whole_sequence(self._decode_rows(batch))
        return self.word_logits(hidden) if self.task_head is None else self.task_head(hidden)

    def word_logits(self, hidden: Tensor) -> Tensor:
        return self._output(self._architecture.final_logit_softcapping).logits(self._scaled(hidden))

    def prefill(self, batch: MicroBatch, mask: Tensor) -> tuple[Tensor, None]:
        return self._whole_sequence(self._decode(self.embed(batch), batch.rows.positions, mask)), None

    def decode_step(self, tokens: Tensor, positions: Tensor, mask: Tensor, context: None) -> Tensor:
        return self._whole_sequence(self._decode(self.embedding(tokens, positions), positions, mask))

    def embed(self, batch: MicroBatch) -> Tensor:
        return self.embedding(batch.rows.tokens, batch.rows.positions)

    def _decode(
        self, embedded: Tensor | None, positions: Tensor, mask: Tensor, scored: MicroBatch | None = None
    ) -> Tensor:
        """Run the layers. For a `scored` batch, the last one may leave out the positions that have no target."""
        if self._last_layer:
            self._last_layer.narrow(scored, mask)
        return self.decoder(
            hidden_states=None if embedded is None else self._block_input(embedded, self.embedding_dropout),
            attention_mask=mask,
            rotary_pos_emb=positions.view_as(positions),  # A new object, so its cached angles last one pass.
        )

    def _decode_rows(self, batch: MicroBatch, for_targets: bool = False) -> Tensor:
        mask = causal_mask(batch.rows)
        embedded = self.embed(batch) if self.pre_process else None
        return self._decode(embedded, batch.rows.positions, mask, batch if for_targets else None)

    def _scale_embeddings(self, module: Any, inputs: Any, embedded: Tensor) -> Tensor:
        """Scale by the multiplier as rounded to the model's precision, which is how Gemma was trained."""
        return embedded * float(torch.tensor(self._architecture.embedding_multiplier, dtype=embedded.dtype))

    def _scaled(self, hidden: Tensor) -> Tensor:
        """Apply `logits_scaling` to the hidden states, which are far smaller than the logits."""
        divisor = self._architecture.logits_scaling
        return hidden if divisor == 1 else hidden / divisor
