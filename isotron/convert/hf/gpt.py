"""GPT-2, Llama, Mistral, Qwen2 and Qwen3."""

from functools import partial
from typing import Any

from isotron.configs.architecture import ROPE_SCALING_KEYS, GPTArchitecture
from isotron.convert.hf.tables import (
    ACTIVATIONS,
    GATED,
    Family,
    Fields,
    TensorRule,
    module_rules,
    their_activation,
    under_their_names,
)

_SHARED_NAMES = {"vocab_size": "vocab_size", "share_embeddings_and_output_weights": "tie_word_embeddings"}
_GPT2_NAMES = _SHARED_NAMES | {
    "num_layers": "n_layer",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "layernorm_epsilon": "layer_norm_epsilon",
}
_LLAMA_NAMES = _SHARED_NAMES | {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "max_position_embeddings": "max_position_embeddings",
    "layernorm_epsilon": "rms_norm_eps",
}
_ROPE_KEYS = {kind: {"rope_type", *needed, *optional} for kind, (needed, optional) in ROPE_SCALING_KEYS.items()}


def _head(fields: Fields) -> dict[str, Any]:
    if not any(name.endswith("ForSequenceClassification") for name in fields["architectures"] or ()):
        return {}
    fields.require("num_labels", fields["num_labels"] == 1, "a classifier with one output, as a reward model")
    return {"reward_head": True, "share_embeddings_and_output_weights": True}


def _class_of(architecture: GPTArchitecture, prefix: str, language_head: str = "ForCausalLM") -> dict[str, Any]:
    if architecture.reward_head:
        return {"architectures": [f"{prefix}ForSequenceClassification"], "id2label": {"0": "reward"}}
    return {"architectures": [prefix + language_head]}


def _gpt2_architecture(fields: Fields) -> dict[str, Any]:
    return {
        **fields.renamed(_GPT2_NAMES),
        "ffn_hidden_size": fields["n_inner"] or 4 * fields["n_embd"],
        "activation": fields.choose("activation_function", ACTIVATIONS),
        **_head(fields),
    }


def _gpt2_config(architecture: GPTArchitecture) -> dict[str, Any]:
    return {
        **_class_of(architecture, "GPT2", "LMHeadModel"),
        **under_their_names(architecture, _GPT2_NAMES),
        "n_inner": architecture.ffn_hidden_size,
        "activation_function": their_activation(architecture.activation),
    }


def _gpt2_rules(architecture: GPTArchitecture) -> dict[str, TensorRule]:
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
    if ignored := sorted(rope.keys() - _ROPE_KEYS.get(rope["rope_type"], rope.keys())):
        fields.warnings.append(f"rope_parameters has {', '.join(ignored)}, which has no effect, as in transformers.")
        rope = {key: value for key, value in rope.items() if key not in ignored}
    gated = {theirs: GATED[ours] for theirs, ours in ACTIVATIONS.items() if ours in GATED}
    fields.read.add("head_dim")  # Qwen2's config lacks it, but its layers look for it.
    return {
        **fields.renamed(_LLAMA_NAMES),
        "kv_channels": getattr(fields.config, "head_dim", None)
        or fields["hidden_size"] // fields["num_attention_heads"],
        "normalization": "rmsnorm",
        "activation": fields.choose("hidden_act", gated),
        "bias": False,
        "position_embedding_type": "rope",
        "rotary_base": base,
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        **_head(fields),
    }


def _llama_like_config(prefix: str, architecture: GPTArchitecture) -> dict[str, Any]:
    window = architecture.window_size
    own: dict[str, Any] = {"sliding_window": window}
    if prefix == "Llama":
        own = dict.fromkeys(("attention_bias", "mlp_bias"), architecture.bias)
    elif prefix.startswith("Qwen"):
        own |= {"use_sliding_window": window is not None, "max_window_layers": 0}
    return {
        **_class_of(architecture, prefix),
        **under_their_names(architecture, _LLAMA_NAMES),
        "head_dim": architecture.kv_channels,
        "hidden_act": their_activation(architecture.activation),
        # In the older form, which every version of transformers reads.
        "rope_theta": architecture.rotary_base,
        "rope_scaling": architecture.rope_scaling,
        **own,
    }


def _llama_architecture(fields: Fields) -> dict[str, Any]:
    fields.require("mlp_bias", fields["mlp_bias"] == fields["attention_bias"], "the value that attention_bias has")
    return _llama_like_architecture(fields) | {"bias": fields["attention_bias"]}


def _mistral_architecture(fields: Fields) -> dict[str, Any]:
    return _llama_like_architecture(fields) | {"window_size": fields["sliding_window"]}


def _qwen_architecture(fields: Fields, **features: bool) -> dict[str, Any]:
    # transformers derives layer_types from use_sliding_window and max_window_layers.
    kinds = set(fields["layer_types"])
    fields.require("layer_types", len(kinds) == 1, "one kind of attention in all layers")
    window = fields["sliding_window"]
    return _llama_like_architecture(fields) | features | {"window_size": None if "full_attention" in kinds else window}


def _llama_rules(architecture: GPTArchitecture) -> dict[str, TensorRule]:
    rules = _vocabulary_rules(architecture, "model.embed_tokens")
    rules |= module_rules("decoder.final_layernorm", "model.norm", bias=False)
    bias = architecture.bias
    groups = architecture.num_query_groups
    shares = (architecture.num_attention_heads // groups, 1, 1)
    layer: dict[str, tuple[list[str], dict[str, Any]]] = {
        "input_layernorm": (["input_layernorm"], {"bias": False}),
        "self_attention.linear_qkv": (
            ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            {"bias": bias or architecture.qkv_bias, "groups": groups, "shares": shares},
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


def _vocabulary_rules(architecture: GPTArchitecture, embeddings: str) -> dict[str, TensorRule]:
    rules = module_rules("embedding.word_embeddings", embeddings, bias=False)
    if architecture.reward_head:
        rules |= module_rules("reward_head", "score", bias=False)
    elif not architecture.share_embeddings_and_output_weights:
        rules |= module_rules("output_layer", "lm_head", bias=False)
    return rules


def _llama_like(prefix: str, architecture: Any, *inert_fields: str) -> Family:
    return Family(
        "gpt",
        architecture,
        _llama_rules,
        partial(_llama_like_config, prefix),
        renames={r"^(?!model\.|lm_head\.|score\.)": "model."},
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
        _gpt2_config,
        renames={r"^(?!transformer\.|lm_head\.|score\.)": "transformer."},
        inert_fields=frozenset(
            {"n_ctx", "reorder_and_upcast_attn", *_GPT2_DROPOUT, *(f"summary_{x}" for x in _GPT2_CLASSIFIER)}
        ),
        inert_tensors=r".*\.attn\.(masked_)?bias",
        tied_tensors={"lm_head.weight": "transformer.wte.weight"},
    ),
    "llama": _llama_like("Llama", _llama_architecture, "pretraining_tp", "is_llama_config"),
    "mistral": _llama_like("Mistral", _mistral_architecture),
    "qwen2": _llama_like("Qwen2", lambda fields: _qwen_architecture(fields, qkv_bias=True), *_QWEN_WINDOW),
    "qwen3": _llama_like("Qwen3", lambda fields: _qwen_architecture(fields, qk_layernorm=True), *_QWEN_WINDOW),
}
