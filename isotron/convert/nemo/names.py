"""Translates NeMo's weight names, legacy and mcore, to ours, and lists the weights that an architecture has."""

import re
from collections.abc import Iterator

from isotron.configs.architecture import (
    Architecture,
    BertArchitecture,
    EncoderDecoderArchitecture,
    GPTArchitecture,
    Stack,
)
from isotron.configs.vision import NevaArchitecture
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


def weight_names(architecture: Architecture) -> set[str]:
    """List the names of an architecture's weights, except those of a vision tower."""
    return {
        f"{module}.{kind}"
        for module, has_bias in _modules(architecture)
        for kind in (("weight", "bias") if has_bias else ("weight",))
    } | _output_layer(architecture)


def _modules(architecture: Architecture) -> Iterator[tuple[str, bool]]:
    """Yield each module's name, and whether it has a bias."""
    yield "embedding.word_embeddings", False
    if isinstance(architecture, EncoderDecoderArchitecture):
        for name, stack in (("encoder", architecture.encoder), ("decoder", architecture.decoder)):
            yield f"{name}_positions", False
            yield from _stack_modules(name, stack, has_cross_attention=name == "decoder")
        return
    if architecture.has_learned_positions:
        yield "embedding.position_embeddings", False
    if isinstance(architecture, GPTArchitecture):
        yield from _stack_modules("decoder", architecture)
    if isinstance(architecture, NevaArchitecture):
        yield "projector.linear_fc1", True
        if architecture.projector != "linear":
            yield "projector.linear_fc2", True
    if isinstance(architecture, BertArchitecture):
        yield "embedding.tokentype_embeddings", False
        yield from _stack_modules("encoder", architecture)
        yield "lm_head.dense", True
        yield "lm_head.layer_norm", architecture.normalization == "layernorm"
        if architecture.bert_binary_head:
            yield from (("pooler.dense", True), ("binary_head", True))


def _stack_modules(name: str, stack: Stack, has_cross_attention: bool = False) -> Iterator[tuple[str, bool]]:
    norm_has_bias = stack.normalization == "layernorm"
    is_post_norm = isinstance(stack, BertArchitecture) and stack.transformer_block_type == "post_ln"
    norms = ["post_attention", "post_mlp"] if is_post_norm else ["input", "pre_mlp"]
    linears = ["self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2"]
    if has_cross_attention:
        norms.append("pre_cross_attn")
        linears += [f"cross_attention.linear_{each}" for each in ("q", "kv", "proj")]
    if isinstance(stack, GPTArchitecture) and stack.qk_layernorm:
        norms += ["self_attention.q", "self_attention.k"]
    qkv_has_bias = stack.bias or (isinstance(stack, GPTArchitecture) and stack.qkv_bias)
    for layer in (f"{name}.layers.{i}" for i in range(stack.num_layers)):
        yield f"{layer}.self_attention.linear_qkv", qkv_has_bias
        yield from ((f"{layer}.{linear}", stack.bias) for linear in linears)
        yield from ((f"{layer}.{norm}_layernorm", norm_has_bias) for norm in norms)
    if is_post_norm:
        yield "embedding.layernorm", norm_has_bias
    if not is_post_norm or (isinstance(stack, BertArchitecture) and stack.post_ln_final_norm):
        yield f"{name}.final_layernorm", norm_has_bias


def _output_layer(architecture: Architecture) -> set[str]:
    has_bias = isinstance(architecture, BertArchitecture) or getattr(architecture, "tokens_head_bias", False)
    weight = set() if architecture.has_tied_output else {"output_layer.weight"}
    return weight | ({"output_layer.bias"} if has_bias else set())
