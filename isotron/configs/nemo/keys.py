"""The rule for each NeMo 1 key that Isotron's schema does not accept unchanged. This is the only such list.

Patterns are globs, with `{a,b}` for alternatives. The first one that matches a key, or a whole group, applies.
"""

from collections.abc import Mapping
from typing import Any

from isotron.configs.nemo import conversions
from isotron.configs.nemo.rules import (
    NO_EFFECT,
    Condition,
    Converted,
    KeyRule,
    MetricName,
    Not,
    Only,
    Renamed,
    Respelled,
    SameAs,
)

_STACKS = "model.{encoder,decoder}"
_ANY_STACK = "{model,model.encoder,model.decoder}"
_EVALUATION = "model.data.{validation,test}_ds"
_DROP_LAST = "model.data.validation_drop_last"
_NAME_AN_ARCHIVE = "Convert it with NeMo's megatron_ckpt_to_nemo.py, and name that in model.restore_from_path."
_NO_DROPPING = "Which tokens exceed a capacity depends on how the batch is split, so Isotron never drops any."

_MCORE_OPTIMIZER = "mcore_distributed_optim"
LAYER_SPECS = ("", "te_gpt", "megatron_gpt_full_te_layer_autocast", "modelopt")
_SPLITS = ("train", "validation", "test")

_DECODER: dict[str, KeyRule] = {
    "model.name": Only(None, *LAYER_SPECS, advice="The other layer specs are other architectures."),
    "model.window_size": Converted(conversions.window),
    "model.scale_positional_embedding": Converted(conversions.scaled_rope),
    "model.apply_embedding_scaling": Converted(conversions.scaled_embeddings),
    "model.override_vocab_size": Renamed("model.vocab_size"),
    "model.mcore_customization_config.final_logit_softcapping": Renamed("model.final_logit_softcapping", {0: None}),
    "model.mcore_customization_config.*": NO_EFFECT,  # Only the layer specs of other architectures read these.
}
_NO_EXPERTS: dict[str, KeyRule] = {f"{_ANY_STACK}.num_moe_experts": Only(None, 0, 1)}
_EXPERTS: dict[str, KeyRule] = {
    "model.num_moe_experts": Respelled({0: None, 1: None}),
    "model.moe_{expert_capacity_factor,token_dropping,pad_expert_input_to_capacity}": Only(
        None, False, advice=_NO_DROPPING
    ),
    "model.moe_input_jitter_eps": Only(None, 0, advice="Its noise would follow the split."),
    "model.moe_router_enable_expert_bias": Only(False, advice="Balance with model.moe_aux_loss_coeff."),
    "model.moe_router_score_function": Only("softmax"),
    "model.moe_router_{num_groups,group_topk}": Only(None),
    "model.moe_router_topk_scaling_factor": Only(None, 1),
    "model.expert_tensor_parallel_size": SameAs("model.tensor_model_parallel_size"),
    "model.moe_{grouped_gemm,use_legacy_grouped_gemm,token_dispatcher_type,token_drop_policy,enable_deepep}": NO_EFFECT,
    "model.moe_{per_layer_logging,layer_recompute,shared_expert_overlap,router_dtype,extended_tp}": NO_EFFECT,
}

WITH_EXPERTS: dict[str, KeyRule] = {
    "model.moe_frequency": Only(1, advice="Use model.moe_layer_freq."),
    "model.moe_dropout": Only(0),
}
"""The rules for a config with experts. Without experts, these keys have no effect."""

