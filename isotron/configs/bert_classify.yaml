# Fine-tune a BERT to classify or score a text, or a pair of texts.
defaults:
  - parts/common
  - parts/bert
  - parts/records
  - _self_

recipe: bert_classify

model:
  task: classify
  labels: null # the label names, in order; null takes them from the restored head, else from the training data
  no_label: null # values that mean "no label", besides null and empty; null uses the usual ones, such as -1 and NaN
  new_head: false # true replaces a restored model's head
  problem_type: null # single_label_classification, multi_label_classification or regression; null infers it
  data:
    special_tokens_as_text: false # [SEP] in a text becomes that token, as in transformers
    text_key: null # the field with the text, or a list of fields to join; null tries text and other usual names
    text_pair_key: null # the field with a second text; null tries text_pair and other usual names
