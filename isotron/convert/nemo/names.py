"""Translates NeMo's weight names, legacy and mcore, to ours."""

import re

from isotron.convert.nemo.config import NemoConfig

SECOND_HALF = "mlp.linear_fc1_2"
"""The temporary name of a legacy gated MLP's up projection, until it is concatenated with the gate projection."""

_EMBEDDINGS = r"^embedding\.word_embeddings\."
_PROJECTOR = _EMBEDDINGS + r"adapter_layer\.(mm_projector_adapter\.mm_projector|mm_linear_adapter\.linear)"
# Substitutions, which apply in order.
_FOR_ALL = {
    r"^(bert_model\.)?(model\.|enc_dec_model\.)?(module\.)?(language_model\.)?": "",
    r"^transformer\.": "encoder.",
    r"\.attention\.": ".self_attention.",
    r"\.self_attention\.linear_qkv\.layer_norm_": ".input_layernorm.",
    r"\.mlp\.linear_fc1\.layer_norm_": ".pre_mlp_layernorm.",
    r"\.adapter_layer\.lora_kqv_adapter\.": ".linear_qkv.",
    r"\.adapter_layer\.lora_(q|kv)_adapter\.": r".linear_\1.",
    r"\.adapter_layer\.lora_dense_attention_adapter\.": ".linear_proj.",
    r"\.adapter_layer\.lora_hto4h_adapter\.": ".linear_fc1.",
    r"\.adapter_layer\.lora_4htoh_adapter\.": ".linear_fc2.",
    r"\.linear_in\.weight$": ".lora_a",
    r"\.linear_out\.weight$": ".lora_b",
    r"\.query_key_value\.": ".linear_qkv.",
    r"_attention\.dense\.": "_attention.linear_proj.",
    r"\.dense_h_to_4h\.": ".linear_fc1.",
    r"mlp\.dense_h_to_4h_2\.": f"{SECOND_HALF}.",
    r"\.dense_4h_to_h\.": ".linear_fc2.",
}
_GPT = {
    r"^encoder\.": "decoder.",
    _EMBEDDINGS + r"vision_encoder\.(vision_model\.)?": "vision_tower.",
    _PROJECTOR + r"\.2\.": "projector.linear_fc2.",
    _PROJECTOR + r"(\.0)?\.": "projector.linear_fc1.",
}
_BERT = {
    r"^lm_head\.layernorm\.": "lm_head.layer_norm.",
    r"^lm_head\.(output_layer\.)?(weight|bias)$": r"output_layer.\2",
    r"^encoder\.initial_layernorm\.": "embedding.layernorm.",
}
_T5 = {
    r"^enc_dec_model\.(encoder|decoder)\.model\.": r"\1.",
    r"^encoder_embedding\.word_embeddings\.": "embedding.word_embeddings.",
    r"^(encoder|decoder)_embedding\.position_embeddings\.": r"\1_positions.",
    r"^(encoder|decoder)_relative_position_embedding\.relative_position_embedding\.": r"\1_positions.",
    r"^(tokens_head|lm_head\.output_layer)\.": "output_layer.",
    r"\.inter_attention\.": ".cross_attention.",
    r"\.cross_attention\.query\.": ".cross_attention.linear_q.",
    r"\.cross_attention\.key_value\.": ".cross_attention.linear_kv.",
    r"^(decoder\..*)\.post_attention_layernorm\.": r"\1.pre_cross_attn_layernorm.",
    r"\.post_inter_attention_layernorm\.": ".pre_mlp_layernorm.",
}
_PRE_NORM = {r"\.post_attention_layernorm\.": ".pre_mlp_layernorm."}
_POST_NORM = {
    r"\.post_attention_layernorm\.": ".post_mlp_layernorm.",
    r"\.(input|post_att)_layernorm\.": ".post_attention_layernorm.",
}
_FOR_KIND = {"gpt": _GPT, "neva": _GPT, "bert": _BERT, "t5": _T5}

_NEVER_READ = re.compile(
    # Copies of the embeddings, and adapters that NeMo adds to the kind of attention that does not use them.
    r"(decoder_embedding\.)?word_embeddings\.weight|position_embeddings\.weight"
    r"|.*\.(cross_attention\.linear_qkv|self_attention\.linear_(q|kv))\.lora_[ab]"
)


def our_name(key: str, config: NemoConfig) -> str | None:
    """Translate a tensor's name, or return None if the model never reads that tensor."""
    norms = _POST_NORM if config.get("transformer_block_type") == "post_ln" else _PRE_NORM
    for table in (_FOR_ALL, _FOR_KIND[config.kind], norms):
        for pattern, replacement in table.items():
            key = re.sub(pattern, replacement, key)
    return None if _NEVER_READ.fullmatch(key) else key
