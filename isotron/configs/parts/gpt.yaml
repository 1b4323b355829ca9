# @package model
defaults:
  - stack@_here_
  - _self_

vocab_size: null # the tokenizer's
max_position_embeddings: null # the data's sequence length, or 1024
share_embeddings_and_output_weights: null # true
qkv_bias: null # false; a bias on queries, keys and values even when `bias` is off
qk_layernorm: null # false
position_embedding_type: null # learned_absolute
rotary_base: null # 10000
rotary_percentage: null # 1.0
rope_scaling: null
window_size: null
softmax_scale: null # 1 / sqrt(kv_channels)

# Layers that differ. A pattern is a period, or a list with a 0 or a 1 for each layer.
window_attn_skip_freq: null # all layers use the window; N skips every Nth; in a list, 1 means a window
window_rotary_base: null # rotary_base; the base for sliding-window layers, which is never scaled
no_rope_freq: null # all layers use RoPE; N skips every Nth; in a list, 1 means no RoPE
layer_types: null # attention in every layer; a list names each layer's token mixer

qk_layernorm_across_heads: null # false
sublayer_norms: null # input; or output, or both
layernorm_zero_centered_gamma: null # false
attn_logit_softcapping: null
final_logit_softcapping: null
embedding_multiplier: null # 1.0
residual_multiplier: null # 1.0
logits_scaling: null # 1.0; a divisor

# Experts. docs/experts.md describes them.
num_moe_experts: null
moe_layer_freq: null # all layers have experts; N picks the first and every Nth after; in a list, 1 means experts
moe_router_topk: null # 2
moe_router_pre_softmax: null # false, or true with a topk of 1
moe_ffn_hidden_size: null # ffn_hidden_size
moe_shared_expert_intermediate_size: null
moe_shared_expert_gate: null # false
