"""Tables without a header, columns with names of their own, a column for each label, and what check-data counts."""

import json
import re
import shlex
from pathlib import Path

import datasets
import pytest
from PIL import Image

from isotron import IsotronError
from isotron.commands.main import main
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.readers.sources import open_records
from isotron.data.records.reading import ReadOptions
from tests.support import bert_tasks
from tests.support.runs import take_steps, write_jsonl
from tests.support.shown import assistant, user
from tests.tasks.specs import bare_spec
from tests.tasks.test_labels import MASKED, WithGaps, head_of, labels_of

MANY, REGRESSION = "multi_label_classification", "regression"
CHAT = [user("q"), assistant("a")]


def spec_of(recipe, name, content, *overrides):
    Path(name).write_text(content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content))
    if recipe == "neva_sft":
        return bare_spec(recipe, f"model.data.data_path={name}", "model.data.validation_fraction=0", *overrides)
    return bare_spec(recipe, f"model.data.train_ds.file_names=[{name}]", *overrides)


def dataset_of(*arguments):
    return spec_of(*arguments).load_split("train").datasets[0]


def error_of(*arguments):
    with pytest.raises(IsotronError) as raised:
        dataset_of(*arguments)
    return str(raised.value)


def suggested(message):
    return shlex.split(re.search(r"as in: (.*)", message)[1])


# Tables without a header.

PAIRS = '1\tHow, then, do I tie it?\t"So" it goes\t7\n0\tIs the tide high?\tIs the fare high?\t8\n'
NAMED = "model.data.column_names=[label,text,text_pair,id]"


def test_columns_are_named_by_their_place():
    expected = dataset_of("bert_classify", "a.tsv", f"label\ttext\ttext_pair\tid\n{PAIRS}").fingerprint()
    assert dataset_of("bert_classify", "a.data", PAIRS, NAMED).fingerprint() == expected
    assert dataset_of("bert_classify", "a.tsv", f"label\ttext\ttext_pair\tid\n{PAIRS}", NAMED).fingerprint() == expected
    swapped = "model.data.column_names=[label,text_pair,text,id]"
    assert dataset_of("bert_classify", "a.data", PAIRS, swapped).fingerprint() != expected

    guessed = dataset_of("bert_classify", "a.tsv", PAIRS)
    assert guessed.fingerprint() == expected
    assert dataset_of("bert_classify", "b.tsv", PAIRS.replace("\n", "\t\r\n")).fingerprint() == expected
    assert any(
        "read as label, text, text_pair, id" in each.text and each.is_warning for each in guessed.scan_report.notes
    )


@pytest.mark.parametrize(
    ("recipe", "content", "names"),
    [
        ("bert_classify", "1,0,Go away now\n0,0,Thank you so much\n1,1,You are a fool\n", "label,column_2,text"),
        ("gpt_sft", "1,What is it?,A knot of rope.\n2,Why?,It holds well.\n", "id,input,output"),
        ("t5_sft", '"Well, it is a long text to shorten",Short\n', "input,output"),
        ("gpt_kto", "Is it so?,It is so.,1\nAnd this?,Not at all.,0\n", "prompt,completion,label"),
        ("gpt_dpo", "Tell me what you think of it,It is good,No\n", "prompt,chosen,rejected"),
        ("bert_classify", "sport,The match was won\nnews,The vote was lost\n", "label,text"),
        ("bert_tag", "Rome,B-LOC\n\nhere,O\n", "tokens,tags"),
        ("bert_embed", "What do bees make all day?,They make honey\n", "query,pos_doc"),
    ],
)
def test_a_first_row_of_data_is_never_lost_as_a_header(recipe, content, names):
    message = error_of(recipe, "a.csv", content)
    assert "may have no header" in message
    assert suggested(message) == [f"model.data.column_names=[{names}]"]
    assert len(dataset_of(recipe, "a.csv", content, *suggested(message))) == len(
        list(filter(None, content.splitlines()))
    )


def test_a_real_header_is_never_read_as_a_row():
    rows = "It was good,pos\nIt was bad,neg\n" * 3
    assert "no field 'label'" in error_of("bert_classify", "a.csv", f"my review,mood\n{rows}")
    named_like_a_class = "review,good\n" + "".join(f"It was number {n},{['good', 'bad'][n % 2]}\n" for n in range(6))
    assert "If that row is a header" in error_of("bert_classify", "a.csv", named_like_a_class)


def warned(dataset):
    return {note.text: list(origins) for note, origins in dataset.scan_report.notes.items() if note.is_warning}


