# Pretrain a BERT to fill in hidden words and to tell whether two passages were swapped.
defaults:
  - parts/common
  - parts/stack@model
  - parts/corpus
  - _self_

recipe: bert_pretrain

model:
  vocab_size: null # the tokenizer's
  max_position_embeddings: null # the data's sequence length
  share_embeddings_and_output_weights: null # true
  transformer_block_type: null # pre_ln as in Megatron, or post_ln as in transformers
  lm_head_activation: null # the stack's; or gelu, the exact form
  num_tokentypes: null # 2
  bert_binary_head: true # the sentence-order loss
  hidden_dropout: 0.1
  attention_dropout: 0.1
  optim:
    lr: 2.0e-4
  data:
    masked_lm_prob: 0.15
    whole_word_masking: true
    short_seq_prob: 0.1
