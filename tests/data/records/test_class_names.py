"""The names of a `ClassLabel` are used in every recipe, and not only as the labels of a classifier."""

import pandas as pd
import pytest
from datasets import ClassLabel, Dataset
from PIL import Image

from tests.support.runs import bare_model
from tests.support.shown import as_shown, assistant, dataset_of, user

TEMPLATE = "model.data.train_ds.prompt_template='{text} is {label}'"


def stored(column, names, numbers, **others):
    columns = {name: [value] * len(numbers) for name, value in others.items()}
    Dataset.from_dict(columns | {column: numbers}).cast_column(column, ClassLabel(names=names)).to_parquet("a.parquet")
    return "a.parquet"


@pytest.mark.parametrize(
    ("recipe", "column", "others", "overrides", "expected"),
    [
        ("gpt_sft", "label", {"text": "a"}, [TEMPLATE], "a is« ham$»"),
        ("gpt_sft", "completion", {"prompt": "a"}, [], "a«ham$»"),
        ("gpt_sft", "response", {"question": "a"}, [], "<user>a$<assistant>«ham$»"),
        ("t5_sft", "label", {"text": "a"}, [TEMPLATE], "a is$|«ham$»"),
    ],
)
def test_an_answer_is_its_class_name_and_a_row_without_a_class_is_masked(recipe, column, others, overrides, expected):
    name = stored(column, ["spam", "ham"], [1, -1], **others)
    dataset = dataset_of(None, *overrides, recipe=recipe, name=name, **({"template": None} if overrides else {}))
    assert as_shown(dataset) == expected
    assert [dataset.sample(index, None).is_masked for index in range(2)] == [False, True]
    counted = [list(origins) for note, origins in dataset.scan_report.notes.items() if "no label" in note.text]
    assert counted == [["a.parquet:2"]]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["desirable", "undesirable"], [1, 0]),
        (["True", "False"], [1, 0]),
        (["entailment", "not_entailment"], [1, 0]),
        (["bad", "good"], [0, 1]),
        (["red", "green"], [0, 1]),
    ],
)
def test_the_class_that_means_yes_is_1_for_kto_and_for_a_single_output(names, expected):
    name = stored("label", names, [0, 1], prompt="a", completion="b")
    judged = dataset_of(None, recipe="gpt_kto", name=name)
    assert [judged.fields(index)["label"] for index in range(2)] == expected
    spec = bare_model("bert_classify", f"model.data.train_ds.file_names={name}", "model.labels=[score]")._spec
    (ranked,) = spec.load_split("train").datasets
    assert [ranked.sample(index, None).label_vector.item() for index in range(2)] == expected


def test_segments_and_pictures_are_read_from_the_lists_in_a_table():
    segments = [{"text": "a", "label": False}, {"text": "b", "label": True}]
    pd.DataFrame([{"segments": segments}]).to_csv("segments.csv", index=False)
    assert as_shown(dataset_of(None, name="segments.csv")) == "a«b$»"

    for name in ("a.png", "b.png"):
        Image.new("RGB", (8, 8)).save(name)
    row = {"messages": [user("a"), assistant("b")], "images": ["a.png", "b.png"]}
    pd.DataFrame([row]).to_csv("chats.csv", index=False)
    spec = bare_model("neva_sft", "model.data.data_path=chats.csv", "model.data.validation_fraction=0")._spec
    assert len(spec.load_split("train").datasets[0].sample(0, None).images) == 2
