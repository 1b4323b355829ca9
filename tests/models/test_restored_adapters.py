"""The shape of the adapters: by default, from a file of NeMo's, and from saved adapters that are trained further."""

from pathlib import Path

import pytest
import torch

from isotron import IsotronError
from isotron.configs.job import parse_job
from isotron.models import MegatronGPTModel
from tests.support.runs import bare_model, train

TUNING = "model.peft.lora_tuning"
SHAPE = {
    "adapter_dim": 4,
    "alpha": 6,
    "target_modules": "[attention_dense,mlp]",
    "layer_selection": "[1,3]",
    "trainable_tokens": "[5,257]",
}
FURTHER = "model.peft.restore_from_path=adapters"
TOKENS = torch.arange(40).view(2, 20)
NEMOS = {"adapter_dim": 32, "adapter_dropout": 0.0, "column_init_method": "xavier", "row_init_method": "zero"}


def tuning(**keys):
    return [f"{TUNING}.{key}={value}" for key, value in keys.items()]


@pytest.fixture
def saved(llama):
    keys = tuning(**SHAPE, row_init_method="xavier")
    model = bare_model("gpt_sft", f"model.restore_from_path={llama}", "model.peft.peft_scheme=lora", *keys)
    model.save_to("adapters")
    return model.eval()


def adapted(model):
    return {each.name.split(".")[-2] for each in model._runtime.engine.shards if each.is_trained}


def test_all_linear_layers_are_adapted_by_default():
    every = {"linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"}
    assert adapted(bare_model("gpt_sft", "model.peft.peft_scheme=lora")) == every
    assert adapted(MegatronGPTModel({"peft": {"peft_scheme": "lora", "lora_tuning": {"adapter_dim": 2}}})) == every


@pytest.mark.parametrize("model", [{"peft": {"lora_tuning": NEMOS}}, {"peft": {}, "mcore_gpt": True}])
def test_a_file_of_nemos_keeps_nemos_defaults(model):
    model = model | {"peft": model["peft"] | {"peft_scheme": "lora"}, "data": {"train_ds": {"file_names": ["a.jsonl"]}}}
    given = parse_job({"model": model}).model.peft.lora_tuning
    assert (given.target_modules, given.trainable_tokens) == (("attention_qkv",), ())


def test_nemos_values_may_be_spelt_out_without_adapters():
    spelt_out = bare_model("gpt_sft", "model.peft.peft_scheme=none", *tuning(**NEMOS, target_modules="[attention_qkv]"))
    assert spelt_out._spec.config == bare_model("gpt_sft")._spec.config


def test_saved_adapters_bring_their_shape_and_their_base(saved, llama):
    for given in ([], [f"model.restore_from_path={llama}"], tuning(**SHAPE | {"layer_selection": "[3,1]"})):
        assert torch.equal(bare_model("gpt_sft", FURTHER, *given).eval()(TOKENS), saved(TOKENS))
    further = train("gpt_sft", "run", FURTHER, "trainer.max_steps=1", "trainer.limit_val_batches=0")
    torch.testing.assert_close(MegatronGPTModel.restore_from("run/model")(TOKENS), further.eval()(TOKENS))


def test_adapters_of_the_first_release_are_trained_further_as_they_are():
    path = Path(__file__).parents[1] / "fixtures/format-1/gpt-lora"
    model = bare_model("gpt_sft", f"model.peft.restore_from_path={path}").eval()
    assert adapted(model) == {"linear_qkv"}
    torch.testing.assert_close(model(TOKENS), MegatronGPTModel.restore_from(path)(TOKENS))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("adapter_dim", 32),
        ("alpha", 4),
        ("target_modules", "[all]"),
        ("layer_selection", "[1]"),
        ("trainable_tokens", "[]"),
    ],
)
def test_a_key_that_contradicts_saved_adapters_is_refused(saved, key, value):
    with pytest.raises(IsotronError, match=f"They have {key} .*, but {TUNING} gives"):
        bare_model("gpt_sft", FURTHER, *tuning(**{key: value}))


def test_saved_adapters_contradict_a_scheme_of_none():
    with pytest.raises(IsotronError, match=r"need model\.peft\.peft_scheme=lora"):
        bare_model("gpt_sft", FURTHER, "model.peft.peft_scheme=none")
