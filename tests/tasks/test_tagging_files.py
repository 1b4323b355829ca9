"""A tagger reads CoNLL's columns and annotated spans as it reads the same words and tags in JSONL."""

import csv
import gzip
import io
import json
from pathlib import Path

import pytest

from isotron import IsotronError
from isotron.configs.bert_tasks import TextData
from isotron.configs.data import TrainingFiles
from isotron.data.records.annotations import span_field, tagged_words
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.readers.sources import open_records
from isotron.data.records.record import BadRecordError, Cell, Record
from isotron.models import MegatronBertModel
from isotron.tasks.tag import TagFormatter
from tests.support import bert_tasks
from tests.tasks.specs import bare_spec

SENTENCES = [
    (["{", "#", '"', "tokens", "Brest"], ["O", "O", "O", "O", "B-LOC"]),
    (["#", "Anna", "Berg", "NA", ","], ["O", "B-PER", "I-PER", "O", "O"]),
]


def lines(form, between="\n"):
    return between.join(
        "".join(
            form.format(word=word, tag=tag, n=n, s=s) + "\n" for n, (word, tag) in enumerate(zip(*each, strict=True), 1)
        )
        for s, each in enumerate(SENTENCES)
    )


def table(header, rows):
    csv.writer(text := io.StringIO()).writerows([header, *rows])
    return text.getvalue()


WORD_ROWS = [
    ["" if place else f"Sentence: {number}", word, "NN", tag]
    for number, sentence in enumerate(SENTENCES)
    for place, (word, tag) in enumerate(zip(*sentence, strict=True))
]
CONLL_2003 = "-DOCSTART- -X- -X- O\n\n" + lines("{word} NN B-NP {tag}", "\n-DOCSTART- -X- -X- O\n\n")
CONLL_U = """# sent_id = 1
# text = Vámonos 10 000
1-2\tVámonos\t_\t_\t_\t_\t_\t_\t_\t_
1\tVamos\tir\tVERB\tv\t_\t0\troot\t_\t_
2\tnos\tyo\tPRON\tp\t_\t1\tobj\t_\t_
2.1\tva\tir\tVERB\tv\t_\t_\t_\t_\t_
3\t10 000\t_\t_\tn\t_\t1\tobl\t_\t_

# sent_id = 2
1\t#\t#\tSYM\ts\t_\t0\troot\t_\t_
"""
FILES = {
    "eng.train": CONLL_2003,
    "train.txt": lines("{word} {tag}").rstrip(),
    "ned.conll": "-DOCSTART- -DOCSTART- O\n" + lines("{word} N {tag}", "-DOCSTART- -DOCSTART- O\n"),
    "wnut.conll": lines("{word}\t{tag}", "\t\n"),
    "bio.tsv": lines("{word}\t{tag}", "\n\n") + "\n\n",
    "aligned.iob": lines("{word:12} X \t {tag} "),
    "tags-first.bio": lines("{tag}\t{word}"),
    "numbered.iob2": "# sent_id = a\n" + lines("{n}\t{word}\t{tag}\t-\t-", "\n# text = b c\n"),
    "comments.conll": "# id 1f domain=en\n" + lines("{word} _ _ {tag}", "\n# sent_id = 2\n"),
    "header.tsv": "Token\tLabel\n" + lines("{word}\t{tag}"),
    "header.txt": "word pos tag\n" + lines("{word} NN {tag}"),
    "own-header.tsv": "Wort\tEtikett\n" + lines("{word}\t{tag}"),
    "ids.tsv": "sentence_id\twords\tlabels\n" + lines("{s}\t{word}\t{tag}", ""),
    "numbered-sentences.tsv": lines("{s}\t{word}\t{tag}", ""),
    "spaces.csv": lines("{word} {tag}"),
    "kaggle.csv": table(["Sentence #", "Word", "POS", "Tag"], WORD_ROWS),
    "windows.txt": CONLL_2003.replace("\n", "\r\n").encode("utf-16"),
    "marked.txt.gz": gzip.compress(lines("{word}\t{tag}").encode("utf-8-sig")),
    "records.txt": "".join(json.dumps({"tokens": words, "tags": tags}) + "\n" for words, tags in SENTENCES),
}


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def read(name, content, label_key=None, **keys):
    options = TagFormatter.options_for(TextData(train_ds=TrainingFiles(label_key=label_key), **keys), "train")
    bad = BadRecords()
    records = list(open_records(write(name, content), "").records(bad, options))
    bad.raise_any()
    return records


