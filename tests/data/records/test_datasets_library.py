"""`file_names` on the Hub, and in folders that the datasets library saved."""

import json
import sys
from pathlib import Path

import datasets
import huggingface_hub
import pyarrow as pa
import pytest
from pyarrow import parquet

from isotron import IsotronError
from tests.support.hub import as_the_only_hub
from tests.support.runs import bare_model, logged, train, write_jsonl
from tests.support.shown import as_shown, assistant, dataset_of, user

ROWS = [{"input": f"Question {number}", "output": "é" * (number + 1)} for number in range(6)]
CARD = b"""---
configs:
- {config_name: easy, data_files: [{split: train, path: easy.jsonl}]}
- {config_name: hard, data_files: [{split: train, path: easy.jsonl}, {split: test, path: hard.jsonl}]}
---
"""
LABELLED_CARD = b"""---
dataset_info:
  features:
  - {name: text, dtype: string}
  - {name: label, dtype: {class_label: {names: {'0': spam, '1': ham}}}}
---
"""


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_parquet(rows):
    parquet.write_table(pa.Table.from_pylist(rows), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


REPOSITORIES = {
    "org/plain": {
        "main": {
            "data/train-00000-of-00002.parquet": as_parquet(ROWS[:2]),
            "data/train-00001-of-00002.parquet": as_parquet(ROWS[2:4]),
            "data/validation-00000-of-00001.parquet": as_parquet(ROWS[4:]),
        },
        "v1": {"train.jsonl": as_jsonl(ROWS[5:])},
    },
    "org/labelled": {
        "main": {
            "README.md": LABELLED_CARD,
            "train.jsonl": as_jsonl([{"text": "a", "label": label} for label in (1, -1, 0)]),
        }
    },
    "org/table": {"main": {"train.csv": b"query,pos,neg\nq,['a'],\"['b', 'c']\"\n"}},
    "org/subsets": {"main": {"README.md": CARD, "easy.jsonl": as_jsonl(ROWS[:1]), "hard.jsonl": as_jsonl(ROWS[1:3])}},
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with as_the_only_hub(REPOSITORIES, monkeypatch, tmp_path) as server:
        yield server


def sets_of(name, split="train"):
    model = bare_model("gpt_sft", f"model.data.{split}_ds.file_names='{name}'")
    return model._runtime.data.mixture(split).datasets


def texts_of(name, split="train"):
    return [[as_shown(dataset, index) for index in range(len(dataset))] for dataset in sets_of(name, split)]


def shown(rows):
    return [f"{row['input']}« {row['output']}$»" for row in rows]


def test_a_data_set_gives_the_split_of_its_key_or_of_its_name(hub):
    assert texts_of("hf://datasets/org/plain") == [shown(ROWS[:4])]
    assert texts_of("hf://datasets/org/plain", "validation") == [shown(ROWS[4:])]
    assert texts_of("hf://datasets/org/plain:train[1:3]", "test") == [shown(ROWS[1:3])]
    assert texts_of("hf://datasets/org/plain@v1") == [shown(ROWS[5:])]
    assert texts_of("hf://datasets/org/subsets:hard:test") == [shown(ROWS[1:3])]
    assert sets_of("hf://datasets/org/plain")[0].origin(3) == "hf://datasets/org/plain:train:4"


def test_files_on_the_hub_need_no_datasets_library_and_serve_offline_afterwards(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    pattern = "hf://datasets/org/plain/data/train-*"
    assert texts_of(pattern) == [shown(ROWS[:2]), shown(ROWS[2:4])]
    assert not any("validation" in name for name in hub.fetched)
    assert texts_of("hf://datasets/org/plain@v1/**/*.jsonl") == [shown(ROWS[5:])]
    with pytest.raises(IsotronError, match=r"Install isotron\[datasets\]"):
        sets_of("hf://datasets/org/plain")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert texts_of(pattern) == [shown(ROWS[:2]), shown(ROWS[2:4])]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://org/plain", "should be hf://datasets/ORG/NAME"),
        ("hf://datasets/org/plain/../../x", "should be hf://datasets/ORG/NAME"),
        ("hf://datasets/org/absent", "cannot load hf://datasets/org/absent:train: .*doesn't exist"),
        ("hf://datasets/org/absent/a.jsonl", "cannot load hf://datasets/org/absent/a.jsonl: .*404"),
        ("hf://datasets/org/plain@v9", "Revision 'v9' doesn't exist"),
        ("hf://datasets/org/plain:test", r"Unknown split \"test\".*validation.*\nWrite .*:SPLIT"),
        ("hf://datasets/org/subsets", r"'easy', 'hard'.*\nWrite .*:SUBSET:SPLIT"),
        ("hf://datasets/org/plain/data", r"no file matches .* end the name in /\*"),
    ],
)
def test_a_bad_name_is_explained(hub, name, message):
    with pytest.raises(IsotronError, match=rf"model\.data\.train_ds\.file_names: .*{message}"):
        sets_of(name)


def test_a_saved_folder_trains_as_its_rows_would_in_a_file():
    splits = {"train": ROWS[:4], "validation": ROWS[4:]}
    saved = datasets.DatasetDict({split: datasets.Dataset.from_list(rows) for split, rows in splits.items()})
    saved.save_to_disk("saved", num_shards={"train": 3, "validation": 2})
    short = ["model.num_layers=1", "trainer.max_steps=2", "model.global_batch_size=3"]
    files = [f"model.data.{split}_ds.file_names={write_jsonl(f'{split}.jsonl', splits[split])}" for split in splits]
    train("gpt_sft", "from-files", *short, *files)
    train("gpt_sft", "from-folder", *short, *(f"model.data.{split}_ds.file_names=saved" for split in splits))
    for metric in ("reduced_train_loss", "val_loss"):
        assert logged("from-folder", metric) == logged("from-files", metric)
    assert texts_of("saved/validation") == [shown(ROWS[4:])]
    with pytest.raises(IsotronError, match=r"no split called test\. Name saved/train or saved/validation"):
        sets_of("saved", "test")
    with pytest.raises(IsotronError, match="If the datasets library saved it, name its folder"):
        sets_of("saved/train/*.arrow")


def test_a_change_in_any_shard_is_seen_and_a_bad_row_or_shard_is_named():
    datasets.Dataset.from_list(ROWS).save_to_disk("saved", num_shards=2)
    assert texts_of("saved") == [shown(ROWS)]
    datasets.Dataset.from_list([*ROWS[:5], {"input": "?", "output": None}]).save_to_disk("saved", num_shards=2)
    with pytest.raises(IsotronError, match=r"saved:6: "):
        sets_of("saved")
    Path("saved/data-00001-of-00002.arrow").write_bytes(b"damaged")
    with pytest.raises(IsotronError, match="the datasets library cannot read saved"):
        sets_of("saved")


@pytest.mark.parametrize("features", [None, {"messages": datasets.List(datasets.Json())}])
def test_chats_read_as_they_were_given_however_the_library_keeps_them(features):
    rows = [{"messages": [user("Hi"), assistant("Yes", reasoning_content="Hm")]}]
    datasets.Dataset.from_list(rows, features and datasets.Features(features)).save_to_disk("saved")
    assert as_shown(dataset_of(None, name="saved")) == as_shown(dataset_of(rows))


@pytest.mark.parametrize(
    ("name", "labels"), [("labelled", ["ham", "no label", "spam"]), ("table", ["score: 1", "score: 0", "score: 0"])]
)
def test_a_hub_data_sets_class_names_and_lists_are_read(hub, name, labels):
    spec = bare_model("bert_classify", f"model.data.train_ds.file_names='hf://datasets/org/{name}'")._spec
    (dataset,) = spec.load_split("train").datasets
    assert [dataset.formatter.label_text(dataset.table[row]) for row in dataset.rows] == labels
