"""The keys under `model.peft`. An adapter-only save stores `LoraConfig`, so it is part of that format."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from isotron.configs.architecture import Architecture
from isotron.configs.section import Count, Positive, Probability, Section

Target = Literal["attention_qkv", "attention_dense", "mlp_fc1", "mlp_fc2", "attention", "mlp", "all"]

_MODULES: dict[Target, tuple[str, ...]] = {
    "attention_qkv": ("self_attention.linear_qkv", "cross_attention.linear_q", "cross_attention.linear_kv"),
    "attention_dense": ("self_attention.linear_proj", "cross_attention.linear_proj"),
    "mlp_fc1": ("mlp.linear_fc1", "mlp.experts.linear_fc1", "mlp.shared_experts.linear_fc1"),
    "mlp_fc2": ("mlp.linear_fc2", "mlp.experts.linear_fc2", "mlp.shared_experts.linear_fc2"),
}


def is_adapter(weight_name: str) -> bool:
    return weight_name.endswith((".lora_a", ".lora_b"))


def target_of(module: str) -> Target | None:
    """The target that adapts the module of that full name, if any does."""
    within_layer = re.sub(r"^(encoder|decoder)\.layers\.\d+\.", "", module)
    return next((target for target, names in _MODULES.items() if within_layer in names), None)


@dataclass(frozen=True, kw_only=True)
class LoraConfig(Section):
    adapter_dim: Count = 32
    alpha: Positive | None = None
    adapter_dropout: Probability = 0.0
    target_modules: tuple[Target, ...] = ("attention_qkv",)
    layer_selection: tuple[Count, ...] | None = None
    column_init_method: Literal["xavier", "normal", "zero"] = "xavier"
    row_init_method: Literal["xavier", "normal", "zero"] = "zero"

    @property
    def scale(self) -> float:
        return (self.alpha or self.adapter_dim) / self.adapter_dim

    @property
    def module_names(self) -> set[str]:
        """Within a layer."""
        chosen = [key for key in _MODULES if any(key.startswith(each) or each == "all" for each in self.target_modules)]
        return {name for key in chosen for name in _MODULES[key]}

    def adapts_layer(self, number: int) -> bool:
        return self.layer_selection is None or number in self.layer_selection

    def problems(self) -> Iterator[str]:
        if not self.target_modules or self.layer_selection == ():
            yield "model.peft.lora_tuning.target_modules and layer_selection must not be empty."
        if self.column_init_method == self.row_init_method == "zero":
            yield "model.peft.lora_tuning starts both matrices at zero, where they would never learn."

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
class PeftConfig(Section):
    peft_scheme: Literal["none", "lora", None] = "none"
    restore_from_path: str | None = None
    lora_tuning: LoraConfig = LoraConfig()

    @property
    def lora(self) -> LoraConfig | None:
        return self.lora_tuning if self.peft_scheme == "lora" else None

    def problems(self) -> Iterator[str]:
        if self.lora:
            yield from self.lora.problems()
        elif self.restore_from_path or self.lora_tuning not in (LoraConfig(), LoraConfig(alpha=32)):
            yield "The other keys under model.peft need model.peft.peft_scheme=lora."
