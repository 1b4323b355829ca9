# Fine-tune a T5 on prompts and answers.
defaults:
  - parts/common
  - parts/t5
  - parts/records
  - _self_

recipe: t5_sft

model:
  data:
    train_ds:
      tgt_file_name: null # files of targets, one a line; file_names then has the sources
      max_tgt_seq_length: null
    validation_ds:
      tgt_file_name: null
      max_tgt_seq_length: null
    test_ds:
      tgt_file_name: null
      max_tgt_seq_length: null
