# @package model.data

train_ds:
  file_names: null # paths or globs; if none is named anywhere, built-in data
  concat_sampling_probabilities: null
  shuffle: true
  drop_last: false
  max_seq_length: null # null is 1024, or the model's positions if they are fewer
  prompt_template: null # "{input} {output}", or another known shape if the record has its fields
  label_key: null # the template's last field
  add_bos: null # only if the tokenizer itself would
  add_eos: true
  on_overlong: truncate # or drop, or error
  truncation_field: auto # every field but the label; null cuts the end of the row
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

test_ds: *evaluation