FOR_ONE_KIND: dict[str, dict[str, KeyRule]] = {
    "gpt_*": {
        "model.answer_only_loss": Renamed("model.data.answer_only_loss"),
        "model.transformer_block_type": Only("pre_ln"),
        "model.normalize_attention_scores": Only(True),
        "model.data.*_ds.truncation_field": Converted(conversions.truncation_field),
        "model.data.*_ds.context_key": Only("input", advice="Name the field in prompt_template."),
        f"{_EVALUATION}.shuffle": NO_EFFECT,
        **_DECODER,
        **_EXPERTS,
    },
    "bert_*": {
        **_NO_EXPERTS,
        "model.position_embedding_type": Only("learned_absolute"),
        "model.data.{reset_position_ids,reset_attention_mask,eod_mask_loss}": NO_EFFECT,
        "model.add_{lm_head,pooler}": Only(True, advice="For embeddings, use the recipe bert_embed."),
        "model.data.{data_train,data_validation,hard_negatives_to_train}": Only(
            None, advice="The recipe bert_embed reads such records, from model.data.train_ds.file_names."
        ),
    },
    "t5_*": {
        **_NO_EXPERTS,
        "model.seq_length": Renamed("model.data.seq_length"),
        "model.{answer_only_loss,share_token_embeddings}": Only(True),
        "model.pipeline_model_parallel_split_rank": NO_EFFECT,
        "model.{encoder.hidden,decoder.hidden,embedding}_dropout": Renamed("model.hidden_dropout"),
        f"{_STACKS}.attention_dropout": Renamed("model.attention_dropout"),
        "model.{encoder.,decoder.,embedding_}init_method_std": Renamed("model.init_method_std"),
        f"{_STACKS}.activations_checkpoint_granularity": Converted(conversions.recomputation_of_a_stack),
        f"{_STACKS}.activations_checkpoint_{{method,num_layers}}": NO_EFFECT,
        # Keys of NeMo's perceiver encoder.
        f"{_STACKS}.{{hidden_steps,num_self_attention_per_cross_attention}}": NO_EFFECT,
        f"{_STACKS}.arch": Only("transformer"),
        f"{_STACKS}.transformer_block_type": Only("pre_ln"),
        f"{_STACKS}.relative_position_bias_self_attention_only": Only(True),
        "model.data.dataset_type": Only("t5"),
        "model.data.{short_seq_prob,mean_ngram_size,permutation,favor_longer_ngrams}": Only(None, 0),
        "model.data.*_ds.context_key": Only("input", advice="Name the field in prompt_template."),
        "model.data.*_ds.truncation_field": Respelled({"context": "input", "answer": "output"}),
        **{f"model.data.{each}_ds.src_file_name": Renamed(f"model.data.{each}_ds.file_names") for each in _SPLITS},
        **{f"model.data.{each}_ds.add_bos_to_input": Renamed(f"model.data.{each}_ds.add_bos") for each in _SPLITS},
        "model.data.*_ds.max_src_seq_length": Converted(conversions.source_length),
        "model.data.*_ds.add_eos_to_input": Only(True),
        "model.data.*_ds.replace_bos_with_pad": Only(False, advice="The model itself says how its decoder starts."),
        "model.data.train_ds.concat_sampling_technique": Only("random", advice="Set concat_sampling_probabilities."),
        "model.data.train_ds.concat_sampling_temperature": NO_EFFECT,
        "model.pretrained_checkpoint.checkpoint_{dir,name}": Only(None, advice=_NAME_AN_ARCHIVE),
        "model.pretrained_checkpoint.hparams_file": NO_EFFECT,
        # NeMo's file has this group one level too high, where nothing reads it.
        "model.test_ds.file_names": Only(None, advice="Set model.data.test_ds.file_names."),
        "model.test_ds.*": NO_EFFECT,
    },
    "neva_*": {
        **_DECODER,
        **_EXPERTS,
        "model.data.conv_template": Not("mistral", advice="Set it to auto, for the language model's own template."),
        "model.mm_cfg.mm_mlp_adapter_type": Not("mlp_downsample", advice="Use mlp2x_gelu, which keeps every patch."),
        "model.encoder_seq_length": Renamed("model.data.max_seq_length"),
        "model.transformer_block_type": Only("pre_ln"),
        "model.{normalize_attention_scores,data.is_multimodal}": Only(True),
        "model.mm_cfg.vision_encoder.from_hf": Only(True, advice="Convert the tower to a Hugging Face folder."),
        # The tower's own config sets these, and conv_template implies the model type.
        "model.mm_cfg.vision_encoder.{patch_dim,hidden_size,crop_size}": NO_EFFECT,
        "model.{data.image_token_len,data.lazy_preprocess,mm_cfg.llm.model_type}": NO_EFFECT,
        "model.mm_cfg.pretrain_mm_mlp_adapter": Only(None, advice="Name that run's model in model.restore_from_path."),
        "model.{mm_cfg.use_im_start_end,data.sep_image_conv_front,energon.use_energon}": Only(False),
        "model.energon.data": NO_EFFECT,
        "model.data.media_type": Only("image"),
        "model.data.concat_sampling_probabilities": Only(None),
        "model.data.global_batch_size": SameAs("model.global_batch_size"),
        "model.data.micro_batch_size": SameAs("model.micro_batch_size"),
    },
}

