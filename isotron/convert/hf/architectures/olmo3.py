"""OLMo 3: OLMo 2 with a window in most layers, whose RoPE is not scaled."""

from dataclasses import replace
from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures import olmo2
from isotron.convert.hf.architectures.shared import llama_like, rope, windows
from isotron.convert.hf.tables import Fields


def _architecture(fields: Fields) -> dict[str, Any]:
    return {
        **llama_like.architecture(fields, rope.architecture_by_layer_type),
        **windows.architecture(fields),
        **olmo2.NORMS,
        "model_type": "olmo3",
    }


def _config(architecture: GPTArchitecture) -> dict[str, Any]:
    return {
        **llama_like.config(architecture, "Olmo3"),
        **windows.config(architecture),
        **rope.config_by_layer_type(architecture),
    }


def _with_rope_by_layer_type(config: dict[str, Any]) -> dict[str, Any]:
    """In one flat set of `rope_parameters`, the scaling is for the layers without a window."""
    flat = config.get("rope_parameters") or {}
    if "rope_theta" not in flat:
        return config
    plain = {"rope_type": "default", "rope_theta": flat["rope_theta"]}
    return config | {"rope_parameters": {windows.FULL: flat, windows.SLIDING: plain}}


FAMILY = replace(llama_like.family(_architecture, _config), respell=_with_rope_by_layer_type)
