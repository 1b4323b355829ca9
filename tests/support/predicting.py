"""Tiny encoders with each head, and a short way to run `isotron predict`."""

import csv
import json
from pathlib import Path

import transformers

from isotron.commands.main import main
from tests.support import reference
from tests.support.bert_tasks import VOCABULARY, wordpiece_tokenizer
from tests.support.runs import write_jsonl

POSITIONS = 24
PETS = {0: "cat", 1: "dog", 2: "=none"}
TEXTS = ["the cat", "Is the dog at home?", "a", "this one is far too long to fit in the model", "dog dog."]


def save_encoder(folder, model_class=transformers.BertForSequenceClassification, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(VOCABULARY), max_position_embeddings=POSITIONS, **sizes, **options)
    reference.randomised(model_class(config), std=0.4).save_pretrained(folder)
    wordpiece_tokenizer().save_pretrained(folder)
    return folder


def outputs_of(model, *texts, max_length=POSITIONS, **options):
    """Run a transformers model on one text or pair."""
    return model(
        **wordpiece_tokenizer()(*texts, truncation=True, max_length=max_length, return_tensors="pt", **options)
    )


def predict(model, given, *options, output="out.jsonl"):
    """Return the output's rows. `given` is the input's name, or its records."""
    name = given if isinstance(given, str | Path) else write_jsonl("in.jsonl", given)
    main(["predict", str(model), str(name), output, "--overwrite", *map(str, options)])
    return read_rows(output)


def predictions(*arguments):
    return [row["prediction"] for row in predict(*arguments)]


def read_rows(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))
