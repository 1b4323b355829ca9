"""Every record comes out as it went in, in its place, and no file is lost."""

import csv
import datetime
import gzip
import json
import os
import shutil
import subprocess
import tracemalloc
from decimal import Decimal
from pathlib import Path
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet
import pytest
import transformers

from isotron.commands.main import main
from isotron.commands.predict import LIBRARY_SETTINGS, run
from isotron.commands.predict.encoders import Classifier
from tests.support.hub import as_the_only_hub
from tests.support.predicting import TEXTS, predict, predictions, read_rows, save_encoder
from tests.support.runs import write_jsonl

ROWS = [{"id": f"00{number}", "text": text} for number, text in enumerate(TEXTS)]
FORMULAS = ["=1+1", "+1+1", "-1+1", "@SUM(1)", "\t=1+1", "\r=1+1", " =1+1", "\u3000\uff1d1+1", "+4912345", "-1\n=1+1"]
INSIDE = ["a;=1+1;", "a\t=1+1\t", "a\n=1+1\n", 'a; "=1+1";', "a;-1+1", "a\n- b(1)", "a;\uff20b"]
HARMLESS = ["a;-1.5;b", "Steps:\n- Open it.\n- Close it", "a = b, =c", "a;b=1"]


def own_fields(rows):
    return [{name: value for name, value in row.items() if not name.startswith("prediction")} for row in rows]


def test_every_format_gives_the_same_output(classifier, monkeypatch, tmp_path):
    expected = predict(classifier, ROWS)
    assert own_fields(expected) == ROWS
    table = "id,text\n" + "".join(f"{row['id']},{row['text']}\n" for row in ROWS)
    lines = Path("in.jsonl").read_bytes()
    Path("a.json").write_text(json.dumps(ROWS, indent=1))
    Path("a.csv").write_text(table + ",\n,\n\n", "utf-8-sig", newline="\r\n")
    Path("a.tsv").write_text(table.replace(",", "\t"), "utf-16")
    Path("a.txt").write_text(table.replace(",", "\t"))
    Path("a.jsonl.gz").write_bytes(gzip.compress(lines))
    pa.parquet.write_table(pa.Table.from_pylist(ROWS), "a.parquet")
    write_jsonl("part-1.jsonl", ROWS[:2])
    write_jsonl("part-2.jsonl", ROWS[2:])
    for name in ("a.json", "a.csv", "a.tsv", "a.txt", "a.jsonl.gz", "a.parquet", "part-*.jsonl"):
        assert predict(classifier, name) == expected, name
    Path("bare.csv").write_text(table.partition("\n")[2])
    assert predict(classifier, "bare.csv", "--column-names", "id,text") == expected
    with as_the_only_hub({"org/pets": {"main": {"test.jsonl": lines}}}, monkeypatch, tmp_path):
        assert predict(classifier, "hf://datasets/org/pets:test") == expected


def test_values_keep_their_spelling_and_their_order(classifier):
    line = '{"z": 1.50, "big": 123456789012345678901234567890, "text": "é \\ud83d", "a": {"b": [1e5, null, true]}}'
    Path("in.jsonl").write_text(f'{line}\n{{"text": "a\\u2028b", "id": "007"}}\n', "utf-8")
    predict(classifier, "in.jsonl")
    first, second = Path("out.jsonl").read_text("utf-8").splitlines()
    assert first.startswith(line[:-1] + ', "prediction": null')
    assert second.startswith('{"text": "a\\u2028b", "id": "007", "prediction": "')

    values = {
        "text": "a",
        "day": datetime.date(2020, 1, 2),
        "price": Decimal("1.50"),
        "raw": b"\xff",
        "x": float("nan"),
    }
    pa.parquet.write_table(pa.Table.from_pylist([values]), "in.parquet")
    predict(classifier, "in.parquet")
    assert (
        Path("out.jsonl")
        .read_text()
        .startswith('{"text": "a", "day": "2020-01-02", "price": 1.50, "raw": "/w==", "x": null, ')
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.txt", "\ufeff[a] cat, dog\r\n\r\ntext\r\n\r\n"),
        ("in.csv", 'text\n"[a] cat, dog"\n\ntext\n\n'),
        ("in.csv", ',text,,Unnamed: 2\n0,"[a] cat, dog",x,y\n\n,,,\n2,text,,\n,,,\n'),
        ("in.jsonl", '{"text": "[a] cat, dog"}\n\n{}\n{"text": "text"}\n'),
    ],
)
def test_an_empty_row_keeps_its_place(classifier, capsys, name, content):
    expected = predictions(classifier, [{"text": "[a] cat, dog"}, {"text": "text"}])
    Path(name).write_text(content, "utf-8", newline="")
    first, empty, last = predict(classifier, name)
    assert [first["prediction"], last["prediction"]] == expected
    assert (empty["prediction"], "'text'" in empty["prediction_error"]) == (None, True)
    assert "1 of 3 rows have no prediction" in capsys.readouterr().err
    if content.startswith(","):
        assert own_fields([first]) == [{"": "0", "text": "[a] cat, dog", "Unnamed: 2_": "x", "Unnamed: 2": "y"}]


