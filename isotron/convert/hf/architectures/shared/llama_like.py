"""Llama's config fields and tensor names, which most later families have kept."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from isotron.configs.architecture import GPTArchitecture, Layer
from isotron.convert.hf.architectures.shared import heads, rope
from isotron.convert.hf.tables import (
    GATED_ACTIVATIONS,
    Family,
    Fields,
    TensorRule,
    module_rules,
    their_activation,
    under_their_names,
)

Rules = dict[str, TensorRule]
LayerRules = Callable[[GPTArchitecture, Layer], Rules]
"""Gives the rules for one layer, with both sides' names as they are within it."""

_SIZES = heads.NAMES | {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "max_position_embeddings": "max_position_embeddings",
}
_OUTPUT_NORMS = {
    "attention_output_layernorm": "post_attention_layernorm",
    "mlp_output_layernorm": "post_feedforward_layernorm",
}
_NORMS = {
    "input": {"input_layernorm": "input_layernorm", "pre_mlp_layernorm": "post_attention_layernorm"},
    "output": _OUTPUT_NORMS,
    "both": {"input_layernorm": "input_layernorm", "pre_mlp_layernorm": "pre_feedforward_layernorm", **_OUTPUT_NORMS},
}
"""By `sublayer_norms`."""


def sizes(fields: Fields) -> dict[str, Any]:
    """With the head, too."""
    head_dim = fields.get("head_dim", None)  # Some configs lack it, but their layers look for it.
    kv_channels = head_dim or fields["hidden_size"] // fields["num_attention_heads"]
    return {**fields.renamed(_SIZES), "kv_channels": kv_channels, **heads.architecture(fields)}


def architecture(
    fields: Fields,
    read_rope: Callable[[Fields], dict[str, Any]] = rope.architecture,
    activation_field: str = "hidden_act",
) -> dict[str, Any]:
    """RMSNorm, RoPE, a gated MLP and no biases."""
    return {
        **sizes(fields),
        **read_rope(fields),
        "normalization": "rmsnorm",
        "layernorm_epsilon": fields["rms_norm_eps"],
        "activation": fields.choose(activation_field, GATED_ACTIVATIONS),
        "bias": False,
    }


def config(
    architecture: GPTArchitecture,
    prefix: str,
    activation_field: str = "hidden_act",
    epsilon_field: str = "rms_norm_eps",
) -> dict[str, Any]:
    return {
        **heads.config(architecture, prefix),
        **under_their_names(architecture, _SIZES),
        **rope.config(architecture),
        "head_dim": architecture.kv_channels,
        epsilon_field: architecture.layernorm_epsilon,
        activation_field: their_activation(architecture.activation),
    }


def bias(fields: Fields) -> dict[str, Any]:
    """For a family that can have biases in both attention and the MLP."""
    fields.require("mlp_bias", fields["mlp_bias"] == fields["attention_bias"], "the value that attention_bias has")
    return {"bias": fields["attention_bias"]}


def bias_config(architecture: GPTArchitecture) -> dict[str, Any]:
    return {"attention_bias": architecture.bias, "mlp_bias": architecture.bias}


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


def dense_layer_rules(architecture: GPTArchitecture, layer: Layer) -> Rules:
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
    architecture: Callable[[Fields], dict[str, Any]],
    config: Callable[[GPTArchitecture], dict[str, Any]],
    inert_fields: Iterable[str] = (),
    layer_rules: LayerRules = dense_layer_rules,
) -> Family:
    return Family(
        "gpt",
        architecture,
        partial(rules, layer_rules=layer_rules),
        config,
        renames={r"^(?!model\.|lm_head\.|score\.)": "model."},
        inert_fields=frozenset({"attention_dropout", *inert_fields}),
        inert_tensors=r".*rotary_emb\.inv_freq",
        tied_tensors={"lm_head.weight": "model.embed_tokens.weight"},
    )
