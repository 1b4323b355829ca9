# @package model
defaults:
  - encoder_decoder_stack@encoder
  - encoder_decoder_stack@decoder
  - _self_

vocab_size: null # the tokenizer's
max_position_embeddings: null # the data's sequence length, or 1024
share_decoder_tokens_head_embeddings: null # true
tokens_head_bias: null # false
scale_decoder_outputs: null # false
decoder_start_token_id: null # the tokenizer's padding token
