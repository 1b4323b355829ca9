"""Qwen3-MoE: Qwen3 with experts in some or all layers, and a sliding window in all layers or none."""

from isotron.convert.hf.architectures.shared import experts, windows
from isotron.convert.hf.tables import ConfigRule, fixed_keys

FAMILY = experts.QWEN_NAMES.family(
    "Qwen3Moe",
    experts.QWEN_KEYS,
    windows.IN_EVERY_LAYER,
    ConfigRule(write=lambda ours: {"use_sliding_window": ours.window_size is not None}, inert_fields=windows.SWITCHES),
    fixed_keys(model_type="qwen3_moe", qk_layernorm=True),
)
