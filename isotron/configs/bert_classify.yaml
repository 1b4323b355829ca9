# Fine-tune a BERT to classify or score a text, or a pair of texts.
defaults:
  - parts/common
  - parts/bert
  - parts/records
  - _self_

recipe: bert_classify

model:
  task: classify
  labels: null # their names, in order; null is the restored head's, else those in the training data
  no_label: null # the values that mean "no label", beside null and empty; null is the usual ones, such as -1 and NaN
  new_head: false # true replaces a restored model's head
  problem_type: null # single_label_classification, multi_label_classification or regression; null goes by the labels
  data:
    special_tokens_as_text: false # [SEP] in a text is that token, as in transformers
    text_key: null # text, or another usual name
    text_pair_key: null # text_pair, likewise
