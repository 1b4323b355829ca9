"""GPT-NeoX, as a family outside the package. It shares neither Llama's nor GPT-2's names for its tensors."""

from isotron.convert.hf.architectures.shared import heads, rope
from isotron.convert.hf.tables import ConfigRule, Family, activation_key, fixed_keys, joined, module_rules, renamed_keys

_LAYER = {
    "input_layernorm": "input_layernorm",
    "self_attention.linear_qkv": "attention.query_key_value",  # Its rows are already in Megatron's order.
    "self_attention.linear_proj": "attention.dense",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.linear_fc1": "mlp.dense_h_to_4h",
    "mlp.linear_fc2": "mlp.dense_4h_to_h",
}


def _check_residual(fields):
    fields.require("use_parallel_residual", not fields["use_parallel_residual"], "False")
    return {}


def _rules(architecture):
    rules = heads.rules(architecture, "gpt_neox.embed_in", output_layer="embed_out")
    rules |= module_rules("decoder.final_layernorm", "gpt_neox.final_layer_norm", bias=True)
    for i in range(architecture.num_layers):
        for ours, theirs in _LAYER.items():
            rules |= module_rules(f"decoder.layers.{i}.{ours}", f"gpt_neox.layers.{i}.{theirs}", bias=True)
    return rules


FAMILY = Family(
    "gpt",
    joined(
        heads.config_rule("GPTNeoX"),
        renamed_keys(
            num_layers="num_hidden_layers",
            hidden_size="hidden_size",
            ffn_hidden_size="intermediate_size",
            num_attention_heads="num_attention_heads",
            max_position_embeddings="max_position_embeddings",
            layernorm_epsilon="layer_norm_eps",
        ),
        activation_key("hidden_act"),
        rope.PARTIAL,
        fixed_keys(model_type="gpt_neox"),
        ConfigRule(
            _check_residual,
            lambda ours: {
                "use_parallel_residual": False,
                "rotary_pct": ours.rotary_percentage,
                "rotary_emb_base": ours.rotary_base,
            },
        ),
        inert_fields=["attention_dropout", "hidden_dropout", "classifier_dropout"],
    ),
    _rules,
    renames={r"^lm_head\.": "embed_out."},
    dropout_fields={"hidden_dropout": ["hidden_dropout"], "attention_dropout": ["attention_dropout"]},
)
