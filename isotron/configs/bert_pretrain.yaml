# Pretrain a BERT to fill in masked words and to tell whether two passages were swapped.
defaults:
  - parts/common
  - parts/bert
  - parts/corpus
  - _self_

recipe: bert_pretrain

model:
  bert_binary_head: auto # the sentence-order loss; auto is on for a new model, or one that was trained with it
  data:
    masked_lm_prob: 0.15
    whole_word_masking: auto # the same rule as for bert_binary_head
    short_seq_prob: 0.1
