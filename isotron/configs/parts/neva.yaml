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
  validation_fraction: null # of data_path's pictures; 0.02 unless there is a validation file
  image_folder: null # the data file's folder
  max_seq_length: null # 1024 and one picture, or the model's positions if they are fewer
  on_overlong: truncate # or drop, or error
  shuffle: true
  conv_template: null # auto, plain, v1, llama_2 or nvgpt; null is the restored model's, else auto
  image_aspect_ratio: null # the restored model's, else square; or pad
