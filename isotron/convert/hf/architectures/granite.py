"""Granite: Llama with four multipliers."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import llama_like
from isotron.convert.hf.tables import Fields, under_their_names

_NAMES = {name: name for name in ("embedding_multiplier", "residual_multiplier", "logits_scaling")}


def _architecture(fields: Fields) -> dict[str, Any]:
    return {
        **llama_like.architecture(fields),
        **llama_like.bias(fields),
        **fields.renamed(_NAMES),
        "model_type": "granite",
        "softmax_scale": fields["attention_multiplier"],
    }


def _config(architecture: GPTArchitecture) -> dict[str, Any]:
    return {
        **llama_like.config(architecture, "Granite"),
        **llama_like.bias_config(architecture),
        **under_their_names(architecture, _NAMES),
        "attention_multiplier": architecture.softmax_scale or architecture.kv_channels**-0.5,
        "architectures": ["GraniteForCausalLM"],  # transformers has no Granite classifier.
    }


FAMILY = llama_like.family(_architecture, _config, inert_fields=["pretraining_tp"])
