"""Wide, deep and long records, and many labels, get their result or a refusal with the row and the limit, in 2 GiB."""

import csv
import gzip
import io
import json
import os
import random
import re
import traceback
from contextlib import redirect_stdout
from difflib import SequenceMatcher
from functools import partial, reduce
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow.parquet import write_table

from isotron import IsotronError
from isotron.commands import check_data
from isotron.commands.main import main
from isotron.configs.job import parse_job
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.readers import read_records
from isotron.errors import did_you_mean
from isotron.specs.inputs import as_records
from tests.support.capped import run_capped
from tests.support.composing import load_recipe
from tests.support.runs import bare_model, validate, write_jsonl
from tests.support.shown import TAGS, assistant, user

CHAT = [user("q"), assistant("a")]
PREPROCESS = ["--output-prefix", "corpus", "--tokenizer-library", "byte-level"]
LABELLED = "text,label\nGood,yes\nBad,no\n"
DEEP = "is nested more than 100 deep, which is the limit"


def brackets(depth, inside=""):
    return "[" * depth + inside + "]" * depth


def table(*rows):
    with Path("rows.csv").open("w") as file:
        csv.writer(file).writerows(rows)
    return "rows.csv"


def lines(*rows):
    return write_jsonl("rows.jsonl", rows)


def text_file(name, *parts):
    with (gzip.open if name.endswith(".gz") else open)(name, "wt") as file:
        file.writelines(parts)
    return name


def parquet(columns, **options):
    write_table(pa.table(columns), "rows.parquet", compression="zstd", write_statistics=False, **options)
    return "rows.parquet"


def checked(recipe, name, *overrides):
    """Return what `isotron check-data` prints."""
    key = "data_path" if recipe == "neva_sft" else "train_ds.file_names"
    chat = ["model.data.chat_template=" + text_file("chat.jinja", TAGS)] if recipe == "gpt_sft" else []
    with redirect_stdout(io.StringIO()) as report:
        check_data.main(parse_job(load_recipe(recipe, [f"model.data.{key}={name}", *chat, *overrides])))
    return report.getvalue()


classify, tag, embed, sft = (partial(checked, name) for name in ("bert_classify", "bert_tag", "bert_embed", "gpt_sft"))


def counted(name):
    bad = BadRecords()
    count = sum(1 for _ in read_records(Path(name), bad))
    bad.raise_any()
    return f"{count} records"


def validated(recipe, training, validation):
    files = {"train": lines(*training), "validation": write_jsonl("validation.jsonl", validation)}
    data = [f"model.data.{split}_ds.file_names={name}" for split, name in files.items()]
    metrics = validate(recipe, "model.num_layers=1", *data)
    return f"{metrics['val_samples']:.0f} samples: {' '.join(sorted(metrics))}"


def wide(columns):
    return table(["text", "label", *range(columns - 2)], *(["a", label, *"x" * (columns - 2)] for label in "ab"))


def with_call(arguments):
    return lines({"messages": [user("q"), assistant("", tool_calls=[{"name": "f", "arguments": arguments}])]})


def with_many_classes():
    """Thirty short rows bring all the classes, which is quicker to read than a row for each."""
    labels = [f"c{number}" for number in range(30_000)]
    return [{"text": "a", "label": labels[start::30]} for start in range(30)]


def one_of_many_classes():
    rows = [{"text": "a", "label": f"c{number}"} for number in range(30_000)]
    return validated("bert_classify", rows, rows[:16])


def many_tags(prefix):
    rows = [{"tokens": ["a"] * 500, "tags": [f"{prefix}{row}.{word}x" for word in range(500)]} for row in range(60)]
    return validated("bert_tag", rows, rows[:8])


def long_vectors(draw):
    rows = [{"text": f"t{row}", "label": [draw() for _ in range(1000)]} for row in range(32)]
    return validated("bert_classify", rows, rows)


