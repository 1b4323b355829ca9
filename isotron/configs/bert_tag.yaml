# Fine-tune a BERT to give each word a tag, as for named entities.
defaults:
  - parts/common
  - parts/bert
  - parts/records
  - _self_

recipe: bert_tag

model:
  task: tag
  labels: null # the label names, in order; null takes them from the restored head, else from the training data
  no_label: null # values that mean "no label", besides null and empty; null uses the usual ones, such as -1 and NaN
  new_head: false # true replaces a restored model's head
  data:
    special_tokens_as_text: false # [SEP] in a text becomes that token, as in transformers
    text_key: null # the field with the words or the text, or a CoNLL column's number; null tries the usual ones
    text_pair_key: null # not used by this recipe