FOR_ALL: dict[str, KeyRule] = {
    # Honoured under another name or spelling.
    "restore_from_path": Renamed("model.restore_from_path"),
    "{model.drop_last,model.data.validation_ds.drop_last,model.data.test_ds.drop_last}": Renamed(
        _DROP_LAST, {False: None}
    ),
    "model.data.pad_samples_to_global_batch_size": Renamed(_DROP_LAST, {True: False, False: None}, must_agree=True),
    "model.data.train_ds.global_batch_size": Renamed("model.global_batch_size", wins=True),
    "model.data.train_ds.micro_batch_size": Renamed("model.micro_batch_size", wins=True),
    "model.data.*_ds.index_mapping_dir": Renamed("model.data.index_mapping_dir"),
    f"{_EVALUATION}.global_batch_size": SameAs("model.global_batch_size"),
    f"{_ANY_STACK}.activation": Respelled({f"fast-{name}": name for name in ("geglu", "swiglu", "reglu")}),
    # layernorm1p is the same function, and stores its weight minus one.
    f"{_ANY_STACK}.normalization": Respelled({"layernorm1p": "layernorm"}),
    f"{_STACKS}.megatron_legacy": Renamed("model.megatron_legacy", {False: None}),
    "exp_manager.*_params.monitor": MetricName(),
    "trainer.max_time": Renamed("exp_manager.max_time_per_run"),
    "model.activations_checkpoint_granularity": Converted(conversions.recomputation),
    "model.optim.name": Respelled({_MCORE_OPTIMIZER: "distributed_fused_adam"}),
    "model.optim.sched.name": Respelled({"CosineAnnealingExp": "CosineAnnealing", "WarmupHoldPolicy": "WarmupPolicy"}),
    "model.optim.sched.max_steps_for_lr_sched": Renamed("model.optim.sched.max_steps", wins=True),
    # Refused unless they are off, or at the one value that Isotron has.
    "trainer.accumulate_grad_batches": Only(1, advice="Raise model.global_batch_size."),
    "trainer.{check_val_every_n_epoch,logger}": Only(None, False),
    "exp_manager.create_{neptune,dllogger,clearml}_logger": Only(
        False, advice="Give that logger to isotron.build_trainer, or let it read the TensorBoard events."
    ),
    "{exp_manager,model}.resume_from_checkpoint": Only(None, advice="Name the run in exp_manager.explicit_log_dir."),
    "trainer.limit_train_batches": Only(None, advice="Set trainer.max_steps."),
    "exp_manager.{resume_ignore_no_checkpoint,checkpoint_callback_params.save_last}": Only(True),
    "exp_manager.checkpoint_callback_params.every_n_epochs": Only(None, 1, advice="Set trainer.val_check_interval."),
    "exp_manager.{ema.enable,checkpoint_callback_params.dirpath}": Only(None, False),
    "model.{restore_from_ckpt,rampup_batch_size,reset_lr,reset_lr_steps,do_layer_norm_weight_decay}": Only(None, False),
    "model.fp8": Only(False, advice="Turn it off, and the run computes in trainer.precision."),
    "model.optim.dtype": Only(None, 32, "fp32", advice="The optimizer's state is always in fp32."),
    "model.{cpu_offloading,fp16_lm_cross_entropy,rotary_interleaved,scale_positional_embedding}": Only(False),
    "model.fsdp": Only(False, advice="Use model.optim.name=distributed_fused_adam."),
    "model.seq_len_interpolation_factor": Only(None, advice="Use model.rope_scaling with rope_type linear."),
    "model.{use_scaled_init_method,pre_process,post_process}": Only(True),
    "model.attention_type": Only("multihead", advice="Use model.num_query_groups."),
    f"{_ANY_STACK}.ffn_dropout": Only(0, advice="Set it to 0. NeMo itself ignores it in an mcore model."),
    f"{_ANY_STACK}.{{headscale,fp32_residual_connection}}": Only(0),
    f"{_ANY_STACK}.openai_gelu": Only(False, advice="Use the activation gelu-tanh."),
    "model.optim.sched.last_epoch": Only(-1),
    "model.optim.sched.reduce_on_plateau": Only(False),
    "model.tokenizer.{delimiter,additional_special_tokens}": Only(None),
    "model.peft.lora_tuning.{weight_tying,position_embedding_strategy}": Only(None, False),
    "model.peft.lora_tuning.variant": Only("nemo"),
    "model.data.data_impl": Only("mmap", advice="For built-in data, leave model.data.data_prefix null."),
    "model.data.{mock_dataset,no_seqlen_plus_one_input_tokens,data_cache_generation_only}": Only(False),
    "model.data.*_ds.add_sep": Only(False, advice="Write the separator into prompt_template."),
    "model.data.*_ds.packed_sequence": Only(False, advice="Give the records themselves: Isotron packs them."),
    "model.data.*_ds.separate_prompt_and_response_with_newline": Only(False, advice="Use prompt_template."),
    "model.data.*_ds.global_sample_mapping": Only(False),
    f"{_EVALUATION}.metric.label_key": Only(None, "labels", advice="A metric's label is the sample's answer."),
    f"{_EVALUATION}.shuffle": Only(False),
    # `scale_positional_embedding` reads these.
    "model.{scale_factor,low_freq_factor,high_freq_factor,old_context_len}": Converted(lambda *_: {}),
    # No effect on the result: kernels, communication, loaders, file names, and the settings of features that are off.
    "{name,s3_checkpointing}": NO_EFFECT,
    # NeMo-Framework-Launcher leaves its own settings in the file, and NeMo reads none of them.
    "{run,rank,env_vars,data_dir,data_config,cluster_type,launcher_scripts_path}": NO_EFFECT,
    "exp_manager.{log_step_timing,step_timing_kwargs,log_tflops_*,log_*_rank_0_only,seconds_to_sleep}": NO_EFFECT,
    "trainer.{benchmark,enable_checkpointing,enable_model_summary,use_distributed_sampler,num_sanity_*}": NO_EFFECT,
    "exp_manager.{neptune,dllogger,clearml}_logger_kwargs": NO_EFFECT,
    "exp_manager.ema.*": NO_EFFECT,
    "exp_manager.checkpoint_callback_params.{filename,model_parallel_size,async_save,*_nemo,*_nemo_on_*}": NO_EFFECT,
    "exp_manager.early_stopping_callback_params.verbose": NO_EFFECT,
    # If a fusion changes the activation, `apply_fusion` has already removed its key.
    "model.*{_fusion,persist_layer_norm,onnx_safe,megatron_timer*}": NO_EFFECT,
    f"{_ANY_STACK}.{{apply_query_key_layer_scaling,moe_frequency,moe_dropout,use_flash_attention}}": NO_EFFECT,
    "model.mcore_{gpt,bert,t5}": NO_EFFECT,
    "model.{megatron_amp_O2,precision,use_cpu_initialization,use_emha,gc_interval,nsys_profile}": NO_EFFECT,
    "model.{fp8_*,reduce_amax,fsdp_*,cpu_offloading_*,dist_ckpt_*,apex_*,save_nemo_on_*,sep_id}": NO_EFFECT,
    "model.{*_p2p_comm,sync_batch_comm,ub_tp_*,nccl_*,sharp,*grad_allreduce*,gradient_as_bucket_view}": NO_EFFECT,
    "model.{validation_param_sync_overlap,*_layers_per_pipeline,num_micro_batches_with_partial_*}": NO_EFFECT,
    "model.{defer_embedding_wgrad_compute,wgrad_deferral_limit,tp_comm_*,use_tp_pp_dp_mapping}": NO_EFFECT,
    "model.{enable_cuda_graph,use_te_rng_tracker,model_parallel_size,memory_profile}": NO_EFFECT,
    "model.{deterministic_mode,deteministic_mode}": NO_EFFECT,  # One of the launcher's files misspells it.
    "model.optim.{contiguous_*_buffer,grad_sync_dtype,lock_timeout,nccl_ub,sched.monitor}": NO_EFFECT,
    "model.data.{legacy_dataset,delay_data_init,delay_data_mmap}": NO_EFFECT,
    "model.tokenizer.{sentencepiece_legacy,use_fast}": NO_EFFECT,
    "model.peft.{adapter,ia3,p,selective}_tuning": NO_EFFECT,
    "model.data.*{num_workers,memmap_workers,pin_memory,min_seq_length,pad_to_max_length,label_start}": NO_EFFECT,
    "model.data.{dataloader_type,skip_warmup,mmap_bin_files,exchange_indices_*,num_dataset_builder_*}": NO_EFFECT,
    f"{_EVALUATION}.{{micro_batch_size,metric.average,metric.*class*,metric.labels_are_strings}}": NO_EFFECT,
}


