"""megatron-core's `GPTModel`."""

from torch import Tensor

from isotron.configs.architecture import GPTArchitecture
from isotron.data.batches import MicroBatch
from isotron.data.samples import LANGUAGE_MODELLING
from isotron.engine import mcore
from isotron.engine.attention import causal_mask
from isotron.engine.layers import Stage, block_spec, transformer_config
from isotron.engine.output_layer import Scores, at_targets, full_logits, score, whole_sequence
from isotron.engine.rotary import Rotary


class GPTNetwork(mcore.GPTModel):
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

    def forward(self, batch: MicroBatch) -> Tensor | dict[str, Scores]:
        hidden = self._decode(batch)
        if not self.post_process:
            return hidden
        targets = batch.targets[LANGUAGE_MODELLING]
        hidden = at_targets(whole_sequence(hidden, self.tp_group, self.config.sequence_parallel), targets)
        vocab_size = self._architecture.vocab_size
        return {LANGUAGE_MODELLING: score(hidden, targets, self._output_weight, vocab_size, self.tp_group)}

    def logits(self, batch: MicroBatch) -> Tensor:
        hidden = whole_sequence(self._decode(batch), self.tp_group, self.config.sequence_parallel)
        return full_logits(hidden, self._output_weight, self._architecture.vocab_size, self.tp_group)

    def _decode(self, batch: MicroBatch) -> Tensor:
        rows = batch.rows
        return self.decoder(
            hidden_states=self.embedding(rows.tokens, rows.positions) if self.pre_process else None,
            attention_mask=causal_mask(rows, self._architecture.window_size, rows.tokens.device),
            rotary_pos_emb=self._rotary.angles(rows.positions) if self._rotary else None,
        )

    @property
    def _output_weight(self) -> Tensor:
        tied = self.share_embeddings_and_output_weights
        return self.shared_embedding_or_output_weight() if tied else self.output_layer.weight

    def _set_attention_backend(self) -> None:
        """megatron-core would set Transformer Engine's environment variables for the whole process."""
