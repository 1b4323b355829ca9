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
  no_label: null # the values that mean "no label", beside null and empty; null is the usual ones, such as -1 and NaN
  new_head: false # true replaces a restored model's head
  data:
    special_tokens_as_text: false # [SEP] in a text is that token, as in transformers
    text_key: null # tokens or words
    text_pair_key: null # not for this recipe
