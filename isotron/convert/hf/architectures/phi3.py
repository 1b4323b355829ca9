"""Phi-3 and Phi-4: Llama with fused projections, and optionally a partial RoPE or LongRoPE."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture, LayerSettings
from isotron.configs.architecture.gpt import ORIGINAL_LENGTH
from isotron.convert.hf.architectures.shared import llama_like, rope, windows
from isotron.convert.hf.tables import ConfigRule, TensorRule, fixed_keys, module_rules


def _write_long_rope(architecture: GPTArchitecture) -> dict[str, Any]:
    """Write LongRoPE, which is Phi-3's only scaling. transformers 4 accepts only its type and its two lists."""
    scaling = dict(architecture.rope_scaling or {})
    length = architecture.max_position_embeddings
    if scaling.pop("rope_type", None) != "longrope":
        return {"rope_scaling": None, ORIGINAL_LENGTH: length}
    original_length = scaling.pop(ORIGINAL_LENGTH)
    if scaling.get("factor") == length / original_length:
        del scaling["factor"]
    return {"rope_scaling": {"type": "longrope", **scaling}, ORIGINAL_LENGTH: original_length}


def _layer_rules(architecture: GPTArchitecture, layer: LayerSettings) -> dict[str, TensorRule]:
    layout = llama_like.qkv_layout(architecture)
    return {
        **llama_like.dense_layer_rules(architecture, layer),
        **module_rules("self_attention.linear_qkv", "self_attn.qkv_proj", bias=False, fused=3, **layout),
        **module_rules("mlp.linear_fc1", "mlp.gate_up_proj", bias=False),
    }


FAMILY = llama_like.family(
    "Phi3",
    llama_like.BLOCK,
    rope.PARTIAL,
    ConfigRule(write=_write_long_rope),
    windows.IN_EVERY_LAYER,
    fixed_keys(model_type="phi3"),
    # The last three are for the code that Microsoft's folders came with, before transformers had its own.
    inert_fields=["embd_pdrop", "resid_pdrop", ORIGINAL_LENGTH, "auto_map", "full_attn_mod", "interpolate_factor"],
    layer_rules=_layer_rules,
)
