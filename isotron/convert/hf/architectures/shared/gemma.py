"""What Gemma 2 and Gemma 3 share: norms on both sides of each sublayer, and scales of their own."""

from collections.abc import Callable
from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import llama_like, windows
from isotron.convert.hf.tables import Fields

INERT_FIELDS = ("cache_implementation", "hidden_act", "sliding_window_size", "sliding_window_pattern")
"""transformers reads `hidden_activation`, `sliding_window` and `layer_types` in place of the last three."""


def architecture(fields: Fields, read_rope: Callable[[Fields], dict[str, Any]]) -> dict[str, Any]:
    is_bidirectional = fields["use_bidirectional_attention"]
    fields.require("use_bidirectional_attention", not is_bidirectional, "causal attention")
    scalar = fields["query_pre_attn_scalar"]
    fields.require("query_pre_attn_scalar", scalar > 0, "a number above 0")
    return {
        **llama_like.architecture(fields, read_rope, activation_field="hidden_activation"),
        **windows.architecture(fields),
        "sublayer_norms": "both",
        "layernorm_zero_centered_gamma": True,
        "embedding_multiplier": fields["hidden_size"] ** 0.5,
        "softmax_scale": max(scalar, 1) ** -0.5,
        "final_logit_softcapping": fields["final_logit_softcapping"],
    }


def config(architecture: GPTArchitecture, prefix: str) -> dict[str, Any]:
    scale = architecture.softmax_scale
    return {
        **llama_like.config(architecture, prefix, activation_field="hidden_activation"),
        **windows.config(architecture),
        "query_pre_attn_scalar": round(scale**-2) if scale else architecture.kv_channels,
        "final_logit_softcapping": architecture.final_logit_softcapping,
    }
