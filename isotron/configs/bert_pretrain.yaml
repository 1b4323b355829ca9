# Pretrain a BERT to fill in hidden words and to tell whether two passages were swapped.
defaults:
  - parts/common
  - parts/bert
  - parts/corpus
  - _self_

recipe: bert_pretrain

model:
  bert_binary_head: true # the sentence-order loss
  data:
    masked_lm_prob: 0.15
    whole_word_masking: true
    short_seq_prob: 0.1
