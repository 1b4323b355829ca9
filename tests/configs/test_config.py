from dataclasses import asdict

import pytest
from omegaconf import OmegaConf

from isotron import IsotronError
from isotron.configs.job import RECIPES, RunConfig, parse_job
from isotron.configs.model import OptimizerConfig, ScheduleConfig, Settings
from isotron.configs.section import keys_of
from isotron.optim.schedules import learning_rate
from tests.support.composing import load_recipe
from tests.support.runs import bare_model

STAGES, LAST_STAGE = "model.pipeline_model_parallel_size", "model.num_layers_in_last_pipeline_stage"


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_has_every_key_of_its_schema(name):
    schema = RECIPES[name].schema
    sections = {"": [RunConfig], "model": [Settings, schema.options], "model.data": [schema.data]}
    keys = {key for prefix, kinds in sections.items() for kind in kinds for key in keys_of(kind, prefix)}
    keys |= {f"model.{key}" for key in schema.architecture.keys() if key != "vision"}  # noqa: SIM118
    values = OmegaConf.create(parse_job(load_recipe(name)).values)
    assert {key for key in keys if OmegaConf.select(values, key, default="absent") == "absent"} == set()


def test_leaving_a_key_out_gives_the_recipes_default():
    from_recipe, from_nothing = parse_job(load_recipe("gpt_sft")), parse_job({"recipe": "gpt_sft"})
    as_written = dict.fromkeys(["values", "saved"])
    assert asdict(from_recipe) | as_written == asdict(from_nothing) | as_written


def test_all_problems_are_reported_together():
    overrides = ["model.micro_batch_sise=2", "model.lr=0.1", "model.global_batch_size=0", "model.hidden_size=65"]
    with pytest.raises(IsotronError) as error:
        parse_job(load_recipe("gpt_sft", overrides))
    assert sorted(line.strip() for line in str(error.value).splitlines()[1:]) == [
        "model.global_batch_size is 0, but should be greater than or equal to 1.",
        "model.hidden_size (65) must be a multiple of model.num_attention_heads (4).",
        "model.lr is not a known key. Did you mean model.optim.lr?",
        "model.micro_batch_sise is not a known key. Did you mean model.micro_batch_size?",
    ]


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("gpt_sft", ["model.micro_batch_size=true"], "micro_batch_size is True"),
        ("gpt_sft", ["model.loss.reduction=mean"], "should be 'per_sample', 'per_token' or"),
        ("gpt_sft", ["model.data.data_prefix=x"], r"model\.data\.data_prefix is not a known key"),
        ("gpt_sft", ["model.data=3"], "should be a group of keys"),
        ("gpt_sft", ["model.seed=???"], "model.seed has no value"),
        ("gpt_sft", ["model.sequence_parallel=true"], "needs model.tensor_model_parallel_size above 1"),
        ("gpt_sft", ["model.tensor_model_parallel_size=3"], r"\(3\) must divide model.num_attention_heads \(4\)"),
        ("gpt_sft", ["model.pipeline_model_parallel_size=3"], r"\(3\) must divide model.num_layers \(4\)"),
        ("gpt_sft", [f"{LAST_STAGE}=1"], "needs model.pipeline_model_parallel_size above 1"),
        ("gpt_sft", [f"{STAGES}=3", f"{LAST_STAGE}=1"], r"3 of model.num_layers \(4\) are left.*other stages \(2\)"),
        ("gpt_sft", [f"{STAGES}=2", f"{LAST_STAGE}=4"], r"0 of model.num_layers \(4\) are left"),
        ("gpt_sft", [f"{STAGES}=2", f"{LAST_STAGE}=1", "model.num_layers_in_first_pipeline_stage=1"], "must add up to"),
        (
            "gpt_sft",
            [f"{STAGES}=2", f"{LAST_STAGE}=1", "model.virtual_pipeline_model_parallel_size=2"],
            r"are \[3, 1\]",
        ),
        ("t5_sft", [f"{STAGES}=2", f"{LAST_STAGE}=1"], "take a stage each, so model.num_layers_in_last"),
        ("gpt_sft", ["model.context_parallel_size=2"], r"trainer.devices x trainer.num_nodes \(1\) must be a multiple"),
        ("gpt_sft", ["trainer.num_nodes=2"], "with torchrun or srun"),
        (
            "gpt_sft",
            [
                "model.position_embedding_type=rope",
                "model.kv_channels=2",
                "model.rope_scaling={rope_type:longrope,short_factor:[0],long_factor:[1],original_max_position_embeddings:0}",
            ],
            "(?s)short_factor should be a list of 1 positive.*a whole number of tokens",
        ),
        ("gpt_sft", ["model.rotary_base=5"], "needs model.position_embedding_type=rope"),
        ("gpt_sft", ["model.optim.sched.warmup_steps=1", "model.optim.sched.warmup_ratio=0.1"], "not both"),
        ("gpt_sft", ["model.data.train_ds.prompt_template=[a] {b}"], "quote it"),
        ("gpt_pretrain", ["model.data.data_prefix=[1,a,b]"], "a positive weight before every prefix"),
        ("gpt_pretrain", ["model.data.splits_string=most"], "up to three weights"),
        ("gpt_pretrain", ["model.data.data_prefix={valid:a}"], "data_prefix.valid is not a split"),
        ("gpt_pretrain", ["model.data.seq_length=8", "model.encoder_seq_length=9"], "differ"),
    ],
)
def test_mistakes_name_their_key(recipe, overrides, message):
    with pytest.raises(IsotronError, match=message):
        bare_model(recipe, *overrides)


def test_a_restored_architecture_cannot_be_overridden(llama):
    bare_model("gpt_sft", f"model.restore_from_path={llama}", "model.num_layers=4")
    with pytest.raises(IsotronError, match=r"model\.num_layers is 2, but the restored model has 4"):
        bare_model("gpt_sft", f"model.restore_from_path={llama}", "model.num_layers=2")


def test_evaluation_inherits_the_formatting_keys():
    written = {"train_ds": {"add_eos": False, "max_seq_length": 9}, "test_ds": {"max_seq_length": 5}}
    data = parse_job({"recipe": "gpt_sft", "model": {"data": written}}).model.data
    assert (data.validation_ds.max_seq_length, data.test_ds.max_seq_length, data.test_ds.add_eos) == (9, 5, False)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"warmup_steps": 3, "min_lr": 0.2}, {0: 0.25, 2: 0.75, 3: 1, 8: 0.6, 13: 0.2, 20: 0.2}),
        ({"warmup_steps": 4, "constant_steps": 5, "min_lr": 0.2}, {0: 0, 2: 0.5, 4: 1, 6: 0.6, 8: 0.2, 12: 0.2}),
        ({"name": "WarmupAnnealing", "warmup_ratio": 0.25}, {0: 0.25, 3: 1, 5: 0.8, 13: 0}),
        ({"name": "WarmupPolicy", "warmup_steps": 1}, {0: 0.5, 1: 1, 12: 1}),
        ({"warmup_steps": 0, "max_steps": 4}, {0: 1, 2: 0.5, 4: 0}),
    ],
)
def test_nemo_schedules_over_13_steps(schedule, expected):
    config = OptimizerConfig(lr=1.0, sched=ScheduleConfig(**schedule))
    assert {step: learning_rate(config, step, 13) for step in expected} == pytest.approx(expected)
