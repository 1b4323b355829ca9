"""DistilBERT, MPNet and ModernBERT with each of their heads, to and from transformers and peft."""

import json
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from isotron.commands.main import main
from isotron.errors import IsotronError
from isotron.models import MegatronBertModel
from tests.convert.encoders import add_modules, edit_json
from tests.convert.test_encoder_adapters import shake
from tests.convert.test_encoders import MEAN, architecture_of, exported_as_it_came, rewrite_tensors
from tests.convert.test_export import load_whole
from tests.support.bert_tasks import VOCABULARY
from tests.support.covering import slow_except
from tests.support.encoder_families import AUTO_CLASSES, CONFIGS, save, tokenizer_of
from tests.support.reference import assert_close
from tests.support.runs import bare_model

BARE, MASKED, CLASSIFIER, TAGGER = AUTO_CLASSES
QUICK_HEADS = [*((name, MASKED) for name in CONFIGS), ("distilbert", CLASSIFIER), ("modernbert-unusual", TAGGER)]
NEW_HEADS = [
    ("distilbert", CLASSIFIER, "bert_embed"),
    ("mpnet", MASKED, "bert_classify"),
    ("modernbert", MASKED, "bert_tag"),
    ("distilbert", MASKED, "bert_classify"),
    ("modernbert", BARE, "bert_classify"),
    ("modernbert", MASKED, "bert_embed"),
]
PEFT_CLASSES = {
    "bert_classify": peft.AutoPeftModelForSequenceClassification,
    "bert_tag": peft.AutoPeftModelForTokenClassification,
    "bert_embed": peft.AutoPeftModelForFeatureExtraction,
}
LORA = ["model.peft.peft_scheme=lora", "model.peft.lora_tuning.adapter_dim=4"]
TEXTS = ["the cat.", "a far longer text about the dog"]


def inputs():
    """Uneven rows. The longest reaches beyond MPNet's last bucket."""
    ids = 5 + torch.arange(3 * 140).view(3, 140) * 7 % (len(VOCABULARY) - 5)
    return {"input_ids": ids, "attention_mask": (torch.arange(140) < torch.tensor([[140], [2], [19]])).long()}


@torch.no_grad()
def assert_same_outputs(model, theirs):
    batch = inputs()
    ours = model(**batch)
    ours = ours[0] if isinstance(ours, tuple) else ours
    expected = theirs(**batch)[0]
    is_read = batch["attention_mask"].bool() if expected.ndim == 3 else slice(None)
    assert_close(ours[is_read], expected[is_read])


@pytest.mark.parametrize(
    ("name", "ending"), slow_except([(name, ending) for name in CONFIGS for ending in AUTO_CLASSES], QUICK_HEADS)
)
def test_each_head_has_transformers_outputs_and_is_exported_as_it_came(name, ending, caplog):
    theirs = save(name, ending)
    model = MegatronBertModel.restore_from("model")
    assert_same_outputs(model, theirs)

    exported_as_it_came(model, theirs, inputs())
    assert "token_type_ids" not in transformers.AutoTokenizer.from_pretrained("out")("a", "b")
    assert not [each for each in caplog.records if each.name == "isotron" and each.levelname == "WARNING"]

    expected = architecture_of("model")
    assert architecture_of("out") == expected
    rewrite_tensors(lambda tensors: {})  # As when planning, from the config alone.
    assert architecture_of("model") == expected


@pytest.mark.parametrize("name", ["mpnet", "modernbert", "modernbert-unusual"])
def test_classify_reads_pairs_as_transformers_does(name):
    theirs = save(name, CLASSIFIER)
    encoded = tokenizer_of(name)(TEXTS, TEXTS[::-1], padding=True, return_token_type_ids=False, return_tensors="pt")
    results = MegatronBertModel.restore_from("model").classify([*TEXTS, "a"], [*TEXTS[::-1], "b"])
    assert_close(torch.tensor([each["logits"] for each in results[:2]]), theirs(**encoded).logits)


def test_an_mpnet_of_sentence_transformers_embeds_and_is_exported_as_one():
    theirs = save("mpnet", BARE)
    add_modules("model", MEAN)
    expected = torch.cat([theirs(**tokenizer_of("mpnet")(text, return_tensors="pt"))[0].mean(1) for text in TEXTS])
    main(["export", "model", "out"])
    assert_close(MegatronBertModel.restore_from("out").embed(TEXTS), expected)
    assert architecture_of("out").head.task == "embed"


@pytest.mark.parametrize(("name", "ending", "recipe"), slow_except(NEW_HEADS, NEW_HEADS[:3]))
def test_a_new_head_and_its_adapters_are_exported_merged_or_for_peft(name, ending, recipe):
    save(name, ending)
    model = bare_model(recipe, "model.restore_from_path=model", *LORA).eval()
    shake(model._runtime.engine.chunks.parameters())
    model.save_to("saved")

    main(["export", "saved", "merged"])
    assert_same_outputs(model, load_whole("merged").double())
    main(["export", "saved", "adapter", "--format", "peft"])
    theirs = PEFT_CLASSES[recipe].from_pretrained("adapter").double()
    assert_same_outputs(model, theirs)
    assert_same_outputs(MegatronBertModel.restore_from("adapter"), theirs)


