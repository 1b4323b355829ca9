"""Encoders whose tokenizer is written in Python and has no tokenizer.json, such as BERTweet and PhoBERT."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from isotron.commands.main import main
from isotron.data.text.frame import longest_first
from isotron.models import MegatronBertModel
from tests.support import reference
from tests.support.runs import bare_model, write_jsonl
from tests.tasks.test_bert_tasks import samples_of

TOKENIZERS = ["BertweetTokenizer", "PhobertTokenizer", "BertJapaneseTokenizer"]
PAIR = ("a dog runs", "dogs run")


def encoder_with(tokenizer_class):
    folder = Path("source")
    folder.mkdir()
    settings = {"tokenizer_class": tokenizer_class}
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    if tokenizer_class == "BertJapaneseTokenizer":
        settings["word_tokenizer_type"] = "basic"
        (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\ndog\nrun\n##s\n")
        config = transformers.BertConfig(num_attention_heads=2, **sizes)
    else:
        (folder / "vocab.txt").write_text("a 9\ndog 8\ndog@@ 7\nrun 6\nrun@@ 5\ns 4\n")
        (folder / "bpe.codes").write_text("d o 9\ndo g</w> 8\ndo g 7\nr u 6\nru n</w> 5\nru n 4\n")
        config = transformers.RobertaConfig(num_attention_heads=2, type_vocab_size=1, **sizes)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    reference.randomised(transformers.AutoModel.from_config(config)).save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def model_for(recipe, *rows):
    files = f"model.data.train_ds.file_names=[{write_jsonl('train.jsonl', rows)}]"
    return bare_model(recipe, "model.restore_from_path=source", files, "trainer.max_steps=1")


@pytest.mark.parametrize("tokenizer_class", TOKENIZERS)
def test_a_classifier_trains_and_is_saved_and_exported_with_the_same_tokens(tokenizer_class):
    tokenizer = encoder_with(tokenizer_class)
    model = model_for("bert_classify", {"text": PAIR[0], "text_pair": PAIR[1], "label": 0}, {"text": "a", "label": 1})
    inputs = tokenizer(*PAIR, return_token_type_ids=True, return_tensors="pt")
    assert tokenizer.unk_token_id not in inputs.input_ids
    sample, _ = samples_of(model._spec)
    assert sample.tokens.tolist() == inputs.input_ids[0].tolist()
    assert sample.token_types.tolist() == inputs.token_type_ids[0].tolist()
    model.trainer.fit(model)
    shutil.rmtree("source")
    model.save_to("saved")

    (served,) = MegatronBertModel.restore_from("saved").classify(PAIR[:1], PAIR[1:])
    main(["export", "saved", "exported"])
    assert transformers.AutoTokenizer.from_pretrained("exported")(*PAIR).input_ids == sample.tokens.tolist()
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained("exported")
    reference.assert_close(torch.tensor(served["logits"]), theirs(**inputs).logits[0].detach())


@pytest.mark.parametrize("tokenizer_class", TOKENIZERS)
def test_a_tagger_and_an_embedding_model_read_what_transformers_does(tokenizer_class):
    tokenizer = encoder_with(tokenizer_class)
    words = ["dogs", "run"]
    tagger = model_for("bert_tag", {"tokens": words, "tags": ["B-X", "O"]})
    (sample,) = samples_of(tagger._spec)
    assert sample.tokens.tolist() == tokenizer(words, is_split_into_words=True).input_ids
    assert sample.labels["tag"].tolist() == [-100, 1, -100, 0, -100]
    assert [each["word"] for each in tagger.tag(["dogs run"])[0] if "tag" in each] == words

    embedder = model_for("bert_embed", {"query": PAIR[0], "pos_doc": PAIR[1]})
    (sample,) = samples_of(embedder._spec)
    assert [tokens.tolist() for tokens in sample.sequences()] == tokenizer(list(PAIR)).input_ids
    states = transformers.AutoModel.from_pretrained("source")(**tokenizer(PAIR[0], return_tensors="pt"))
    expected = torch.nn.functional.normalize(states.last_hidden_state.mean(1)).detach()
    reference.assert_close(embedder.embed(PAIR[:1]), expected)


def test_a_pair_is_truncated_as_a_python_tokenizer_does_it():
    tokenizer = encoder_with("BertJapaneseTokenizer")
    for first, second, room in itertools.product(range(1, 9), range(1, 9), (6, 7)):
        ids = tokenizer("a " * first, "dog " * second, truncation=True, max_length=room + 3).input_ids
        assert longest_first([first, second], room, is_fast=False) == [ids.count(5), ids.count(6)]
