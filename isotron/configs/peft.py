"""The keys under `model.peft`. An adapter-only save stores `LoraConfig`, so it is part of that format."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from isotron.configs.architecture import Architecture
from isotron.configs.limits import Width
from isotron.configs.section import Count, NonNegativeInt, Positive, Probability, Section

Target = Literal["attention_qkv", "attention_dense", "mlp_fc1", "mlp_fc2", "attention", "mlp", "all"]
InitMethod = Literal["xavier", "normal", "zero"]

TOKEN_ROWS = ".token_rows.update"
"""The suffix, after the embeddings' or the output layer's name, of the update to the trained tokens' rows."""

_MODULES: dict[Target, tuple[str, ...]] = {
    "attention_qkv": ("self_attention.linear_qkv", "cross_attention.linear_q", "cross_attention.linear_kv"),
    "attention_dense": ("self_attention.linear_proj", "cross_attention.linear_proj"),
    "mlp_fc1": ("mlp.linear_fc1", "mlp.experts.linear_fc1", "mlp.shared_experts.linear_fc1"),
    "mlp_fc2": ("mlp.linear_fc2", "mlp.experts.linear_fc2", "mlp.shared_experts.linear_fc2"),
}


def is_adapter(weight_name: str) -> bool:
    return weight_name.endswith((".lora_a", ".lora_b", TOKEN_ROWS))


def target_of(module: str) -> Target | None:
    """Return the target that adapts the module of that full name, if any does."""
    within_layer = re.sub(r"^(encoder|decoder)\.layers\.\d+\.", "", module)
    return next((target for target, names in _MODULES.items() if within_layer in names), None)


@dataclass(frozen=True, kw_only=True)
class LoraConfig(Section):
    """The adapters of a model, with the defaults filled in."""

    adapter_dim: Width = 32
    alpha: Positive | None = None
    adapter_dropout: Probability = 0.0
    target_modules: tuple[Target, ...] = ("all",)
    layer_selection: tuple[Count, ...] | None = None
    trainable_tokens: tuple[NonNegativeInt, ...] = ()
    """The ids whose rows are trained in the embeddings and in the output layer, in ascending order."""
    column_init_method: InitMethod = "xavier"
    row_init_method: InitMethod = "zero"

    @property
    def scale(self) -> float:
        return (self.alpha or self.adapter_dim) / self.adapter_dim

    @property
    def module_names(self) -> set[str]:
        """The names of the adapted modules within a layer."""
        chosen = [key for key in _MODULES if any(key.startswith(each) or each == "all" for each in self.target_modules)]
        return {name for key in chosen for name in _MODULES[key]}

    def adapts_layer(self, number: int) -> bool:
        return self.layer_selection is None or number in self.layer_selection

    def problems(self) -> Iterator[str]:
        if not self.target_modules or self.layer_selection == ():
            yield "model.peft.lora_tuning.target_modules and layer_selection must not be empty."
        if self.column_init_method == self.row_init_method == "zero":
            yield "model.peft.lora_tuning starts both matrices at zero, where they would never learn."
        if list(self.trainable_tokens) != sorted(set(self.trainable_tokens)):
            yield "trainable_tokens should be in ascending order."

    def fit_problems(self, architecture: Architecture) -> Iterator[str]:
        depth = max(stack.num_layers for stack in architecture.stacks().values())
        if max(self.layer_selection or [0]) > depth:
            yield f"model.peft.lora_tuning.layer_selection must lie between 1 and the model's {depth} layers."
        if self.adapter_dropout and architecture.has_experts and any("experts" in name for name in self.module_names):
            yield (
                "model.peft.lora_tuning.adapter_dropout is not available on experts. "
                "Set it to 0, or keep target_modules to attention."
            )


@dataclass(frozen=True, kw_only=True)
class LoraTuning(Section):
    """The keys under `model.peft.lora_tuning`. A null takes the restored adapters' value, or else the default."""

    adapter_dim: Width | None = None
    alpha: Positive | None = None
    adapter_dropout: Probability = 0.0
    target_modules: tuple[Target, ...] | None = None
    layer_selection: tuple[Count, ...] | None = None
    trainable_tokens: tuple[Annotated[str, Field(strict=True)] | NonNegativeInt, ...] | None = None
    column_init_method: InitMethod = "xavier"
    row_init_method: InitMethod = "zero"

    def filled(self) -> LoraConfig:
        """Replace nulls by the defaults. Tokens that only the model can turn into ids are left out."""
        values = {key: value for key, value in vars(self).items() if value is not None}
        ids = {token for token in self.trainable_tokens or () if isinstance(token, int)}
        values["trainable_tokens"] = tuple(sorted(ids))
        return LoraConfig(**values)

    def filled_for(self, architecture: Architecture) -> LoraConfig:
        """Fill in the defaults for new adapters. Experts cannot have `adapter_dropout`, so they are then left out."""
        if self.target_modules is None and self.adapter_dropout and architecture.has_experts:
            return replace(self.filled(), target_modules=("attention",))
        return self.filled()

    def fit_problems(self, architecture: Architecture) -> Iterator[str]:
        return self.filled_for(architecture).fit_problems(architecture)


NEMO_TUNING = LoraTuning(adapter_dim=32, target_modules=("attention_qkv",), trainable_tokens=())
"""NeMo's values. Many configs spell them out although they train no adapters."""


@dataclass(frozen=True, kw_only=True)
class PeftConfig(Section):
    peft_scheme: Literal["none", "lora", None] = None
    restore_from_path: str | None = None
    lora_tuning: LoraTuning = LoraTuning()

    def __post_init__(self) -> None:
        if self.peft_scheme is None:
            object.__setattr__(self, "peft_scheme", "lora" if self.restore_from_path else "none")
        given = {key: value for key, value in vars(self.lora_tuning).items() if value is not None}
        if self.peft_scheme == "none":  # Written out or not, these keys give the same run.
            object.__setattr__(self, "lora_tuning", replace(NEMO_TUNING, **given))

    @property
    def lora(self) -> LoraConfig | None:
        return self.lora_tuning.filled() if self.peft_scheme == "lora" else None

    def problems(self) -> Iterator[str]:
        if self.lora:
            yield from self.lora.problems()
        elif self.restore_from_path or self.lora_tuning not in (NEMO_TUNING, replace(NEMO_TUNING, alpha=32)):
            yield "The other keys under model.peft need model.peft.peft_scheme=lora."
