"""The shapes of retrieval data, and which of a record's texts become positives and negatives."""

from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

from isotron import IsotronError
from isotron.data.records.dataset import metadata_by_origin
from isotron.engine.totals import Embedded
from isotron.tasks.embed import retrieval_scores
from tests.support import bert_tasks, reference
from tests.support.runs import bare_model, take_steps, validate, write_jsonl
from tests.tasks.specs import bare_spec


def dataset_of(rows, *overrides):
    path = rows if isinstance(rows, str) else write_jsonl("rows.jsonl", rows)
    spec = bare_spec("bert_embed", f"model.data.train_ds.file_names=[{path}]", *overrides)
    (dataset,) = spec.load_split("train").datasets
    return dataset


def samples_of(dataset):
    """Return each sample's texts joined by bars. A masked sample's are in brackets."""
    samples = []
    for index in range(len(dataset)):
        sample = dataset.sample(index, None)
        assert dataset.counts(index, None) == sample.counts()
        text = "|".join(dataset.formatter.tokenizer.ids_to_text(ids[1:-1].tolist()) for ids in sample.sequences())
        samples.append(f"({text})" if sample.is_masked else text)
    return samples


def pair(document, label, name="label", query="q"):
    return {"query": query, "answer": document, name: label}


TWO_PAIRS = ["q|a|x|y", "q|b|x|y"]
PASSAGES = [{"docid": "1", "title": "T", "text": "a"}], [{"docid": "2", "title": "", "text": "x", "score": 1000}]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"query": "q", "pos": ["a", "b", "a"], "neg": ["x", "y"], "pos_scores": [9, 8, 9]}], TWO_PAIRS),
        ([{"query": "q", "docs": ["x", "a", "y", "b"], "labels": [0, 1, 0, 1]}], TWO_PAIRS),
        ([{"query": "q", "passages": {"is_selected": [1, 0, 0, 1], "passage_text": list("axyb")}}], TWO_PAIRS),
        ([{"query": "q", "positive_passages": PASSAGES[0], "negative_passages": PASSAGES[1]}], ["q|T a|x"]),
        ([{"question": "q", "positive_ctxs": PASSAGES[0], "hard_negative_ctxs": PASSAGES[1]}], ["q|T a|x"]),
        ([{"query": "q", "positive": "a", "negative": "x", "label": -3.5}], ["q|a|x"]),  # A teacher's margin.
        ([{"query": "q", "pos": [], "neg": ["x"]}, {"query": "r", "pos": [], "neg": []}], ["(q|x)", "(r)"]),
        ([{"sentence1": "q", "sentence2": "a", "label": 1}, {"text1": "q", "text2": "x", "label": 0}], ["q|a|x"]),
        ([pair("x", False), pair("a", True, query="r"), pair("b", True)], ["r|a", "q|b|x"]),
        ([pair("a", 1), pair("x", 0), pair("y", "0.0"), pair("z", "no"), pair("b", 1)], ["q|a|x|z", "q|b|y"]),
        ([pair("a", 0.9, "score"), pair("x", 0.1, "score")], ["q|a|x"]),
        ([pair("a", 1, "is_match"), pair("x", 0, "is_match")], ["q|a|x"]),
        ([pair("a", 1), pair("x", 0, query="r")], ["q|a", "(r|x)"]),
        ([pair("a", 1), pair("b", -1), pair("c", None), pair("d", "")], ["q|a", "(q|b)", "(q|c)", "(q|d)"]),
        ([pair("a", "related"), pair("x", "Non-related"), pair("b", "unlabeled")], ["q|a|x", "(q|b)"]),
        ([{"premise": "q", "hypothesis": "a", "label": "entailment"}], ["q|a"]),
        ([pair("a", 1), pair("x", 0) | {"train": False}], ["q|a", "(q|x)"]),
        ([pair("a", 1) | {"train": False}, pair("x", 0)], ["(q|a)", "(q|x)"]),
    ],
)
def test_each_shape_gives_its_pairs(rows, expected):
    assert samples_of(dataset_of(rows)) == expected


def test_keys_choose_the_label_and_its_threshold():
    rows = [pair(text, grade, "stars") | {"label": "shoes"} for text, grade in zip("axb", (5, 3, 4), strict=True)]
    keys = ["model.data.train_ds.label_key=stars", "model.min_positive_score=4"]
    assert samples_of(dataset_of(rows, *keys)) == ["q|a|x", "q|b"]


def test_a_class_labels_names_say_which_pairs_are_right():
    rows = datasets.Dataset.from_list([pair("a", 0), pair("x", 2), pair("b", -1)])
    rows.cast_column("label", datasets.ClassLabel(names=["entailment", "neutral", "contradiction"])).save_to_disk("d")
    assert samples_of(dataset_of("d")) == ["q|a|x", "(q|b)"]


