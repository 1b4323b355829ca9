# @package model
defaults:
  - stack@_here_
  - _self_

vocab_size: null # the tokenizer's
max_position_embeddings: null # the data's sequence length
share_embeddings_and_output_weights: null # true
transformer_block_type: null # pre_ln as in Megatron, or post_ln as in transformers
lm_head_activation: null # null is the value of activation; gelu is the exact form
num_tokentypes: null # 2
hidden_dropout: null # the restored model's, else 0.1
attention_dropout: null
