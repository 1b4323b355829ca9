"""OLMo 2, whose norms are on each sublayer's output, and on all heads' queries and keys together."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import llama_like
from isotron.convert.hf.tables import Fields

NORMS = {"sublayer_norms": "output", "qk_layernorm": True, "qk_layernorm_across_heads": True}


def _architecture(fields: Fields) -> dict[str, Any]:
    return llama_like.architecture(fields) | NORMS | {"model_type": "olmo2"}


def _config(architecture: GPTArchitecture) -> dict[str, Any]:
    return llama_like.config(architecture, "Olmo2")


FAMILY = llama_like.family(_architecture, _config)
