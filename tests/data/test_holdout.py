"""`model.data.validation_fraction` holds out the same rows on every run, and none that training has seen."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest

from isotron.data.holdout import Subject, choose_held_out
from isotron.data.records.encoding import Formatter
from isotron.errors import IsotronError
from tests.tasks.specs import bare_spec

FRACTION = "model.data.validation_fraction=0.1"


def question(number):
    return f"What is {number // 2} squared?"


def turns(number):
    chat = [("user", question(number)), ("assistant", "Hm."), ("user", "Well?"), ("assistant", str(number))]
    return [{"role": role, "content": text} for role, text in chat[: 2 + 2 * (number % 2)]]


ROWS = {
    "gpt_sft": lambda n: {"messages": turns(n)},
    "gpt_dpo": lambda n: {"prompt": question(n), "chosen": f" {n}", "rejected": " no"},
    "gpt_kto": lambda n: {"prompt": question(n), "completion": f" {n}", "label": n % 2},
    "gpt_reward": lambda n: {"chosen": f"{question(n)} {n}", "rejected": f"{question(n)} no"},
    "t5_sft": lambda n: {"input": question(n).upper() if n % 2 else question(n), "output": str(n)},
    "bert_classify": lambda n: {"query": question(n), "passage": f"It is {n}.", "label": n % 2},
    "bert_tag": lambda n: {"tokens": question(n).split(), "tags": ["O", "O", "B-N" if n % 2 else "O", "O"]},
    "bert_embed": lambda n: {"query": question(n), "positive": f"It is {n}."},
}
"""Rows 2n and 2n + 1 share a subject."""


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"model.data.train_ds.file_names=[{name}]"


def ids_of(spec, split):
    """Return the `id` of each sample's record in each file, found through the sample's origin."""

    def ids(dataset):
        lines = Path(dataset.table.name).read_text().splitlines()
        return [json.loads(lines[int(dataset.origin(i).split(":")[1]) - 1])["id"] for i in range(len(dataset))]

    return [ids(each) for each in spec.load_split(split).datasets]


def held(subjects, fraction=0.1):
    (mask,) = choose_held_out([subjects], fraction)
    return [subject for subject, is_held in zip(subjects, mask, strict=True) if is_held]


@pytest.mark.parametrize("recipe", ROWS)
def test_every_recipe_holds_out_whole_subjects_by_content(recipe):
    rows = [{"id": number, **ROWS[recipe](number)} for number in range(60)]
    chat = ["model.data.chat=true"] * (recipe == "gpt_sft")
    spec = bare_spec(recipe, write("a.jsonl", rows), FRACTION, *chat)
    (trained,), (held_out,) = ids_of(spec, "train"), ids_of(spec, "validation")
    assert len(held_out) == 6
    assert sorted(trained + held_out) == list(range(60))
    assert not {number // 2 for number in trained} & {number // 2 for number in held_out}

    random.Random(0).shuffle(rows)
    others = ["model.seed=7", "model.data.train_ds.max_seq_length=12"]
    (again,) = ids_of(bare_spec(recipe, write("b.jsonl", rows), FRACTION, *chat, *others), "validation")
    assert sorted(again) == held_out


def test_each_file_of_a_mix_gives_its_share_and_each_record_is_tokenized_once(monkeypatch):
    rows = [{"id": number, "input": f"Spell {number}.", "output": "no"} for number in range(100)]
    write("a.jsonl", rows)
    write("b.jsonl", rows[:30])
    write("c.jsonl", [{"id": 100, "input": "Alone?", "output": "yes"}])
    origins = []
    counted = Formatter._counted
    monkeypatch.setattr(Formatter, "_counted", lambda self, row: origins.append(row.origin) or counted(self, row))
    files = "model.data.train_ds.file_names=[a.jsonl,b.jsonl,c.jsonl]"
    spec = bare_spec("gpt_sft", files, FRACTION, "model.data.validation_ds.add_eos=false")
    trained, held_out = ids_of(spec, "train"), ids_of(spec, "validation")
    assert list(map(len, held_out)) == [10, 3]
    assert list(map(len, trained)) == [90, 27, 1]
    assert not {each for ids in trained for each in ids} & {each for ids in held_out for each in ids}
    assert len(origins) == len(set(origins)) == 131
    targets = [spec.load_split(split).datasets[0].sample(0, None).num_targets for split in ("train", "validation")]
    assert targets[0] == targets[1] + 1


def test_a_mix_validates_without_a_file_whose_held_out_records_are_dropped():
    write("a.jsonl", [{"id": number, "input": f"{number}?", "output": "no"} for number in range(10)])
    write("b.jsonl", [{"id": number, "input": f"{number}?" * 20, "output": "no"} for number in range(5)])
    limit = ["model.data.validation_ds.max_seq_length=16", "model.data.train_ds.on_overlong=drop"]
    spec = bare_spec("gpt_sft", "model.data.train_ds.file_names=[a.jsonl,b.jsonl]", FRACTION, *limit)
    assert list(map(len, ids_of(spec, "validation"))) == [1]
    assert "b.jsonl is not validated on" in spec.load_split("validation").warnings[0]


def test_each_class_gives_its_share_and_stays_in_training():
    labels = ["common"] * 150 + ["rare"] * 48 + ["one", "other"]
    rows = [{"id": number, "text": f"Text {number}", "label": label} for number, label in enumerate(labels)]
    files = write("a.jsonl", rows)
    (held_out,) = ids_of(bare_spec("bert_classify", files, FRACTION), "validation")
    assert Counter(labels[number] for number in held_out) == {"common": 15, "rare": 5}
    (trained,) = ids_of(bare_spec("bert_classify", files, "model.data.validation_fraction=0.98"), "train")
    assert sorted(labels[number] for number in trained) == ["common", "one", "other", "rare"]


@pytest.mark.parametrize(
    ("size", "fraction", "count"),
    [(200, 0.1, 20), (100, 0.07, 7), (5, 0.01, 1), (2, 0.99, 1), (1, 0.5, 0), (0, 0.5, 0)],
)
def test_the_count_is_the_nearest_that_leaves_both_sides_a_row(size, fraction, count):
    assert len(held([Subject([str(number)]) for number in range(size)], fraction)) == count


def test_a_group_above_the_share_is_held_out_whole():
    assert len(held([Subject([str(number // 4), str(number)]) for number in range(12)])) == 4


def test_a_last_group_is_taken_if_that_comes_nearer_to_the_share():
    rows = [Subject([str(number // 4)]) for number in range(100)]
    assert [len(held(rows, fraction)) for fraction in (0.05, 0.06, 0.07)] == [4, 4, 8]


def test_whole_numbers_that_do_not_repeat_are_not_classes():
    assert len(held([Subject([f"House {number}"], [str(1000 * number)]) for number in range(100)])) == 10


@pytest.mark.parametrize("recipe", ["bert_classify", "bert_embed"])
def test_a_query_is_never_divided_and_the_count_is_explained(recipe):
    rows = [{"id": n, "query": f"Query {n // 60}", "passage": f"Text {n}", "label": n % 2} for n in range(180)]
    spec = bare_spec(recipe, write("a.jsonl", rows), FRACTION)
    (trained,), (held_out,) = ids_of(spec, "train"), ids_of(spec, "validation")
    assert sorted(len({number // 60 for number in side}) for side in (trained, held_out, trained + held_out)) == [
        1,
        2,
        3,
    ]
    assert "holds out 60 of the 180 records in a.jsonl, and not 18" in spec.load_split("validation").warnings[0]
    with pytest.raises(IsotronError, match="same query count as one"):
        bare_spec(recipe, write("b.jsonl", rows[:60]), FRACTION).load_split("validation")


def test_a_greeting_does_not_group_chats():
    chosen = held([Subject([f"Hello {number % 2}", str(number // 4), str(number)]) for number in range(200)])
    assert len(chosen) == 20
    assert set(Counter(tuple(each.parts[:2]) for each in chosen).values()) == {2}


@pytest.mark.parametrize("recipe", ["gpt_sft", "gpt_pretrain", "bert_pretrain", "t5_pretrain"])
def test_built_in_data_is_divided_too(recipe):
    spec = bare_spec(recipe, FRACTION)
    (trained,), (held_out,) = (spec.load_split(split).datasets for split in ("train", "validation"))
    assert len(held_out) / (len(trained) + len(held_out)) == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize(
    ("recipe", "override"),
    [
        ("bert_tag", "model.data.validation_ds.file_names=[a.jsonl]"),
        ("gpt_pretrain", "model.data.splits_string='9,1'"),
        ("t5_pretrain", "model.data.data_prefix={train:a,validation:b}"),
    ],
)
def test_a_second_validation_set_is_an_error(recipe, override):
    with pytest.raises(IsotronError, match="both choose the validation set"):
        bare_spec(recipe, FRACTION, override)


def test_bad_and_too_few_records_are_reported():
    rows = [{"input": "Same", "output": "too"}] * 3
    with pytest.raises(IsotronError, match=r"needs two different records.* in a\.jsonl"):
        bare_spec("gpt_sft", write("a.jsonl", rows), FRACTION).load_split("validation")
    with pytest.raises(IsotronError, match=r"a\.jsonl:4: no field"):
        bare_spec("gpt_sft", write("a.jsonl", [*rows, {"input": "x"}]), FRACTION).load_split("train")
