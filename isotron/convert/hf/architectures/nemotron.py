"""Nemotron: LayerNorm with a gain of 1 plus its weight, an MLP without a gate, and a partial RoPE."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import llama_like, rope
from isotron.convert.hf.tables import ACTIVATIONS, Fields


def _architecture(fields: Fields) -> dict[str, Any]:
    values = {
        **llama_like.sizes(fields),
        **llama_like.bias(fields),
        **rope.partial_architecture(fields),
        "model_type": "nemotron",
        "normalization": "layernorm",
        "layernorm_epsilon": fields["norm_eps"],
        "layernorm_zero_centered_gamma": True,
        "activation": fields.choose("hidden_act", ACTIVATIONS),
    }
    # Some folders also have NeMo's names for these, which transformers does not read.
    for name, value in {"kv_channels": values["kv_channels"], "rope_percent": values["rotary_percentage"]}.items():
        fields.require(name, fields.get(name, None) in (None, value), f"{value}, which the other fields give")
    return values


def _config(architecture: GPTArchitecture) -> dict[str, Any]:
    return {
        **llama_like.config(architecture, "Nemotron", epsilon_field="norm_eps"),
        **llama_like.bias_config(architecture),
        "partial_rotary_factor": architecture.rotary_percentage,
    }


FAMILY = llama_like.family(_architecture, _config, inert_fields=["pretraining_tp"])
