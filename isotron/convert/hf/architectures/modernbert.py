"""ModernBERT: a pre-LN encoder with RoPE and a gated MLP, in which most layers attend within a window.

An export spells its config both ways: transformers 4 reads a period and two bases, and transformers 5 reads
`layer_types` and `rope_parameters`.
"""

from dataclasses import replace
from itertools import chain
from typing import Any

from isotron.configs.architecture import BertArchitecture
from isotron.convert.hf.architectures.shared import bert_like
from isotron.convert.hf.architectures.shared.windows import FULL, SLIDING
from isotron.convert.hf.tables import (
    ACTIVATIONS,
    GATED_ACTIVATIONS,
    ConfigRule,
    Fields,
    TensorRule,
    activation_key,
    fixed_keys,
    joined,
    module_rules,
    renamed_keys,
    their_activation,
)

_EMBEDDINGS = "model.embeddings.tok_embeddings"
_MODULES = bert_like.Modules(
    body="model",
    word_head="decoder",
    word_dense="head.dense",
    word_norm="head.norm",
    word_output="decoder",
    sentence_head=None,
    classifier_dense="head.dense",
    classifier_output="classifier",
    has_pooler=False,
)
_SIZES = renamed_keys(
    num_layers="num_hidden_layers",
    hidden_size="hidden_size",
    ffn_hidden_size="intermediate_size",
    num_attention_heads="num_attention_heads",
    layernorm_epsilon="norm_eps",
    bias="attention_bias",
    norm_bias="norm_bias",
    output_bias="decoder_bias",
    pooler_bias="classifier_bias",
    classifier_pooling="classifier_pooling",
)
_DROPOUT_FIELDS = {
    "hidden_dropout": ("mlp_dropout",),
    "attention_dropout": ("attention_dropout",),
    "classify_dropout": ("classifier_dropout",),
    "tag_dropout": ("classifier_dropout",),
}
_INERT_FIELDS = (
    *chain(*_DROPOUT_FIELDS.values()),
    # These choose how to compute or to initialize, and not what.
    *("deterministic_flash_attn", "reference_compile", "repad_logits_with_grad", "initializer_cutoff_factor"),
    *("sparse_prediction", "sparse_pred_ignore_index"),
    # transformers turns these into the newer fields.
    *("global_attn_every_n_layers", "global_rope_theta", "local_rope_theta"),
    *("layer_norm_eps", "position_embedding_type"),  # The published configs have these, which nothing reads.
)


def _read(fields: Fields) -> dict[str, Any]:
    kinds, ropes = fields["layer_types"], fields["rope_parameters"]
    fields.require("layer_types", set(kinds) <= {FULL, SLIDING}, f"{FULL} and {SLIDING}")
    is_plain = all(ropes[kind]["rope_type"] == "default" for kind in (FULL, SLIDING))
    fields.require("rope_parameters", is_plain, "a RoPE that is not scaled")
    if fields["embedding_dropout"] != fields["mlp_dropout"]:
        fields.warnings.append(
            f"embedding_dropout is {fields['embedding_dropout']}, but training gives the embeddings "
            f"model.hidden_dropout, which defaults to mlp_dropout ({fields['mlp_dropout']})."
        )
    window = {
        "window_size": fields["local_attention"] // 2 + 1,
        "window_attn_skip_freq": [int(kind == SLIDING) for kind in kinds],
        "window_rotary_base": ropes[SLIDING]["rope_theta"],
    }
    return {
        "rotary_base": ropes[FULL]["rope_theta"],
        "mlp_bias": fields["mlp_bias"],
        "pooler_activation": fields.choose("classifier_activation", ACTIVATIONS),
        **(window if SLIDING in kinds else {}),
    }


def _write(architecture: BertArchitecture) -> dict[str, Any]:
    if architecture.rotary_base is None:
        return {}
    is_local = [layer.window_size is not None for layer in architecture.layers]
    bases = {FULL: architecture.rotary_base, SLIDING: architecture.window_rotary_base or architecture.rotary_base}
    return {
        "layer_types": [SLIDING if each else FULL for each in is_local],
        "rope_parameters": {kind: {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()},
        "global_attn_every_n_layers": [*is_local, False].index(False, 1),
        "global_rope_theta": bases[FULL],
        "local_rope_theta": bases[SLIDING],
        **({"local_attention": 2 * (architecture.window_size - 1)} if architecture.window_size else {}),
        "mlp_bias": architecture.has_mlp_bias,
        "classifier_activation": their_activation(architecture.pooler_activation),
    }


def _with_local_base(values: dict[str, Any]) -> dict[str, Any]:
    """Spell out a null `local_rope_theta`, which in transformers 4 stands for the global one."""
    if values.get("local_rope_theta", "absent") is None:
        return values | {"local_rope_theta": values.get("global_rope_theta", 160_000.0)}
    return values


def _rules(architecture: BertArchitecture) -> dict[str, TensorRule]:
    norms = {"embedding.layernorm": "model.embeddings.norm", "encoder.final_layernorm": "model.final_norm"}
    rules = module_rules("embedding.word_embeddings", _EMBEDDINGS, bias=False)
    for i, layer in enumerate(architecture.layers):
        ours, theirs = f"encoder.layers.{i}", f"model.layers.{i}"
        by_head = {"fused": 3, "groups": architecture.num_attention_heads}
        rules |= module_rules(
            f"{ours}.self_attention.linear_qkv", f"{theirs}.attn.Wqkv", bias=architecture.bias, **by_head
        )
        rules |= module_rules(f"{ours}.self_attention.linear_proj", f"{theirs}.attn.Wo", bias=architecture.bias)
        rules |= module_rules(f"{ours}.mlp.linear_fc1", f"{theirs}.mlp.Wi", bias=architecture.has_mlp_bias)
        rules |= module_rules(f"{ours}.mlp.linear_fc2", f"{theirs}.mlp.Wo", bias=architecture.has_mlp_bias)
        norms[f"{ours}.pre_mlp_layernorm"] = f"{theirs}.mlp_norm"
        if layer.has_input_norm:
            norms[f"{ours}.input_layernorm"] = f"{theirs}.attn_norm"
    if architecture.has_pooler:
        rules |= module_rules("pooler.dense", _MODULES.word_dense, bias=architecture.pooler_bias)
        norms["pooler.layer_norm"] = _MODULES.word_norm
    for ours, theirs in norms.items():
        rules |= module_rules(ours, theirs, bias=architecture.norm_bias)
    if architecture.has_labels:
        rules |= module_rules("classifier", _MODULES.classifier_output, bias=True)
    return rules | bert_like.output_rules(architecture, _MODULES)


_KEYS = joined(
    activation_key("hidden_activation", GATED_ACTIVATIONS),
    ConfigRule(_read, _write),
    fixed_keys(model_type="modernbert", num_tokentypes=0, first_norm_in_embeddings=True, pooler_in_every_head=True),
    fixed_keys(attention_output_dropout="attention", drops_inside_mlp=True),
    inert_fields=_INERT_FIELDS,
)
FAMILY = replace(
    bert_like.family("ModernBert", _MODULES, _KEYS, sizes=_SIZES),
    rules=_rules,
    renames={r"^(embeddings|layers|final_norm)\.": r"model.\1."},
    tied_tensors={"decoder.weight": f"{_EMBEDDINGS}.weight"},
    dropout_fields=_DROPOUT_FIELDS,
    usual_dropout=dict.fromkeys(("hidden_dropout", "attention_dropout"), 0.0),
    normalize_config=_with_local_base,
)
