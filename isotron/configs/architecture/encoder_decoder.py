"""The shape of a T5."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from isotron.configs.architecture.common import Architecture, Stack
from isotron.configs.limits import Positions, Width
from isotron.configs.section import NonNegativeInt


@dataclass(frozen=True, kw_only=True)
class EncoderDecoderStack(Stack):
    normalization: Literal["layernorm", "rmsnorm"] = "rmsnorm"
    bias: bool = False
    position_embedding_type: Literal["learned_absolute", "relative"] = "relative"
    relative_attention_num_buckets: Width = 32
    relative_attention_max_distance: Positions = 128
    normalize_attention_scores: bool = True

    @property
    def has_relative_bias(self) -> bool:
        return self.position_embedding_type == "relative"

    def stack_problems(self, prefix: str) -> Iterator[str]:
        yield from super().stack_problems(prefix)
        if not 4 <= self.relative_attention_num_buckets <= self.relative_attention_max_distance:
            yield f"{prefix}.relative_attention_num_buckets must lie between 4 and relative_attention_max_distance."


@dataclass(frozen=True, kw_only=True)
class EncoderDecoderArchitecture(Architecture):
    encoder: EncoderDecoderStack = EncoderDecoderStack()
    decoder: EncoderDecoderStack = EncoderDecoderStack()
    share_decoder_tokens_head_embeddings: bool = True
    tokens_head_bias: bool = False
    scale_decoder_outputs: bool = False
    decoder_start_token_id: NonNegativeInt = 0

    has_a_stack_per_stage: ClassVar[bool] = True

    @property
    def has_tied_output(self) -> bool:
        return self.share_decoder_tokens_head_embeddings

    @property
    def has_learned_positions(self) -> bool:
        return "learned_absolute" in (self.encoder.position_embedding_type, self.decoder.position_embedding_type)

    def stacks(self) -> dict[str, Stack]:
        return {"model.encoder": self.encoder, "model.decoder": self.decoder}

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.encoder.hidden_size != self.decoder.hidden_size:
            yield "model.encoder.hidden_size and model.decoder.hidden_size must be equal: they share their embeddings."
        if self.decoder.num_query_groups != self.decoder.num_attention_heads:
            yield "model.decoder.num_query_groups must be its number of heads: cross-attention has no grouped queries."
        if self.tokens_head_bias and not self.share_decoder_tokens_head_embeddings:
            yield "model.tokens_head_bias needs model.share_decoder_tokens_head_embeddings."
        if self.vocab_size and self.decoder_start_token_id >= self.vocab_size:
            yield f"model.decoder_start_token_id ({self.decoder_start_token_id}) is not in the vocabulary."
