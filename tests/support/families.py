"""A tiny model of each later family, with its unusual settings switched on."""

import transformers

from tests.support import reference

_SLIDING, _FULL = "sliding_attention", "full_attention"
# The two pipeline stages differ, and no period describes them.
_WINDOWS = {"sliding_window": 9, "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING]}
_BIASES = {"attention_bias": True, "mlp_bias": True}
_GEMMA = {**_WINDOWS, "head_dim": 16, "query_pre_attn_scalar": 24, "final_logit_softcapping": 3.0}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
_QWEN_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 24, "use_sliding_window": True}

DENSE = {
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 1.5},
    "gemma3_text": {
        **_GEMMA,
        "rope_parameters": {
            _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
            _SLIDING: {"rope_type": "default", "rope_theta": 30.0},
        },
    },
    "phi3": {
        "sliding_window": 9,
        "max_position_embeddings": 512,
        "original_max_position_embeddings": 128,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", "short_factor": [1.1, 1.7, 2.5], "long_factor": [2.0, 5.0, 9.0]},
    },
    "olmo2": {"rope_theta": 500.0},
    "olmo3": {**_WINDOWS, "rope_parameters": {_FULL: _YARN, _SLIDING: {"rope_type": "default", "rope_theta": 100.0}}},
    "granite": {
        **_BIASES,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.2,
        "logits_scaling": 2.5,
    },
    "smollm3": {**_WINDOWS, "use_sliding_window": True, "no_rope_layers": [1, 0, 0, 1]},
    "nemotron": {"head_dim": 16, "partial_rotary_factor": 0.5, "norm_eps": 1e-3},
    "qwen2": {**_WINDOWS, "use_sliding_window": True},
}
WITH_EXPERTS = {
    "mixtral": {"num_local_experts": 4, "sliding_window": 9},
    "qwen2_moe": {
        **_QWEN_EXPERTS,
        **_WINDOWS,
        "num_experts_per_tok": 3,
        "shared_expert_intermediate_size": 40,
        "mlp_only_layers": [1],
    },
    "qwen3_moe": {
        **_QWEN_EXPERTS,
        "sliding_window": 9,
        "head_dim": 16,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "decoder_sparse_step": 2,
    },
}
GPTS = DENSE | WITH_EXPERTS


def options_of(model_type):
    # transformers gives the padding token's embedding no gradient, so there is none.
    return {**reference.LLAMA_LIKE, "pad_token_id": None, **GPTS[model_type]}


def save(model_type, folder, model_class=transformers.AutoModelForCausalLM, **changes):
    return reference.save_random_model(model_type, folder, options_of(model_type) | changes, model_class)
