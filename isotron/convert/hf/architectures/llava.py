"""LLaVA: a vision tower, a projector and a GPT."""

from dataclasses import replace
from typing import Any

import torch

from isotron.configs.vision import NevaArchitecture
from isotron.convert.hf.architectures import gpt2, llama, mistral, qwen2, qwen3, vision
from isotron.convert.hf.tables import ConfigRule, Family, Fields, TensorRule, module_rules

LANGUAGE_MODELS = {
    "gpt2": gpt2.FAMILY,
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
}


def _read(fields: Fields) -> dict[str, Any]:
    model_type = fields["text_config"].model_type
    language = LANGUAGE_MODELS.get(model_type)
    fields.require("vision_feature_layer", isinstance(fields["vision_feature_layer"], int), "a single layer")
    if language is None:
        supported = ", ".join(LANGUAGE_MODELS)
        fields.problems.append(f"text_config is of a {model_type} model, but Isotron supports only {supported}.")
        fields.read |= {"vision_config", "tie_word_embeddings", "vision_feature_select_strategy"}
        return {}
    features = {
        "select_layer": fields["vision_feature_layer"],
        "class_token_length": int(fields["vision_feature_select_strategy"] == "default"),
    }
    return fields.part("text_config", language.config_rule) | {
        "share_embeddings_and_output_weights": fields["tie_word_embeddings"],
        "vision": vision.tower_of_pair(fields) | features,
        "projector": "linear" if _has_linear_projector(fields) else "mlp2x_gelu",
        "image_aspect_ratio": "pad" if vision.image_processor(fields).get("do_pad") else "square",
    }


def _has_linear_projector(fields: Fields) -> bool:
    """Detect an exported linear projector: two layers with no activation, of which the second is the identity."""
    if fields["projector_hidden_act"] != "linear":
        fields.require("projector_hidden_act", fields["projector_hidden_act"] == "gelu", "'gelu'")
        return False
    stored = FAMILY.as_in_rules(fields.tensors())
    weight, bias = (stored.get(f"multi_modal_projector.linear_2.{kind}") for kind in ("weight", "bias"))
    is_identity = weight is not None and torch.equal(weight.whole().float(), torch.eye(weight.shape[0]))
    is_linear = is_identity and bias is not None and not bias.whole().any()
    fields.require("projector_hidden_act", is_linear, "'gelu', unless linear_2 is the identity")
    return True


def _rules(architecture: NevaArchitecture) -> dict[str, TensorRule]:
    language = llama.FAMILY if architecture.position_embedding_type == "rope" else gpt2.FAMILY
    rules = {
        name: replace(
            rule, sources=[f"language_model.{each.replace('transformer.', 'model.')}" for each in rule.sources]
        )
        for name, rule in language.rules(architecture).items()
    }
    for i in (1,) if architecture.projector == "linear" else (1, 2):
        rules |= module_rules(f"projector.linear_fc{i}", f"multi_modal_projector.linear_{i}", bias=True)
    return rules | vision.tower_rules(architecture.vision, "vision_tower.vision_model")


FAMILY = Family(
    "neva",
    ConfigRule(_read, inert_fields=["image_token_index", "image_seq_length", "ignore_index", "vocab_size"]),
    _rules,
    renames={
        r"^model\.language_model\.": "language_model.model.",
        r"^model\.": "",
        r"^lm_head\.": "language_model.lm_head.",
        r"^language_model\.(?!model\.|lm_head\.)": "language_model.model.",
        r"^vision_tower\.(?!vision_model\.)": "vision_tower.vision_model.",
    },
    is_exportable=False,  # llava_export.py writes it, around the export of its GPT.
    inert_tensors=r".*(position_ids|rotary_emb\.inv_freq)|multi_modal_projector\.linear_2\.\w+",
    tied_tensors={"language_model.lm_head.weight": "language_model.model.embed_tokens.weight"},
)
