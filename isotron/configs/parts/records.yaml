# @package model.data

validation_fraction: null # the share of train_ds's records to hold out for validation, such as 0.1
encoding: null # the encoding of text files, such as latin-1; null detects UTF-8, UTF-16 or UTF-32
column_names: null # the names of the columns, in order, for tables without a header
column_map: {} # the file's column for a usual field, such as {messages: dialog}
ignored_fields: null # fields to drop from each record
special_tokens_as_text: true # keep special tokens' names as text in user and tool input; false makes them tokens

train_ds:
  file_names: null # paths or globs; if none is named anywhere, built-in data
  concat_sampling_probabilities: null
  shuffle: true
  drop_last: false
  max_seq_length: null # null is the model's own limit
  prompt_template: null # "{input} {output}", or another known shape if the record has its fields
  label_key: null # the template's last field
  add_bos: null # null adds BOS only if the tokenizer itself would
  add_eos: true
  on_overlong: truncate # or drop, or error
  truncation_field: null # the fields to trim, or auto for all but the label; null cuts the end of the row
  truncation_method: right

validation_ds: &evaluation
  file_names: null
  names: null
  max_seq_length: ${..train_ds.max_seq_length}
  prompt_template: ${..train_ds.prompt_template}
  label_key: ${..train_ds.label_key}
  add_bos: ${..train_ds.add_bos}
  add_eos: ${..train_ds.add_eos}
  on_overlong: ${..train_ds.on_overlong}
  truncation_field: ${..train_ds.truncation_field}
  truncation_method: ${..train_ds.truncation_method}
  metric:
    name: loss # or exact_string_match, rouge, token_f1, module.function, or a list of them
  tokens_to_generate: null # for metrics and predictions; null is twice each label's tokens plus 128
  write_predictions_to_file: false
  output_file_path_prefix: null # null is predictions, in the run's folder

test_ds: *evaluation
