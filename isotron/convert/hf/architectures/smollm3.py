"""SmolLM3: Llama with some layers that have no RoPE."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import llama_like, windows
from isotron.convert.hf.tables import Fields

_INERT_FIELDS = ("pretraining_tp", "no_rope_layer_interval", *windows.SWITCHES)


def _architecture(fields: Fields) -> dict[str, Any]:
    # In spite of its name, no_rope_layers has a 1 for each layer that has RoPE.
    has_rope = fields["no_rope_layers"][: fields["num_hidden_layers"]]
    return {
        **llama_like.architecture(fields),
        **llama_like.bias(fields),
        **windows.architecture(fields),
        "model_type": "smollm3",
        "no_rope_freq": [int(not each) for each in has_rope],
    }


def _config(architecture: GPTArchitecture) -> dict[str, Any]:
    return {
        **llama_like.config(architecture, "SmolLM3"),
        **llama_like.bias_config(architecture),
        **windows.switched_config(architecture),
        "no_rope_layers": [int(layer.rotary_base is not None) for layer in architecture.layers],
    }


FAMILY = llama_like.family(_architecture, _config, _INERT_FIELDS)
