"""The rules for sliding windows, which transformers sets for all layers or through `layer_types`."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.tables import ConfigRule, Fields, joined, renamed_keys

FULL = "full_attention"
SLIDING = "sliding_attention"


def _read(fields: Fields) -> dict[str, Any]:
    kinds = fields["layer_types"]
    window = fields["sliding_window"]
    fields.require("layer_types", set(kinds) <= {FULL, SLIDING}, f"{FULL} and {SLIDING}")
    if not window or SLIDING not in kinds:
        return {"window_size": None}
    if FULL not in kinds:
        return {"window_size": window}
    return {"window_size": window, "window_attn_skip_freq": [int(kind == SLIDING) for kind in kinds]}


def _write(architecture: GPTArchitecture) -> dict[str, Any]:
    return {
        "layer_types": [SLIDING if layer.window_size else FULL for layer in architecture.layers],
        # Some families build a window's mask even if no layer uses it.
        "sliding_window": architecture.window_size or architecture.max_position_embeddings,
    }


def _write_switches(architecture: GPTArchitecture) -> dict[str, Any]:
    window = architecture.window_size
    return {"sliding_window": window, "use_sliding_window": window is not None, "max_window_layers": 0}


SWITCHES = ("use_sliding_window", "max_window_layers")
"""The fields from which some families derive `layer_types`."""
IN_EVERY_LAYER = renamed_keys(window_size="sliding_window")
BY_LAYER_TYPE = ConfigRule(_read, _write)
WITH_SWITCHES = joined(BY_LAYER_TYPE, ConfigRule(write=_write_switches), inert_fields=SWITCHES)
