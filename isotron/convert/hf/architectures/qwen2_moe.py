"""Qwen2-MoE, where every token also goes through a shared expert with a gate."""

from dataclasses import replace
from typing import Any

from isotron.configs.architecture import GPTArchitecture, Layer
from isotron.convert.hf.architectures.shared import experts, llama_like, windows
from isotron.convert.hf.tables import Fields, TensorRule, module_rules


def _architecture(fields: Fields) -> dict[str, Any]:
    fields.require("shared_expert_intermediate_size", fields["shared_expert_intermediate_size"] > 0, "sizes above 0")
    return {
        **llama_like.architecture(fields),
        **windows.architecture(fields),
        **experts.qwen_architecture(fields),
        "model_type": "qwen2_moe",
        "qkv_bias": fields["qkv_bias"],
        "moe_shared_expert_intermediate_size": fields["shared_expert_intermediate_size"],
        "moe_shared_expert_gate": True,
    }


def _config(architecture: GPTArchitecture) -> dict[str, Any]:
    return {
        **llama_like.config(architecture, "Qwen2Moe"),
        **windows.switched_config(architecture),
        **experts.qwen_config(architecture),
        "qkv_bias": architecture.qkv_bias,
        # transformers needs a size. If the model has no shared expert, the export's check then names the key.
        "shared_expert_intermediate_size": architecture.moe_shared_expert_intermediate_size or 1,
    }


def _layer_rules(architecture: GPTArchitecture, layer: Layer) -> dict[str, TensorRule]:
    rules = experts.QWEN_NAMES.layer_rules(architecture, layer)
    if layer.has_experts:
        inputs = ["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"]
        rules |= module_rules("mlp.shared_experts.linear_fc1", inputs, bias=False)
        rules |= module_rules("mlp.shared_experts.linear_fc2", "mlp.shared_expert.down_proj", bias=False)
        rules["mlp.shared_experts.gate_weight"] = TensorRule(["mlp.shared_expert_gate.weight"])
    return rules


FAMILY = replace(
    llama_like.family(_architecture, _config, [*experts.INERT_FIELDS, *windows.SWITCHES], _layer_rules),
    has_experts=True,
    unfuse=experts.QWEN_NAMES.unfuse,
)
