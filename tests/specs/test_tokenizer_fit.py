"""A tokenizer that the config names must give the ids the meaning that the restored weights learnt."""

import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers

from isotron import IsotronError
from isotron.convert.hf.source import HuggingFaceSource
from tests.support.runs import bare_model

WORDS = ["?", "a", "b", "c"]
MODEL = "model.restore_from_path=model"


def save_tokenizer(folder, words, added=("<end>",)):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    backend.add_tokens(list(added), special_tokens=True)
    backend.save_pretrained(folder)
    return f"model.tokenizer.type={folder}"


@pytest.fixture(autouse=True)
def model(llama):
    shutil.copytree(llama, "model", ignore=shutil.ignore_patterns("tokenizer*"))
    save_tokenizer("model", WORDS)


@pytest.mark.parametrize(
    ("words", "added", "message"),
    [
        (["?", "b", "a", "c"], ["<end>"], "it gives 'a' the id 2, where the model's own tokenizer gives it 1"),
        (["?", "a", "b", "d"], ["<end>"], "it lacks 'c'"),
        (WORDS, ["<new>", "<end>"], "it gives '<end>' the id 5"),
    ],
)
def test_another_vocabulary_is_refused_before_weights_are_read(words, added, message, monkeypatch):
    monkeypatch.setattr(HuggingFaceSource, "own_tensors", property(lambda _: pytest.fail("Weights were read.")))
    with pytest.raises(IsotronError, match=f"tokenizer other does not fit the weights of model: .*{message}"):
        bare_model("gpt_sft", MODEL, save_tokenizer("other", words, added))


@pytest.mark.parametrize(
    ("recipe", "key"), [("gpt_pretrain", MODEL), ("neva_sft", "model.mm_cfg.llm.from_pretrained=model")]
)
def test_the_byte_tokenizer_is_refused_for_pretrained_weights(recipe, key):
    with pytest.raises(IsotronError, match="tokenizer byte-level does not fit"):
        bare_model(recipe, key, "model.tokenizer.library=byte-level")


@pytest.mark.parametrize("added", [["<end>"], ["<end>", "<new>"], ["<renamed>"]])
def test_the_same_vocabulary_works_from_another_folder(added):
    model = bare_model("gpt_sft", MODEL, save_tokenizer("other", WORDS, added))
    assert model.tokenizer.text_to_ids(f"c {added[-1]}") == [3, 3 + len(added)]


def test_weights_without_a_tokenizer_take_the_one_that_is_named():
    for path in Path("model").glob("tokenizer*"):
        path.unlink()
    model = bare_model("gpt_sft", MODEL, "model.tokenizer.library=byte-level", "model.peft.peft_scheme=lora")
    assert model.score([{"input": "a", "output": "b"}])[0] > 0
