"""Gemma 2, which caps its attention scores."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import gemma, llama_like, rope
from isotron.convert.hf.tables import Fields


def _architecture(fields: Fields) -> dict[str, Any]:
    return {
        **gemma.architecture(fields, rope.architecture),
        "model_type": "gemma2",
        "attn_logit_softcapping": fields["attn_logit_softcapping"],
    }


def _config(architecture: GPTArchitecture) -> dict[str, Any]:
    return gemma.config(architecture, "Gemma2") | {"attn_logit_softcapping": architecture.attn_logit_softcapping}


FAMILY = llama_like.family(_architecture, _config, inert_fields=gemma.INERT_FIELDS)
