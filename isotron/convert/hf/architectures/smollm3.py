"""SmolLM3: Llama with some layers that have no RoPE."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import llama_like, rope, windows
from isotron.convert.hf.tables import ConfigRule, Fields, fixed_keys


def _read_rope_layers(fields: Fields) -> dict[str, Any]:
    # In spite of its name, no_rope_layers has a 1 for each layer that has RoPE.
    return {"no_rope_freq": [int(not each) for each in fields["no_rope_layers"][: fields["num_hidden_layers"]]]}


def _write_rope_layers(architecture: GPTArchitecture) -> dict[str, Any]:
    return {"no_rope_layers": [int(layer.rotary_base is not None) for layer in architecture.layers]}


FAMILY = llama_like.family(
    "SmolLM3",
    llama_like.BLOCK,
    llama_like.BIAS,
    rope.WHOLE,
    ConfigRule(_read_rope_layers, _write_rope_layers),
    windows.WITH_SWITCHES,
    fixed_keys(model_type="smollm3"),
    inert_fields=["pretraining_tp", "no_rope_layer_interval"],
)
