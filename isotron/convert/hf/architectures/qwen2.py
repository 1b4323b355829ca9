"""Qwen2: Llama with a bias on queries, keys and values."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import llama_like, windows
from isotron.convert.hf.tables import Fields


def _architecture(fields: Fields) -> dict[str, Any]:
    return llama_like.architecture(fields) | windows.architecture(fields) | {"qkv_bias": True}


def _config(architecture: GPTArchitecture) -> dict[str, Any]:
    return llama_like.config(architecture, "Qwen2") | windows.switched_config(architecture)


FAMILY = llama_like.family(_architecture, _config, inert_fields=windows.SWITCHES)
