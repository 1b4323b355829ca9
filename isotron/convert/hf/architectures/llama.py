"""Llama, and the many models that have its shape."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import llama_like
from isotron.convert.hf.tables import Fields


def _architecture(fields: Fields) -> dict[str, Any]:
    return llama_like.architecture(fields) | llama_like.bias(fields)


def _config(architecture: GPTArchitecture) -> dict[str, Any]:
    return llama_like.config(architecture, "Llama") | llama_like.bias_config(architecture)


FAMILY = llama_like.family(_architecture, _config, inert_fields=["pretraining_tp", "is_llama_config"])
