"""A program that was written against a release keeps working. Each fixture was recorded with its release."""

import json
from pathlib import Path

import pytest
import torch

import isotron
from isotron.configs.migration import migrate_identity
from isotron.losses import BradleyTerry
from isotron.models import MegatronBertModel, MegatronGPTModel
from isotron.runs.identity import changed_entries
from tests.support.released import ONE_STEP, public_names, run_one_step, values_without_dropout

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "interface-0bb358b.json").read_text())
WIDENED = {"isotron.models.MegatronBertModel.embed": {"pooling='mean'": "pooling=None"}}
"""Defaults that still mean the same for all that the release could do. A test below holds each to that."""
RELEASED_RATES = {
    "gpt_pretrain": 2e-4,
    "bert_pretrain": 2e-4,
    "gpt_dpo": 5e-6,
    "gpt_kto": 5e-6,
    "gpt_reward": 2e-5,
    "neva_pretrain": 2e-3,
    "neva_sft": 2e-5,
}


def test_every_name_takes_the_arguments_that_it_took():
    names = public_names()
    for name, before in RELEASED["names"].items():
        assert names[name][: len(before)] == [WIDENED.get(name, {}).get(each, each) for each in before], name
        assert all("=" in added for added in names[name][len(before) :]), name


def test_a_released_bert_embeds_by_the_mean():
    model = MegatronBertModel.restore_from(Path(__file__).parent / "fixtures" / "format-1" / "bert")
    assert torch.equal(model.embed(["A cat."]), model.embed(["A cat."], "mean"))
    assert not torch.equal(model.embed(["A cat."]), model.embed(["A cat."], "cls"))


def upgrade_keys(recipe):
    """List the keys that the changelog gives for the defaults that the release had."""
    keys = [f"model.optim.lr={RELEASED_RATES.get(recipe, 1e-4)}"]
    if recipe in RELEASED["without dropout"]:
        return [*keys, "model.hidden_dropout=0.1", "model.attention_dropout=0.1", "model.data.seq_length=128"]
    keys.append("model.data.special_tokens_as_text=false")
    if recipe in ("gpt_sft", "t5_sft"):
        keys.append("model.data.train_ds.truncation_field=auto")
    return [*keys, "model.reward_position=end_of_answer"] if recipe == "gpt_reward" else keys


@pytest.mark.parametrize("recipe", RELEASED["runs"])
def test_a_recipe_keeps_its_keys_metrics_and_results(recipe):
    before = RELEASED["runs"][recipe]
    keys = upgrade_keys(recipe)
    now = run_one_step(recipe, *keys)
    assert set(before["keys"].split()) <= set(now["keys"].split())
    assert set(before["metrics"].split()) <= set(now["metrics"].split())
    if recipe in RELEASED["without dropout"]:
        assert values_without_dropout(recipe, *keys) == pytest.approx(RELEASED["without dropout"][recipe], rel=1e-5)
    else:
        assert now["values"] == pytest.approx(before["values"], rel=1e-5)
    assert changed_entries(migrate_identity(before["identity"]), now["identity"]) == []  # So its run resumes.


def test_a_subclass_may_keep_anything_in_a_checkpoint():
    class Remembering(MegatronGPTModel):
        def on_save_checkpoint(self, checkpoint):
            super().on_save_checkpoint(checkpoint)
            checkpoint.update(tokenizer="mine", description="mine too")

    cfg = isotron.load_recipe("gpt_sft", [*ONE_STEP, "exp_manager.explicit_log_dir=run"])
    trainer = isotron.build_trainer(cfg)
    trainer.fit(Remembering(cfg.model, trainer))
    state = torch.load("run/checkpoints/step-00000001/trainer_state.pt", weights_only=False)
    assert (state["tokenizer"], state["description"]) == ("mine", "mine too")


def test_an_objective_that_does_not_suit_the_head_matters_only_in_training():
    model = MegatronGPTModel({}, objective=BradleyTerry())
    assert model.score([{"input": "a", "output": "b"}])[0] > 0


@pytest.mark.parametrize("override", ["model.megatron_legacy=true", "exp_manager.create_wandb_logger=true"])
def test_a_key_that_needed_a_plus_still_takes_one(override):
    with_plus = isotron.load_recipe("gpt_sft", [f"+{override}"])
    assert with_plus == isotron.load_recipe("gpt_sft", [override]) != isotron.load_recipe("gpt_sft")
