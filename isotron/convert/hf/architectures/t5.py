"""T5 and Flan-T5."""

from typing import Any

from isotron.configs.architecture import EncoderDecoderArchitecture, EncoderDecoderStack
from isotron.convert.hf.tables import (
    ACTIVATIONS,
    GATED,
    GATED_ACTIVATIONS,
    ConfigRule,
    Family,
    Fields,
    TensorRule,
    joined,
    module_rules,
    renamed_keys,
    their_activation,
)

_STACK_SIZES = renamed_keys(
    hidden_size="d_model",
    ffn_hidden_size="d_ff",
    num_attention_heads="num_heads",
    kv_channels="d_kv",
    layernorm_epsilon="layer_norm_epsilon",
    relative_attention_num_buckets="relative_attention_num_buckets",
    relative_attention_max_distance="relative_attention_max_distance",
)
_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


def _read(fields: Fields) -> dict[str, Any]:
    stack = {
        **_STACK_SIZES.read(fields),
        "normalization": "rmsnorm",
        "activation": fields.choose("dense_act_fn", GATED_ACTIVATIONS if fields["is_gated_act"] else ACTIVATIONS),
        "bias": False,
        "position_embedding_type": "relative",
        "normalize_attention_scores": False,
    }
    # transformers marks every T5 as tied, and then unties those whose stored output layer differs.
    tensors = fields.tensors()
    embeddings = next((tensors[name] for name in _EMBEDDINGS if name in tensors), None)
    is_tied = "lm_head.weight" not in tensors or embeddings is None or tensors["lm_head.weight"].equal(embeddings)
    start = getattr(fields.config, "decoder_start_token_id", None)
    return {
        "encoder": stack | {"num_layers": fields["num_layers"]},
        "decoder": stack | {"num_layers": fields["num_decoder_layers"]},
        "vocab_size": fields["vocab_size"],
        "share_decoder_tokens_head_embeddings": is_tied,
        "decoder_start_token_id": fields["pad_token_id"] if start is None else start,
    }


def _write(architecture: EncoderDecoderArchitecture) -> dict[str, Any]:
    stack = architecture.encoder
    function = their_activation(stack.activation)
    is_gated = stack.activation in GATED.values()
    return {
        "architectures": ["T5ForConditionalGeneration"],
        **_STACK_SIZES.write(stack),
        "num_layers": stack.num_layers,
        "num_decoder_layers": architecture.decoder.num_layers,
        "vocab_size": architecture.vocab_size,
        "feed_forward_proj": f"gated-{function}" if is_gated else function,
        "dense_act_fn": function,
        # transformers scales the decoder's output exactly when this key is true.
        "tie_word_embeddings": architecture.scale_decoder_outputs,
        "decoder_start_token_id": architecture.decoder_start_token_id,
    }


def _rules(architecture: EncoderDecoderArchitecture) -> dict[str, TensorRule]:
    rules = {"embedding.word_embeddings.weight": TensorRule(["shared.weight"])}
    if not architecture.share_decoder_tokens_head_embeddings:
        rules["output_layer.weight"] = TensorRule(["lm_head.weight"])
    return rules | _stack_rules("encoder", architecture.encoder) | _stack_rules("decoder", architecture.decoder)


def _stack_rules(name: str, stack: EncoderDecoderStack) -> dict[str, TensorRule]:
    heads = stack.num_attention_heads
    mlp = "2" if name == "decoder" else "1"
    inputs = ["wi_0", "wi_1"] if stack.activation in GATED.values() else ["wi"]
    layer = {
        "input_layernorm": (["0.layer_norm"], 1),
        "self_attention.linear_qkv": ([f"0.SelfAttention.{each}" for each in "qkv"], heads),
        "self_attention.linear_proj": (["0.SelfAttention.o"], 1),
        "pre_mlp_layernorm": ([f"{mlp}.layer_norm"], 1),
        "mlp.linear_fc1": ([f"{mlp}.DenseReluDense.{each}" for each in inputs], 1),
        "mlp.linear_fc2": ([f"{mlp}.DenseReluDense.wo"], 1),
    }
    if name == "decoder":
        layer |= {
            "pre_cross_attn_layernorm": (["1.layer_norm"], 1),
            "cross_attention.linear_q": (["1.EncDecAttention.q"], 1),
            "cross_attention.linear_kv": ([f"1.EncDecAttention.{each}" for each in "kv"], heads),
            "cross_attention.linear_proj": (["1.EncDecAttention.o"], 1),
        }
    rules = {
        f"{name}.final_layernorm.weight": TensorRule([f"{name}.final_layer_norm.weight"]),
        f"{name}_positions.weight": TensorRule(
            [f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        ),
    }
    for i in range(stack.num_layers):
        for ours, (theirs, groups) in layer.items():
            sources = [f"{name}.block.{i}.layer.{each}" for each in theirs]
            rules |= module_rules(f"{name}.layers.{i}.{ours}", sources, bias=False, groups=groups)
    return rules


UNSCALED = ConfigRule(
    _read, _write, ["dropout_rate", "classifier_dropout", "initializer_factor", "n_positions", "feed_forward_proj"]
)
FAMILY = Family(
    "t5",
    joined(UNSCALED, ConfigRule(lambda fields: {"scale_decoder_outputs": fields["scale_decoder_outputs"]})),
    _rules,
    # A T5 that does not scale its output has this key false, and transformers 4 then ties nothing.
    export_copies=lambda config: {} if config["tie_word_embeddings"] else {"lm_head.weight": "shared.weight"},
    # Old checkpoints have a bias for cross-attention that nothing ever read.
    inert_tensors=r".*EncDecAttention\.relative_attention_bias\.weight",
    tied_tensors=dict.fromkeys((*_EMBEDDINGS[1:], "lm_head.weight"), "shared.weight"),
)
