"""Nemotron: LayerNorm with a gain of 1 plus its weight, an MLP without a gate, and a partial RoPE."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import llama_like, rope
from isotron.convert.hf.tables import ACTIVATIONS, Fields

# Some folders also have NeMo's names for the head size and the partial RoPE, which transformers does not read.
_INERT_FIELDS = ("pretraining_tp", "kv_channels", "rope_percent")


def _architecture(fields: Fields) -> dict[str, Any]:
    return {
        **llama_like.sizes(fields),
        **llama_like.bias(fields),
        **rope.partial_architecture(fields),
        "model_type": "nemotron",
        "normalization": "layernorm",
        "layernorm_epsilon": fields["norm_eps"],
        "layernorm_zero_centered_gamma": True,
        "activation": fields.choose("hidden_act", ACTIVATIONS),
    }


def _config(architecture: GPTArchitecture) -> dict[str, Any]:
    return {
        **llama_like.config(architecture, "Nemotron", epsilon_field="norm_eps"),
        **llama_like.bias_config(architecture),
        "partial_rotary_factor": architecture.rotary_percentage,
    }


FAMILY = llama_like.family(_architecture, _config, inert_fields=_INERT_FIELDS)