def unknown_labels():
    validation = write_jsonl("validation.jsonl", [{"text": "a", "label": [f"cc{number}"]} for number in range(2000)])
    return classify(lines(*with_many_classes()), f"model.data.validation_ds.file_names={validation}")


def cache_of_few_labels_among_many():
    rows = [*with_many_classes(), *[{"text": "a", "label": ["c7"]}] * 100]
    overrides = [f"model.data.train_ds.file_names={lines(*rows)}", "model.data.index_mapping_dir=cache"]
    spec = bare_model("bert_classify", *overrides)._spec
    vector = spec.load_split("train").datasets[0].sample(129, 0).label_vector
    size = sum(path.stat().st_size for path in Path("cache").glob("*.arrow"))
    return f"{[spec.architecture.head.labels[output] for output in vector.nonzero()[0]]} in {size // 2**20} MiB"


def shared_text(rows, length):
    """Parquet stores the text once."""
    texts = pa.DictionaryArray.from_arrays([0] * rows, [random.Random(0).randbytes(length // 2).hex()])
    return parquet({"text": texts}, store_schema=False, dictionary_pagesize_limit=2 * length)


def numbers_in_one_row(count, **options):
    lists = pa.ListArray.from_arrays([0, 1, count + 1], pa.repeat(pa.scalar(0, pa.int8()), count + 1))
    return parquet({"numbers": lists}, **options)


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), 1)


CASES = {
    # Columns and fields.
    "60,000 columns": (lambda: classify(wide(60_000)), r"2 samples.*2 with more unused fields than are listed"),
    "a title above the header": (lambda: classify(text_file("rows.csv", "Reviews, May\n", LABELLED)), "2 samples"),
    "sep= above the header": (lambda: classify(text_file("rows.csv", "sep=,\n", LABELLED)), "2 samples"),
    "too many columns": (lambda: classify(wide(100_001)), "rows.csv:1: the header has more than 100,000 columns"),
    "too many cells": (lambda: counted(table("ab", "x" * 100_001)), "rows.csv:2: it has more than 100,000 cells"),
    "empty columns": (lambda: counted(table(["a", "b", *[""] * 99_000], *["xy"] * 20_000)), "20000 records"),
    "too many fields": (
        lambda: counted(lines({}, dict.fromkeys(range(100_001)))),
        "rows.jsonl:2: it has more than 100,000 fields",
    ),
    "a row of many lines": (
        lambda: counted(table("ab", "xy", [("x" * 2**20 + "\n") * 9] * 2)),
        "rows.csv:3 has more than 16,777,216 characters",
    ),
    "a corpus in one line": (
        lambda: main(["preprocess", "--input", text_file("a.txt", "a\n", "x" * 2**24, "x"), *PREPROCESS]),
        "a.txt:2 has more than 16,777,216 characters",
    ),
    # Nesting.
    "brackets in a text": (
        lambda: classify(table(["text", "label"], ["[" * 5000, 0], [brackets(5000), 1])),
        "2 samples",
    ),
    "brackets in a query": (
        lambda: embed(table(["query", "pos"], ["[" * 5000, brackets(5000)], ["[{" * 5000 + "}]" * 5000, "[]" * 5000])),
        "2 samples",
    ),
    "brackets in a prompt": (lambda: sft(table(["input", "output"], ["[" * 500, brackets(5000)])), "1 samples"),
    **{
        f"a label {depth} deep": (
            lambda depth=depth: classify(table(["text", "label"], ["a", brackets(depth)])),
            f"rows.csv:2: the field 'label' {DEEP}",
        )
        for depth in (101, 900, 5000)
    },
    "words": (lambda: tag(table(["tokens", "tags"], [brackets(900), ["O", "X"]])), f"rows.csv:2: .*'tokens' {DEEP}"),
    "a mark": (lambda: sft(table(["input", "output", "weight"], ["a", "b", brackets(900)])), "a weight must be"),
    "a chat in a cell": (
        lambda: sft(table(["messages"], [f'[{{"role": "user", "content": {brackets(900)}}}]'])),
        f"rows.csv:2: .* {DEEP}",
    ),
    "arguments": (lambda: sft(with_call(f'{{"a": {brackets(400)}}}')), f"rows.jsonl:1: .*arguments.* {DEEP}"),
    "deeper arguments": (lambda: sft(with_call(brackets(50_000))), f"rows.jsonl:1: .*arguments.* {DEEP}"),
    "arguments at the limit": (lambda: sft(with_call(f'{{"a": {brackets(99)}}}')), "1 samples"),
    "a schema": (
        lambda: sft(lines({"messages": CHAT, "tools": [{"name": "f", "parameters": brackets(400)}]})),
        f"rows.jsonl:1: .*a schema.* {DEEP}",
    ),
    "tools as Python prints them": (
        lambda: sft(table(["messages", "tools"], [CHAT, brackets(5000, "'a'")])),
        f"rows.csv:2: the field 'tools' {DEEP}",
    ),
    "Parquet": (
        lambda: counted(parquet({"a": [nested(150)]}, store_schema=False)),
        f"rows.parquet:1: it {DEEP}|Cannot read rows.parquet as Parquet: .*(nest|dep)",
    ),
    "a caller's record": (lambda: as_records([{}, {"text": nested(5000)}]), rf"records\[1\]: it {DEEP}"),
    # Texts that a careless pattern takes quadratic time for.
    "digits": (lambda: embed(table(["query", "pos"], ["q", "['a', " + "1" * 300_000 + "x"])), "1 samples"),
    "spaces": (lambda: sft(table(["prompt", "completion", "id"], ["q", " " * 300_000 + "a", 1])), "1 samples"),
    "a long label": (lambda: classify(lines({"text": "a", "label": "x" * 1001})), ":1: .* more than 1,000 characters"),
    # Long lists.
    "values": (
        lambda: counted(text_file("rows.jsonl", '{"a": [', "0," * 2_000_000, "0]}")),
        "rows.jsonl:1: it has more than 2,000,000 values",
    ),
    "values in Parquet": (lambda: counted(numbers_in_one_row(2_000_000)), ":2: it has more than 2,000,000 values"),
    "turns": (lambda: sft(lines({"messages": CHAT * 5001})), "rows.jsonl:1: .* more than 10,000 turns"),
    "history": (lambda: sft(lines({"messages": CHAT, "history": [["q", "a"]] * 5001})), ":1: .* than 10,000 turns"),
    "parts": (lambda: sft(lines({"messages": [user(["q"] * 10_001)]})), ":1: turn 1 has more than 10,000 parts"),
    "tools": (lambda: sft(lines({"messages": CHAT, "tools": [{"name": "f"}] * 10_001})), ":1: .* than 10,000 tools"),
    "segments": (lambda: sft(lines({"segments": [{}] * 10_001})), ":1: it has more than 10,000 segments"),
    "pictures": (
        lambda: checked("neva_sft", lines({"messages": CHAT, "images": ["a.png"] * 10_001})),
        "rows.jsonl:1: the field 'images' has more than 10,000 items",
    ),
    "negatives": (
        lambda: embed(lines({"query": "q", "pos": "p", "neg": ["n"] * 5000, "hard_negatives": ["n"] * 5000})),
        "rows.jsonl:1: it has more than 10,000 documents",
    ),
    "positives times negatives": (
        lambda: embed(lines({"query": "q", "pos": list(range(1000)), "neg": list(range(1000))})),
        "rows.jsonl:1: it makes 1,000 samples .* 250,000 repeats in all are the limit",
    ),
    "tags": (
        lambda: tag(lines({"tokens": ["a"] * 250_001, "tags": ["O", "X"]})),
        "rows.jsonl:1: the field 'tokens' has more than 250,000 words",
    ),
    # Files that expand.
    "gzip": (
        lambda: counted(text_file("rows.jsonl.gz", *["\n" * 2**20] * 70)),
        r"rows.jsonl.gz:\d+: the file expands to more than 500 times its size",
    ),
    "Parquet that expands": (
        lambda: counted(parquet({"text": ["a", "x" * 70_000_000]}, row_group_size=1)),
        "rows.parquet:2: the file expands to more than 500 times its size",
    ),
    "a text that all rows share": (lambda: counted(shared_text(1024, 2**20)), "1024 records"),
    # Many labels.
    "30,000 classes": (one_of_many_classes, "16 samples: .*val_f1"),
    "30,000 labels": (lambda: validated("bert_classify", *[with_many_classes()] * 2), "30 samples: .*val_f1_micro"),
    "their cache": (cache_of_few_labels_among_many, r"\['c7'\] in 0 MiB"),
    "30,000 tags": (partial(many_tags, "T"), "8 samples: .*val_f1"),
    "30,000 kinds of entity": (partial(many_tags, "B-"), "8 samples: .*val_precision"),
    "vectors of numbers": (partial(long_vectors, partial(random.Random(0).gauss, 0, 1)), "32 samples: .*val_spearman"),
    "vectors of shares": (partial(long_vectors, random.Random(0).random), "32 samples: .*val_f1_micro"),
    "unknown labels": (unknown_labels, r":1: it has the label 'cc0'.* Did you mean c0\?.*validation.jsonl:2000: "),
}


def outcome(case):
    try:
        return str(case())
    except (IsotronError, SystemExit) as error:
        return str(error)
    except Exception:
        return f"It crashed: {traceback.format_exc(-3)[-1000:]}"


def print_outcomes(folder):
    os.chdir(folder)
    print(json.dumps({name: outcome(case) for name, (case, _) in CASES.items()}))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    code = f"import sys; from {__name__} import print_outcomes; print_outcomes(sys.argv[1])"
    return json.loads(run_capped(code, tmp_path_factory.mktemp("limits"), timeout=500).splitlines()[-1])


@pytest.mark.parametrize("name", CASES)
def test_under_a_cap_of_two_gibibytes(outcomes, name):
    assert not outcomes[name].startswith("It crashed"), outcomes[name]
    assert re.search(CASES[name][1], outcomes[name], re.DOTALL), outcomes[name][:1000]


@pytest.mark.parametrize(
    ("limit", "case", "message"),
    [
        (
            "data.records.seen_labels.MAX_LABELS",
            lambda: classify(table(["text", "label"], *(["a", name] for name in "abcdefghijkl"))),
            "rows.csv:12: up to here, the file has more than 10 different labels",
        ),
        (
            "tasks.labelled_task.MAX_LABELS",
            lambda: classify(table(["text", "label"], *(["a", number] for number in range(11)))),
            r"\(rows.csv\) has more than 10 different labels",
        ),
        (
            "data.records.retrieval_samples.MAX_ITEMS",
            lambda: embed(table(["query", "doc", "label"], *(["q", number, number == 0] for number in range(12)))),
            "rows.csv:2: its query has more than 10 rows with a wrong document",
        ),
        (
            "data.records.readers.parquet.MAX_ROW_BYTES",
            lambda: counted(parquet({"text": [*"abcdefghijkl", "x" * 11]})),
            "rows.parquet:13: it has more than 10 bytes",
        ),
    ],
)
def test_limits_that_take_long_to_reach(monkeypatch, limit, case, message):
    monkeypatch.setattr(f"isotron.{limit}", 10)
    assert re.search(message, outcome(case))


def test_a_suggestion_compares_few_of_a_huge_set(monkeypatch):
    compared, ratio = set(), SequenceMatcher.ratio
    monkeypatch.setattr(SequenceMatcher, "ratio", lambda self: compared.add(self.a) or ratio(self))
    assert did_you_mean("lass 21234", (f"class {number}" for number in range(30_000))) == " Did you mean class 21234?"
    assert did_you_mean("ab" * 5000, ["ba" * 5000]) == ""
    assert len(compared) <= 1000