def sentences(*arguments, **keys):
    return [tuple(record.fields.values()) for record in read(*arguments, **keys)]


def dataset(name, content, *overrides):
    spec = bare_spec("bert_tag", f"model.data.train_ds.file_names=[{write(name, content)}]", *overrides)
    return spec.load_split("train").datasets[0]


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_same_sentences(name):
    assert sentences(name, FILES[name]) == SENTENCES


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("#id\tB-X\nb\tO\n", [(["#id", "b"], ["B-X", "O"])]),
        ("word tag O\nRome x B-X\n", [(["word", "Rome"], ["O", "B-X"])]),
        ("Al N B-NP PER\nis V B-VP O\n. . O O\n", [(["Al", "is", "."], ["PER", "O", "O"])]),
    ],
)
def test_no_word_is_taken_for_a_comment_or_a_header_and_no_chunk_for_an_entity(content, expected):
    assert sentences("train.txt", content) == expected


def test_a_column_map_chooses_the_words_and_tags_of_a_table():
    content = table(["Nr", "Wort", "Art", "Etikett"], WORD_ROWS[:5])
    assert sentences("a.csv", content, column_map={"tokens": "Wort", "tags": "Etikett"}) == SENTENCES[:1]


def test_a_table_of_lists_may_have_numbers_for_names():
    assert sentences("a.tsv", "0\t1\n('a','b')\t('O','X')\n", "1", text_key="0") == [("('a','b')", "('O','X')")]


def test_columns_train_as_the_same_records_do():
    conll = dataset("eng.train", CONLL_2003)
    assert conll.fingerprint() == dataset("records.txt", FILES["records.txt"]).fingerprint()
    assert [conll.origin(index) for index in range(2)] == ["eng.train:3", "eng.train:11"]


def test_conll_u_has_only_real_words_and_their_parts_of_speech():
    words = ["Vamos", "nos", "10 000"]
    assert sentences("a.conllu", CONLL_U) == [(words, ["VERB", "PRON", None]), (["#"], ["SYM"])]
    assert sentences("a.conllu", CONLL_U, "xpos", text_key="lemma")[0] == (["ir", "yo", "_"], ["v", "p", "n"])


@pytest.mark.parametrize(
    ("keys", "tag"),
    [
        ({"label_key": "2"}, "NN"),
        ({"label_key": "chunk"}, "B-NP"),
        ({"label_key": "ner_tags"}, "B-LOC"),
        ({"column_names": ["word", "tag", "a", "b"]}, "NN"),
        ({"column_names": ["w", "a", "b", "c"], "label_key": "b"}, "B-NP"),
    ],
)
def test_the_user_chooses_the_column_of_tags(keys, tag):
    words, tags = sentences("train.txt", CONLL_2003, **keys)[0]
    assert (words[-1], tags[-1]) == ("Brest", tag)


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("a X O\nb O\nc X O\n", {}, r"train.txt:2: it should have 3 columns like the others, but has 2"),
        (b"a O\n\xe9 O\n", {}, "train.txt:2: it is not UTF-8"),
        (CONLL_2003, {"label_key": "7"}, "label_key is '7'.* from 1 to 4, or one of word, pos, chunk, ner"),
        (CONLL_2003, {"label_key": "1", "text_key": "word"}, "both choose column 1"),
        (CONLL_2003, {"column_names": ["word", "tag"]}, "has 4 columns, but model.data.column_names names 2"),
        ("1\ta\tB-X\tO\n2\tb\tI-X\tB-Y\n", {}, "several columns of entity tags.*label_key to 3 or 4"),
    ],
)
def test_unclear_columns_are_refused(content, keys, message):
    with pytest.raises(IsotronError, match=message):
        read("train.txt", content, **keys)


# Spans.

TEXT = "Anna Berg left New York."
PLACES = [(0, 9, "PER"), (15, 23, "LOC")]
TAGGED = (["Anna", "Berg", "left", "New", "York", "."], ["B-PER", "I-PER", "O", "B-LOC", "I-LOC", "O"])
OBJECTS = [{"start": start, "end": end, "label": label} for start, end, label in PLACES]
STUDIO = [{"start": start, "end": end, "text": TEXT[start:end], "labels": [label]} for start, end, label in PLACES]


def studio_task(text, values):
    results = [{"type": "labels", "value": value} for value in values]
    results.append({"type": "choices", "value": {"choices": ["news"]}})
    annotations = [{"result": results}, {"result": [], "was_cancelled": True}]
    return {"id": 1, "data": {"text": text}, "annotations": annotations, "meta": {}, "predictions": []}


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


