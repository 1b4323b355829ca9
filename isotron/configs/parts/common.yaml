# @package _global_
# The keys that every recipe has. docs/configuration.md describes them.
defaults:
  - peft
  - _self_

config_version: 2 # how this file is read; a run's config.yaml from Isotron 0.1 has none
split: validation # what `isotron validate` scores: validation or test
write_sample_losses: false # true makes `isotron validate` also write each sample's loss
plan_file: null # where `isotron plan` writes its figures, as JSON
device_memory_gib: null # the memory limit for each GPU or CPU rank; null is all of its memory

trainer:
  devices: null # ranks on each node; null is what torchrun or Slurm started, else 1
  num_nodes: null
  accelerator: auto
  precision: null # 32, bf16 or 16; null is bf16 where the hardware has it
  max_steps: null # the first limit reached ends the run; with neither, default_epochs
  max_epochs: null
  default_epochs: 3 # reduced if the run would exceed 10,000 steps, but at least one
  val_check_interval: null # steps, or a fraction of an epoch; null is 100 steps, or fewer in a short run
  validate_at_start: true
  limit_val_batches: 1.0 # global batches, or a fraction of the dataset
  limit_test_batches: 1.0
  log_every_n_steps: 1
  gradient_clip_val: 1.0
  enable_progress_bar: true
  distributed_timeout_minutes: 30 # for a step's collectives and for a stalled rank; a busy rank has no limit
  callbacks: null # Lightning callbacks, in a list or by name: each a _target_ and its arguments

exp_manager:
  exp_dir: null # null is ./isotron_experiments
  name: null # null is the recipe's
  explicit_log_dir: null
  resume_if_exists: true
  resume_on_changed_data: false # true lets a run whose samples have changed continue on the new ones
  resume_on_changed_objective: false # true lets a run continue although the code of your objective has changed
  max_time_per_run: null # "DD:HH:MM:SS"
  create_tensorboard_logger: true
  create_wandb_logger: false
  wandb_logger_kwargs: null # such as {project: mine, offline: true}
  create_mlflow_logger: false
  mlflow_logger_kwargs: null # such as {experiment_name: mine}
  create_checkpoint_callback: true
  checkpoint_callback_params:
    monitor: val_loss
    mode: null # min or max, for a metric of your own
    save_top_k: 1
    save_last_k: 1
    save_best_model: null # true saves the best step as model/, not the last; null is true with early stopping
  create_early_stopping_callback: false
  early_stopping_callback_params:
    monitor: val_loss
    mode: null
    min_delta: 0.001
    patience: 10
    strict: true

model:
  restore_from_path: null # a saved model, a Hugging Face folder, or hf://org/name
  megatron_legacy: false # true must agree with the config in a .nemo archive
  global_batch_size: 8
  seed: 1234
  init_method_std: 0.02
  hidden_dropout: 0.0
  attention_dropout: 0.0
  classifier_dropout: null # for bert_classify and bert_tag; null is a set hidden_dropout, else the restored model's
  exact_attention_dropout: true # on a GPU, false uses flash attention's own dropout, which depends on the split

  # For a model with experts.
  moe_router_load_balancing_type: aux_loss # over the global batch; or seq_aux_loss, for each sample; or none
  moe_aux_loss_coeff: 0.0
  moe_z_loss_coeff: null

  # Speed and memory only.
  micro_batch_size: null # if this and the next key are null, the job picks the fastest token count that fits
  micro_batch_tokens: null # fill micro-batches up to this many tokens, in place of micro_batch_size
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  virtual_pipeline_model_parallel_size: null
  num_layers_in_first_pipeline_stage: null # null is an equal share of the layers
  num_layers_in_last_pipeline_stage: null
  context_parallel_size: 1
  expert_model_parallel_size: 1
  sequence_parallel: false
  activations_checkpoint_granularity: auto # full, selective or null; auto recomputes only what would not fit
  activations_checkpoint_method: null # uniform or block
  activations_checkpoint_num_layers: null
  make_vocab_size_divisible_by: 128
  transformer_engine: null # null uses it if it is installed and there is a GPU

  # Loss scaling, in fp16 only.
  native_amp_init_scale: 65536
  native_amp_growth_interval: 1000
  hysteresis: 2

  loss:
    reduction: per_sample # or per_token, or micro_batch_mean
    class_weights: null # for bert_classify and bert_tag: balanced, a list, or a mapping by label
  objective: null # a _target_ and its arguments; null is cross-entropy
  reference_path: null # the model that an objective compares with; null is the one that the run starts from

  tokenizer: # null is the restored model's, else byte-level
    library: null
    type: null # a Hugging Face name or folder
    model: null # for library sentencepiece
    vocab_file: null # for library megatron
    merge_file: null
    num_sentinel_tokens: null # for a new T5, 100
    add_tokens: [] # words or tags that become tokens; the embeddings grow to fit

  optim:
    name: auto # distributed_fused_adam where several ranks hold the same weights, else fused_adam
    lr: null # null picks a rate for the recipe, the model's width and LoRA
    weight_decay: 0.01
    betas: [0.9, 0.98]
    eps: 1.0e-8
    overlap_grad_sync: null # reduce gradients during the backward pass; null is on for several GPUs
    overlap_param_sync: null # gather the distributed optimizer's weights during the forward pass; same default
    bucket_cap_mb: null # the size of each bucket of fp32 gradients to reduce; null is about 150
    sched:
      name: CosineAnnealing # or WarmupAnnealing, or WarmupPolicy
      warmup_steps: null # if this and warmup_ratio are null, 3% of the run
      warmup_ratio: null
      constant_steps: 0
      max_steps: null # null is the run's length
      min_lr: 0.0

  data:
    validation_drop_last: false
    packed_sequence: auto
    share_prefixes: auto # run a prefix that samples have in common once; auto does so if it saves enough
    on_empty_mask: warn # or error
    index_mapping_dir: null # the token cache; null is ~/.cache/isotron
