"""The shape of each network. A saved model stores these keys, so they are part of its format."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar, Literal, TypeVar

from isotron.configs.section import Count, NonNegativeInt, Positive, Section, Share, flatten, parse_section
from isotron.errors import raise_problems

Activation = Literal["gelu", "gelu-tanh", "relu", "squared-relu", "silu", "geglu", "geglu-tanh", "reglu", "swiglu"]


DERIVED = {"derived": True}


@dataclass(frozen=True, kw_only=True)
class Options(Section):
    """The keys that only one kind of model has, and that a restored model does not fix."""

    @property
    def names_pretrained_parts(self) -> bool:
        """Whether they name pretrained parts, so that the architecture is known only once those are opened."""
        return False


@dataclass(frozen=True, kw_only=True)
class Stack(Section):
    """A stack of transformer layers. The defaults make a tiny one; 0 stands for a derived size."""

    num_layers: Count = 4
    hidden_size: Count = 64
    ffn_hidden_size: Count = 0
    num_attention_heads: Count = 4
    num_query_groups: Count = 0
    kv_channels: Count = 0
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
    def is_gated(self) -> bool:
        return "glu" in self.activation

    def stack_problems(self, prefix: str) -> Iterator[str]:
        heads = f"{prefix}.num_attention_heads ({self.num_attention_heads})"
        head_size, remainder = divmod(self.hidden_size, self.num_attention_heads)
        if remainder and self.kv_channels == head_size:
            yield f"{prefix}.hidden_size ({self.hidden_size}) must be a multiple of {heads}."
        if self.num_attention_heads % self.num_query_groups:
            yield f"{heads} must be a multiple of {prefix}.num_query_groups ({self.num_query_groups})."


@dataclass(frozen=True, kw_only=True)
class Architecture(Section):
    """What every network has. By default the tokenizer gives `vocab_size`."""

    vocab_size: Count = 0
    max_position_embeddings: Count = 1024

    has_a_stack_per_stage: ClassVar[bool] = False

    @classmethod
    def keys(cls) -> list[str]:
        """Those that a config may set. The others follow from its options and its data."""
        return [key.name for key in fields(cls) if not key.metadata.get("derived")]

    @property
    def has_learned_positions(self) -> bool:
        return True

    @property
    def has_tied_output(self) -> bool:
        """Whether the output layer's weight is the embeddings."""
        raise NotImplementedError

    @property
    def predicts_tokens(self) -> bool:
        """False if a task's head stands in place of the output layer."""
        return True

    def stored_keys(self) -> dict[str, Any]:
        return asdict(self)

    def stacks(self) -> dict[str, Stack]:
        """The network's stacks, by the prefix of their keys."""
        raise NotImplementedError

    def problems(self) -> Iterator[str]:
        for prefix, stack in self.stacks().items():
            yield from stack.stack_problems(prefix)


