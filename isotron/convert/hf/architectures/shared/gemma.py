"""The keys that Gemma 2 and Gemma 3 share: norms on both sides of each sublayer, and their own scales."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import llama_like, windows
from isotron.convert.hf.tables import (
    GATED_ACTIVATIONS,
    ConfigRule,
    Fields,
    activation_key,
    fixed_keys,
    joined,
    renamed_keys,
)


def _read_scales(fields: Fields) -> dict[str, Any]:
    fields.require("use_bidirectional_attention", not fields["use_bidirectional_attention"], "causal attention")
    scalar = fields["query_pre_attn_scalar"]
    fields.require("query_pre_attn_scalar", scalar > 0, "a number above 0")
    return {"embedding_multiplier": fields["hidden_size"] ** 0.5, "softmax_scale": max(scalar, 1) ** -0.5}


def _write_scales(architecture: GPTArchitecture) -> dict[str, Any]:
    scale = architecture.softmax_scale
    return {"query_pre_attn_scalar": round(scale**-2) if scale else architecture.kv_channels}


BLOCK = joined(
    ConfigRule(_read_scales, _write_scales),
    llama_like.RMSNORM_WITHOUT_BIAS,
    activation_key("hidden_activation", GATED_ACTIVATIONS),
    windows.BY_LAYER_TYPE,
    fixed_keys(sublayer_norms="both", layernorm_zero_centered_gamma=True),
    renamed_keys(final_logit_softcapping="final_logit_softcapping"),
    # transformers reads `hidden_activation`, `sliding_window` and `layer_types` in place of the last three.
    inert_fields=["cache_implementation", "hidden_act", "sliding_window_size", "sliding_window_pattern"],
)