@pytest.mark.parametrize(
    ("first", "count", "is_warned"),
    [("Text,Label", 6, False), ("review,label", 7, True), ("my review,mood", 7, True), ("It was so so,meh", 7, False)],
)
def test_a_header_under_given_names_is_skipped_or_named(first, count, is_warned):
    content = f"{first}\n" + "It was good,pos\nIt was bad,neg\n" * 3
    dataset = dataset_of("bert_classify", "a.csv", content, "model.data.column_names=[text,label]")
    assert (len(dataset), list(warned(dataset).values())) == (count, [["a.csv:1"]] * is_warned)


def test_rows_above_a_header_are_never_dropped_silently():
    (note,) = warned(dataset_of("bert_classify", "a.csv", "Lost,x\ntext,label\na,x\nb,y\n"))
    assert "above which rows are skipped" in note
    assert not warned(dataset_of("bert_classify", "a.csv", "A title,\ntext,label\na,x\nb,y\n"))


def test_a_header_stays_one_if_another_column_has_its_name_for_a_value():
    rows = "".join(f"Some words {n},{kind},{n}\n" for n, kind in enumerate(["text", "code"] * 3))
    assert len(dataset_of("gpt_sft", "a.csv", f"text,type,2019\n{rows}")) == 6


def test_texts_without_spaces_need_no_header():
    assert len(dataset_of("bert_classify", "a.tsv", "1\t这家酒店非常干净\n0\t房间太小而且很吵\n")) == 2


def test_a_class_that_has_a_fields_name_makes_no_header():
    rows = "".join(f"It is the review {n},{label}\n" for n, label in enumerate(["meh", "pos", "neg"] * 2))
    assert dataset_of("bert_classify", "a.csv", rows).fingerprint() == (
        dataset_of("bert_classify", "b.csv", f"text,label\n{rows}").fingerprint()
    )


def test_the_names_must_fit_the_table():
    message = error_of("bert_classify", "a.tsv", PAIRS, "model.data.column_names=[label,text]")
    assert "a.tsv:2: it has 4 cells, but model.data.column_names names 2" in message
    assert "a different name for each column" in error_of("gpt_sft", "a.tsv", PAIRS, "model.data.column_names=[a,a]")


# Missing columns.

TICKETS = [
    {"Ticket ID": n, "subject": subject, "body": body, "category": category}
    for n, (subject, body, category) in enumerate(
        [("Double charge", "I paid twice this month.", "billing"), ("No login", "My password fails again.", "access")]
        * 4
    )
]
for number, ticket in enumerate(TICKETS):
    ticket["subject"] += f" {number}"
    ticket["body"] += f" {number}"
ODD = {
    "tickets": ("bert_classify", TICKETS, {"category": "label"}),
    "a typo": ("bert_classify", TICKETS, {"category": "label", "body": "text"}, "model.data.text_key=bdoy"),
    "tags": ("bert_tag", [{"kinds": ["O", "B-X"], "parts": ["a", "b"]}], {"kinds": "tags", "parts": "tokens"}),
    "spans": ("bert_tag", [{"txt": "in Rome", "marks": [[3, 7, "X"]]}], {"txt": "text", "marks": "spans"}),
    "pairs": ("bert_embed", [{"Frage 1": "Why?", "Antwort": "It is so."}], {"Frage 1": "query", "Antwort": "pos"}),
    "chat": ("gpt_sft", [{"id": "a", "dialog": CHAT}], {"dialog": "messages"}, "model.data.chat=true"),
    "template": (
        "gpt_sft",
        [{"questions": "Why?", "reply": "So."}],
        {"questions": "question", "reply": "answer"},
        'model.data.train_ds.prompt_template="Q: {question} A: {answer}"',
    ),
    "dpo": (
        "gpt_dpo",
        [{"ask": "Why?", "worse": "No.", "better": "So."}],
        {"ask": "prompt", "worse": "rejected", "better": "chosen"},
    ),
    "dpo's prompt": ("gpt_dpo", [{"ask": "Why?", "rejected": "No.", "chosen": "So."}], {"ask": "prompt"}),
    "kto": (
        "gpt_kto",
        [{"ask": "Why?", "said": "So.", "liked": True}, {"ask": "How?", "said": "No.", "liked": False}],
        {"ask": "prompt", "said": "completion", "liked": "label"},
    ),
    "neva": (
        "neva_sft",
        [{"photo": "a.png", "talk": [user("<image>"), assistant("a")]}],
        {"photo": "image", "talk": "messages"},
    ),
}


@pytest.mark.parametrize("name", ODD)
def test_the_setting_that_an_error_suggests_reads_the_file(name):
    recipe, rows, usual, *overrides = ODD[name]
    Image.new("RGB", (8, 8)).save("a.png")
    message = error_of(recipe, "odd.jsonl", rows * 3, *overrides)
    assert len(message.splitlines()) <= 3
    assert all(repr(column) in message for column in rows[0])

    renamed = [{usual.get(key, key): value for key, value in row.items()} for row in rows]
    if name == "tickets":
        renamed = [{"text": f"{row['subject']}\n{row['body']}", "label": row["label"]} for row in renamed]
    expected = dataset_of(recipe, "usual.jsonl", renamed, *(each for each in overrides if "text_key" not in each))
    assert (
        dataset_of(recipe, "odd.jsonl", rows, *overrides, *suggested(message)).fingerprint() == expected.fingerprint()
    )


