# Pretrain a GPT on windows of tokens from text files, record files or .bin/.idx pairs.
defaults:
  - parts/common
  - parts/gpt
  - parts/corpus
  - _self_

recipe: gpt_pretrain

model:
  hidden_dropout: null # the restored model's, else 0
  attention_dropout: null
  moe_aux_loss_coeff: null # 0.01, if there are experts
  data:
    shuffle_documents: true
    eod_mask_loss: false
    reset_position_ids: false
    reset_attention_mask: false