EXPORTS = {
    "spacy.jsonl": jsonl({"text": "No one.", "entities": []}, {"text": TEXT, "entities": PLACES}),
    "spacy.json": json.dumps([["No one.", {"entities": []}], [TEXT, {"entities": PLACES}]]),
    "spacy-pairs.jsonl": jsonl(["No one.", {"entities": []}], [TEXT, {"entities": PLACES}]),
    "pandas.csv": table(["text", "entities"], [["No one.", ""], [TEXT, str(PLACES)]]),
    "prodigy.jsonl": jsonl(
        {"text": "No one.", "tokens": [{"text": "No one."}], "answer": "accept"},
        {"text": TEXT, "tokens": [{"text": TEXT}], "spans": OBJECTS, "answer": "accept", "meta": {"source": "a"}},
    ),
    "doccano.jsonl": jsonl({"id": 1, "text": "No one.", "label": []}, {"id": 2, "text": TEXT, "label": PLACES[::-1]}),
    "doccano-relations.jsonl": jsonl(
        {"text": "No one.", "entities": [], "relations": []},
        {"text": TEXT, "entities": [{"start_offset": a, "end_offset": b, "label": c} for a, b, c in PLACES]},
    ),
    "studio.json": json.dumps([studio_task("No one.", []), studio_task(TEXT, STUDIO)]),
    "studio-min.json": json.dumps([{"text": "No one.", "annotator": 1}, {"text": TEXT, "label": STUDIO}]),
    "studio.csv": table(["text", "label"], [["No one.", ""], [TEXT, json.dumps(STUDIO)]]),
    "tokens.jsonl": jsonl(
        {"tokens": ["No", "one", "."], "spans": []},
        {
            "tokens": TAGGED[0],
            "spans": [{"token_start": n, "token_end": n + 1, "label": name} for n, name in ((0, "PER"), (3, "LOC"))],
        },
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_tools_export_trains_as_its_words_and_tags_do(name):
    plain = jsonl({"tokens": ["No", "one", "."], "tags": ["O"] * 3}, {"tokens": TAGGED[0], "tags": TAGGED[1]})
    exported = dataset(name, EXPORTS[name])
    assert exported.fingerprint() == dataset("plain.jsonl", plain).fingerprint()
    assert not [note for note in exported.scan_report.notes if note.is_warning]


def tagged(text, spans, **others):
    record = Record("", {"text": text, "spans": spans, **others})
    words, tags = tagged_words(record, span_field(record, None, None), None)
    shown = tags and " ".join(word if tag == "O" else f"{word}/{tag}" for word, tag in zip(words, tags, strict=True))
    return shown, " ".join(note.text for note in record.notes)


@pytest.mark.parametrize(
    ("text", "spans", "expected", "note"),
    [
        ("to  New York now", [[2, 13, "L"]], "to New/B-L York/I-L now", ""),
        ("Ann Bob", [[0, 3, "P"], [4, 7, "P"], [0, 3, "P"]], "Ann/B-P Bob/B-P", ""),
        ("(Rome's)", [[1, 5, "L"]], "( Rome/B-L ' s )", ""),
        ("two Romans", [[4, 7, "L"]], "two Romans/B-L", "inside a word"),
        ("Bank of Rome", [[8, 12, "L"], [0, 12, "G"]], "Bank/B-G of/I-G Rome/I-G", "overlap"),
        ("我住在北京。", [[3, 5, "L"]], "我 住 在 北/B-L 京/I-L 。", ""),
        ("😀😀 to Rome a b", [[6, 10, "L"]], "😀😀 to Rome/B-L a b", ""),
        ("😀😀 to Rome a b", [[8, 12, "L"]], "😀😀 to Rome/B-L a b", "emoji"),
        ("😀 Romans in Oslo", [[2, 4, "L"], [9, 11, "L"]], "😀 Romans/B-L in/B-L Oslo", "inside a word"),
        (Cell("Hi\nin Rome now"), [[7, 11, "L"]], "Hi in Rome/B-L now", "line break"),
        ("Hi\nin Rome now", [[7, 11, "L"]], "Hi in Rome/B-L now", "inside a word"),
        ("ソニーは東京に", [[0, 3, "G"], [4, 6, "L"]], "ソニー/B-G は 東/B-L 京/I-L に", ""),
        ("ที่ไทย", [[3, 6, "L"]], "ที่ ไ/B-L ท/I-L ย/I-L", ""),
        ("in Rome", [{"start": 3, "end": 7, "entity": "Rome", "entity_type": "L"}], "in Rome/B-L", ""),
        ("😀 Rome", [[3, 7, "L"]], "😀 Rome/B-L", "emoji"),
        ("😀在北京了", [{"start": 3, "end": 5, "label": "L", "text": "北京"}], "😀 在 北/B-L 京/I-L 了", "emoji"),
    ],
)
def test_a_span_tags_the_words_that_it_covers(text, spans, expected, note):
    shown, notes = tagged(text, spans)
    assert shown == expected
    assert note in notes if note else not notes


@pytest.mark.parametrize(
    ("spans", "others", "message"),
    [
        ([[3, 9, "L"]], {}, "from 3 to 9 does not lie in its text of 7 characters"),
        ([[-1, 2, "L"]], {}, "does not lie"),
        ([[3, 3, "L"]], {}, "does not lie"),
        ([[2, 3, "L"]], {}, "has only spaces"),
        ([[3, 7]], {}, "should have a start, an end and a label"),
        ([[3, 6.5, "L"]], {}, "two whole numbers and one label"),
        ([{"start": 2, "end": 6, "label": "L", "text": "Rome"}], {}, "should be 'Rome', but the text has ' Rom'"),
        ([[1, 2, "L"]], {"tokens": ["to", "Rome"]}, "seem to count tokens"),
    ],
)
def test_a_span_that_cannot_be_right_is_refused(spans, others, message):
    with pytest.raises(BadRecordError, match=message):
        tagged("to Rome", spans, **others)


def test_work_that_was_not_accepted_is_masked_and_named():
    rows = [
        {"text": TEXT, "spans": OBJECTS},
        {"text": "a", "spans": [], "answer": "ignore"},
        {"data": {"text": "b"}, "annotations": []},
    ]
    report = dataset("rows.jsonl", jsonl(*rows)).scan_report
    assert [list(origins) for origins in report.masked.values()] == [["rows.jsonl:2", "rows.jsonl:3"]]


def test_a_tag_for_each_word_wins_over_spans_beside_it():
    rows = [{"tokens": ["a", "b"], "tags": tags, "spans": []} for tags in (["O", "B-X"], None)]
    assert dataset("rows.jsonl", jsonl(*rows)).table.column("targets").tolist() == [2, 0]


@pytest.mark.parametrize(
    ("labelled", "targets"),
    [(["O", "B-X"], [0, 2, 0]), ([{"token_start": 1, "token_end": 1, "label": "X"}], [2, 2, 2])],
)
def test_an_empty_field_is_a_gap_among_tags_and_no_entities_among_spans(labelled, targets):
    rows = [{"tokens": ["a", "b"], "entities": each} for each in (None, labelled, [])]
    read = dataset("rows.jsonl", jsonl(*rows), "model.data.train_ds.label_key=entities")
    assert read.table.column("targets").tolist() == targets


def test_a_bad_span_is_named_even_if_it_is_the_only_one():
    rows = [{"text": "a", "spans": []}, {"text": "b", "spans": [[0, 9, "X"]]}]
    with pytest.raises(IsotronError, match=r"rows\.jsonl:2: its X span from 0 to 9"):
        dataset("rows.jsonl", jsonl(*rows))


def test_a_new_head_can_tag_longer_entities_than_training_has():
    head = dataset("rows.jsonl", jsonl({"text": "Rome", "spans": [[0, 4, "LOC"]]})).formatter.head
    assert head.labels == ("O", "B-LOC", "I-LOC")


def test_training_and_prediction_split_a_text_alike(tmp_path):
    text = "Rex's 😀 e-mail,\u00a0北京."
    (predicted,) = MegatronBertModel.restore_from(bert_tasks.Tag(tmp_path).source).tag([text])
    record = Record("", {"text": text, "spans": [[each["start"], each["end"], "X"] for each in predicted]})
    assert tagged_words(record, "spans", None) == ([each["word"] for each in predicted], ["B-X"] * len(predicted))


def test_spans_may_be_labelled_with_tags():
    spans = [[0, 4, "B-PER"], [5, 9, "I-PER"], [10, 14, "O"], [15, 23, "B-LOC"]]
    record = Record("rows:1", {"text": "Anna Berg left New York", "spans": spans})
    assert tagged_words(record, "spans", None)[1] == ["B-PER", "I-PER", "O", "B-LOC", "I-LOC"]
