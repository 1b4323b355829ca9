# @package model.peft
peft_scheme: none # or lora
restore_from_path: null # adapters to go on from
lora_tuning:
  adapter_dim: 32
  alpha: null # null is adapter_dim
  adapter_dropout: 0.0
  target_modules: [attention_qkv] # attention_dense, mlp_fc1, mlp_fc2; attention, mlp, all
  layer_selection: null # from 1; null is all
  column_init_method: xavier
  row_init_method: zero
