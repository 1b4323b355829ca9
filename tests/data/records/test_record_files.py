"""A file as people save it reads as its clean twin does, or is refused by line."""

import csv
import gzip
import io
import json
import os
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow.parquet import write_table

from isotron import IsotronError
from isotron.commands.main import main
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.encoding import Formatter
from isotron.data.records.readers import read_records
from isotron.data.records.reading import ReadOptions
from tests.support.processes import run_python
from tests.support.runs import bare_model, write_jsonl

ROWS = [
    {"input": 'Say "hi", twice; then\nstop.', "output": "hi\thi"},
    {"input": "Two\u2028lines\x85and\x0bmore", "output": "Sí 😀 {output} [bold]"},
    {"input": "6 x 7?", "output": "42"},
]


def jsonl(rows=ROWS, **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in rows)


def table(delimiter=",", header=("input", "output"), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(
        [header, *(row.values() for row in ROWS)]
    )
    return text.getvalue()


def parquet():
    write_table(pa.Table.from_pylist(ROWS), sink := io.BytesIO())
    return sink.getvalue()


FORMS = {
    "bom.jsonl": jsonl().encode("utf-8-sig"),
    "crlf and blank lines.jsonl": ("\n" + jsonl().replace("}\n", "}\r\n \r\n")).encode(),
    "joined.jsonl": jsonl(ROWS[:1]).encode("utf-8-sig") + jsonl(ROWS[1:]).encode("utf-8-sig"),
    "utf16.jsonl": jsonl().encode("utf-16"),
    "utf16-unmarked.jsonl": jsonl().encode("utf-16-be"),
    "utf32-unmarked.jsonl": jsonl().encode("utf-32-le"),
    "spread values.jsonl": jsonl().replace('{"input":', '{"notes":\n{"a": NaN}\n,"input":').encode(),
    "number.jsonl": jsonl().replace('"42"', "42").encode(),
    "names.jsonl": jsonl().replace('"input"', '" Input"').replace('"output"', '"OUTPUT "').encode(),
    "indented.json": jsonl(indent=2).encode(),
    "spread.jsonl": (jsonl(ROWS[:1]) + jsonl(ROWS[1:]).replace(', "output"', ',\n "output"')).encode(),
    "spread first.jsonl": jsonl().replace('{"input":', '{"notes": [\n{"a": "}"}],\n"input":').encode(),
    "array.json": json.dumps(ROWS, indent=1).encode(),
    "one-line.json": json.dumps(ROWS).encode("utf-16"),
    "array.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "lines.jsonl.gz": gzip.compress(jsonl().encode()),
    "plain.csv": table().encode(),
    "excel.CSV": table(";", quoting=csv.QUOTE_ALL).replace("\n", "\r\n").encode("utf-8-sig"),
    "titled.csv": f"sep=;\nMy input, 2024;\n;\n{table(';', ('Input ', 'Output'))};\n\n".encode(),
    "tabs.tsv": table("\t").encode(),
    "unicode text.txt": table("\t").encode("utf-16"),
    "tabs.tsv.gz": gzip.compress(table("\t").encode()),
    "columns[1].parquet": parquet(),
}


def training(files, *overrides):
    return bare_model("gpt_sft", f"model.data.train_ds.file_names={files}", *overrides)._runtime.data.training


def samples(name, *overrides):
    (only,) = training(f"'{name}'", *overrides).mixture.datasets
    return [
        (each.tokens.tolist(), each.labels["lm"].tolist())
        for each in map(only.sample, range(len(only)), [0] * len(only))
    ]


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_tokens_and_masks_of_its_clean_twin(name):
    Path(name).write_bytes(FORMS[name])
    assert samples(name) == samples(write_jsonl("clean.jsonl", ROWS))


@given(
    st.lists(st.dictionaries(st.text(max_size=3), st.text() | st.lists(st.booleans())), max_size=5),
    st.sampled_from([None, 1]),
)
def test_an_array_is_read_as_json_reads_it(tmp_path_factory, rows, indent):
    path, bad = tmp_path_factory.getbasetemp() / "array.json", BadRecords()
    path.write_text(json.dumps(rows, indent=indent))
    assert [record.fields for record in read_records(path, bad)] == rows
    bad.raise_any()


def test_an_array_larger_than_the_buffer_keeps_its_lines():
    Path("big.json").write_text(json.dumps([{"text": "é" * 1000, "flag": True}] * 1000, indent=1))
    assert [record.origin for record in read_records(Path("big.json"), BadRecords())] == [
        f"big.json:{2 + 4 * i}" for i in range(1000)
    ]


GOOD = '{"input": "a", "output": "b"}'
BAD = {
    "latin.jsonl": (
        f'{GOOD}\n{{"input": "caf\xe9", "output": "b"}}'.encode("latin-1"),
        ":2: it is not UTF-8.*data.encoding",
    ),
    "stray quotes.tsv": (b'"input"\toutput\n"Hello\ta\nA pipe of 5"\tb', ":2: a quote joins 2 lines"),
    "joined.csv": (b"input,output\na,b\nOutput,Input\nd,c", ":3: it is the header again, in another order"),
    "latin.csv": (b"input,output\na,b\ncaf\xe9,b", ":3: it is not UTF-8"),
    "cut.jsonl": (f'{{"input": "a",\n{GOOD}\n{{"input":\n{GOOD}'.encode(), ":1: not valid JSON.*\ncut.jsonl:3: "),
    "typo.json": (f'[\n{GOOD},\n\n{{"input" "a"}}\n]'.encode(), ":4: not valid JSON"),
    "cut.json": (f"[\n{GOOD},\n{GOOD}".encode(), ":3: .*closing bracket"),
    "one-line.json": (f'[{GOOD}, {{"input": "a"}}]'.encode(), r":1 \(record 2\): no field 'output'"),
    "cut.jsonl.gz": (gzip.compress(jsonl().encode())[:-9], ": Compressed file ended"),
    "twice.jsonl": (b'{"input": "a", "output": "b", "output": "c"}', ":1: it has a field twice"),
    "twice within.jsonl": (
        b'{"messages": [{"role": "user", "content": "a", "content": "b"}]}',
        ":1: a turn .* key twice",
    ),
    "cases.jsonl": (b'{"input": "a", "Output": "b", "OUTPUT": "c"}', ":1: both 'Output' and 'OUTPUT'"),
    "nan.jsonl": (b'{"input": "a", "output": NaN}', ":1: the field 'output' is null"),
    "comma.csv": (b'input,output\n"a\nb",c\nWell, why?,So.\n', ":4: it has 3 cells"),
    "quote.csv": (b'input,output\na,"b\nc,d\n', ":2: unexpected end of data"),
    "headless.csv": (b"a,b\nc,d\n", ":2: no field 'input'"),
    "columns.csv": (b"input,output,output\na,b,c\n", ":1: two columns are called 'output'"),
    "book.xlsx": (b"PK\x03\x04...", " is a zip archive or a spreadsheet"),
    "cut.parquet": (parquet()[:-20], " as Parquet"),
    "deep.jsonl": (b'{"input": "a", "output": "b", "x": ' + b"[" * 200 + b"]" * 200 + b"}", ":1: it is nested"),
    "deeper.json": (b"[" * 100_000, ":1: it is nested"),
    "huge.jsonl": (b'{"input": "' + b"a" * 2**24 + b'"}', ":1 has more than 16,777,216 characters"),
    "huge.json": (b'[{"input": "' + b"a" * 2**24 + b'"}]', ":1: it has more than 16,777,216 characters"),
}


@pytest.mark.parametrize("name", BAD)
def test_what_cannot_be_read_is_refused_by_line(name):
    Path(name).write_bytes(BAD[name][0])
    with pytest.raises(IsotronError, match=name + BAD[name][1]):
        samples(name)


def cells(name, text, **options):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    bad = BadRecords()
    records = read_records(Path(name), bad, ReadOptions(field_names=["input", "output"], **options))
    rows = [list(record.fields.values()) for record in records]
    bad.raise_any()
    return rows


@pytest.mark.parametrize("first", ['"Hello," she said.', '"Hello', '"Hello"', '"'])
def test_in_a_plain_tsv_a_quote_is_text(first):
    rows = [[first, "a"], ['"Well, well"', 'A pipe of 5"']]
    assert cells("plain.tsv", "".join("\t".join(row) + "\n" for row in [["input", "output"], *rows])) == rows


def test_a_tsv_with_doubled_quotes_is_quoted_and_one_that_could_be_either_is_named(caplog):
    assert cells("a.tsv", 'input\toutput\n"a; b"\t"say ""hi"""\n') == [["a; b", 'say "hi"']]
    Path("b.tsv").write_text('input\toutput\n"Hello, world"\tb\n')
    assert samples("b.tsv") == samples(write_jsonl("b.jsonl", [{"input": '"Hello, world"', "output": "b"}]))
    assert "with a cell in quotes, which are kept as text (b.tsv:2)" in caplog.text


def test_a_row_like_the_header_is_named(caplog):
    Path("rows.csv").write_text("input,output\nInput,Output\na,b\ninput,output\n")
    assert samples("rows.csv") == samples(
        write_jsonl("a.jsonl", [{"input": "Input", "output": "Output"}, json.loads(GOOD)])
    )
    assert "with the header's words for cells (rows.csv:2)" in caplog.text
    assert "line 4, which repeats the header and is skipped" in caplog.text


@pytest.mark.parametrize(("name", "encoding"), [("rows.jsonl", "gbk"), ("rows.csv", "shift_jis")])
def test_a_named_encoding(name, encoding):
    rows = [{"input": "中", "output": "表"}]
    Path(name).write_text(jsonl(rows) if name.endswith("l") else "input,output\n中,表\n", encoding)
    assert samples(name, f"model.data.encoding={encoding}") == samples(write_jsonl("clean.jsonl", rows))
    with pytest.raises(IsotronError, match=r"model.data.encoding is 'hex', but should be the name of one of Python's"):
        samples(name, "model.data.encoding=hex")


def test_globs_and_blends():
    Path("my data").mkdir()
    for name, count in (("my data/a1", 10), ("my data/a2", 30), ("b", 360)):
        write_jsonl(f"{name}.jsonl", ROWS[:1] * count)
    loader = training(
        "['my data/a*.jsonl',b.jsonl]",
        "model.data.train_ds.concat_sampling_probabilities=[0.8,0.2]",
        "model.global_batch_size=100",
    )
    origins = [sample.origin.partition(".")[0] for sample in loader.batch(0).samples]
    assert [origins.count(name) for name in ("my data/a1", "my data/a2", "b")] == [20, 60, 20]
    assert sorted(os.listdir("my data")) == ["a1.jsonl", "a2.jsonl"]  # noqa: PTH208


def test_overlong_rows_are_dropped_or_refused_with_a_count(caplog):
    limit, path = "model.data.train_ds.max_seq_length=16", write_jsonl("rows.jsonl", ROWS)
    assert samples(path, limit, "model.data.train_ds.on_overlong=drop") == samples(path)[2:]
    assert "2 of 3 records were dropped as longer than max_seq_length, 16 (rows.jsonl:1, rows.jsonl:2)" in caplog.text
    with pytest.raises(IsotronError, match=r"2 of 3 records are longer than max_seq_length, 16 \(rows.jsonl:1, "):
        samples(path, limit, "model.data.train_ds.on_overlong=error")


CACHE = "model.data.index_mapping_dir=cache"


def test_the_cache_goes_by_content_and_settings(monkeypatch):
    builds, encode = [], Formatter.encode
    monkeypatch.setattr(Formatter, "encode", lambda *args: builds.append(1) or encode(*args))
    first = samples(write_jsonl("rows.jsonl", ROWS), CACHE)
    assert samples(write_jsonl("copy.jsonl", ROWS), CACHE) == first
    assert training("copy.jsonl", CACHE).mixture.datasets[0].sample(1, 0).origin == "copy.jsonl:2"
    assert len(builds) == 1
    for setting in ("train_ds.add_eos=false", "answer_only_loss=false", "train_ds.max_seq_length=9"):
        assert samples("rows.jsonl", CACHE, f"model.data.{setting}") != first
    assert samples(write_jsonl("rows.jsonl", ROWS[::-1]), CACHE) == first[::-1]
    for entry in Path("cache").glob("*.arrow"):
        os.truncate(entry, entry.stat().st_size // 2)
    assert samples("copy.jsonl", CACHE) == first


BUILDERS = """
import multiprocessing, os, signal
from isotron.data.records import cache as store
from tests.data.records.test_record_files import CACHE, samples

def killed():
    columns = store._columns
    die = lambda: os.kill(os.getpid(), signal.SIGKILL)
    store._columns = lambda name, row: die() if row.origin.endswith(":900") else columns(name, row)
    samples("rows.jsonl", CACHE)

def whole():
    assert len(samples("rows.jsonl", CACHE)) == 1200

for targets in ([killed], [whole] * 3):
    processes = [multiprocessing.get_context("fork").Process(target=target) for target in targets]
    for process in processes:
        process.start()
    print([process.join() or process.exitcode for process in processes])
"""


def test_killed_and_concurrent_builds_leave_one_whole_entry():
    write_jsonl("rows.jsonl", ROWS * 400)
    result = run_python("-c", BUILDERS)
    assert result.stdout.splitlines() == ["[-9]", "[0, 0, 0]"], result.stderr
    assert sorted(path.suffix for path in Path("cache").iterdir()) == [".arrow", ".lock"]


def check_data(path, *overrides):
    main(["check-data", "-cn", "gpt_sft", f"model.data.train_ds.file_names={path}", *overrides])


def test_check_data_shows_what_is_supervised(capsys, monkeypatch):
    monkeypatch.setattr("isotron.engine.step.Engine.__init__", lambda *args: pytest.fail("A network was built."))
    rows = [{"input": "[red]a\x1b", "output": "[/b]"}, {"input": "x" * 40, "output": "y"}]
    check_data(
        write_jsonl("rows.jsonl", rows),
        "model.data.train_ds.max_seq_length=20",
        "model.data.train_ds.truncation_field=null",
    )
    report = capsys.readouterr().out
    for line in (
        "2 samples",
        "33 tokens, of which 6 (18.2%) are supervised",
        "1 truncated\n    rows.jsonl:2",
        "1 fully masked, no answer is left within max_seq_length, 20\n    rows.jsonl:2",
        "up to      16          1  ##",
        r"[red]a\x1b[[ [/b]<|eos|>]]",
    ):
        assert line in report


def test_check_data_reports_every_bad_row_of_every_file():
    write_jsonl("a.jsonl", [{"input": "a", "output": []}] * 30)
    Path("b.jsonl").write_text('{"a\n')
    with pytest.raises(SystemExit) as error:
        check_data("a.jsonl", "model.data.validation_ds.file_names=b.jsonl")
    places = [line.split(": ")[0] for line in str(error.value).removeprefix("Error: ").splitlines()]
    assert places == [*(f"a.jsonl:{line}" for line in range(1, 31)), "b.jsonl:1"]


def test_check_data_reports_on_good_files_beside_a_bad_one_and_obeys_no_name(capsys):
    write_jsonl("a\x1b[2J\nx.jsonl", [{"input": "a"}])
    write_jsonl("b\x1b]0;x\x07\u202e.jsonl", [{"input": "a", "output": "b", "\x1b[0m": 1}])
    with pytest.raises(SystemExit, match=r"a\\x1b\[2J\\nx.jsonl:1: no field"):
        check_data("'*.jsonl'")
    report = capsys.readouterr().out
    assert "train: b\\x1b]0;x\\x07\\u202e.jsonl\n  1 samples" in report
    assert report.replace("\n", "").isprintable()


@pytest.mark.parametrize("recipe", ["gpt_pretrain", "gpt_dpo", "bert_pretrain", "t5_pretrain", "t5_sft", "neva_sft"])
def test_check_data_knows_every_kind_of_sample(recipe, capsys):
    main(["check-data", "-cn", recipe])
    report = capsys.readouterr().out
    assert report.count("are supervised") == 3
    assert report.count("[[") > 9


def test_check_data_prints_any_text_in_an_ascii_locale(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    write_jsonl("rows.jsonl", [{"input": "é", "output": "好"}])
    main(["check-data", "--config-name", "gpt_sft", "model.data.train_ds.file_names=rows.jsonl"])
    assert rb"\xe9[[ \u597d" in terminal.buffer.getvalue()


def test_a_single_precision_number_is_used_as_it_was_written():
    write_table(pa.table({"output": pa.array([0.1], pa.float32())}), "rows.parquet")
    (record,) = read_records(Path("rows.parquet"), BadRecords())
    assert record.text("output", "") == "0.1"
