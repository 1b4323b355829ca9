"""Qwen2-MoE, where every token also goes through a shared expert with a gate."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture, LayerSettings
from isotron.convert.hf.architectures.shared import experts, windows
from isotron.convert.hf.tables import ConfigRule, Fields, TensorRule, fixed_keys, module_rules, renamed_keys


def _read_shared_expert(fields: Fields) -> dict[str, Any]:
    size = fields["shared_expert_intermediate_size"]
    fields.require("shared_expert_intermediate_size", size > 0, "sizes above 0")
    return {"moe_shared_expert_intermediate_size": size, "moe_shared_expert_gate": True}


def _write_shared_expert(architecture: GPTArchitecture) -> dict[str, Any]:
    # transformers needs a size. If the model has no shared expert, the export's check then names the key.
    return {"shared_expert_intermediate_size": architecture.moe_shared_expert_intermediate_size or 1}


def _layer_rules(architecture: GPTArchitecture, layer: LayerSettings) -> dict[str, TensorRule]:
    rules = experts.QWEN_NAMES.layer_rules(architecture, layer)
    if layer.has_experts:
        inputs = ["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"]
        rules |= module_rules("mlp.shared_experts.linear_fc1", inputs, bias=False)
        rules |= module_rules("mlp.shared_experts.linear_fc2", "mlp.shared_expert.down_proj", bias=False)
        rules["mlp.shared_experts.gate_weight"] = TensorRule(["mlp.shared_expert_gate.weight"])
    return rules


FAMILY = experts.QWEN_NAMES.family(
    "Qwen2Moe",
    experts.QWEN_KEYS,
    ConfigRule(_read_shared_expert, _write_shared_expert),
    windows.WITH_SWITCHES,
    fixed_keys(model_type="qwen2_moe"),
    renamed_keys(qkv_bias="qkv_bias"),
    layer_rules=_layer_rules,
)
