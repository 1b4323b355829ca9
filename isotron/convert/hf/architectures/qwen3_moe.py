"""Qwen3-MoE: Qwen3 with experts in some layers or all, and a window in all or none."""

from dataclasses import replace
from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import experts, llama_like, windows
from isotron.convert.hf.tables import Fields

_INERT_FIELDS = (*experts.INERT_FIELDS, *windows.SWITCHES)


def _architecture(fields: Fields) -> dict[str, Any]:
    return {
        **llama_like.architecture(fields),
        **experts.qwen_architecture(fields),
        "model_type": "qwen3_moe",
        "qk_layernorm": True,
        "window_size": fields["sliding_window"],
    }


def _config(architecture: GPTArchitecture) -> dict[str, Any]:
    return {
        **llama_like.config(architecture, "Qwen3Moe"),
        **experts.qwen_config(architecture),
        "sliding_window": architecture.window_size,
        "use_sliding_window": architecture.window_size is not None,
    }


FAMILY = replace(
    llama_like.family(_architecture, _config, _INERT_FIELDS, experts.QWEN_NAMES.layer_rules),
    has_experts=True,
    unfuse=experts.QWEN_NAMES.unfuse,
)
