"""Gemma 3's text model, alone or out of a multimodal folder."""

from dataclasses import replace
from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import gemma, heads, llama_like, rope
from isotron.convert.hf.tables import Fields


def _architecture(fields: Fields) -> dict[str, Any]:
    return {
        **gemma.architecture(fields, rope.architecture_by_layer_type),
        "model_type": "gemma3_text",
        "qk_layernorm": True,
    }


def _config(architecture: GPTArchitecture) -> dict[str, Any]:
    return {
        **gemma.config(architecture, "Gemma3Text" if architecture.reward_head else "Gemma3"),
        **rope.config_by_layer_type(architecture),
        "rope_local_base_freq": architecture.window_rotary_base or architecture.rotary_base,
    }


def _text_architecture(fields: Fields) -> dict[str, Any]:
    fields.warnings.append("Only the text model is opened. The vision tower and its projector are left out.")
    text = fields.part("text_config", _architecture, FAMILY.inert_fields)
    if cap := text["final_logit_softcapping"]:  # transformers applies it in the text model alone, but not here.
        fields.problems.append(f"In text_config: final_logit_softcapping is {cap}, but Isotron supports only None.")
    return {
        **text,
        "share_embeddings_and_output_weights": bool(fields["tie_word_embeddings"]),
        **heads.architecture(fields),
    }


FAMILY = llama_like.family(_architecture, _config, inert_fields=gemma.INERT_FIELDS)
MULTIMODAL = replace(
    FAMILY,
    architecture=_text_architecture,
    config=None,
    renames={r"^language_model\.(?=model\.|lm_head\.)": "", r"^(model\.)?language_model\.": "model."},
    inert_fields=frozenset(
        {"vision_config", "mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index"}
    ),
    inert_tensors=rf"{FAMILY.inert_tensors}|(model\.)?(vision_tower|multi_modal_projector)\..*",
)
