"""The layers that BERT shares with its relatives, and the heads that any encoder may have."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from isotron.configs.architecture import BertArchitecture, BertHead
from isotron.convert.hf.tables import (
    ACTIVATIONS,
    ConfigRule,
    Family,
    Fields,
    TensorRule,
    activation_key,
    joined,
    module_rules,
    renamed_keys,
)
from isotron.errors import first_few


def _check_fields(fields: Fields) -> dict[str, Any]:
    """Refuse relative positions, and warn of a head's dropout that training would not use."""
    if hasattr(fields.config, "position_embedding_type"):
        fields.require("position_embedding_type", fields["position_embedding_type"] == "absolute", "absolute")
    if (dropout := fields.get("classifier_dropout", None)) not in (None, fields["hidden_dropout_prob"]):
        fields.warnings.append(
            f"classifier_dropout is {dropout}. To train a head with that, set model.classifier_dropout={dropout}."
        )
    return {}


SIZES = joined(
    renamed_keys(
        num_layers="num_hidden_layers",
        hidden_size="hidden_size",
        ffn_hidden_size="intermediate_size",
        num_attention_heads="num_attention_heads",
        layernorm_epsilon="layer_norm_eps",
    ),
    activation_key("hidden_act"),
)
_SIZES_WITH_TYPES = joined(ConfigRule(_check_fields), SIZES, renamed_keys(num_tokentypes="type_vocab_size"))
_EMBEDDING_SIZES = renamed_keys(
    vocab_size="vocab_size",
    max_position_embeddings="max_position_embeddings",
    share_embeddings_and_output_weights="tie_word_embeddings",
)
_INERT_FIELDS = {
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout", "finetuning_task"),
    # Google's first configs have these, which nothing has ever read.
    *("directionality", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers"),
    *("pooler_size_per_head", "pooler_type"),
    # These are read together with sentence-transformers' own files.
    *("sentence_transformers", "sbert_ce_default_activation_function"),
}
_LABEL_CLASSES = {"classify": "ForSequenceClassification", "tag": "ForTokenClassification"}
_LABEL_HEAD = "classifier"
_ANSWER_HEAD = "qa_outputs"

WITHOUT_WORD_HEAD: Mapping[str, Any] = {
    "add_lm_head": False,
    "bert_binary_head": False,
    "share_embeddings_and_output_weights": True,
}


@dataclass(frozen=True)
class LayerNames:
    """A family's names for its list of layers, and for the modules in each."""

    stack: str
    qkv: tuple[str, str, str]
    projection: str
    attention_norm: str
    mlp: tuple[str, str]
    mlp_norm: str


POST_LN_LAYERS = LayerNames(
    stack="encoder.layer",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    projection="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    mlp=("intermediate.dense", "output.dense"),
    mlp_norm="output.LayerNorm",
)


@dataclass(frozen=True)
class Modules:
    """A family's names for the modules that differ between encoders."""

    body: str
    word_head: str
    word_dense: str
    word_norm: str
    sentence_head: str | None
    classifier_dense: str
    """The layer between a text's first token and its classifier. It is our pooler."""
    classifier_output: str
    word_activation: str | None = None
    """The masked-word head's activation, if it does not follow `hidden_act`."""
    word_output: str | None = None
    """The output layer, if it holds the head's only bias. Otherwise it is the head's `decoder`."""
    has_pooler: bool = True
    """False if the class without a head never has a pooler."""
    layers: LayerNames = POST_LN_LAYERS

    @property
    def decoder(self) -> str:
        return self.word_output or f"{self.word_head}.decoder"

    @property
    def pooler(self) -> str:
        return f"{self.body}.pooler.dense"

    @property
    def renames(self) -> dict[str, str]:
        return {
            r"LayerNorm\.gamma$": "LayerNorm.weight",
            r"LayerNorm\.beta$": "LayerNorm.bias",
            r"^(embeddings|encoder|transformer|pooler)\.": rf"{self.body}.\1.",
        }


def family(prefix: str, modules: Modules, *keys: ConfigRule, sizes: ConfigRule = _SIZES_WITH_TYPES) -> Family:
    """Describe a family whose class names start with `prefix`. `keys` add to `sizes`, which by default are BERT's."""
    heads = ConfigRule(partial(_read_heads, modules=modules), partial(_write_heads, prefix=prefix))
    common = joined(sizes, _EMBEDDING_SIZES, heads)
    # `_read_heads` warns of a head that is left out. An untied decoder has a bias of its own.
    inert = [
        rf"{modules.body}\.embeddings\.(position|token_type)_ids",
        rf"({modules.pooler}|{modules.word_dense}|{modules.word_norm}|{_LABEL_HEAD}|{_ANSWER_HEAD})\..*",
        rf"{modules.word_head}\.bias",
        rf"{modules.classifier_dense}\..*",
        *([rf"{modules.sentence_head}\..*"] if modules.sentence_head else []),
    ]
    # An untied model keeps a second output bias, which nothing reads.
    spare_bias = {} if modules.word_output else {f"{modules.word_head}.bias": f"{modules.decoder}.bias"}
    return Family(
        "bert",
        joined(common, *keys, inert_fields=_INERT_FIELDS),
        lambda parsed: _encoder_rules(parsed, modules.body, modules.layers) | _head_rules(parsed, modules),
        renames=modules.renames,
        inert_tensors="|".join(inert),
        tied_tensors={
            f"{modules.decoder}.weight": f"{modules.body}.embeddings.word_embeddings.weight",
            **{copy: original for original, copy in spare_bias.items()},
        },
        export_copies=lambda config: spare_bias,
    )


def _read_heads(fields: Fields, modules: Modules) -> dict[str, Any]:
    """Find the heads from the weights, since a config often names the class that its model was fine-tuned from."""
    class_name = next(iter(fields["architectures"] or ()), "")
    task = next((task for task, ending in _LABEL_CLASSES.items() if class_name.endswith(ending)), None)
    stored = _stored_heads(fields.tensors(), modules)
    if stored is None:
        stored = _usual_heads(class_name, modules)

    used: set[str | None] = {modules.pooler}  # Nothing is lost with a pooler that no head reads.
    if task and _LABEL_HEAD in stored:
        used |= {_LABEL_HEAD}
        keys = {**WITHOUT_WORD_HEAD, "add_pooler": task == "classify", "head": _label_head(fields, task)}
    elif modules.word_head in stored:
        used |= {modules.word_head, modules.sentence_head}
        keys = {"bert_binary_head": modules.sentence_head in stored}
    else:
        keys = {**WITHOUT_WORD_HEAD, "add_pooler": modules.pooler in stored}
    activation = modules.word_activation
    if "head" not in keys and activation and activation != ACTIVATIONS.get(fields["hidden_act"]):
        keys["lm_head_activation"] = activation
    if left_out := sorted(stored - used):
        fields.warnings.append(
            f"Isotron has no use for the head {first_few(left_out)} of this {class_name or 'model'}, "
            "so that is left out."
        )
    return keys


def _stored_heads(tensors: Collection[str], modules: Modules) -> set[str] | None:
    """Name the stored heads. Return None if the encoder is missing too, as when planning from a config alone."""
    if not any(re.search(r"\blayers?\.\d", name) for name in tensors):
        return None
    heads = filter(None, [modules.word_head, modules.sentence_head, _LABEL_HEAD, _ANSWER_HEAD])
    stored = {head for head in heads if any(name.startswith(f"{head}.") for name in tensors)}
    if not stored and f"{modules.word_dense}.weight" in tensors:  # A tied output layer without a bias stores nothing.
        stored = {modules.word_head}
    has_pooler = any(name.removeprefix(f"{modules.body}.").startswith("pooler.") for name in tensors)
    return stored | {modules.pooler} if has_pooler else stored


def _usual_heads(class_name: str, modules: Modules) -> set[str]:
    if class_name.endswith(tuple(_LABEL_CLASSES.values())):
        return {_LABEL_HEAD}
    if class_name.endswith("ForMaskedLM"):
        return {modules.word_head}
    if class_name.endswith("ForPreTraining") or not class_name:
        return set(filter(None, [modules.word_head, modules.sentence_head]))
    return {modules.pooler} if modules.has_pooler else set()


def _label_head(fields: Fields, task: str) -> dict[str, Any]:
    names = fields["id2label"]
    labels = [str(names[number]) for number in sorted(names)]
    fields.require("id2label", sorted(names) == list(range(len(names))), "outputs that are numbered from 0")
    fields.require("id2label", len(set(labels)) == len(labels), "a different name for each output")
    return {"task": task, "labels": labels, "problem_type": fields["problem_type"] if task == "classify" else None}


def _write_heads(architecture: BertArchitecture, prefix: str) -> dict[str, Any]:
    values: dict[str, Any] = {"architectures": [prefix + _class_ending(architecture)]}
    if head := label_head_of(architecture):
        values["id2label"] = {str(number): name for number, name in enumerate(head.labels)}
        values["label2id"] = {name: number for number, name in enumerate(head.labels)}
        values["problem_type"] = head.problem_type
    return values


def label_head_of(architecture: BertArchitecture) -> BertHead | None:
    head = architecture.head
    return head if head and head.task in _LABEL_CLASSES else None


def _class_ending(architecture: BertArchitecture) -> str:
    if head := label_head_of(architecture):
        return _LABEL_CLASSES[head.task]
    if not architecture.add_lm_head:
        return "Model"
    return "ForPreTraining" if architecture.bert_binary_head else "ForMaskedLM"


def as_exported(rules: dict[str, TensorRule], architecture: BertArchitecture) -> dict[str, TensorRule]:
    """Drop the body's prefix from the tensor names of an encoder without a head, as transformers does."""
    if _class_ending(architecture) != "Model":
        return rules
    return {
        name: replace(rule, sources=[source.partition(".")[2] for source in rule.sources])
        for name, rule in rules.items()
    }


def _encoder_rules(architecture: BertArchitecture, body: str, names: LayerNames) -> dict[str, TensorRule]:
    tables = {"word_embeddings": "embeddings.word_embeddings", "position_embeddings": "embeddings.position_embeddings"}
    if architecture.num_tokentypes:
        tables["tokentype_embeddings"] = "embeddings.token_type_embeddings"
    if architecture.has_relative_bias:
        tables["relative_bias"] = "encoder.relative_attention_bias"
    rules = {f"embedding.{ours}.weight": TensorRule([f"{body}.{theirs}.weight"]) for ours, theirs in tables.items()}
    if architecture.transformer_block_type == "post_ln":
        attention_norm, mlp_norm = "post_attention_layernorm", "post_mlp_layernorm"
        modules = {"embedding.layernorm": f"{body}.embeddings.LayerNorm"}
    else:
        attention_norm, mlp_norm = "input_layernorm", "pre_mlp_layernorm"
        modules = {"encoder.final_layernorm": f"{body}.encoder.ln"}
    for i in range(architecture.num_layers):
        ours = f"encoder.layers.{i}"
        theirs = f"{body}.{names.stack}.{i}"
        projections = [f"{theirs}.{name}" for name in names.qkv]
        heads = architecture.num_attention_heads
        rules |= module_rules(f"{ours}.self_attention.linear_qkv", projections, bias=True, groups=heads)
        modules |= {
            f"{ours}.self_attention.linear_proj": f"{theirs}.{names.projection}",
            f"{ours}.mlp.linear_fc1": f"{theirs}.{names.mlp[0]}",
            f"{ours}.mlp.linear_fc2": f"{theirs}.{names.mlp[1]}",
            f"{ours}.{attention_norm}": f"{theirs}.{names.attention_norm}",
            f"{ours}.{mlp_norm}": f"{theirs}.{names.mlp_norm}",
        }
    return rules | _rules_with_bias(modules)


def _head_rules(architecture: BertArchitecture, modules: Modules) -> dict[str, TensorRule]:
    head = label_head_of(architecture)
    if head and head.task == "classify":
        return _rules_with_bias({"pooler.dense": modules.classifier_dense, "classifier": modules.classifier_output})
    if head:
        return _rules_with_bias({"classifier": _LABEL_HEAD})
    if not architecture.add_lm_head:
        return _rules_with_bias({"pooler.dense": modules.pooler}) if architecture.add_pooler else {}

    rules = _rules_with_bias({"lm_head.dense": modules.word_dense, "lm_head.layer_norm": modules.word_norm})
    if architecture.bert_binary_head and modules.sentence_head:
        rules |= _rules_with_bias({"pooler.dense": modules.pooler, "binary_head": modules.sentence_head})
    return rules | output_rules(architecture, modules)


def output_rules(architecture: BertArchitecture, modules: Modules) -> dict[str, TensorRule]:
    """Make the rules for the masked-word head's output layer, if the model has one."""
    if not architecture.add_lm_head:
        return {}
    if not architecture.share_embeddings_and_output_weights:
        return module_rules("output_layer", modules.decoder, bias=architecture.output_bias)
    return {"output_layer.bias": TensorRule([f"{modules.word_head}.bias"])} if architecture.output_bias else {}


def _rules_with_bias(modules: Mapping[str, str]) -> dict[str, TensorRule]:
    rules: dict[str, TensorRule] = {}
    for ours, theirs in modules.items():
        rules |= module_rules(ours, theirs, bias=True)
    return rules
