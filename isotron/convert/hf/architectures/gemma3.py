"""Gemma 3's text model, alone or from a multimodal folder."""

from dataclasses import replace
from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import gemma, heads, llama_like, rope
from isotron.convert.hf.tables import ConfigRule, Fields, fixed_keys

_VISION_FIELDS = ("vision_config", "mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index")


def _write(architecture: GPTArchitecture) -> dict[str, Any]:
    classifier = {"architectures": ["Gemma3TextForSequenceClassification"]} if architecture.reward_head else {}
    return classifier | {"rope_local_base_freq": architecture.window_rotary_base or architecture.rotary_base}


def _read_text_model(fields: Fields) -> dict[str, Any]:
    fields.warnings.append("Only the text model is opened. The vision tower and its projector are left out.")
    text = fields.part("text_config", FAMILY.config_rule)
    if cap := text["final_logit_softcapping"]:  # transformers' multimodal class does not apply it.
        fields.problems.append(f"In text_config: final_logit_softcapping is {cap}, but Isotron supports only None.")
    return text | {"share_embeddings_and_output_weights": bool(fields["tie_word_embeddings"])} | heads.read_head(fields)


FAMILY = llama_like.family(
    "Gemma3",
    gemma.BLOCK,
    rope.BY_LAYER_TYPE,
    fixed_keys(model_type="gemma3_text", qk_layernorm=True),
    ConfigRule(write=_write),
)
MULTIMODAL = replace(
    FAMILY,
    config_rule=ConfigRule(_read_text_model, inert_fields=_VISION_FIELDS),
    is_exportable=False,
    renames={r"^language_model\.(?=model\.|lm_head\.)": "", r"^(model\.)?language_model\.": "model."},
    inert_tensors=rf"{FAMILY.inert_tensors}|(model\.)?(vision_tower|multi_modal_projector)\..*",
)
