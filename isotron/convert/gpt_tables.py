"""GPT-2, Llama, Mistral, Qwen2 and Qwen3."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.tables import ACTIVATIONS, GATED, Family, Fields, Rule, module_rules


def _gpt2_architecture(fields: Fields) -> dict[str, Any]:
    return {
        "num_layers": fields["n_layer"],
        "hidden_size": fields["n_embd"],
        "ffn_hidden_size": fields["n_inner"] or 4 * fields["n_embd"],
        "num_attention_heads": fields["n_head"],
        "vocab_size": fields["vocab_size"],
        "max_position_embeddings": fields["n_positions"],
        "layernorm_epsilon": fields["layer_norm_epsilon"],
        "activation": fields.choose("activation_function", ACTIVATIONS),
        "share_embeddings_and_output_weights": fields["tie_word_embeddings"],
    }


def _gpt2_rules(architecture: GPTArchitecture) -> dict[str, Rule]:
    rules = {
        **_vocabulary_rules(architecture, "transformer.wte"),
        **module_rules("embedding.position_embeddings", "transformer.wpe", bias=False),
        **module_rules("decoder.final_layernorm", "transformer.ln_f", bias=True),
    }
    linear = {"transposed": True}  # GPT-2's Conv1D.
    layer: dict[str, tuple[str, dict[str, Any]]] = {
        "input_layernorm": ("ln_1", {}),
        "self_attention.linear_qkv": ("attn.c_attn", {**linear, "fused": 3, "groups": architecture.num_query_groups}),
        "self_attention.linear_proj": ("attn.c_proj", linear),
        "pre_mlp_layernorm": ("ln_2", {}),
        "mlp.linear_fc1": ("mlp.c_fc", linear),
        "mlp.linear_fc2": ("mlp.c_proj", linear),
    }
    for i in range(architecture.num_layers):
        for ours, (theirs, options) in layer.items():
            rules |= module_rules(f"decoder.layers.{i}.{ours}", f"transformer.h.{i}.{theirs}", bias=True, **options)
    return rules


def _llama_like_architecture(fields: Fields) -> dict[str, Any]:
    rope = {key: value for key, value in fields["rope_parameters"].items() if value is not None and key != "type"}
    base = rope.pop("rope_theta")
    fields.require("rope_parameters", rope.pop("partial_rotary_factor", 1) == 1, "a partial_rotary_factor of 1")
    gated = {theirs: GATED[ours] for theirs, ours in ACTIVATIONS.items() if ours in GATED}
    fields.read.add("head_dim")  # Qwen2's config lacks it, but its layers look for it.
    return {
        "num_layers": fields["num_hidden_layers"],
        "hidden_size": fields["hidden_size"],
        "ffn_hidden_size": fields["intermediate_size"],
        "num_attention_heads": fields["num_attention_heads"],
        "num_query_groups": fields["num_key_value_heads"],
        "kv_channels": getattr(fields.config, "head_dim", None)
        or fields["hidden_size"] // fields["num_attention_heads"],
        "vocab_size": fields["vocab_size"],
        "max_position_embeddings": fields["max_position_embeddings"],
        "normalization": "rmsnorm",
        "layernorm_epsilon": fields["rms_norm_eps"],
        "activation": fields.choose("hidden_act", gated),
        "bias": False,
        "position_embedding_type": "rope",
        "rotary_base": base,
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        "share_embeddings_and_output_weights": fields["tie_word_embeddings"],
    }


def _llama_architecture(fields: Fields) -> dict[str, Any]:
    fields.require("mlp_bias", fields["mlp_bias"] == fields["attention_bias"], "the value that attention_bias has")
    return _llama_like_architecture(fields) | {"bias": fields["attention_bias"]}


def _mistral_architecture(fields: Fields) -> dict[str, Any]:
    return _llama_like_architecture(fields) | {"window_size": fields["sliding_window"]}


def _qwen_architecture(fields: Fields, **features: bool) -> dict[str, Any]:
    kinds = set(fields["layer_types"])  # Which use_sliding_window and max_window_layers have gone into.
    fields.require("layer_types", len(kinds) == 1, "one kind of attention in all layers")
    window = fields["sliding_window"]
    return _llama_like_architecture(fields) | features | {"window_size": None if "full_attention" in kinds else window}


def _llama_rules(architecture: GPTArchitecture) -> dict[str, Rule]:
    rules = _vocabulary_rules(architecture, "model.embed_tokens")
    rules |= module_rules("decoder.final_layernorm", "model.norm", bias=False)
    bias = architecture.bias
    layer: dict[str, tuple[list[str], dict[str, Any]]] = {
        "input_layernorm": (["input_layernorm"], {"bias": False}),
        "self_attention.linear_qkv": (
            ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            {"bias": bias or architecture.qkv_bias, "groups": architecture.num_query_groups},
        ),
        "self_attention.linear_proj": (["self_attn.o_proj"], {"bias": bias}),
        "pre_mlp_layernorm": (["post_attention_layernorm"], {"bias": False}),
        "mlp.linear_fc1": (["mlp.gate_proj", "mlp.up_proj"], {"bias": bias}),
        "mlp.linear_fc2": (["mlp.down_proj"], {"bias": bias}),
    }
    if architecture.qk_layernorm:
        layer["self_attention.q_layernorm"] = (["self_attn.q_norm"], {"bias": False})
        layer["self_attention.k_layernorm"] = (["self_attn.k_norm"], {"bias": False})
    for i in range(architecture.num_layers):
        for ours, (theirs, options) in layer.items():
            rules |= module_rules(f"decoder.layers.{i}.{ours}", [f"model.layers.{i}.{x}" for x in theirs], **options)
    return rules


def _vocabulary_rules(architecture: GPTArchitecture, embeddings: str) -> dict[str, Rule]:
    rules = module_rules("embedding.word_embeddings", embeddings, bias=False)
    if not architecture.share_embeddings_and_output_weights:
        rules |= module_rules("output_layer", "lm_head", bias=False)
    return rules


def _llama_like(architecture: Any, *inert_fields: str) -> Family:
    return Family(
        "gpt",
        architecture,
        _llama_rules,
        renames={r"^(?!model\.|lm_head\.)": "model."},
        inert_fields=frozenset({"attention_dropout", *inert_fields}),
        inert_tensors=r".*rotary_emb\.inv_freq",
        tied_tensors={"lm_head.weight": "model.embed_tokens.weight"},
    )


_GPT2_DROPOUT = ("attn_pdrop", "embd_pdrop", "resid_pdrop")
_GPT2_CLASSIFIER = ("type", "use_proj", "activation", "proj_to_labels", "first_dropout")
_QWEN_WINDOW = ("use_sliding_window", "max_window_layers")

FAMILIES = {
    "gpt2": Family(
        "gpt",
        _gpt2_architecture,
        _gpt2_rules,
        renames={r"^(?!transformer\.|lm_head\.)": "transformer."},
        inert_fields=frozenset(
            {"n_ctx", "reorder_and_upcast_attn", *_GPT2_DROPOUT, *(f"summary_{x}" for x in _GPT2_CLASSIFIER)}
        ),
        inert_tensors=r".*\.attn\.(masked_)?bias",
        tied_tensors={"lm_head.weight": "transformer.wte.weight"},
    ),
    "llama": _llama_like(_llama_architecture, "pretraining_tp", "is_llama_config"),
    "mistral": _llama_like(_mistral_architecture),
    "qwen2": _llama_like(lambda fields: _qwen_architecture(fields, qkv_bias=True), *_QWEN_WINDOW),
    "qwen3": _llama_like(lambda fields: _qwen_architecture(fields, qk_layernorm=True), *_QWEN_WINDOW),
}