def _has_mcore_optimizer(keys: Mapping[str, Any]) -> bool:
    return bool(keys.get("model.optim.name") == _MCORE_OPTIMIZER)


# NeMo ignores these while the condition holds, where Isotron's own configs would call them a mistake.
IGNORED_IF: dict[str, Condition] = {
    "model.data.splits_string": lambda keys: any(key.startswith("model.data.data_prefix.") for key in keys),
    "model.tokenizer.type": lambda keys: keys.get("model.tokenizer.library") == "sentencepiece",
    "model.sequence_parallel": lambda keys: keys.get("model.tensor_model_parallel_size") == 1,
    "model.activations_checkpoint_{method,num_layers}": lambda keys: (
        keys.get("model.activations_checkpoint_granularity", "full") in ("selective", None)
        or keys.get("model.activations_checkpoint_num_layers") == 0
    ),
    "model.{scale_factor,low_freq_factor,high_freq_factor,old_context_len}": lambda keys: (
        not keys.get("model.scale_positional_embedding")
    ),
    # The samples' length has its own key, and only learned positions depend on this one.
    "model.encoder_seq_length": lambda keys: (
        keys.get("model.data.train_ds.max_seq_length") is not None
        or (
            keys.get("model.position_embedding_type") == "rope"
            and keys.get("model.data.seq_length") not in (None, keys.get("model.encoder_seq_length"))
        )
    ),
    # Only mcore models can use that optimizer.
    "model.ffn_dropout": lambda keys: bool(keys.get("model.mcore_gpt")) or _has_mcore_optimizer(keys),
    "model.optim.dtype": _has_mcore_optimizer,
    "model.data.*_ds.{context_key,separate_prompt_and_response_with_newline}": lambda keys: bool(
        keys.get("model.data.train_ds.prompt_template")
    ),
    "model.data.train_ds.concat_sampling_technique": lambda keys: (
        not any(
            isinstance(files := keys.get(f"model.data.train_ds.{name}"), list) and len(files) > 1
            for name in ("src_file_name", "file_names")
        )
    ),
    "trainer.max_time": lambda keys: bool(keys.get("exp_manager.max_time_per_run")),
    "exp_manager.checkpoint_callback_params.{save_last,every_n_epochs}": lambda keys: (
        keys.get("exp_manager.create_checkpoint_callback") is False
    ),
    "model.peft.lora_tuning": lambda keys: keys.get("model.peft.peft_scheme") in ("none", None),
    "exp_manager.resume_ignore_no_checkpoint": lambda keys: keys.get("exp_manager.resume_if_exists") is False,
}

_FROM_SCRATCH = {"model.hidden_dropout": 0.1, "model.attention_dropout": 0.1, "model.bias_activation_fusion": True}
LAUNCHER_DEFAULTS: dict[str, dict[str, Any]] = {
    "*": {"model.optim.sched": None, "model.optim.betas": [0.9, 0.999]},
    "gpt_pretrain": _FROM_SCRATCH,
    "bert_pretrain": {**_FROM_SCRATCH, "model.bias_gelu_fusion": True},
}
"""NeMo's defaults for the keys that the launcher's files may omit, where Isotron's defaults differ."""
