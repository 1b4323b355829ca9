"""Qwen3: Llama with a norm on each head's queries and keys."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import llama_like, windows
from isotron.convert.hf.tables import Fields


def _architecture(fields: Fields) -> dict[str, Any]:
    return llama_like.architecture(fields) | windows.architecture(fields) | {"qk_layernorm": True}


def _config(architecture: GPTArchitecture) -> dict[str, Any]:
    return llama_like.config(architecture, "Qwen3") | windows.switched_config(architecture)


FAMILY = llama_like.family(_architecture, _config, inert_fields=windows.SWITCHES)
