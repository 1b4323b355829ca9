# Pretrain a T5 to restore spans that were cut out of windows of tokens.
defaults:
  - parts/common
  - parts/t5
  - parts/corpus
  - _self_

recipe: t5_pretrain

model:
  hidden_dropout: null # the restored model's, else 0.1
  attention_dropout: null
  optim:
    betas: [0.9, 0.999]
    sched:
      name: WarmupAnnealing
  data:
    shuffle_documents: true
    seq_length_dec: 128
    masked_lm_prob: 0.15
    whole_word_masking: true
    max_ngram_size: 10
    geometric_dist: true
    respect_document_boundaries: false