@pytest.mark.parametrize("name", ["distilbert", "mpnet", "modernbert"])
def test_pefts_adapters_bring_their_head(name):
    save(name, MASKED)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=r".*layers?\.\d.*\.(q_lin|q|o|Wqkv|Wi)")
    theirs = peft.get_peft_model(AUTO_CLASSES[CLASSIFIER].from_pretrained("model"), config)
    shake(theirs.parameters())
    theirs.save_pretrained("adapter")
    assert_same_outputs(MegatronBertModel.restore_from("adapter"), theirs.double().eval())


def test_a_modernberts_new_classifier_starts_from_the_pretrained_head():
    theirs = save("modernbert", MASKED)
    (network,) = bare_model("bert_classify", "model.restore_from_path=model")._runtime.engine.chunks
    assert_close(network.pooler.dense.weight, theirs.head.dense.weight)
    assert_close(network.pooler.layer_norm.weight, theirs.head.norm.weight)


@pytest.mark.parametrize(
    "dropped",
    [("layer_types", "rope_parameters"), ("global_rope_theta", "local_rope_theta", "global_attn_every_n_layers")],
)
def test_either_spelling_of_an_exported_modernbert_describes_it(dropped):
    save("modernbert-unusual", BARE)
    main(["export", "model", "out"])
    config = json.loads((path := Path("out/config.json")).read_text())
    assert config.keys() >= set(dropped)
    path.write_text(json.dumps({key: value for key, value in config.items() if key not in dropped}))
    assert architecture_of("out") == architecture_of("model")


def test_a_null_local_base_is_the_global_one():
    save("modernbert", BARE)
    edit_json("model/config.json", rope_parameters=None, global_rope_theta=300.0, local_rope_theta=None)
    assert {layer.rotary_base for layer in architecture_of("model").layers} == {300.0}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mpnet", {"relative_attention_num_buckets": 16}, "relative_attention_num_buckets is 16"),
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "a RoPE that is not scaled"),
        ("modernbert", {"classifier_activation": "mish"}, "classifier_activation is 'mish'"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(name, changes, message):
    save(name, BARE)
    edit_json("model/config.json", **changes)
    with pytest.raises(IsotronError, match=message):
        architecture_of("model")


@pytest.mark.parametrize(("name", "field"), [("modernbert", "embedding_dropout"), ("bert", "classifier_dropout")])
def test_a_dropout_that_training_would_not_use_is_named(name, field, caplog):
    transformers.AutoConfig.for_model(name, **{field: 0.3}).save_pretrained("model")
    save_file({}, "model/model.safetensors")
    architecture_of("model")
    assert f"{field} is 0.3" in caplog.text


def save_byte_level_tokenizer():
    """Like ModernBERT's, this tokenizer adds no space by itself, and has another token for a word after one."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    special = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    core.train_from_iterator(["the cat . dog", "cat the"], trainers.BpeTrainer(special_tokens=list(special.values())))
    frame = {"single": "[CLS] $A [SEP]", "pair": "[CLS] $A [SEP] $B [SEP]"}
    core.post_processor = processors.TemplateProcessing(**frame, special_tokens=[("[CLS]", 2), ("[SEP]", 3)])
    backend = transformers.PreTrainedTokenizerFast(tokenizer_object=core, clean_up_tokenization_spaces=True, **special)
    backend.save_pretrained("model")
    return core


def test_fill_mask_gives_no_warning_about_spaces():
    save("modernbert", MASKED)
    save_byte_level_tokenizer()
    with patch.object(transformers.tokenization_utils_tokenizers.logger, "warning_once") as warn:
        MegatronBertModel.restore_from("model").fill_mask(["the [MASK]"])
        assert not warn.called
        transformers.AutoTokenizer.from_pretrained("model").decode([5])
        assert warn.called


def test_a_modernbert_tagger_starts_each_word_with_a_space_here_and_in_transformers():
    words = ["cat", "the", "catdog", ".", "dog"]
    theirs = save("modernbert", TAGGER)
    core = save_byte_level_tokenizer()

    main(["export", "model", "out"])
    encoded = transformers.AutoTokenizer.from_pretrained("out")(words, is_split_into_words=True, return_tensors="pt")
    assert encoded.input_ids[0].tolist() == core.encode(" " + " ".join(words)).ids != core.encode(" ".join(words)).ids
    firsts = [encoded.word_ids().index(number) for number in range(len(words))]
    expected = theirs(**encoded).logits[0, firsts].softmax(1).amax(1)
    (tagged,) = MegatronBertModel.restore_from("model").tag([words])
    assert_close(torch.tensor([word["probability"] for word in tagged]), expected)
