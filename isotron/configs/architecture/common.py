"""The keys that all networks share: stacks of layers, a vocabulary and positions."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import ClassVar, Literal

from isotron.configs.limits import Heads, Layers, MLPWidth, Positions, Vocabulary, Width
from isotron.configs.section import Positive, Section

Activation = Literal["gelu", "gelu-tanh", "relu", "squared-relu", "silu", "geglu", "geglu-tanh", "reglu", "swiglu"]

DERIVED = {"derived": True}
"""The metadata of a key that no config sets."""


@dataclass(frozen=True, kw_only=True)
class Options(Section):
    """The keys that only one kind of model has, and that a restored model does not fix."""

    @property
    def names_pretrained_parts(self) -> bool:
        """True if the options name pretrained parts, so that the architecture is known only once those are opened."""
        return False


@dataclass(frozen=True)
class LayerSettings:
    """The settings that may differ from one layer to the next."""

    window_size: int | None = None
    """A token sees only the tokens that are fewer than this many positions away."""
    rotary_base: float | None = None
    """The base of the layer's RoPE, or None if it has none."""
    is_rope_scaled: bool = False
    has_experts: bool = False
    type: str = "attention"
    """The name of its token mixer."""
    has_input_norm: bool = True


@dataclass(frozen=True, kw_only=True)
class Stack(Section):
    """A stack of transformer layers. The defaults make a tiny one; 0 stands for a derived size."""

    num_layers: Layers = 4
    hidden_size: Width = 64
    ffn_hidden_size: MLPWidth = 0
    num_attention_heads: Heads = 4
    num_query_groups: Heads = 0
    kv_channels: Width = 0
    normalization: Literal["layernorm", "rmsnorm"] = "layernorm"
    layernorm_epsilon: Positive = 1e-5
    activation: Activation = "gelu"
    bias: bool = True

    def __post_init__(self) -> None:
        derived = {
            "ffn_hidden_size": 4 * self.hidden_size,
            "num_query_groups": self.num_attention_heads,
            "kv_channels": self.hidden_size // self.num_attention_heads,
        }
        for name, size in derived.items():
            object.__setattr__(self, name, getattr(self, name) or size)

    @property
    def layers(self) -> list[LayerSettings]:
        return [LayerSettings()] * self.num_layers

    @property
    def has_relative_bias(self) -> bool:
        """True if attention adds a learnt bias that depends on the distance between a query and a key."""
        return False

    @property
    def has_mlp_bias(self) -> bool:
        return self.bias

    @property
    def has_norm_bias(self) -> bool:
        return self.normalization == "layernorm"

    @property
    def rotary_channels(self) -> int:
        """The number of each head's channels that RoPE rotates, in the layers that have it."""
        return self.kv_channels

    @property
    def is_gated(self) -> bool:
        return "glu" in self.activation

    @property
    def split_sizes(self) -> dict[str, int]:
        """The sizes that are split across tensor-parallel ranks, by their keys."""
        return {key: getattr(self, key) for key in ("num_attention_heads", "num_query_groups", "ffn_hidden_size")}

    def stack_problems(self, prefix: str) -> Iterator[str]:
        heads = f"{prefix}.num_attention_heads ({self.num_attention_heads})"
        head_size, remainder = divmod(self.hidden_size, self.num_attention_heads)
        if remainder and self.kv_channels == head_size:
            yield f"{prefix}.hidden_size ({self.hidden_size}) must be a multiple of {heads}."
        if self.num_attention_heads % self.num_query_groups:
            yield f"{heads} must be a multiple of {prefix}.num_query_groups ({self.num_query_groups})."


@dataclass(frozen=True, kw_only=True)
class Architecture(Section):
    """The base class of every architecture. By default the tokenizer gives `vocab_size`."""

    vocab_size: Vocabulary = 0
    max_position_embeddings: Positions = 1024
    model_type: str | None = field(default=None, metadata=DERIVED)
    """The `model_type` in transformers, if the shape does not determine it. An export keeps it."""

    has_a_stack_per_stage: ClassVar[bool] = False

    @classmethod
    def keys(cls) -> list[str]:
        """List the keys that a config may set. The others follow from its options and its data."""
        return [key.name for key in fields(cls) if not key.metadata.get("derived")]

    @property
    def has_learned_positions(self) -> bool:
        return True

    @property
    def position_limit(self) -> int | None:
        """The maximum sequence length. Computed positions usually have none."""
        return self.max_position_embeddings if self.has_learned_positions else None

    @property
    def position_limit_key(self) -> str:
        return "model.max_position_embeddings"

    @property
    def has_experts(self) -> bool:
        return False

    @property
    def has_tied_output(self) -> bool:
        """True if the output layer shares its weight with the embeddings."""
        raise NotImplementedError

    @property
    def predicts_tokens(self) -> bool:
        """False if a task's head replaces the output layer."""
        return True

    @property
    def has_task_head(self) -> bool:
        return not self.predicts_tokens

    def stacks(self) -> dict[str, Stack]:
        """Return the network's stacks, by the prefix of their keys."""
        raise NotImplementedError

    def problems(self) -> Iterator[str]:
        for prefix, stack in self.stacks().items():
            yield from stack.stack_problems(prefix)
