"""`isotron plan`: its counts, its layouts, its refusals, its script and its peak."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

import isotron
from benchmarks.harness import run_alone
from benchmarks.plan_accuracy import TOLERANCE
from isotron.commands.main import main
from isotron.commands.plan.planner import make_plan
from isotron.configs.job import RECIPES, parse_job
from isotron.data import builtin
from isotron.data.batching.splitter import Splitter
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.errors import IsotronError
from isotron.runs.identity import job_id
from isotron.specs.kinds import job_spec
from tests.support.ranks import CP2, DISTRIBUTED, INTERLEAVED, PP2, RECOMPUTE, TP2
from tests.support.runs import UNEVEN_ROWS, bare_model, on_rows, write_jsonl

LORA = "model.peft.peft_scheme=lora"
LLAMA_70B = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    max_position_embeddings=8192,
)
LLAMA_8B = transformers.LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
LLAVA = transformers.LlavaConfig(text_config={"model_type": "llama", "vocab_size": 32064})
QWEN3_30B_A3B = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)
ON_64_GPUS = ["trainer.accelerator=gpu", "trainer.devices=8", "trainer.num_nodes=8", "device_memory_gib=80"]


@pytest.fixture(autouse=True)
def _with_few_built_in_records(monkeypatch):
    monkeypatch.setitem(builtin._RECORDS, "train", 100)  # Each plan tokenizes them all again.


def job_of(recipe, *overrides):
    return parse_job(isotron.load_recipe(recipe, overrides), is_planned=True)


def plan_of(recipe, *overrides):
    return make_plan(job_of(recipe, "trainer.max_steps=2", *overrides))


def config_alone(config):
    config.save_pretrained("shape")
    byte_tokenizer().backend.save_pretrained("shape")
    return "model.restore_from_path=shape"


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_counts_the_parameters_of_the_built_model(recipe):
    peft = [LORA] if recipe in ("gpt_dpo", "gpt_reward", "t5_sft", "neva_sft") else []
    plan = plan_of(recipe, *peft)
    shards = bare_model(recipe, *peft)._runtime.engine.shards
    assert plan.weights.total == sum(shard.whole_shape.numel() for shard in shards)
    assert plan.weights.trained == sum(shard.whole_shape.numel() for shard in shards if shard.is_trained)
    assert plan.weights.share(plan.own.config, 0).total == sum(shard.parameter.numel() for shard in shards)


@pytest.mark.parametrize(
    ("recipe", "config", "count"),
    [
        # The published sizes of Llama 3 70B, BERT base with both heads, T5 small and Flan-T5 small.
        ("gpt_sft", LLAMA_70B, 70_553_706_496),
        ("bert_pretrain", transformers.BertConfig(), 110_106_428),
        ("t5_sft", transformers.T5Config(), 60_506_624),
        (
            "t5_sft",
            transformers.T5Config(
                d_ff=1024, num_layers=8, num_heads=6, feed_forward_proj="gated-gelu", tie_word_embeddings=False
            ),
            76_961_152,
        ),
        # And of Mixtral 8x7B, Qwen3-30B-A3B and mT5 small.
        ("gpt_sft", transformers.MixtralConfig(), 46_702_792_704),
        ("gpt_sft", QWEN3_30B_A3B, 30_532_122_624),
        ("t5_sft", transformers.MT5Config(), 300_176_768),
    ],
    ids=["llama", "bert", "t5", "flan-t5", "mixtral", "qwen3-moe", "mt5"],
)
def test_a_config_is_enough_to_count_a_model(recipe, config, count):
    heads = ["model.bert_binary_head=true"] if recipe == "bert_pretrain" else []
    assert plan_of(recipe, config_alone(config), *heads).weights.total == count


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_config_and_a_length_are_enough_for_every_recipe(recipe):
    """The folder has neither weights nor a tokenizer."""
    kind = recipe.partition("_")[0]
    configs = {"gpt": LLAMA_8B, "bert": transformers.BertConfig(), "t5": transformers.T5Config(), "neva": LLAVA}
    configs[kind].save_pretrained("shape")
    key = "seq_length" if "pretrain" in recipe else "train_ds.max_seq_length"
    length = f"model.data.{'max_seq_length' if kind == 'neva' else key}=500"
    plan = plan_of(recipe, "model.restore_from_path=shape", length, *ON_64_GPUS, "trainer.num_nodes=1")
    assert 500 <= plan.layouts.memory.workload.longest.tokens <= 1000
    assert plan.fitting


def plan_for(config, batch_size, *overrides):
    config.save_pretrained("shape")
    job = ["model.restore_from_path=shape", "model.data.seq_length=8192", f"model.global_batch_size={batch_size}"]
    return plan_of("gpt_pretrain", *job, *ON_64_GPUS, *overrides)


@pytest.mark.parametrize("batch_size", [64, 512])
def test_llama_8b_on_64_gpus_is_mostly_data_parallel_with_the_sharded_optimizer(batch_size):
    plan = plan_for(LLAMA_8B, batch_size)
    best = plan.fitting[0]
    assert plan.cluster.data_ranks(best.config) >= 32
    assert DISTRIBUTED in best.overrides
    # Six FLOPs for each weight and token, as a share of an H100's 989 TFLOP/s.
    assert 0.3 < 6 * 8.03e9 * batch_size * 8192 / best.step_seconds / (64 * 989e12) < 0.55


def test_the_slowest_stage_sets_the_time_and_uneven_stages_and_interleaving_lower_it():
    plan = plan_for(LLAMA_8B, 256, "model.pipeline_model_parallel_size=8", "device_memory_gib=1000")

    def seconds(**keys):
        return plan.layouts.choice(replace(plan.own.config, **keys)).step_seconds

    assert seconds() > 1.4 * seconds(pipeline_model_parallel_size=1)
    four = {"pipeline_model_parallel_size": 4}
    assert seconds(**four, num_layers_in_last_pipeline_stage=11) > 1.2 * seconds(**four)
    assert seconds(pipeline_model_parallel_size=2, num_layers_in_last_pipeline_stage=15) < seconds(
        pipeline_model_parallel_size=2
    )
    assert seconds(**four, virtual_pipeline_model_parallel_size=4) < 0.95 * seconds(**four)


def test_a_near_tie_goes_to_the_simpler_layout():
    QWEN3_30B_A3B.save_pretrained("shape")
    job = ["model.restore_from_path=shape", "model.data.seq_length=4096", "model.global_batch_size=512"]
    best = plan_of("gpt_pretrain", *job, *ON_64_GPUS).fitting[0].config
    assert (best.expert_model_parallel_size > 1, best.tensor_model_parallel_size) == (True, 1)


def test_small_gpus_get_no_advice_that_needs_nvlink():
    small = ["trainer.num_nodes=1", "device_memory_gib=24", "model.data.seq_length=2048"]
    assert plan_for(LLAMA_8B, 64, *small).fitting[0].config.tensor_model_parallel_size <= 2


def test_where_nothing_fits_it_says_how_many_ranks_would():
    one_gpu = ["trainer.num_nodes=1", "trainer.devices=1", LORA]
    plan = plan_for(LLAMA_70B, 8, *one_gpu)
    advice = plan.layouts.advice(plan.fitting)
    overrides = advice.partition("this one does: ")[2].split()
    assert "lora" not in advice
    assert overrides[0] in ("trainer.devices=2", "trainer.devices=4")
    assert plan_for(LLAMA_70B, 8, *one_gpu, *overrides).own_fits


def test_it_proposes_interleaving_and_uneven_stages():
    overrides = " ".join(each for choice in plan_for(LLAMA_70B, 64).fitting for each in choice.overrides)
    assert "model.virtual_pipeline_model_parallel_size=" in overrides
    prime = transformers.LlamaConfig(**LLAMA_70B.to_diff_dict() | {"num_hidden_layers": 127})
    best = plan_for(prime, 256).fitting[0]
    assert best.config.pipeline_model_parallel_size > 1
    assert sum(best.config.stage_layers(127)) == 127


def test_it_gives_the_time_of_a_step_and_of_the_run_and_checkpoints_often_enough(capsys):
    LLAMA_8B.save_pretrained("shape")
    job = ["model.restore_from_path=shape", "model.data.seq_length=8192", "model.global_batch_size=4096"]
    main(["plan", "--config-name", "gpt_pretrain", *job, *ON_64_GPUS, "trainer.max_steps=5000", "plan_file=plan.json"])
    own = json.loads(Path("plan.json").read_text())["layouts"][0]
    printed = capsys.readouterr().out
    assert (
        f"A step takes about {own['step_seconds']:.1f} s, and the run {own['run_seconds'] / 86400:.2f} days" in printed
    )
    assert own["run_seconds"] == 5000 * own["step_seconds"]
    assert f"trainer.val_check_interval={int(1800 / own['step_seconds'])} &" in printed


@pytest.mark.parametrize("layout", [[PP2], [PP2, INTERLEAVED], [PP2, TP2]])
def test_the_stages_hold_each_weight_once_but_tied_embeddings_twice(layout):
    plan = plan_of("gpt_sft", "trainer.devices=4", "model.vocab_size=512", *layout)
    first, last = (plan.weights.share(plan.own.config, stage).total for stage in range(2))
    tensor = plan.own.config.tensor_model_parallel_size
    layer = (12 * 64 * 64 + 7 * 64) // tensor + 6 * 64  # Norms and the biases of the row-parallel layers are whole.
    assert first == 2 * layer + 512 * 64 // tensor + plan.layouts.memory.spec.architecture.max_position_embeddings * 64
    assert last == 2 * layer + 512 * 64 // tensor + 2 * 64


@pytest.mark.parametrize("split", ["model.micro_batch_size=3", "model.micro_batch_tokens=90"])
@pytest.mark.parametrize("packed", [True, False])
def test_it_plans_for_the_largest_micro_batch_that_a_rank_will_cut(split, packed):
    job = [*on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS)), split, f"model.data.packed_sequence={packed}"]
    plan = plan_of("gpt_sft", *job, "trainer.devices=2")
    config = plan.own.config
    sizes = {"micro_batch_size": config.micro_batch_size, "micro_batch_tokens": config.micro_batch_tokens}
    batch = bare_model("gpt_sft", *job)._runtime.data.training.batch(0)
    cut = [
        each for rank in (0, 1) for each in Splitter(**sizes, packed=packed, data_rank=rank, data_size=2).split(batch)
    ]
    schedule = plan.layouts.memory.workload.schedule(config, plan.own.budget.tokens, 2)
    (heaviest,) = schedule.load(schedule.counts > 0, most_in_flight=1).heaviest
    assert heaviest.tokens == max(each.rows.tokens.numel() for each in cut)


def test_70b_is_refused_on_replicas_and_gets_layouts_that_fit(capsys):
    job = [config_alone(LLAMA_70B), "model.data.seq_length=2048", "model.global_batch_size=64", *ON_64_GPUS]
    with pytest.raises(SystemExit, match=r"cannot hold this layout.*This one fits: model\."):
        main(["plan", "--config-name", "gpt_pretrain", *job, "plan_file=plan.json"])
    assert "#SBATCH" not in capsys.readouterr().out
    written = json.loads(Path("plan.json").read_text())
    own, *others = written["layouts"]
    assert written["parameters"] == 70_553_706_496
    assert own["overrides"] == []
    assert own["peak_bytes"] > (6 + 12 / 64) * written["parameters"]
    assert all(18 * written["parameters"] / 64 < other["peak_bytes"] < 80 * 2**30 for other in others)
    pasted = plan_of("gpt_pretrain", *job, *others[0]["overrides"])
    assert pasted.own.peak.bytes == others[0]["peak_bytes"]


@pytest.mark.parametrize(
    ("recipe", "own"),
    [
        ("gpt_sft", [PP2, INTERLEAVED, "model.micro_batch_tokens=90"]),
        ("gpt_sft", [CP2, DISTRIBUTED, RECOMPUTE, "model.activations_checkpoint_num_layers=4"]),
        ("gpt_sft", ["model.loss.reduction=micro_batch_mean", TP2, "model.sequence_parallel=true"]),
        ("t5_sft", []),
    ],
)
def test_a_pasted_layout_is_accepted_and_trains_the_same_run(recipe, own):
    job = ["trainer.devices=4", "device_memory_gib=100", *own]
    plan = plan_of(recipe, *job)
    assert len(plan.fitting) > 3
    for choice in plan.fitting[::3]:
        pasted = job_of(recipe, *job, *choice.overrides)
        assert job_spec(pasted).config == choice.config
        assert 4 % pasted.model.ranks_per_replica == 0
        assert job_id(pasted) == job_id(plan.job)


def test_experts_are_shared_out_in_the_layouts_for_mixtral():
    job = [config_alone(transformers.MixtralConfig()), "model.data.seq_length=2048", "model.global_batch_size=64"]
    plan = plan_of("gpt_pretrain", *job, *ON_64_GPUS, "trainer.num_nodes=2")
    weights = plan.weights
    assert weights.active == 12_879_925_248  # As published.
    assert any(each.startswith("model.expert_model_parallel_size=") for each in plan.fitting[0].overrides)

    experts = 32 * 8 * 3 * 4096 * 14336
    dense = weights.total - experts
    parts = plan.layouts.choice(replace(plan.own.config, expert_model_parallel_size=8)).peak.parts
    assert parts["weights"] == 2 * (dense + experts // 8)
    assert parts["optimizer state"] == 8 * weights.total // 16


def test_each_stage_has_the_activations_of_its_own_layers():
    job = ["trainer.accelerator=gpu", "trainer.devices=2", PP2, "model.micro_batch_size=8"]
    experts = ["model.num_moe_experts=8", "model.moe_router_topk=8"]
    dense = plan_of("gpt_sft", *job).own.peak
    for marks, stage in (("[1,1,0,0]", 0), ("[0,0,1,1]", 1)):
        peak = plan_of("gpt_sft", *job, *experts, f"model.moe_layer_freq={marks}").own.peak
        assert peak.stage == stage
        assert peak.parts["activations"] > 3 * dense.parts["activations"]


def test_each_way_to_save_memory_lowers_its_own_part():
    job = ["trainer.accelerator=gpu", "trainer.devices=2", "trainer.precision=bf16"]
    job += ["model.micro_batch_size=4", "model.optim.name=fused_adam"]
    plan = plan_of("gpt_dpo", *job)
    plain = plan.own.peak.parts
    assert plain["reference weights"] == plain["weights"]
    sharded = plan_of("gpt_dpo", *job, DISTRIBUTED).own.peak.parts
    assert 2 * sharded["optimizer state"] == plain["optimizer state"]
    assert (
        plan_of("gpt_dpo", *job, LORA, "model.peft.lora_tuning.adapter_dim=8").own.peak.parts["reference weights"]
        < plain["weights"] / 4
    )
    recomputed = plan.layouts.choice(replace(plan.own.config, activations_checkpoint_granularity="full")).peak
    assert recomputed.parts["activations"] < plain["activations"] / 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "trainer.devices=3", TP2], r"\(3\) must be a multiple of"),
        (["plan", "device_memory_gib=0.01"], "No layout of these ranks fits"),
        (["plan", "device_memory_gib=80GB"], "device_memory_gib is '80GB', but should be a valid number"),
        (["plan", "plan_file=."], r"Cannot write \. \(plan_file\)"),
        (["train", "plan_file=plan.json"], "plan_file is for `isotron plan` alone"),
        (["validate", "device_memory_gib=0.01"], "The job does not fit"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main([*arguments, "--config-name", "gpt_sft"])
    assert not Path("isotron_experiments").exists()


def test_a_script_may_not_ignore_its_keys():
    with pytest.raises(IsotronError, match="is for `isotron plan` alone"):
        isotron.build_trainer(isotron.load_recipe("gpt_sft", ["plan_file=plan.json"]))


# Slurm's commands, as far as the script can tell. srun's job runs until scancel signals it, unless it has an exit code.
SLURM = f"""#!{sys.executable}
import json, os, pathlib, signal, sys, time
name = pathlib.Path(sys.argv[0]).name
pathlib.Path(name + ".json").write_text(json.dumps(sys.argv[1:]))
if name == "srun" and "EXIT_CODE" in os.environ:
    sys.exit(int(os.environ["EXIT_CODE"]))
