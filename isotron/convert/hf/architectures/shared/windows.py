"""transformers' `layer_types`, which say which layers attend within a window."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.tables import Fields

FULL = "full_attention"
SLIDING = "sliding_attention"
SWITCHES = ("use_sliding_window", "max_window_layers")
"""The fields from which some families derive `layer_types`."""


def architecture(fields: Fields) -> dict[str, Any]:
    kinds = fields["layer_types"]
    window = fields["sliding_window"]
    fields.require("layer_types", set(kinds) <= {FULL, SLIDING}, f"{FULL} and {SLIDING}")
    if not window or SLIDING not in kinds:
        return {"window_size": None}
    if FULL not in kinds:
        return {"window_size": window}
    return {"window_size": window, "window_attn_skip_freq": [int(kind == SLIDING) for kind in kinds]}


def config(architecture: GPTArchitecture) -> dict[str, Any]:
    return {
        "layer_types": [SLIDING if layer.window_size else FULL for layer in architecture.layers],
        # Some families build a window's mask even if no layer uses it.
        "sliding_window": architecture.window_size or architecture.max_position_embeddings,
    }


def switched_config(architecture: GPTArchitecture) -> dict[str, Any]:
    """For a family with `SWITCHES`."""
    window = architecture.window_size
    return config(architecture) | {
        "sliding_window": window,
        "use_sliding_window": window is not None,
        "max_window_layers": 0,
    }
