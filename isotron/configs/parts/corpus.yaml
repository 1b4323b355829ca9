# @package model
encoder_seq_length: null # another name for data.seq_length

data:
  # A text file, a record file, a folder, a glob or the prefix of a .bin/.idx pair; a list of them; [weight, name, ...];
  # or one of those for each of train, validation and test. null is built-in data.
  data_prefix: null
  splits_string: null # 900,50,50 for a .bin/.idx pair; text holds out 0.05
  validation_fraction: null # the share of documents to hold out for validation, in place of splits_string
  seq_length: null # the model's positions, up to 2048 for GPT and 512 for BERT and T5
  document_unit: file # what a document is in a text file: file, paragraph or line
  text_key: null # the field with the document, in a record file; null is text
  encoding: null # the encoding of text files, such as latin-1; null detects UTF-8, UTF-16 or UTF-32
  column_names: null # the columns of a table that has no header
