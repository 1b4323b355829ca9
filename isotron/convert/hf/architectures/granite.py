"""Granite: Llama with four multipliers."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import llama_like, rope
from isotron.convert.hf.tables import ConfigRule, fixed_keys, renamed_keys


def _write(architecture: GPTArchitecture) -> dict[str, Any]:
    return {
        "attention_multiplier": architecture.softmax_scale or architecture.kv_channels**-0.5,
        "architectures": ["GraniteForCausalLM"],  # transformers has no Granite classifier.
    }


FAMILY = llama_like.family(
    "Granite",
    llama_like.BLOCK,
    llama_like.BIAS,
    rope.WHOLE,
    fixed_keys(model_type="granite"),
    renamed_keys(**{name: name for name in ("embedding_multiplier", "residual_multiplier", "logits_scaling")}),
    ConfigRule(lambda fields: {"softmax_scale": fields["attention_multiplier"]}, _write),
    inert_fields=["pretraining_tp"],
)
