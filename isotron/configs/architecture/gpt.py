"""The shape of a GPT, whose layers may differ in their window, their RoPE and their MLP."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from isotron.configs.architecture.common import DERIVED, Architecture, LayerSettings, Options, Stack
from isotron.configs.limits import MAX_EXPERTS_IN_ALL_LAYERS, ExpertCount, MLPWidth, Positions
from isotron.configs.section import Count, Positive, Share

Pattern = Count | tuple[Literal[0, 1], ...] | None
"""Marks some layers, with a 0 or a 1 for each or with a period. Parsing turns a period into the list."""

RewardPosition = Literal["end_of_text", "end_of_answer"]
"""The token at which a reward is read: the last one, as in transformers, or the answer's EOS or end marker."""

LAYER_PATTERNS: dict[str, tuple[int, Callable[[int, int], bool]]] = {
    "window_attn_skip_freq": (1, lambda index, period: (index + 1) % period != 0),
    "no_rope_freq": (0, lambda index, period: (index + 1) % period == 0),
    "moe_layer_freq": (1, lambda index, period: index % period == 0),
}
"""Each pattern's default mark, and the rule for which layers a period marks. Both are megatron-core's."""

ORIGINAL_LENGTH = "original_max_position_embeddings"
ROPE_SCALING_KEYS = {
    "linear": ({"factor"}, set()),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor", ORIGINAL_LENGTH}, set()),
    "yarn": (
        {"factor", ORIGINAL_LENGTH},
        {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
    ),
    "longrope": ({"short_factor", "long_factor", ORIGINAL_LENGTH}, {"factor", "attention_factor"}),
}
"""The required and the optional keys of each kind of `model.rope_scaling`, under transformers' names."""

_ROPE_KEYS = ("rotary_base", "rotary_percentage", "rope_scaling", "no_rope_freq", "window_rotary_base")
_WINDOW_KEYS = ("window_attn_skip_freq", "window_rotary_base")
_EXPERT_KEYS = (
    *("moe_layer_freq", "moe_router_topk", "moe_router_pre_softmax", "moe_ffn_hidden_size"),
    *("moe_shared_expert_intermediate_size", "moe_shared_expert_gate"),
)


@dataclass(frozen=True, kw_only=True)
class GPTArchitecture(Stack, Architecture):
    share_embeddings_and_output_weights: bool = True
    qkv_bias: bool = False
    qk_layernorm: bool = False
    position_embedding_type: Literal["learned_absolute", "rope"] = "learned_absolute"
    rotary_base: Positive = 10000.0
    rotary_percentage: Share = 1.0
    rope_scaling: dict[str, Any] | None = None
    window_size: Positions | None = None

    window_attn_skip_freq: Pattern = None
    """Marks the layers that have the window."""
    window_rotary_base: Positive | None = None
    """Gives the layers that have the window a RoPE of their own, which is never scaled."""
    no_rope_freq: Pattern = None
    """Marks the layers without RoPE."""
    layer_types: tuple[str, ...] | None = None
    """The name of each layer's token mixer. None means attention in all."""

    qk_layernorm_across_heads: bool = False
    """Uses one norm over all heads' channels, instead of one norm for each head."""
    sublayer_norms: Literal["input", "output", "both"] = "input"
    layernorm_zero_centered_gamma: bool = False
    """A norm's gain is 1 plus its weight."""
    softmax_scale: Positive | None = None
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0
    """Divides the logits."""

    num_moe_experts: ExpertCount | None = None
    moe_layer_freq: Pattern = None
    """Marks the layers that have experts."""
    moe_router_topk: Count = 2
    moe_router_pre_softmax: bool = False
    """The chosen experts keep the probabilities that they have among all, which then add up to less than 1."""
    moe_ffn_hidden_size: MLPWidth | None = None
    moe_shared_expert_intermediate_size: MLPWidth | None = None
    moe_shared_expert_gate: bool = False

    reward_head: bool = field(default=False, metadata=DERIVED)
    reward_position: RewardPosition = field(default="end_of_answer", metadata=DERIVED)
    reward_pad_token_id: int | None = field(default=None, metadata=DERIVED)
    """An imported reward model's padding. transformers skips it at a text's end, even if it is also the EOS."""
    head: dict[str, Any] | None = field(default=None, metadata=DERIVED)
    """The `name` and the sizes of any other task's head."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, (default, is_marked) in LAYER_PATTERNS.items():
            marks = getattr(self, key)
            if isinstance(marks, int):
                marks = [int(is_marked(index, marks)) for index in range(self.num_layers)]
            is_default = marks is None or list(marks) == [default] * self.num_layers
            object.__setattr__(self, key, None if is_default else tuple(marks))
        types = tuple(self.layer_types or ())
        object.__setattr__(self, "layer_types", None if types in ((), ("attention",) * self.num_layers) else types)
        if self.num_moe_experts and self.moe_ffn_hidden_size is None:
            object.__setattr__(self, "moe_ffn_hidden_size", self.ffn_hidden_size)

    @property
    def layers(self) -> list[LayerSettings]:
        return [self._layer(index) for index in range(self.num_layers)]

    def _layer(self, index: int) -> LayerSettings:
        def is_marked(key: str) -> bool:
            marks = getattr(self, key)
            return bool(LAYER_PATTERNS[key][0] if marks is None else marks[index])

        window_size = self.window_size if is_marked("window_attn_skip_freq") else None
        own_base = self.window_rotary_base if window_size else None
        has_rope = self.position_embedding_type == "rope" and not is_marked("no_rope_freq")
        return LayerSettings(
            window_size=window_size,
            rotary_base=(own_base or self.rotary_base) if has_rope else None,
            is_rope_scaled=has_rope and own_base is None and self.rope_scaling is not None,
            has_experts=self.has_experts and is_marked("moe_layer_freq"),
            type=self.layer_types[index] if self.layer_types else LayerSettings.type,
        )

    @property
    def has_experts(self) -> bool:
        return self.num_moe_experts is not None

    @property
    def has_tied_output(self) -> bool:
        return self.share_embeddings_and_output_weights

    @property
    def predicts_tokens(self) -> bool:
        return not self.reward_head and self.head is None

    @property
    def has_learned_positions(self) -> bool:
        return self.position_embedding_type == "learned_absolute"

    @property
    def position_limit(self) -> int | None:
        """The maximum sequence length. Beyond its original length, LongRoPE would change earlier tokens' angles too."""
        if self.rope_scaling and self.rope_scaling["rope_type"] == "longrope":
            return int(self.rope_scaling[ORIGINAL_LENGTH])
        return super().position_limit

    @property
    def position_limit_key(self) -> str:
        return super().position_limit_key if self.has_learned_positions else f"model.rope_scaling.{ORIGINAL_LENGTH}"

    @property
    def rotary_channels(self) -> int:
        return int(self.kv_channels * self.rotary_percentage)

    @property
    def split_sizes(self) -> dict[str, int]:
        own = {key: getattr(self, key) for key in ("moe_ffn_hidden_size", "moe_shared_expert_intermediate_size")}
        return super().split_sizes | {key: size for key, size in own.items() if size}

    def stacks(self) -> dict[str, Stack]:
        return {"model": self}

    def problems(self) -> Iterator[str]:
        yield from Architecture.problems(self)
        yield from self._rope_problems()
        yield from self._expert_problems()
        if self.window_size is None:
            yield from self._set_without(_WINDOW_KEYS, "model.window_size")
        if not self.qk_layernorm:
            yield from self._set_without(["qk_layernorm_across_heads"], "model.qk_layernorm=true")
        elif self.normalization != "rmsnorm":
            yield from self._set_without(["qk_layernorm_across_heads"], "model.normalization=rmsnorm")
        if self.layer_types and len(self.layer_types) != self.num_layers:
            yield f"model.layer_types has {len(self.layer_types)} entries, but the model has {self.num_layers} layers."
        for key, (default, _) in LAYER_PATTERNS.items():
            marks = getattr(self, key)
            if marks is not None and len(marks) != self.num_layers:
                yield f"model.{key} has {len(marks)} entries, but the model has {self.num_layers} layers."
            elif marks is not None and default and not any(marks):
                yield f"model.{key} marks no layer."

    def _rope_problems(self) -> Iterator[str]:
        rotated = self.rotary_channels
        if self.position_embedding_type != "rope":
            yield from self._set_without(_ROPE_KEYS, "model.position_embedding_type=rope")
        elif rotated % 2 or not rotated:
            yield f"RoPE rotates pairs of channels, but model.kv_channels x model.rotary_percentage is {rotated}."
        elif self.rope_scaling is not None:
            yield from _rope_scaling_problems(self.rope_scaling, rotated)

    def _expert_problems(self) -> Iterator[str]:
        if self.num_moe_experts is None:
            yield from self._set_without(_EXPERT_KEYS, "model.num_moe_experts of 2 or more")
            return
        if (total := self.num_layers * self.num_moe_experts) > MAX_EXPERTS_IN_ALL_LAYERS:
            yield (
                f"model.num_layers x model.num_moe_experts is {total:,}, "
                f"but the limit is {MAX_EXPERTS_IN_ALL_LAYERS:,}."
            )
        if self.moe_router_topk > self.num_moe_experts:
            yield (
                f"model.moe_router_topk ({self.moe_router_topk}) is above "
                f"model.num_moe_experts ({self.num_moe_experts})."
            )
        if self.moe_shared_expert_intermediate_size is None:
            yield from self._set_without(["moe_shared_expert_gate"], "model.moe_shared_expert_intermediate_size")

    def _set_without(self, keys: Iterable[str], needed: str) -> Iterator[str]:
        for key in keys:
            if getattr(self, key) != getattr(GPTArchitecture, key):
                yield f"model.{key} needs {needed}."


@dataclass(frozen=True, kw_only=True)
class GPTOptions(Options):
    reward_head: bool | None = None
    reward_position: Literal["auto", RewardPosition] | None = None
    """The token at which the reward is read. With auto or null, a restored reward model keeps its own position.

    A new head gets end_of_text with auto, and end_of_answer with null.
    """

    def problems(self) -> Iterator[str]:
        if self.reward_position not in (None, "auto") and not self.reward_head:
            yield "model.reward_position needs model.reward_head=true."


def _rope_scaling_problems(scaling: Mapping[str, Any], rotary_channels: int) -> Iterator[str]:
    scaling = dict(scaling)
    kind = str(scaling.pop("rope_type", None))
    if kind not in ROPE_SCALING_KEYS:
        # The other kinds change with the longest sequence in a batch, and so with how it is split.
        yield f"model.rope_scaling.rope_type is {kind!r}, but should be linear, llama3, yarn or longrope."
        return
    required, optional = ROPE_SCALING_KEYS[kind]
    pairs = rotary_channels // 2
    for key in sorted(required - set(scaling)):
        yield f"model.rope_scaling.{key} is needed for {kind} scaling."
    for key, value in scaling.items():
        if key not in required | optional:
            yield f"model.rope_scaling.{key} is not a key of {kind} scaling."
        elif key in ("short_factor", "long_factor"):
            if not (isinstance(value, list | tuple) and len(value) == pairs and all(map(_is_positive, value))):
                yield f"model.rope_scaling.{key} should be a list of {pairs} positive numbers, one for each pair."
        elif not isinstance(value, int | float):
            yield f"model.rope_scaling.{key} is {value!r}, but should be a number."
        elif key == ORIGINAL_LENGTH and (value < 1 or value % 1):
            yield f"model.rope_scaling.{key} is {value!r}, but should be a whole number of tokens."
        elif key == "factor" and not _is_positive(value):
            yield f"model.rope_scaling.{key} is {value!r}, but should be above 0."


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and value > 0