def test_rows_that_are_not_trained_on_are_counted():
    dataset = dataset_of([pair("a", 1) | {"id": 7}, pair("x", 0, query="r"), pair("b", None)])
    warnings = {note.text: list(origins) for note, origins in dataset.scan_report.notes.items() if note.is_warning}
    assert warnings == {
        "with a query that has no right document in the file": ["rows.jsonl:2"],
        "with a document that has no label, and is not trained on": ["rows.jsonl:3"],
    }
    assert metadata_by_origin(dataset, ["rows.jsonl:1"]) == {"rows.jsonl:1": {"id": 7}}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (pair("a", 3.8, "score"), "Set model.min_positive_score"),
        (pair("a", "shoes"), "should be 1 for a right document"),
        ({"query": "q", "docs": ["a", "b"], "labels": [1]}, r"2 document\(s\), and 1 value"),
        ({"query": ["q", "r"], "pos": "a"}, "should have one 'query'"),
        ({"query": "q", "pos": [{"docid": "1"}]}, "has none of the keys text"),
        ({"query": "q", "passages": {"text": ["a", "b"], "label": [1]}}, "lists of one length"),
    ],
)
def test_an_unclear_record_names_its_row(row, message):
    with pytest.raises(IsotronError, match=f"rows.jsonl:2: .*{message}"):
        dataset_of([pair("a", 1), row])


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("query\tpos\tneg\nq\t['a', 'b']\t['x', \"y\"]\n", TWO_PAIRS),
        ("query\tpos\tneg\nq\t['a' 'b']\t['x' 'y']\nr\t['c']\t[]\ns\td\t\n", [*TWO_PAIRS, "r|c", "s|d"]),
        ("query\tpos\tneg\n[1]\t[2]\t[citation needed]\n", ["[1]|[2]|[citation needed]"]),
        ("query\tdocs\tlabels\nq\t['x' 'a' 'y' 'b']\t[0 1 0 1]\n", TWO_PAIRS),
        ("query\tpassages\nq\t{'is_selected': array([0, 1]), 'text': array(['x', 'a'], dtype=object)}\n", ["q|a|x"]),
    ],
)
def test_a_tables_lists_are_read_as_pandas_and_numpy_print_them(table, expected):
    Path("rows.tsv").write_text(table)
    assert samples_of(dataset_of("rows.tsv")) == expected


def test_a_text_that_has_its_prompt_does_not_get_it_twice():
    rows = [{"query": "q", "pos": "the end"}, {"query": "query: r", "pos": "b"}]
    prompts = 'model.prompts={query:"query: ",document:"the "}'
    assert samples_of(dataset_of(rows, prompts)) == ["query: q|the the end", "query: r|the b"]


def test_a_prompt_that_training_cannot_use_is_named():
    spec = bare_spec("bert_embed", 'model.prompts.anchor="Q: "')
    assert any("model.prompts.anchor is saved with the model, but not trained with" in each for each in spec.warnings())
    with pytest.raises(IsotronError, match=r"model\.default_prompt_name is 'web'"):
        bare_model("bert_embed", "model.default_prompt_name=web")


def test_a_right_document_is_no_negative_even_if_its_row_is_in_another_batch_and_file(tmp_path):
    job = bert_tasks.Embed(tmp_path)
    first = write_jsonl("first.jsonl", [{"query": "cat", "pos": "a"}, {"query": "dog", "pos": "b"}])
    second = write_jsonl("second.jsonl", [{"query": "cat", "pos": "b"}])
    files = f"model.data.train_ds.file_names=[{first},{second}]"
    (step,) = take_steps(job.recipe, *job.overrides, files, "model.global_batch_size=2")
    model = job.load()
    logits = job.scale * job.similarity(job.embed(model, ["dog"])[0], job.embed(model, ["a", "b"]))
    reference.Expected.of(-logits.log_softmax(0)[1] / 2, model, job.source, job.recipe).check(step)


def test_a_batch_of_one_document_has_no_loss_and_a_batch_of_masked_rows_has_no_part():
    rows = [pair("a", 1, query="q"), pair("a", 1, query="r"), pair("x", 0, query="s"), pair("y", 0, query="t")]
    files = f"model.data.validation_ds.file_names=[{write_jsonl('rows.jsonl', rows)}]"
    metrics = validate("bert_embed", files, "model.global_batch_size=2", "model.micro_batch_size=1")
    assert [metrics[f"val_{name}"] for name in ("loss", "mrr", "samples", "masked_samples")] == [0, 1, 2, 2]


def test_right_documents_that_tie_do_not_push_each_other_down():
    right = np.array([2, 3])
    vectors = torch.tensor([[1.0, 0], [1, 0], [0, 1]])
    samples = [Embedded([1, own, 4], right, vectors) for own in right.tolist()]
    assert retrieval_scores(samples, [1, 2], "cosine") == {"recall_at_1": 0.5, "recall_at_2": 1, "mrr": 1}
