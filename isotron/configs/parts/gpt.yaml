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
