"""Mixtral: Mistral with experts in every layer."""

from dataclasses import replace
from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.architectures.shared import experts, llama_like
from isotron.convert.hf.tables import Fields

_NAMES = experts.ExpertNames("block_sparse_moe", gate="w1", up="w3", down="w2")


def _architecture(fields: Fields) -> dict[str, Any]:
    return {
        **llama_like.architecture(fields),
        "model_type": "mixtral",
        "window_size": fields["sliding_window"],
        "num_moe_experts": fields["num_local_experts"],
        "moe_router_topk": fields["num_experts_per_tok"],
    }


def _config(architecture: GPTArchitecture) -> dict[str, Any]:
    return {
        **llama_like.config(architecture, "Mixtral"),
        "sliding_window": architecture.window_size,
        "num_local_experts": architecture.num_moe_experts,
        "num_experts_per_tok": architecture.moe_router_topk,
        "intermediate_size": architecture.moe_ffn_hidden_size,
    }


_LLAMA_LIKE = llama_like.family(_architecture, _config, experts.INERT_FIELDS, _NAMES.layer_rules)
FAMILY = replace(
    _LLAMA_LIKE,
    renames={**_LLAMA_LIKE.renames, r"\.mlp\.": ".block_sparse_moe."},  # The former is transformers 5's name.
    has_experts=True,
    unfuse=_NAMES.unfuse,
)
