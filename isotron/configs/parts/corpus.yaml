# @package model
encoder_seq_length: null # another name for data.seq_length

data:
  data_prefix: null # [weight, prefix, ...], or such a list for each of train, validation and test; null is built-in data
  splits_string: null # 900,50,50
  validation_fraction: null # the share of documents to hold out for validation, in place of splits_string
  seq_length: null # the model's positions, up to 2048 for GPT and 512 for BERT and T5
