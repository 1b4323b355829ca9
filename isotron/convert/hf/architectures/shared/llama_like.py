"""Llama's config fields and tensor names, which most later families have kept."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from isotron.configs.architecture import GPTArchitecture, LayerSettings
from isotron.convert.hf.architectures.shared import heads
from isotron.convert.hf.tables import (
    GATED_ACTIVATIONS,
    ConfigRule,
    Family,
    Fields,
    TensorRule,
    activation_key,
    fixed_keys,
    joined,
    module_rules,
    renamed_keys,
)

Rules = dict[str, TensorRule]
LayerRules = Callable[[GPTArchitecture, LayerSettings], Rules]
"""A function that makes the rules for one layer, with all names relative to that layer."""

_SIZES = renamed_keys(
    num_layers="num_hidden_layers",
    hidden_size="hidden_size",
    ffn_hidden_size="intermediate_size",
    num_attention_heads="num_attention_heads",
    num_query_groups="num_key_value_heads",
    max_position_embeddings="max_position_embeddings",
)
_OUTPUT_NORMS = {
    "attention_output_layernorm": "post_attention_layernorm",
    "mlp_output_layernorm": "post_feedforward_layernorm",
}
_NORMS = {
    "input": {"input_layernorm": "input_layernorm", "pre_mlp_layernorm": "post_attention_layernorm"},
    "output": _OUTPUT_NORMS,
    "both": {"input_layernorm": "input_layernorm", "pre_mlp_layernorm": "pre_feedforward_layernorm", **_OUTPUT_NORMS},
}
"""The names of a layer's norms, for each value of `sublayer_norms`."""


def _read_head_size(fields: Fields) -> dict[str, Any]:
    head_dim = fields.get("head_dim", None)  # Some configs do not declare it, but their layers look for it.
    return {"kv_channels": head_dim or fields["hidden_size"] // fields["num_attention_heads"]}


def _read_bias(fields: Fields) -> dict[str, Any]:
    fields.require("mlp_bias", fields["mlp_bias"] == fields["attention_bias"], "the value that attention_bias has")
    return {"bias": fields["attention_bias"]}


RMSNORM_WITHOUT_BIAS = joined(
    fixed_keys(normalization="rmsnorm", bias=False), renamed_keys(layernorm_epsilon="rms_norm_eps")
)
BLOCK = joined(RMSNORM_WITHOUT_BIAS, activation_key("hidden_act", GATED_ACTIVATIONS))
"""The rule for Llama's block: RMSNorm, a gated MLP and no biases."""
BIAS = ConfigRule(_read_bias, lambda ours: {"attention_bias": ours.bias, "mlp_bias": ours.bias})
"""The rule for a family that can have biases in both attention and the MLP."""


def norm_rules(architecture: GPTArchitecture) -> Rules:
    names = _NORMS[architecture.sublayer_norms]
    if architecture.qk_layernorm:
        names = names | {f"self_attention.{each}_layernorm": f"self_attn.{each}_norm" for each in "qk"}
    rules: Rules = {}
    for ours, theirs in names.items():
        rules |= _norm_rules(architecture, ours, theirs)
    return rules


def qkv_layout(architecture: GPTArchitecture) -> dict[str, Any]:
    groups = architecture.num_query_groups
    return {"groups": groups, "shares": (architecture.num_attention_heads // groups, 1, 1)}


def attention_rules(architecture: GPTArchitecture) -> Rules:
    projections = [f"self_attn.{each}_proj" for each in "qkv"]
    qkv_bias = architecture.bias or architecture.qkv_bias
    return {
        **module_rules("self_attention.linear_qkv", projections, bias=qkv_bias, **qkv_layout(architecture)),
        **module_rules("self_attention.linear_proj", "self_attn.o_proj", bias=architecture.bias),
    }


def mlp_rules(architecture: GPTArchitecture) -> Rules:
    inputs = ["mlp.gate_proj", "mlp.up_proj"] if architecture.is_gated else ["mlp.up_proj"]
    return {
        **module_rules("mlp.linear_fc1", inputs, bias=architecture.bias),
        **module_rules("mlp.linear_fc2", "mlp.down_proj", bias=architecture.bias),
    }


def dense_layer_rules(architecture: GPTArchitecture, layer: LayerSettings) -> Rules:
    return norm_rules(architecture) | attention_rules(architecture) | mlp_rules(architecture)


def rules(architecture: GPTArchitecture, layer_rules: LayerRules = dense_layer_rules) -> Rules:
    rules = heads.rules(architecture, "model.embed_tokens")
    rules |= _norm_rules(architecture, "decoder.final_layernorm", "model.norm")
    for index, layer in enumerate(architecture.layers):
        for name, rule in layer_rules(architecture, layer).items():
            sources = [f"model.layers.{index}.{source}" for source in rule.sources]
            rules[f"decoder.layers.{index}.{name}"] = replace(rule, sources=sources)
    return rules


def _norm_rules(architecture: GPTArchitecture, ours: str, theirs: str) -> Rules:
    return module_rules(ours, theirs, bias=architecture.normalization == "layernorm")


def family(
    prefix: str, *keys: ConfigRule, inert_fields: Collection[str] = (), layer_rules: LayerRules = dense_layer_rules
) -> Family:
    """Describe a family whose class names start with `prefix`. `keys` cover all but its sizes and its head."""
    head_size = ConfigRule(_read_head_size, lambda ours: {"head_dim": ours.kv_channels})
    return Family(
        "gpt",
        joined(_SIZES, head_size, heads.config_rule(prefix), *keys, inert_fields=["attention_dropout", *inert_fields]),
        partial(rules, layer_rules=layer_rules),
        renames={r"^(?!model\.|lm_head\.|score\.)": "model."},
        inert_tensors=r".*rotary_emb\.inv_freq",
        tied_tensors={"lm_head.weight": "model.embed_tokens.weight"},
    )
