"""In every recipe, a table with a title or Excel's `sep=` above its header reads as the clean one does."""

import csv
import io
from pathlib import Path

import pytest

from isotron import IsotronError
from isotron.configs.job import parse_job
from isotron.specs.kinds import job_spec
from tests.support.composing import load_recipe
from tests.support.shown import assistant, user

ROWS = "model.data.train_ds.file_names=rows.csv"
CHAT = [user("q"), assistant("a")]
LABELLED = [["Fine, really.", "good"], ["No.", "bad"]]
TABLES = {
    "classify": ("bert_classify", ["text", "label"], LABELLED, [ROWS]),
    "classify with keys": (
        "bert_classify",
        ["review", "mood"],
        LABELLED,
        [ROWS, "model.data.text_key=review", "model.data.train_ds.label_key=mood"],
    ),
    "tag with keys": (
        "bert_tag",
        ["parts", "kinds"],
        [[["in", "Rome"], ["O", "B-LOC"]]],
        [ROWS, "model.data.text_key=parts", "model.data.train_ds.label_key=kinds"],
    ),
    "embed": ("bert_embed", ["query", "answer"], LABELLED, [ROWS]),
    "embed with keys": ("bert_embed", "ab", LABELLED, [ROWS, "model.data.text_key=a", "model.data.text_pair_key=b"]),
    "sft": ("gpt_sft", ["conversation"], [[CHAT]], [ROWS, "model.data.chat=true"]),
    "dpo": ("gpt_dpo", ["chosen_response", "rejected_response"], [["It is so.", "It is not."]], [ROWS]),
    "kto": ("gpt_kto", ["prompt", "completion", "label"], [["q", "a", 1], ["q", "b", 0]], [ROWS]),
    "reward": ("gpt_reward", ["prompt", "chosen", "rejected"], ["qab"], [ROWS]),
    "t5": ("t5_sft", "qa", LABELLED, [ROWS, 'model.data.train_ds.prompt_template="{q} {a}"']),
    "neva": (
        "neva_sft",
        ["conversation"],
        [[CHAT]],
        ["model.data.data_path=rows.csv", "model.data.validation_fraction=0"],
    ),
}


def fingerprint(above, recipe, header, rows, overrides):
    csv.writer(text := io.StringIO()).writerows([header, *rows])
    Path("rows.csv").write_text(above + text.getvalue())
    (dataset,) = job_spec(parse_job(load_recipe(recipe, overrides))).load_split("train").datasets
    return dataset.fingerprint()


@pytest.mark.parametrize("name", TABLES)
def test_lines_above_the_header_change_nothing(name):
    clean = fingerprint("", *TABLES[name])
    assert fingerprint("sep=,\n", *TABLES[name]) == clean
    assert fingerprint('Reviews, "final", 2024\nBy hand\n,\n', *TABLES[name]) == clean


@pytest.mark.parametrize("above", ["sep=,\n", "Reviews\n"])
def test_an_error_lists_the_headers_names_and_not_the_title(above):
    with pytest.raises(IsotronError, match=r"rows.csv:3: no field 'label'.* has: 'review', 'mood'"):
        fingerprint(above, "bert_classify", ["review", "mood"], LABELLED, [ROWS])


def test_excels_line_may_name_any_delimiter():
    Path("other.csv").write_text("sep=~\ntext~label\nFine, really.~good\nNo.~bad\n")
    recipe, header, rows, _ = TABLES["classify"]
    other = fingerprint("", recipe, header, rows, ["model.data.train_ds.file_names=other.csv"])
    assert other == fingerprint("", *TABLES["classify"])
