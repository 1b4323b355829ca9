"""GPT-2."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import heads
from isotron.convert.hf.tables import ConfigRule, Family, TensorRule, activation_key, joined, module_rules, renamed_keys

_DROPOUT = ("attn_pdrop", "embd_pdrop", "resid_pdrop")
_CLASSIFIER = ("type", "use_proj", "activation", "proj_to_labels", "first_dropout")
_KEYS = joined(
    heads.config_rule("GPT2", "LMHeadModel"),
    renamed_keys(
        num_layers="n_layer",
        hidden_size="n_embd",
        num_attention_heads="n_head",
        max_position_embeddings="n_positions",
        layernorm_epsilon="layer_norm_epsilon",
    ),
    activation_key("activation_function"),
    ConfigRule(
        lambda fields: {"ffn_hidden_size": fields["n_inner"] or 4 * fields["n_embd"]},
        # llama.cpp's converter reads n_ctx, the older name of n_positions.
        lambda ours: {"n_inner": ours.ffn_hidden_size, "n_ctx": ours.max_position_embeddings},
    ),
    inert_fields=["n_ctx", "reorder_and_upcast_attn", *_DROPOUT, *(f"summary_{name}" for name in _CLASSIFIER)],
)


def _rules(architecture: GPTArchitecture) -> dict[str, TensorRule]:
    rules = {
        **heads.rules(architecture, "transformer.wte"),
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


FAMILY = Family(
    "gpt",
    _KEYS,
    _rules,
    renames={r"^(?!transformer\.|lm_head\.|score\.)": "transformer."},
    inert_tensors=r".*\.attn\.(masked_)?bias",
    tied_tensors={"lm_head.weight": "transformer.wte.weight"},
)
