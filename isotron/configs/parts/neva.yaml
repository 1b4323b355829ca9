# @package model
defaults:
  - gpt@_here_
  - _self_

vision: {} # the shape of a new tower; by default a tiny SigLIP
mm_cfg:
  llm:
    from_pretrained: null # a GPT, as for restore_from_path
    freeze: true
  vision_encoder:
    from_pretrained: null # a CLIP or SigLIP folder or name
    freeze: true
    vision_select_layer: null # -2
    class_token_length: null # 1 for CLIP, 0 for SigLIP
  mm_mlp_adapter_type: null # linear, or mlp2x_gelu

data:
  data_path: null # LLaVA JSON; if no file is named, built-in data
  validation_data_path: null
  test_data_path: null
  validation_fraction: null # the fraction of data_path's images to hold out; 0.02 without a validation file
  image_folder: null # the data file's folder
  max_seq_length: null # the model's own limit
  on_overlong: truncate # or drop, or error
  shuffle: true
  conv_template: null # auto, plain, v1, llama_2, llama_3, nvgpt or nv_dpo; null is the restored model's, else auto
  image_aspect_ratio: null # the restored model's, else square; or pad
  chat_template_kwargs: {} # such as {enable_thinking: false}; a record's own arguments override these
  encoding: null # the encoding of text files, such as latin-1; null detects UTF-8, UTF-16 or UTF-32
  column_names: null # the names of the columns, in order, for tables without a header
  column_map: {} # the file's column for a usual field, such as {messages: dialog}
  ignored_fields: null # fields to drop from each record
  special_tokens_as_text: true # keep special tokens' names as text in user and tool input; false makes them tokens
  validation_ds: &evaluation
    metric:
      name: loss # or exact_string_match, rouge, token_f1, module.function, or a list of them
    tokens_to_generate: null # for metrics and predictions; null is twice each label's tokens plus 128
    write_predictions_to_file: false
    output_file_path_prefix: null # null is predictions, in the run's folder
  test_ds: *evaluation
