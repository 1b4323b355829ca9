"""LLaVA: a vision tower, a projector and a GPT."""

from dataclasses import replace
from typing import Any

from isotron.configs.vision import NevaArchitecture
from isotron.convert.hf.architectures import llama, mistral, qwen2, qwen3, vision
from isotron.convert.hf.tables import Family, Fields, TensorRule, module_rules

LANGUAGE_MODELS = {"llama": llama.FAMILY, "mistral": mistral.FAMILY, "qwen2": qwen2.FAMILY, "qwen3": qwen3.FAMILY}


def _architecture(fields: Fields) -> dict[str, Any]:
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
    return fields.part("text_config", language.architecture, language.inert_fields) | {
        "share_embeddings_and_output_weights": fields["tie_word_embeddings"],
        "vision": vision.tower_of_pair(fields) | features,
        "projector": "mlp2x_gelu",
        "image_aspect_ratio": "pad" if vision.image_processor(fields).get("do_pad") else "square",
    }


def _rules(architecture: NevaArchitecture) -> dict[str, TensorRule]:
    rules = {
        name: replace(rule, sources=[f"language_model.{source}" for source in rule.sources])
        for name, rule in llama.FAMILY.rules(architecture).items()
    }
    for i in (1, 2):
        rules |= module_rules(f"projector.linear_fc{i}", f"multi_modal_projector.linear_{i}", bias=True)
    return rules | vision.tower_rules(architecture.vision, "vision_tower.vision_model")


FAMILY = Family(
    "neva",
    _architecture,
    _rules,
    renames={
        r"^model\.language_model\.": "language_model.model.",
        r"^model\.": "",
        r"^lm_head\.": "language_model.lm_head.",
        r"^language_model\.(?!model\.|lm_head\.)": "language_model.model.",
        r"^vision_tower\.(?!vision_model\.)": "vision_tower.vision_model.",
    },
    inert_fields=frozenset({"image_token_index", "image_seq_length", "ignore_index", "vocab_size"}),
    inert_tensors=r".*(position_ids|rotary_emb\.inv_freq)",
    tied_tensors={"language_model.lm_head.weight": "language_model.model.embed_tokens.weight"},
)