def test_the_few_rows_that_lack_a_field_are_each_named():
    rows = [{"text": "a", "label": "x"}, {"label": "y"}, {"text": "b", "label": "y"}, {"label": "x"}]
    assert re.match(r"a.jsonl:2: no field 'text'.* 1 more \(a.jsonl:4\)", error_of("bert_classify", "a.jsonl", rows))


def test_empty_columns_are_left_out_of_a_joined_text():
    joined = dataset_of("bert_classify", "a.csv", "a,b,label\nHi,,x\n,Ho,y\n", "model.data.text_key=[a,b]")
    assert joined.fingerprint() == dataset_of("bert_classify", "b.csv", "text,label\nHi,x\nHo,y\n").fingerprint()


def test_a_mapped_column_that_the_file_lacks_is_named():
    dataset = dataset_of("gpt_sft", "a.jsonl", [{"input": "a", "output": "b"}], "model.data.column_map.system=persona")
    assert any("without the column 'persona'" in each.text and each.is_warning for each in dataset.scan_report.notes)


@pytest.mark.parametrize(
    ("row", "mapping", "renamed"),
    [
        ({"input": "q", "output": "a"}, "instruction=input", {"instruction": "q", "output": "a"}),
        ({"prompt": "q", "output": "a", "edited": "b"}, "completion=edited", {"prompt": "q", "completion": "b"}),
    ],
)
def test_a_mapped_column_is_read_once_and_before_others(row, mapping, renamed):
    mapped = dataset_of("gpt_sft", "a.jsonl", [row], f"model.data.column_map.{mapping}")
    assert mapped.fingerprint() == dataset_of("gpt_sft", "b.jsonl", [renamed]).fingerprint()


def test_a_mapped_column_may_hold_negatives():
    mapped = dataset_of("bert_embed", "a.csv", "query,pos,wrong\nq,a,b\n", "model.data.column_map.neg=wrong")
    assert mapped.fingerprint() == dataset_of("bert_embed", "b.csv", "query,pos,neg\nq,a,b\n").fingerprint()


def test_a_mapping_that_nothing_reads_is_named():
    row = {"input": "a", "output": "b", "persona": "c"}
    (note,) = warned(dataset_of("gpt_sft", "a.jsonl", [row], "model.data.column_map.sytem=persona"))
    assert "column_map.sytem is set, but no such field is read" in note


# A column for each label.

COLUMNS = "model.data.train_ds.label_key=[spam,rude]"


@pytest.mark.parametrize(
    ("cells", "overrides", "head", "labels"),
    [
        (["0,1", "Yes,no", "TRUE,0.25", ",1.0", ","], [], MANY, [[1, 0], [0, 1], [0.25, 1], [1, None], MASKED]),
        (["x,", ",1", ","], [], MANY, [[0, 1], [1, 0], [0, 0]]),
        (["1,-1", "0,0"], [], MANY, [[None, 1], [0, 0]]),
        (["3,-1", "5,"], [f"model.problem_type={REGRESSION}"], REGRESSION, [[-1, 3], [None, 5]]),
        (["2.5,0", "1,4"], [], REGRESSION, [[0, 2.5], [4, 1]]),
        (["0,1", "1,0"], ["model.problem_type=single_label_classification"], None, ["spam", "rude"]),
    ],
)
def test_each_label_may_have_a_column(cells, overrides, head, labels):
    spec = spec_of(
        "bert_classify", "a.csv", "text,rude,spam\n" + "".join(f"a,{row}\n" for row in cells), COLUMNS, *overrides
    )
    assert head_of(spec) == (head or "single_label_classification", ["spam", "rude"])
    assert labels_of(spec) == labels


@pytest.mark.parametrize(
    ("cell", "message"), [("3", "model.problem_type=regression"), ("maybe", "label_key without brackets")]
)
def test_a_bad_cell_is_named_with_its_column(cell, message):
    error = error_of("bert_classify", "a.csv", f"text,rude,spam\na,0,1\nb,{cell},0\n", COLUMNS)
    assert re.match(f"a.csv:3: the field 'rude' is '{cell}'.*\n.*{message}", error)


