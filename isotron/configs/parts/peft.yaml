# @package model.peft
peft_scheme: null # lora or none; null is lora if restore_from_path is set, else none
restore_from_path: null # adapters to train further; the null keys below then take their values
lora_tuning:
  adapter_dim: null # the rank; null is 32
  alpha: null # null is adapter_dim
  adapter_dropout: 0.0
  target_modules: null # attention_qkv, attention_dense, mlp_fc1, mlp_fc2; attention, mlp, all; null is [all]
  layer_selection: null # layer numbers, counted from 1; null is all
  trainable_tokens: null # ids or tokens whose rows are trained; null is the special tokens that the base never learnt
  column_init_method: xavier
  row_init_method: zero