def test_a_taggers_file_keeps_its_other_columns_and_its_comments():
    tagger = save_encoder(Path("model"), transformers.BertForTokenClassification)
    files = {
        "a.txt": ("a DT B-NP O\ncat NN I-NP B-PET\n", {"pos": ["DT", "NN"], "chunk": ["B-NP", "I-NP"]}),
        "b.txt": ("# id = 7\na x O\ncat y B-PET\n", {"column_2": ["x", "y"], "comments": ["# id = 7"]}),
        "c.txt": ("word Lemma ner\na x O\ncat y B-PET\n", {"Lemma": ["x", "y"]}),
        "d.csv": ("Sentence #,Word,POS,Tag\n07,a,DT,O\n,cat,NN,B-PET\n", {"Sentence #": "07", "POS": ["DT", "NN"]}),
        "e.csv": ("sentence_id,word\n1,a\n1,cat\n", {"sentence_id": "1", "tags": [None, None]}),
    }
    for name, (content, others) in files.items():
        Path(name).write_text(content)
        (row,) = own_fields(predict(tagger, name))
        assert row == {"tokens": ["a", "cat"], "tags": ["O", "B-PET"], **others}, name


def test_a_row_that_cannot_be_read_is_reported_before_the_model_is_loaded(classifier, monkeypatch):
    monkeypatch.setattr(run, "predicted", None)
    Path("in.jsonl").write_text('{"text": "a"}\n' * 300 + '{"text": "b" "c"}\n')
    with pytest.raises(SystemExit, match=r"in\.jsonl:301: not valid JSON"):
        predict(classifier, "in.jsonl")
    Path("in.txt").write_bytes(b"a\ncaf\xe9\n")
    with pytest.raises(SystemExit, match=r"in\.txt:2: it is not UTF-8 .* as in --encoding cp1252 for Excel's CSV\.$"):
        predict(classifier, "in.txt")
    Path("in.csv").write_text("1,my cat has been gone for days\n2,the dog is at home again\n")
    with pytest.raises(SystemExit, match=r"may have no header.*\n.*--column-names id,text\n.*--text-key"):
        predict(classifier, "in.csv")


def test_earlier_predictions_and_differing_fields_are_all_kept(classifier):
    rows = [{"text": "a", "Prediction": "mine"}, {"late": [1, "x"], "text": "the cat"}]
    first, second = predict(classifier, rows, output="out.csv")
    assert list(first) == ["text", "Prediction", "late", "prediction_2", "prediction_2_probability"]
    assert (first["Prediction"], first["late"], second["late"]) == ("mine", "", '[1, "x"]')
    assert list(predict(classifier, rows, "--prediction-key", "pet")[0])[2:] == ["pet", "pet_probability"]


@pytest.fixture
def spreadsheet(classifier):
    texts = [*FORMULAS, *INSIDE, *HARMLESS]
    rows = [{"text": "a", "=header": text, "number": -1.5, "cell": "-2e3", "name": "Zoë 你好"} for text in texts]
    predict(classifier, rows, output="out.csv")
    return Path("out.csv")