if name == "srun":
    print("started", flush=True)
    while not pathlib.Path("scancel.json").exists():
        time.sleep(0.01)
    pathlib.Path("saved").touch()
if name == "scontrol":
    assert pathlib.Path("saved").exists()
"""


def test_the_script_hands_on_the_arguments_and_requeues_only_when_out_of_time(capsys):
    awkward = ['exp_manager.name="it\'s $HOME `a`\t[b] *"', "model.optim.betas=[0.9, 0.95]"]
    forgetful = "exp_manager.resume_if_exists=false"
    memory = "device_memory_gib=99"
    main(["plan", "--config-name", "gpt_sft", *awkward, forgetful, "plan_file=plan.json", memory])
    Path("job.sh").write_text("#!" + capsys.readouterr().out.partition("#!")[2])
    for name in ("srun", "scancel", "scontrol"):
        Path(name).write_text(SLURM)
        Path(name).chmod(0o755)
    environment = os.environ | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}

    def called(name):
        return json.loads(Path(f"{name}.json").read_text())

    for code in (0, 3):
        assert subprocess.run(["bash", "job.sh"], env=environment | {"EXIT_CODE": str(code)}).returncode == code
    assert not Path("scontrol.json").exists()
    resuming = "exp_manager.resume_if_exists=true"
    assert called("srun")[1:] == ["isotron", "train", "--config-name", "gpt_sft", *awkward, forgetful, memory, resuming]

    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(["bash", "job.sh"], **options) as script:
        script.stdout.readline()
        script.send_signal(signal.SIGUSR1)
        assert script.communicate() == ("", "")
    assert (script.returncode, called("scancel"), called("scontrol")) == (0, ["--signal=TERM", "7"], ["requeue", "7"])


@pytest.mark.skipif(sys.platform != "linux", reason="The plan's margin is for glibc's allocator.")
def test_the_peak_is_near_the_measured_one():
    """The model's state and its activations are each more than the tolerance."""
    job = ["trainer.accelerator=cpu", "trainer.precision=32", "trainer.max_steps=2", "trainer.limit_val_batches=1"]
    job += ["model.hidden_size=128", "model.num_attention_heads=8", "model.max_position_embeddings=150000"]
    job += ["model.data.seq_length=256", "model.global_batch_size=4", "exp_manager.create_checkpoint_callback=false"]
    measured = run_alone("plan_accuracy.measure", recipe="gpt_pretrain", overrides=job, folder=Path.cwd())["peak"]
    assert plan_of("gpt_pretrain", *job).own.peak.bytes / 2**30 == pytest.approx(measured, rel=TOLERANCE)
