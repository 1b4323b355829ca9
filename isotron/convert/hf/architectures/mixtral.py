"""Mixtral: Mistral with experts in every layer."""

from dataclasses import replace

from isotron.convert.hf.architectures.shared import experts, windows
from isotron.convert.hf.tables import ConfigRule, fixed_keys, renamed_keys

_FAMILY = experts.ExpertNames("block_sparse_moe", gate="w1", up="w3", down="w2").family(
    "Mixtral",
    windows.IN_EVERY_LAYER,
    fixed_keys(model_type="mixtral"),
    renamed_keys(num_moe_experts="num_local_experts"),
    ConfigRule(write=lambda ours: {"intermediate_size": ours.moe_ffn_hidden_size}),
)
# transformers 5 calls the block `mlp`.
FAMILY = replace(_FAMILY, renames={**_FAMILY.renames, r"\.mlp\.": ".block_sparse_moe."})
