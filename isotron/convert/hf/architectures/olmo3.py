"""OLMo 3: OLMo 2 with a sliding window and an unscaled RoPE in most layers."""

from dataclasses import replace
from typing import Any

from isotron.convert.hf.architectures import olmo2
from isotron.convert.hf.architectures.shared import llama_like, rope, windows
from isotron.convert.hf.tables import fixed_keys


def _with_rope_by_layer_type(config: dict[str, Any]) -> dict[str, Any]:
    """Split a flat set of `rope_parameters` by layer type. Its scaling applies only to layers without a window."""
    flat = config.get("rope_parameters") or {}
    if "rope_theta" not in flat:
        return config
    plain = {"rope_type": "default", "rope_theta": flat["rope_theta"]}
    return config | {"rope_parameters": {windows.FULL: flat, windows.SLIDING: plain}}


FAMILY = replace(
    llama_like.family("Olmo3", olmo2.BLOCK, rope.BY_LAYER_TYPE, windows.BY_LAYER_TYPE, fixed_keys(model_type="olmo3")),
    normalize_config=_with_rope_by_layer_type,
)