def test_formulas_are_marked_as_text_in_a_csv(spreadsheet):
    rows = read_rows(spreadsheet.name)
    cells = [row["'=header"] for row in rows]
    assert [cell.replace("'", "") for cell in cells] == [*FORMULAS, *INSIDE, *HARMLESS]
    assert all(cell.startswith("'") for cell in cells[: len(FORMULAS)])
    assert cells[-len(HARMLESS) :] == HARMLESS
    for delimiter in ",;\t":
        with spreadsheet.open(encoding="utf-8-sig", newline="") as file:
            cells = [cell.strip() for row in csv.reader(file, delimiter=delimiter) for cell in row]
        signed = {cell.partition('"')[0] for cell in cells if cell.startswith(tuple("=+-@\uff1d\uff20"))}
        assert signed <= {"-1.5", "-2e3", "- Open it.", "- Close it"}
    assert (rows[0]["number"], rows[0]["cell"], rows[0]["prediction"]) == ("-1.5", "-2e3", "'=none")
    assert spreadsheet.read_bytes().startswith(b"\xef\xbb\xbf")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("libreoffice"), reason="LibreOffice is not installed.")
@pytest.mark.parametrize("separators", ["44/59/9", "59"], ids=["comma, semicolon and tab", "semicolon"])
def test_libreoffice_finds_no_formula(spreadsheet, tmp_path, separators):
    Path("unguarded.csv").write_text(spreadsheet.read_text("utf-8").replace("'", ""), "utf-8")
    convert = ["--headless", f"--infilter=CSV:{separators},34,76", "--convert-to", "fods", "out.csv", "unguarded.csv"]
    subprocess.run(["libreoffice", f"-env:UserInstallation={tmp_path.as_uri()}/profile", *convert], check=True)

    def cells(name):
        found = ElementTree.parse(name).iterfind(".//{*}table-cell")
        return [{key.rpartition("}")[2]: value for key, value in cell.attrib.items()} for cell in found]

    assert any("formula" in cell for cell in cells("unguarded.fods"))
    assert not any("formula" in cell for cell in cells("out.fods"))
    assert separators == "59" or {"-1.5", "-2000"} <= {cell.get("value") for cell in cells("out.fods")}
    assert "Zoë 你好" in Path("out.fods").read_text("utf-8")


def test_no_file_is_overwritten_without_being_asked(classifier):
    before = write_jsonl("in.jsonl", ROWS) and Path("in.jsonl").read_bytes()
    Path("link.jsonl").symlink_to("in.jsonl")
    Path("notes.csv").write_text("mine")
    for output, message in (
        ("in.jsonl --overwrite", "which is the input too"),
        ("link.jsonl --overwrite", "which is the input too"),
        ("notes.csv", "notes.csv exists, so it is left alone"),
        ("out.json", "should end in .jsonl or .csv"),
        ("notes.csv/out.csv", "Cannot write notes.csv/out.csv"),
    ):
        with pytest.raises(SystemExit, match=message):
            main(["predict", str(classifier), "in.jsonl", *output.split()])
    assert (Path("in.jsonl").read_bytes(), Path("notes.csv").read_text()) == (before, "mine")


def test_a_glob_may_match_the_folder_of_the_output_and_the_callers_environment_stays(classifier):
    write_jsonl("in.jsonl", ROWS)
    before = dict(os.environ)
    assert own_fields(predict(classifier, "*")) == ROWS
    assert dict(os.environ) == before
    assert before.keys().isdisjoint(LIBRARY_SETTINGS)


def test_memory_does_not_grow_with_the_file(classifier, monkeypatch):
    monkeypatch.setattr(Classifier, "rows_at_once", 4)
    predict(classifier, ROWS)  # The first call imports more.
    peaks = []
    for count in (16, 80):
        write_jsonl("in.jsonl", [{"text": "a", "payload": "x" * 100_000}] * count)
        tracemalloc.start()
        main(["predict", str(classifier), "in.jsonl", f"{count}.csv"])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < (80 - 16) * 100_000 / 10