def test_columns_follow_a_saved_heads_order(tmp_path):
    saved = f"model.restore_from_path={bert_tasks.MultiLabel(tmp_path).source}"
    Path("a.csv").write_text("text,Both,pet,none,other\na,1,0,0.5,1\n")

    def spec(split, columns, *overrides):
        files = [f"model.data.{split}_ds.file_names=[a.csv]", f"model.data.{split}_ds.label_key=[{columns}]"]
        return bare_spec("bert_classify", saved, *files, *overrides)

    for split in ("train", "validation"):
        assert spec(split, "Both,none,pet").task.keeps_head
        assert labels_of(spec(split, "Both,none,pet"), split) == [[0, 0.5, 1]]
    assert labels_of(spec("train", "Both,pet")) == [[0, None, 1]]
    assert labels_of(spec("train", "other,none,pet", "model.labels=[pet,none,both]")) == [[1, 0.5, 0]]
    with pytest.raises(IsotronError, match=r"'other', but the model's labels are pet, none, both.*new_head"):
        labels_of(spec("train", "pet,other"))
    assert head_of(spec("train", "pet,other", "model.new_head=true")) == (MANY, ["pet", "other"])


def test_label_columns_with_gaps_give_transformers_gradient(tmp_path):
    job = WithGaps(tmp_path)
    columns = ["both", "none", "pet"]  # The head has them in the opposite order.
    rows = [row | dict(zip(columns[::-1], row["label"] or [None] * 3, strict=True)) for row in job.rows]
    write_jsonl(job.path, [{key: value for key, value in row.items() if key != "label"} for row in rows])
    (step,) = take_steps(job.recipe, *job.overrides, f"model.data.train_ds.label_key=[{','.join(columns)}]")
    job.expected_step().check(step)


# check-data.


def checked(capsys, recipe, *overrides):
    main(["check-data", "--config-name", recipe, *overrides])
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("recipe", "content", "overrides", "expected"),
    [
        ("bert_classify", "text,label\na,x\nb,[b]y\nc,x\nd,x\ne,\n", [], "Labels: x 3 75.0% [b]y 1 25.0%"),
        (
            "bert_classify",
            "text,rude,spam\na,1,1\nb,1,\nc,0,0\nd,0,0\n",
            [COLUMNS],
            "rude 2 50.0% spam 1 25.0% 2 with none",
        ),
        (
            "bert_classify",
            "text,score\na,0.5\nb,1\nc,4.5\n",
            [],
            "3 values: lowest 0.5, median 1, highest 4.5, mean 2,",
        ),
        ("bert_tag", "word,tag\na,I-X\nb,I-X\nc,O\nd,I-X\ne,B-X\nf,I-Y\n", [], "Entities: X 3 75.0% Y 1 25.0%"),
        (
            "gpt_kto",
            "prompt,completion,label\nq,a,1\nq,b,0\nq,c,0\nq,d,0\n",
            [],
            "undesirable 3 75.0% desirable 1 25.0%",
        ),
    ],
)
def test_check_data_counts_the_labels(recipe, content, overrides, expected, capsys):
    Path("a.csv").write_text(content)
    assert expected in checked(capsys, recipe, "model.data.train_ds.file_names=[a.csv]", *overrides)


def test_check_data_shows_each_files_share_of_a_mix(capsys):
    Path("a.csv").write_text("input,output\na,b\n")
    Path("b.csv").write_text("input,output\n" + "c,d\n" * 3)
    files = "model.data.train_ds.file_names=[a.csv,b.csv]"
    assert "25.0% a.csv: 1 samples 75.0% b.csv: 3 samples" in checked(capsys, "gpt_sft", files)
    weighted = checked(capsys, "gpt_sft", files, "model.data.train_ds.concat_sampling_probabilities=[3,1]")
    assert "75.0% a.csv: 1 samples, each seen 3 times 25.0% b.csv: 3 samples, each seen 0.333 times" in weighted


def test_check_data_shows_each_corpus_share_of_a_blend(capsys):
    Path("a.txt").write_text("a" * 100)
    Path("b.txt").write_text("b" * 300)
    others = ["model.data.splits_string='1,0,0'", "model.data.seq_length=10"]
    by_size = checked(capsys, "gpt_pretrain", "model.data.data_prefix=[a.txt,b.txt]", *others)
    assert re.search(r"25.0% a.txt[^%]* 10 samples 75.0% b.txt[^%]* 30 samples", by_size)
    weighted = checked(capsys, "gpt_pretrain", "model.data.data_prefix=[1,a.txt,1,b.txt]", *others)
    assert re.search(r"50.0% a.txt[^%]* seen 2 times 50.0% b.txt[^%]* seen 0.667 times", weighted)


def test_column_names_are_not_silently_ignored_for_a_data_set():
    datasets.Dataset.from_list([{"text": "a"}]).save_to_disk("saved")
    (record,) = open_records("saved", "key").records(BadRecords(), ReadOptions(column_names=["body"]))
    assert record.fields == {"text": "a"}
    assert "column_names does not apply" in str(record.notes)