NEMO_BERT_KEYS = {"lm_head_activation", "post_ln_final_norm"}
"""They are stored only where they are set, because they need format 3."""
ROPE_SCALING_KEYS = {
    "linear": ({"factor"}, set()),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"}, set()),
    "yarn": (
        {"factor", "original_max_position_embeddings"},
        {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
    ),
}


@dataclass(frozen=True, kw_only=True)
class GPTArchitecture(Stack, Architecture):
    share_embeddings_and_output_weights: bool = True
    qkv_bias: bool = False
    qk_layernorm: bool = False
    position_embedding_type: Literal["learned_absolute", "rope"] = "learned_absolute"
    rotary_base: Positive = 10000.0
    rotary_percentage: Share = 1.0
    rope_scaling: dict[str, Any] | None = None
    window_size: Count | None = None
    reward_head: bool = field(default=False, metadata=DERIVED)
    head: dict[str, Any] | None = field(default=None, metadata=DERIVED)
    """The `name` and the sizes of any other task's head."""

    @property
    def has_tied_output(self) -> bool:
        return self.share_embeddings_and_output_weights

    @property
    def predicts_tokens(self) -> bool:
        return not self.reward_head and self.head is None

    def stored_keys(self) -> dict[str, Any]:
        keys = asdict(self)
        if self.head is None:  # Format 1 has no such key.
            del keys["head"]
        return keys

    @property
    def has_learned_positions(self) -> bool:
        return self.position_embedding_type == "learned_absolute"

    def stacks(self) -> dict[str, Stack]:
        return {"model": self}

    def problems(self) -> Iterator[str]:
        yield from Architecture.problems(self)
        if self.position_embedding_type != "rope":
            for key in ("rotary_base", "rotary_percentage", "rope_scaling"):
                if getattr(self, key) != getattr(GPTArchitecture, key):
                    yield f"model.{key} needs model.position_embedding_type=rope."
        elif (rotated := int(self.kv_channels * self.rotary_percentage)) % 2 or not rotated:
            yield f"RoPE turns pairs of channels, but model.kv_channels x model.rotary_percentage is {rotated}."
        elif self.rope_scaling is not None:
            yield from self._rope_scaling_problems(dict(self.rope_scaling))

    def _rope_scaling_problems(self, scaling: dict[str, Any]) -> Iterator[str]:
        kind = str(scaling.pop("rope_type", None))
        if kind not in ROPE_SCALING_KEYS:
            # The other kinds change with the longest sequence in a batch, and so with how it is split.
            yield f"model.rope_scaling.rope_type is {kind!r}, but should be linear, llama3 or yarn."
            return
        required, optional = ROPE_SCALING_KEYS[kind]
        for key in sorted(required - set(scaling)):
            yield f"model.rope_scaling.{key} is needed for {kind} scaling."
        for key, value in scaling.items():
            if key not in required | optional:
                yield f"model.rope_scaling.{key} is not a key of {kind} scaling."
            elif not isinstance(value, int | float):
                yield f"model.rope_scaling.{key} is {value!r}, but should be a number."
        if self.rotary_percentage < 1:
            yield "model.rope_scaling needs model.rotary_percentage=1."


@dataclass(frozen=True, kw_only=True)
class GPTOptions(Options):
    reward_head: bool | None = None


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

    @property
    def has_tied_output(self) -> bool:
        return self.share_embeddings_and_output_weights

    def stored_keys(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value or key not in NEMO_BERT_KEYS}

    def stacks(self) -> dict[str, Stack]:
        return {"model": self}

    def problems(self) -> Iterator[str]:
        yield from Architecture.problems(self)
        if self.bert_binary_head and self.num_tokentypes < 2:
            yield "model.bert_binary_head needs model.num_tokentypes of 2 or more."


@dataclass(frozen=True, kw_only=True)
class BertOptions(Options):
    bert_binary_head: bool | None = None


@dataclass(frozen=True, kw_only=True)
class EncoderDecoderStack(Stack):
    normalization: Literal["layernorm", "rmsnorm"] = "rmsnorm"
    bias: bool = False
    position_embedding_type: Literal["learned_absolute", "relative"] = "relative"
    relative_attention_num_buckets: Count = 32
    relative_attention_max_distance: Count = 128
    normalize_attention_scores: bool = True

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


A = TypeVar("A", bound=Section)


def parse_architecture(schema: type[A], values: Mapping[str, Any], heading: str) -> A:
    problems: list[str] = []
    architecture = parse_section(schema, values, "model", problems)
    raise_problems(heading, problems or list(architecture.problems()))
    return architecture


TANH_FORMS = {"gelu": "gelu-tanh", "geglu": "geglu-tanh"}


def conflicts(requested: Mapping[str, Any], restored: Section, prefix: str = "model") -> Iterator[str]:
    """The architecture keys that the user set, and the restored model contradicts."""
    actual = flatten(asdict(restored), prefix)
    for key, value in flatten(requested, prefix).items():
        if key == "model.max_position_embeddings" and not getattr(restored, "has_learned_positions", True):
            continue  # Computed positions have no end.
        if key.endswith(".activation") and value in TANH_FORMS and actual.get(key) == TANH_FORMS[value]:
            continue  # NeMo has one name for both forms.
        if actual.get(key) != (tuple(value) if isinstance(value, list) else value):
            yield f"{key} is {value!r}, but the restored model has {actual.get(key)!r}. Leave it null."
