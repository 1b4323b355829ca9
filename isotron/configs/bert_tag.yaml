# Fine-tune a BERT to give each word a tag, as for named entities.
defaults:
  - parts/common
  - parts/bert
  - parts/records
  - _self_

recipe: bert_tag

model:
  task: tag
  labels: null # their names, in order; null is the restored head's, else those in the training data
  new_head: false # true replaces a restored model's head
  global_batch_size: 32
  data:
    text_key: null # tokens or words
    text_pair_key: null # not for this recipe
