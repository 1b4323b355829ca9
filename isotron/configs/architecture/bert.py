"""The shape of a BERT."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from isotron.configs.architecture.common import DERIVED, Architecture, Options, Stack
from isotron.configs.section import Count


@dataclass(frozen=True, kw_only=True)
class BertArchitecture(Stack, Architecture):
    share_embeddings_and_output_weights: bool = True
    transformer_block_type: Literal["pre_ln", "post_ln"] = "pre_ln"
    num_tokentypes: Count = 2
    lm_head_activation: Literal["gelu"] | None = None
    """Of the masked-word head, if it is not the stack's. NeMo's has the exact GELU, whatever the stack has."""
    bert_binary_head: bool = field(default=True, metadata=DERIVED)
    post_ln_final_norm: bool = field(default=False, metadata=DERIVED)
    """NeMo's mcore BERT ends with a norm even if each layer does."""

    later_keys: ClassVar[Mapping[str, int]] = {"lm_head_activation": 3, "post_ln_final_norm": 3}

    @property
    def has_tied_output(self) -> bool:
        return self.share_embeddings_and_output_weights

    def stacks(self) -> dict[str, Stack]:
        return {"model": self}

    def problems(self) -> Iterator[str]:
        yield from Architecture.problems(self)
        if self.bert_binary_head and self.num_tokentypes < 2:
            yield "model.bert_binary_head needs model.num_tokentypes of 2 or more."


@dataclass(frozen=True, kw_only=True)
class BertOptions(Options):
    bert_binary_head: bool | None = None
