"""transformers' BERT, which is post-LN, and its MegatronBert, which is pre-LN."""

from dataclasses import replace
from functools import partial
from typing import Any

from isotron.configs.architecture import BertArchitecture
from isotron.convert.hf.tables import (
    ACTIVATIONS,
    Family,
    Fields,
    TensorRule,
    module_rules,
    their_activation,
    under_their_names,
)

_NAMES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_position_embeddings",
    "layernorm_epsilon": "layer_norm_eps",
    "share_embeddings_and_output_weights": "tie_word_embeddings",
    "num_tokentypes": "type_vocab_size",
}


def _architecture(fields: Fields) -> dict[str, Any]:
    if hasattr(fields.config, "position_embedding_type"):
        fields.require("position_embedding_type", fields["position_embedding_type"] == "absolute", "absolute")
    return {
        **fields.renamed(_NAMES),
        "activation": fields.choose("hidden_act", ACTIVATIONS),
        "transformer_block_type": "post_ln" if fields["model_type"] == "bert" else "pre_ln",
        # Only the weights tell whether there is a sentence head.
        "bert_binary_head": "cls.seq_relationship.weight" in fields.tensors(),
    }


def _config(prefix: str, architecture: BertArchitecture) -> dict[str, Any]:
    return {
        "architectures": [prefix + ("ForPreTraining" if architecture.bert_binary_head else "ForMaskedLM")],
        **under_their_names(architecture, _NAMES),
        "hidden_act": their_activation(architecture.activation),
    }


def _rules(architecture: BertArchitecture) -> dict[str, TensorRule]:
    rules: dict[str, TensorRule] = {}
    for ours, theirs in (("word", "word"), ("position", "position"), ("tokentype", "token_type")):
        rules |= module_rules(f"embedding.{ours}_embeddings", f"bert.embeddings.{theirs}_embeddings", bias=False)
    is_post_norm = architecture.transformer_block_type == "post_ln"
    norms = {"post_attention_layernorm": "attention.output.LayerNorm", "post_mlp_layernorm": "output.LayerNorm"}
    modules = {"embedding.layernorm": "bert.embeddings.LayerNorm"}
    if not is_post_norm:
        norms = {"input_layernorm": "attention.ln", "pre_mlp_layernorm": "ln"}
        modules = {"encoder.final_layernorm": "bert.encoder.ln"}
    modules |= {
        "lm_head.dense": "cls.predictions.transform.dense",
        "lm_head.layer_norm": "cls.predictions.transform.LayerNorm",
    }
    if architecture.bert_binary_head:
        modules |= {"pooler.dense": "bert.pooler.dense", "binary_head": "cls.seq_relationship"}
    for i in range(architecture.num_layers):
        ours = f"encoder.layers.{i}"
        theirs = f"bert.encoder.layer.{i}"
        projections = [f"{theirs}.attention.self.{name}" for name in ("query", "key", "value")]
        heads = architecture.num_attention_heads
        rules |= module_rules(f"{ours}.self_attention.linear_qkv", projections, bias=True, groups=heads)
        modules |= {
            f"{ours}.self_attention.linear_proj": f"{theirs}.attention.output.dense",
            f"{ours}.mlp.linear_fc1": f"{theirs}.intermediate.dense",
            f"{ours}.mlp.linear_fc2": f"{theirs}.output.dense",
            **{f"{ours}.{our_norm}": f"{theirs}.{their_norm}" for our_norm, their_norm in norms.items()},
        }
    for ours, theirs in modules.items():
        rules |= module_rules(ours, theirs, bias=True)
    if architecture.share_embeddings_and_output_weights:
        return rules | {"output_layer.bias": TensorRule(["cls.predictions.bias"])}
    return rules | module_rules("output_layer", "cls.predictions.decoder", bias=True)


FAMILY = Family(
    "bert",
    _architecture,
    _rules,
    partial(_config, "Bert"),
    renames={r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"},
    inert_fields=frozenset({"hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"}),
    # A pooler is of no use without the head above it, and an untied decoder has a bias of its own.
    inert_tensors=r"bert\.embeddings\.(position|token_type)_ids|bert\.pooler\..*|cls\.predictions\.bias",
    tied_tensors={
        "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
)
MEGATRON = replace(FAMILY, config=partial(_config, "MegatronBert"))
