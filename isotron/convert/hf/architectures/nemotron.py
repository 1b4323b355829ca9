"""Nemotron: LayerNorm with a gain of 1 plus its weight, an MLP without a gate, and a partial RoPE."""

from isotron.convert.hf.architectures.shared import llama_like, rope
from isotron.convert.hf.tables import activation_key, fixed_keys, renamed_keys

FAMILY = llama_like.family(
    "Nemotron",
    llama_like.BIAS,
    rope.PARTIAL,
    activation_key("hidden_act"),
    fixed_keys(model_type="nemotron", normalization="layernorm", layernorm_zero_centered_gamma=True),
    renamed_keys(layernorm_epsilon="norm_eps"),
    # Some folders also have NeMo's names for the head size and the partial RoPE, which transformers does not read.
    inert_fields=["pretraining_tp", "kv_channels", "rope_percent"],
)
