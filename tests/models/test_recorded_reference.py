"""Validating a saved DPO or KTO model gives what its run logged, because it uses the same reference."""

import math
import shutil

import pytest

from isotron import IsotronError
from isotron.commands.main import main
from isotron.models import MegatronGPTModel
from tests.support import reference
from tests.support.runs import bare_model, logged, on_rows, take_steps, train, validate, write_jsonl

ROWS = {
    "gpt_dpo": [
        {"input": "A colour?", "chosen": "Red", "rejected": "Seven, I think"},
        {"input": "Hi", "chosen": "Hello there, friend", "rejected": "No"},
    ],
    "gpt_kto": [
        {"input": "A colour?", "output": "Red", "label": True},
        {"input": "Hi", "output": "No.", "label": False},
    ],
}
BASE = "model.restore_from_path=here/base"
LORA = "model.peft.peft_scheme=lora"
SAVED = "model.restore_from_path=here/run/model"


@pytest.fixture(autouse=True)
def base(llama):
    return shutil.copytree(llama, "here/base")


def data(recipe="gpt_dpo"):
    return on_rows(write_jsonl("rows.jsonl", ROWS[recipe]), 2)


def last_val_loss(*overrides, recipe="gpt_dpo", folder="here/run"):
    train(recipe, folder, *data(recipe), "model.optim.lr=1e-3", "trainer.max_steps=2", *overrides)
    losses = logged(folder, "val_loss")
    assert losses[2] < 0.99 * losses[0]
    return pytest.approx(losses[2], rel=1e-5)


def val_loss(*overrides, recipe="gpt_dpo"):
    return validate(recipe, *data(recipe), *overrides)["val_loss"]


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [("gpt_dpo", [BASE]), ("gpt_kto", [BASE]), ("gpt_dpo", [BASE, LORA]), ("gpt_dpo", ["model.seed=5"])],
)
def test_a_saved_model_is_validated_against_its_runs_reference(recipe, overrides, caplog):
    expected = last_val_loss(*overrides, recipe=recipe)
    main(["export", "here/run/model", "here/merged", "--format", "isotron"])
    assert val_loss("model.restore_from_path=here/merged", recipe=recipe) == expected
    shutil.move("here", "there")
    for path in ("there/run/model", "there/run/checkpoints/step-00000002"):
        assert val_loss(f"model.restore_from_path={path}", recipe=recipe) == expected
    assert "compared with itself" not in caplog.text


def test_a_named_reference_is_recorded_and_can_be_overridden():
    reference.save_random_model("llama", "other", reference.TINY_MODELS["llama"][1], std=0.14)
    expected = last_val_loss(BASE, "model.reference_path=other")
    assert val_loss(SAVED) == expected
    assert val_loss(SAVED, "model.reference_path=here/run/model") == pytest.approx(math.log(2))


def test_adapters_that_were_trained_further_are_compared_with_their_start():
    train("gpt_sft", "sft", BASE, LORA, *data("gpt_kto"), "model.optim.lr=1e-2", "trainer.max_steps=1")
    assert val_loss("model.restore_from_path=sft/model") == pytest.approx(
        val_loss("model.restore_from_path=sft/model", "model.reference_path=here/base")
    )
    expected = last_val_loss("model.peft.restore_from_path=sft/model")
    assert val_loss(SAVED) == expected
    assert val_loss("model.peft.restore_from_path=here/run/model") == expected


def test_further_training_compares_with_the_model_that_it_starts_from():
    expected = last_val_loss(BASE)
    assert take_steps("gpt_dpo", *data(), SAVED)[0].loss == pytest.approx(math.log(2))
    model = bare_model("gpt_dpo", *data(), SAVED, "trainer.max_steps=1", "model.optim.lr=0")
    model.trainer.validate(model, verbose=False)
    assert model._run.metrics.latest["val_loss"] == expected
    model.trainer.fit(model)
    assert model._run.metrics.latest["val_loss"] == pytest.approx(math.log(2))


def test_only_validation_needs_the_reference(base):
    expected = last_val_loss(BASE)
    shutil.move(base, "moved")
    assert MegatronGPTModel.restore_from("here/run/model").generate(["Hi"], {"max_length": 2})["completions"]
    with pytest.raises(IsotronError, match=r"(?s)trained against the reference .*base.*model\.reference_path"):
        val_loss(SAVED)
    assert val_loss(SAVED, "model.reference_path=moved") == expected


def test_a_model_that_records_no_reference_says_so(caplog):
    assert val_loss(BASE) == pytest.approx(math.log(2))
    assert "compared with itself" in caplog.text
