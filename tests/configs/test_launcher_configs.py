"""Configs in the manner of NeMo-Framework-Launcher, which adds keys of its own to those of NeMo's scripts."""

import json
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from isotron import IsotronError
from isotron.commands.main import main
from isotron.configs.job import parse_job
from isotron.configs.paths import paths_of
from tests.support.runs import bare_model, logged, write_jsonl

COMMON = """
run: {name: trial, time_limit: "0-00:10:00"}
trainer: {accelerator: cpu, precision: 32, max_steps: 1, max_time: "00:01:00:00", logger: false}
exp_manager: {explicit_log_dir: results, seconds_to_sleep: 3, step_timing_kwargs: {buffer_size: 1}}
model: {global_batch_size: 2, megatron_amp_O2: false, optim: {name: mcore_distributed_optim, lr: 0.001, dtype: bf16}}
"""
PRETRAINING = """
model:
  num_layers: 1
  hidden_size: 16
  num_attention_heads: 2
  encoder_seq_length: 64
  position_embedding_type: rope
  scale_positional_embedding: true
  window_size: [7, 0]
  override_vocab_size: 300
  activations_checkpoint_granularity: full
  activations_checkpoint_method: block
  activations_checkpoint_num_layers: 0
  data: {splits_string: "8,1,1", seq_length: 24}
"""
FINE_TUNING = """
model:
  restore_from_path: base.nemo
  ffn_dropout: 0.1
  data:
    train_ds: &files
      file_names: [a.jsonl]
      context_key: input
      separate_prompt_and_response_with_newline: true
      truncation_field: context
      prompt_template: "Q: {input} A: {output}"
      shuffle: true
    validation_ds: *files
"""
ALIGNED = """
model:
  pretrained_checkpoint: {checkpoint_dir: null, hparams_file: null}
  data:
    train_ds:
      {src_file_name: a.src, tgt_file_name: a.tgt, max_src_seq_length: 8, max_tgt_seq_length: 5,
       concat_sampling_technique: temperature, concat_sampling_temperature: 5}
"""


def config(text, *overrides):
    return OmegaConf.merge(yaml.safe_load(COMMON), yaml.safe_load(text), OmegaConf.from_dotlist(list(overrides)))


def test_a_pretraining_config_takes_a_step_with_the_equals_of_its_keys(capsys):
    OmegaConf.save(config(PRETRAINING), "trial_hydra.yaml")
    main(["train", "--config-path=.", "--config-name=trial_hydra.yaml", "+rank=0"], default_recipe="gpt_pretrain")
    assert logged("results", "lr") == {1: pytest.approx(0.001)}
    architecture = yaml.safe_load(Path("results/model/model_config.yaml").read_text())["architecture"]
    expected = {"window_size": 8, "vocab_size": 300, "activation": "gelu-tanh"}
    assert {key: architecture[key] for key in expected} == expected
    assert architecture["rope_scaling"] == {
        "rope_type": "llama3",
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 8192,
    }
    (note,) = (line for line in capsys.readouterr().err.splitlines() if "no effect on the result" in line)
    listed = set(note.rstrip(".").partition(": ")[2].split(", "))
    assert listed >= {"run", "rank", "exp_manager.seconds_to_sleep", "model.encoder_seq_length", "model.optim.dtype"}
    assert not listed & {"trainer.max_time", "model.window_size", "model.scale_positional_embedding"}


def test_omitted_keys_have_nemos_defaults():
    job = parse_job(config(PRETRAINING))
    model = job.model
    assert (model.optim.sched, model.optim.betas, model.attention_dropout) == (None, (0.9, 0.999), 0.1)
    assert (model.optim.name, model.activations_checkpoint_granularity) == ("distributed_fused_adam", None)
    assert (job.exp_manager.max_time_per_run, model.data.seq_length) == (3600, 24)
    assert parse_job(config(PRETRAINING, "exp_manager.max_time_per_run='0:0:0:9'")).exp_manager.max_time_per_run == 9
    assert parse_job(job.values).model == model  # The run's own config.yaml means the same.
    assert parse_job(config(PRETRAINING, "recipe=gpt_pretrain")).model == model


@pytest.mark.parametrize(("name", "recipe"), [("tuning_gpt5b", "gpt_sft"), ("tuning_mt5_small", "t5_sft")])
def test_fine_tuning_configs_are_told_apart_by_name(name, recipe):
    job = parse_job(config(FINE_TUNING, f"run.name={name}", "model.data.validation_ds.shuffle=false"))
    assert (job.recipe, job.model.data.train_ds.truncation_field) == (recipe, "input")


def test_a_field_that_is_really_called_context_is_the_one_trimmed():
    job = parse_job(config(FINE_TUNING, "model.data.train_ds.prompt_template='{input} {context} {output}'"))
    assert job.model.data.train_ds.truncation_field == "context"


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (PRETRAINING, "model.fp8=true", "model.fp8 is True.*trainer.precision"),
        (PRETRAINING, "model.window_size=[4,4]", "model.window_size is .4, 4., but a GPT sees no later"),
        (PRETRAINING, "model.name=megatron_falcon_gpt", "model.name is 'megatron_falcon_gpt'"),
        (PRETRAINING, "model.rope_scaling.rope_type=linear", "Keep one of them"),
        (PRETRAINING, "model.position_embedding_type=learned_absolute", "encoder_seq_length differ"),
        (FINE_TUNING, "model.optim.name=distributed_fused_adam", "(?s)optim.dtype is 'bf16'.*ffn_dropout is 0.1"),
        (ALIGNED, "model.data.train_ds.src_file_name=[a,b]", "(?s)concat_sampling_technique.*one file for each"),
    ],
    ids=lambda value: value[:30].strip(),
)
def test_what_would_change_the_result_is_refused_by_name(text, override, message):
    with pytest.raises(IsotronError, match=message):
        parse_job(config(text, override))


def test_aligned_files_give_the_samples_of_their_records():
    """The default tokenizer has a token for each byte. A source keeps its end, and a target its start."""
    pairs = [("short", "yes"), ("a far longer original", "no"), ("é", "a long target")]
    Path("a.src").write_text("".join(f"{source} \r\n" for source, _ in pairs), "utf-8-sig")
    Path("a.tgt").write_text("\n".join(target for _, target in pairs) + "\n\n")
    job = parse_job(config(ALIGNED))
    assert (job.recipe, paths_of(job.model)["model.data.train_ds.tgt_file_name"]) == ("t5_sft", ["a.tgt"])
    aligned = [
        f"model.data.train_ds.{key}={json.dumps(value)}"
        for key, value in job.values["model"]["data"]["train_ds"].items()
    ]

    def samples(*overrides):
        keys = ["model.global_batch_size=3", "model.data.train_ds.shuffle=false"]
        return list(bare_model("t5_sft", *keys, *overrides)._runtime.data.training.batch(0).samples)

    write_jsonl("a.jsonl", [{"input": source[-7:], "output": target} for source, target in pairs])
    for ours, whole in zip(samples(*aligned), samples("model.data.train_ds.file_names=a.jsonl"), strict=True):
        assert list(ours.source) == list(whole.source)
        assert {term: list(ids) for term, ids in ours.labels.items()} == {
            term: list(ids[:5]) for term, ids in whole.labels.items()
        }

    Path("a.tgt").write_text("yes\nno\n")
    with pytest.raises(IsotronError, match=r"a\.tgt ends before line 3 of a\.src"):
        samples(*aligned)
