"""transformers' `rope_parameters`: one set for all layers, or one for each kind of attention."""

from collections.abc import Mapping
from typing import Any

from isotron.configs.architecture import ROPE_SCALING_KEYS, GPTArchitecture
from isotron.configs.architecture.gpt import ORIGINAL_LENGTH
from isotron.convert.hf.architectures.shared.windows import FULL, SLIDING
from isotron.convert.hf.tables import ConfigRule, Fields

_KEYS = {kind: {"rope_type", *needed, *optional} for kind, (needed, optional) in ROPE_SCALING_KEYS.items()}


def _read_partial(fields: Fields) -> dict[str, Any]:
    fields.read.add("partial_rotary_factor")  # transformers copies it into rope_parameters.
    parameters = fields["rope_parameters"]
    return _angles(fields, parameters) | {"rotary_percentage": parameters.get("partial_rotary_factor") or 1.0}


def _read_by_layer_type(fields: Fields) -> dict[str, Any]:
    parameters = fields["rope_parameters"]
    fields.require("rope_parameters", parameters.keys() <= {FULL, SLIDING}, "a set for each kind of attention")
    full = _whole(fields, parameters[FULL])
    if SLIDING not in fields["layer_types"]:
        return full
    sliding = _whole(fields, parameters[SLIDING])
    if sliding == full:
        return full
    supported = f"a RoPE for {SLIDING} that is not scaled, or else equals that for {FULL}"
    fields.require("rope_parameters", sliding["rope_scaling"] is None, supported)
    return full | {"window_rotary_base": sliding["rotary_base"]}


def _write(architecture: GPTArchitecture) -> dict[str, Any]:
    """Write the older form, which every version of transformers reads."""
    return {"rope_theta": architecture.rotary_base, "rope_scaling": architecture.rope_scaling}


def _write_by_layer_type(architecture: GPTArchitecture) -> dict[str, Any]:
    """Write the older form, and beside it the newer one, which alone can differ by layer."""
    full = _parameters(architecture.rotary_base, architecture.rope_scaling)
    own_base = architecture.window_rotary_base
    sliding = _parameters(own_base, None) if own_base else full
    return _write(architecture) | {"rope_parameters": {FULL: full, SLIDING: sliding}}


def _parameters(base: float, scaling: Mapping[str, Any] | None) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": base, **(scaling or {})}


def _whole(fields: Fields, parameters: Mapping[str, Any]) -> dict[str, Any]:
    is_whole = parameters.get("partial_rotary_factor") in (None, 1)
    fields.require("rope_parameters", is_whole, "a partial_rotary_factor of 1")
    return _angles(fields, parameters)


def _angles(fields: Fields, parameters: Mapping[str, Any]) -> dict[str, Any]:
    elsewhere = ("type", "rope_theta", "partial_rotary_factor")
    scaling = {key: value for key, value in parameters.items() if value is not None and key not in elsewhere}
    kind = scaling["rope_type"]
    if ignored := sorted(scaling.keys() - _KEYS.get(kind, scaling.keys())):
        fields.warnings.append(f"rope_parameters has {', '.join(ignored)}, which has no effect, as in transformers.")
        scaling = {key: value for key, value in scaling.items() if key not in ignored}
    if kind == "longrope":  # An explicit factor keeps the magnitude independent of max_position_embeddings.
        scaling.setdefault("factor", fields["max_position_embeddings"] / scaling[ORIGINAL_LENGTH])
    return {
        "position_embedding_type": "rope",
        "rotary_base": parameters["rope_theta"],
        "rope_scaling": None if kind == "default" else scaling,
    }


WHOLE = ConfigRule(lambda fields: _whole(fields, fields["rope_parameters"]), _write)
"""The rule for a RoPE that rotates all of a head's channels."""
PARTIAL = ConfigRule(_read_partial, lambda ours: _write(ours) | {"partial_rotary_factor": ours.rotary_percentage})
BY_LAYER_TYPE = ConfigRule(_read_by_layer_type, _write_by_layer_type)
