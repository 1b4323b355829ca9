"""transformers' BERT."""

from typing import Any

from isotron.configs.architecture import BertArchitecture
from isotron.convert.tables import ACTIVATIONS, Family, Fields, Rule, module_rules


def _architecture(fields: Fields) -> dict[str, Any]:
    if hasattr(fields.config, "position_embedding_type"):
        fields.require("position_embedding_type", fields["position_embedding_type"] == "absolute", "absolute")
    return {
        "num_layers": fields["num_hidden_layers"],
        "hidden_size": fields["hidden_size"],
        "ffn_hidden_size": fields["intermediate_size"],
        "num_attention_heads": fields["num_attention_heads"],
        "vocab_size": fields["vocab_size"],
        "max_position_embeddings": fields["max_position_embeddings"],
        "layernorm_epsilon": fields["layer_norm_eps"],
        "activation": fields.choose("hidden_act", ACTIVATIONS),
        "share_embeddings_and_output_weights": fields["tie_word_embeddings"],
        "num_tokentypes": fields["type_vocab_size"],
        "transformer_block_type": "post_ln",
        "bert_binary_head": "cls.seq_relationship.weight" in fields.tensors().names,  # The config does not say.
    }


def _rules(architecture: BertArchitecture) -> dict[str, Rule]:
    rules = {}
    for ours, theirs in (("word", "word"), ("position", "position"), ("tokentype", "token_type")):
        rules |= module_rules(f"embedding.{ours}_embeddings", f"bert.embeddings.{theirs}_embeddings", bias=False)
    modules = {
        "embedding.layernorm": "bert.embeddings.LayerNorm",
        "lm_head.dense": "cls.predictions.transform.dense",
        "lm_head.layer_norm": "cls.predictions.transform.LayerNorm",
    }
    if architecture.bert_binary_head:
        modules |= {"pooler.dense": "bert.pooler.dense", "binary_head": "cls.seq_relationship"}
    for i in range(architecture.num_layers):
        ours, theirs = f"encoder.layers.{i}", f"bert.encoder.layer.{i}"
        projections = [f"{theirs}.attention.self.{name}" for name in ("query", "key", "value")]
        heads = architecture.num_attention_heads
        rules |= module_rules(f"{ours}.self_attention.linear_qkv", projections, bias=True, groups=heads)
        modules |= {
            f"{ours}.self_attention.linear_proj": f"{theirs}.attention.output.dense",
            f"{ours}.post_attention_layernorm": f"{theirs}.attention.output.LayerNorm",
            f"{ours}.mlp.linear_fc1": f"{theirs}.intermediate.dense",
            f"{ours}.mlp.linear_fc2": f"{theirs}.output.dense",
            f"{ours}.post_mlp_layernorm": f"{theirs}.output.LayerNorm",
        }
    for ours, theirs in modules.items():
        rules |= module_rules(ours, theirs, bias=True)
    if architecture.share_embeddings_and_output_weights:
        return rules | {"output_layer.bias": Rule(["cls.predictions.bias"])}
    return rules | module_rules("output_layer", "cls.predictions.decoder", bias=True)


FAMILIES = {
    "bert": Family(
        "bert",
        _architecture,
        _rules,
        renames={r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"},
        inert_fields=frozenset({"hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"}),
        # A pooler is of no use without the head above it, and an untied decoder has a bias of its own.
        inert_tensors=r"bert\.embeddings\.(position|token_type)_ids|bert\.pooler\..*|cls\.predictions\.bias",
        tied_tensors={
            "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
            "cls.predictions.decoder.bias": "cls.predictions.bias",
        },
    )
}
