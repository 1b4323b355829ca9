"""Mistral: Llama with a window in every layer."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import llama_like
from isotron.convert.hf.tables import Fields


def _architecture(fields: Fields) -> dict[str, Any]:
    return llama_like.architecture(fields) | {"window_size": fields["sliding_window"]}


def _config(architecture: GPTArchitecture) -> dict[str, Any]:
    return llama_like.config(architecture, "Mistral") | {"sliding_window": architecture.window_size}


FAMILY = llama_like.family(_architecture, _config)
