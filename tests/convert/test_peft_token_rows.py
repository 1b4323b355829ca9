"""Trained token rows give the same logits in peft and in Isotron, whichever of the two wrote them."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from isotron import IsotronError
from isotron.commands.main import main
from isotron.models.stored import restore_any
from tests.convert.test_peft import CLASSES, our_logits, save_ours, their_logits, tuning, with_random_adapters
from tests.support import reference
from tests.support.runs import bare_model
from tests.support.tasks import TASKS

BASE_CLASSES = CLASSES | {"t5": transformers.T5ForConditionalGeneration}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    gpts = {name: reference.save_tiny_model(name, folder / name) for name in ("gpt2", "llama", "qwen3")}
    return gpts | {name: TASKS[name](folder / name).source for name in BASE_CLASSES}


def save_theirs(base, indices, grown_to=None, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if grown_to:
        model.resize_token_embeddings(grown_to, mean_resizing=False)
    config = peft.LoraConfig(r=4, trainable_token_indices=indices, **{"target_modules": ["q_proj"], **options})
    model = with_random_adapters(peft.get_peft_model(model, config))
    model.save_pretrained("theirs")
    return model


def edit_config(**changes):
    path = Path("theirs/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "recipe", "loader"),
    [
        ("gpt2", "gpt_sft", peft.AutoPeftModelForCausalLM),
        ("qwen3", "gpt_sft", peft.AutoPeftModelForCausalLM),
        ("t5", "t5_sft", peft.AutoPeftModelForSeq2SeqLM),
        ("neva", "neva_sft", peft.AutoPeftModel),
    ],
)
def test_peft_loads_our_rows_and_they_come_back(bases, name, recipe, loader):
    ours = save_ours(recipe, f"model.restore_from_path={bases[name]}", *tuning(trainable_tokens="[7,1,257]"))
    main(["export", "ours", "out", "--format", "peft"])
    assert not Path("out/base").exists()
    reference.assert_close(our_logits(ours), their_logits(loader.from_pretrained("out")))
    again = bare_model(recipe, "model.peft.restore_from_path=out").eval()
    assert again._spec.config.peft.lora.trainable_tokens == (1, 7, 257)
    reference.assert_close(our_logits(again), our_logits(ours))


def test_the_rows_of_an_untied_t5_go_into_the_exported_base_and_are_not_imported(bases):
    ours = save_ours("t5_sft", f"model.restore_from_path={bases['flan-t5']}", *tuning(trainable_tokens="[7,1]"))
    main(["export", "ours", "out", "--format", "peft"])
    theirs = peft.AutoPeftModelForSeq2SeqLM.from_pretrained("out")
    reference.assert_close(our_logits(ours), their_logits(theirs))
    config = peft.LoraConfig(target_modules=["q"], trainable_token_indices=[7])
    peft.get_peft_model(CLASSES["flan-t5"].from_pretrained(bases["flan-t5"]), config).save_pretrained("theirs")
    with pytest.raises(IsotronError, match="a T5 whose output layer is not tied"):
        restore_any("theirs")


def test_a_reward_models_rows_go_to_peft(bases):
    ours = save_ours("gpt_reward", f"model.restore_from_path={bases['qwen3']}", *tuning(trainable_tokens="[3]"))
    main(["export", "ours", "out", "--format", "peft"])
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained("out", num_labels=1).double()
    ids = torch.arange(9)[None]
    reference.assert_close(ours(ids)[:, -1:], theirs(ids).logits)
    reference.assert_close(restore_any("out")(ids), ours(ids))


@pytest.mark.parametrize(
    ("name", "indices", "options"),
    [
        ("llama", [9, 2], {}),
        ("llama", {"embed_tokens": [9, 2], "lm_head": [9, 2]}, {}),
        ("qwen3", [9, 2], {}),
        ("qwen3", {"embed_tokens": [9, 2], "lm_head": [30, 9]}, {}),
        ("llama", [260, 2], {"grown_to": 261}),
        ("qwen3", {"embed_tokens": [260], "lm_head": [260]}, {"grown_to": 261}),
    ],
)
def test_pefts_rows_open_as_a_model_and_train_further(bases, name, indices, options):
    expected = their_logits(save_theirs(bases[name], indices, **options))
    reference.assert_close(our_logits(restore_any("theirs")), expected)
    bare_model("gpt_sft", "model.peft.restore_from_path=theirs").save_to("ours")
    reference.assert_close(our_logits(restore_any("ours")), expected)


def test_rows_without_any_adapter_on_a_layer_replace_the_bases(bases):
    theirs = save_theirs(bases["qwen3"], [9, 2], target_modules=["lm_head"])
    reference.assert_close(our_logits(restore_any("theirs")), their_logits(theirs))


@pytest.mark.parametrize("indices", [{"embed_tokens": [9], "lm_head": [2]}, {"lm_head": [2]}])
def test_rows_that_would_untie_the_embeddings_are_refused(bases, indices):
    save_theirs(bases["llama"], indices)
    with pytest.raises(IsotronError, match=r"lm_head\.weight differ from model\.embed_tokens\.weight"):
        restore_any("theirs")


@pytest.mark.parametrize(
    ("indices", "message"), [([9], "a different id"), (None, "a different id"), ([9, 259], "do not fit")]
)
def test_indices_that_do_not_fit_the_rows_are_refused(bases, indices, message):
    save_theirs(bases["llama"], [9, 2])
    edit_config(trainable_token_indices=indices)
    with pytest.raises(IsotronError, match=message):
        restore_any("theirs")


@pytest.mark.parametrize("recorded", ["theirs", "/gone/model"])
def test_adapters_beside_a_whole_model_are_applied_as_in_transformers(bases, recorded, caplog):
    shutil.copytree(bases["llama"], "theirs")
    bare_model("gpt_sft", "model.restore_from_path=theirs", "model.peft.peft_scheme=lora").save_to("earlier")
    without = our_logits(restore_any("theirs"))
    save_theirs(bases["llama"], None)
    edit_config(base_model_name_or_path=recorded)
    expected = their_logits(transformers.AutoModelForCausalLM.from_pretrained("theirs"))
    assert not torch.allclose(without.double(), expected, atol=1e-3)
    reference.assert_close(our_logits(restore_any("theirs")), expected)
    assert ("applied to the whole model beside them" in caplog.text) == (recorded != "theirs")
    for base in ("theirs", "null"):
        further = bare_model("gpt_sft", f"model.restore_from_path={base}", "model.peft.restore_from_path=theirs")
        reference.assert_close(our_logits(further.eval()), expected)
    reference.assert_close(our_logits(restore_any("earlier")), without)


def test_adapters_beside_their_merged_model_are_applied_once(bases):
    merged = save_theirs(bases["llama"], None).merge_and_unload()
    merged.save_pretrained("theirs")
    reference.assert_close(our_logits(restore_any("theirs")), their_logits(merged))
