"""A classifier's and a tagger's labels mean what the file means by them."""

import itertools
import random
import unicodedata
from dataclasses import asdict
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from datasets import ClassLabel, Dataset, List
from pyarrow import parquet
from seqscore.encoding import get_encoding
from seqscore.model import Mention, Span
from seqscore.scoring import score_label_sequences
from torch.nn import functional

from isotron import IsotronError
from isotron.configs.section import flatten
from isotron.models import MegatronBertModel
from isotron.tasks.label_metrics import entity_scores, entity_tags
from tests.support import bert_tasks, reference
from tests.support.runs import bare_model, take_steps, validate, write_jsonl
from tests.tasks.specs import bare_spec
from tests.tasks.test_bert_tasks import MANY, NUMBER, ONE, samples_of, spec_on

MASKED = "masked"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return {name: bert_tasks.JOBS[name](tmp_path_factory.mktemp(name)) for name in ("Classify", "Rerank", "Tag")}


def spec_of(recipe, path, *overrides):
    return bare_spec(recipe, f"model.data.train_ds.file_names=[{path}]", *overrides)


def classifier(labels, *overrides, field="label", **options):
    return spec_on("bert_classify", [{"text": "a", field: label} for label in labels], *overrides, **options)


def labels_of(spec, split="train"):
    """For each sample, the name of its class, its vector, or its words' tags."""
    names = spec.architecture.head.labels

    def label(sample):
        if sample.is_masked:
            return MASKED
        if sample.label_vector is not None:
            return [None if np.isnan(value) else value for value in sample.label_vector.tolist()]
        (outputs,) = sample.labels.values()
        return " ".join(names[output] for output in outputs if output >= 0)

    return list(map(label, samples_of(spec, split)))


def head_of(spec):
    return spec.architecture.head.problem_type, list(spec.architecture.head.labels)


# ClassLabel.


def stored(form, column, names, values, **others):
    feature = List(ClassLabel(names=names)) if isinstance(values[0], list) else ClassLabel(names=names)
    others = others or {"text": ["a"] * len(values)}
    dataset = Dataset.from_dict({**others, column: values}).cast_column(column, feature)
    if form == "folder":
        datasets.DatasetDict(train=dataset).save_to_disk("saved")
        return "saved"
    dataset.to_parquet("rows.parquet")
    return "rows.parquet"


@pytest.mark.parametrize("form", ["folder", "parquet"])
def test_a_new_head_gets_all_of_a_class_labels_names_in_their_order(form):
    spec = spec_of("bert_classify", stored(form, "label", ["z", "None", "a", "unseen"], [2, -1, 0, 1]))
    assert head_of(spec) == (ONE, ["z", "None", "a", "unseen"])
    assert labels_of(spec) == ["a", MASKED, "z", "None"]


@pytest.mark.parametrize("form", ["folder", "parquet"])
def test_class_labels_in_lists_find_a_restored_heads_outputs_by_name(jobs, form):
    path = stored(form, "ner_tags", ["B-PLACE", "O", "B-PET"], [[2, 1, 0]], tokens=[["dog", "at", "home"]])
    spec = spec_of("bert_tag", path, f"model.restore_from_path={jobs['Tag'].source}")
    assert labels_of(spec) == ["B-PET O B-PLACE"]
    assert not spec.load_split("train").datasets[0].scan_report.notes
    assert spec_of("bert_tag", path).architecture.head.labels == ("B-PLACE", "O", "B-PET")


def test_the_metadata_of_earlier_versions_of_datasets_is_read():
    info = (
        '{"info": {"features": {"labels": {"feature": {"names": ["x", "y", "z"], "_type": "ClassLabel"}, '
        '"_type": "Sequence"}, "text": {"dtype": "string", "_type": "Value"}}}}'
    )
    table = pa.table({"text": ["a", "b"], "labels": [[0, 1], [1, 0]]}, metadata={"huggingface": info})
    parquet.write_table(table, "rows.parquet")
    spec = spec_of("bert_classify", "rows.parquet")
    assert (head_of(spec), labels_of(spec)) == ((MANY, ["x", "y", "z"]), [[1, 1, 0], [1, 1, 0]])


@pytest.mark.parametrize(
    ("names", "overrides", "expected"),
    [
        (["BOTH", "Pet", "none"], [], ["both", "pet", "none"]),
        (["bot", "pets", "non"], [], ["both", "pet", "none"]),
        (["two", "one", "zero"], ["model.labels=[both,pet,none]"], ["both", "pet", "none"]),
        (["both", "pet", "none"], ["model.labels=[none,both,pet]"], ["both", "pet", "none"]),
    ],
)
def test_a_class_label_meets_a_restored_classifier(jobs, names, overrides, expected):
    path = stored("parquet", "label", names, [0, 1, 2])
    spec = spec_of("bert_classify", path, f"model.restore_from_path={jobs['Classify'].source}", *overrides)
    assert labels_of(spec) == expected
    assert spec.source_of("classifier.weight") is spec.source


def test_other_classes_than_a_restored_heads_are_refused(jobs):
    path = stored("parquet", "label", ["red", "green", "blue"], [0, 1, 2])
    with pytest.raises(IsotronError, match=r"the label 'red'.*The data set has red, green, blue"):
        labels_of(spec_of("bert_classify", path, f"model.restore_from_path={jobs['Classify'].source}"))


def test_a_class_label_names_unnamed_outputs_and_gives_a_reranker_its_number(jobs):
    path = stored("parquet", "label", ["wrong", "right"], [1, 0])
    assert labels_of(spec_of("bert_classify", path, f"model.restore_from_path={jobs['Rerank'].source}")) == [[1], [0]]
    assert labels_of(spec_of("bert_classify", path, "model.labels=[wrong]")) == [[0], [1]]
    bare_model("bert_classify", f"model.data.train_ds.file_names=[{path}]", "model.labels=[LABEL_0,LABEL_1]").save_to(
        "m"
    )
    spec = spec_of("bert_classify", path, "model.restore_from_path=m")
    assert (head_of(spec), labels_of(spec)) == ((ONE, ["wrong", "right"]), ["right", "wrong"])
    assert spec.source_of("classifier.weight") is spec.source


def resumed(spec, labels):
    return spec.with_resumed_head(flatten(asdict(spec.architecture), "model") | {"model.head.labels": labels})


def test_a_resumed_run_keeps_the_head_that_numbered_its_classes():
    spec = spec_of("bert_classify", stored("parquet", "label", ["b", "a"], [1, 0]))
    assert labels_of(resumed(spec, ["0", "1"])) == ["1", "0"]


# Lists in tables.


@pytest.mark.parametrize("writer", ["pandas", "datasets"])
def test_lists_are_read_as_the_libraries_write_them(writer):
    def spec(recipe, **columns):
        if writer == "pandas":
            pd.DataFrame(columns).to_csv("rows.csv")
        else:
            Dataset.from_dict(columns).to_csv("rows.csv")
        return spec_of(recipe, "rows.csv")

    words = ["it's", ",", '"', "[", *["word"] * 30]
    tagger = spec("bert_tag", tokens=[words], ner_tags=[["B-X", *["O"] * 33]])
    assert labels_of(tagger) == ["B-X" + " O" * 33]
    assert tagger.tokenizer.ids_to_text(samples_of(tagger)[0].tokens) == f"[CLS] {' '.join(words)}[SEP]"
    named = spec("bert_classify", text=list("abcd"), labels=[["y", "x"], ["z"], [], None])
    assert (head_of(named), labels_of(named)) == ((MANY, list("xyz")), [[1, 1, 0], [0, 0, 1], [0, 0, 0], MASKED])
    numbered = spec("bert_classify", text=list("ab"), labels=[[10, 2], [0]])
    assert (head_of(numbered), labels_of(numbered)) == ((MANY, ["0", "2", "10"]), [[0, 1, 1], [1, 0, 0]])
    vectors = spec("bert_classify", text=list("ab"), labels=[[1.0, 0.0, 0.5], [0.0, None, 1.0]])
    assert labels_of(vectors) == [[1, 0, 0.5], [0, None, 1]]


def test_a_text_that_looks_like_a_list_stays_text():
    Path("rows.tsv").write_text("query\tanswer\tlabel\n[1]\t['a']\t1\n[2 3]\tb\t0\n")
    spec = spec_of("bert_classify", "rows.tsv")
    texts = [spec.tokenizer.ids_to_text(sample.tokens) for sample in samples_of(spec)]
    assert texts == ["[CLS][1][SEP]['a'][SEP]", "[CLS][2 3][SEP]b[SEP]"]


# Marks for "no label", and spellings.

NFC, NFD = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
M = MASKED


@pytest.mark.parametrize(
    ("labels", "overrides", "head", "expected"),
    [
        ([0, 1, -1, -100, None, "", "NaN", "None", "NA", -1.0], [], (ONE, ["0", "1"]), ["0", "1", *[M] * 8]),
        (["a", "b", -1, " ", "null", "N/A", "NA", "-", "nan"], [], (ONE, ["a", "b"]), ["a", "b", *[M] * 7]),
        ([1, -1, None], [], (ONE, ["-1", "1"]), ["1", "-1", M]),
        ([-2, -1, 0, -100], [], (ONE, ["-2", "-1", "0"]), ["-2", "-1", "0", M]),
        (["+1", "-1", "0"], [], (ONE, ["-1", "0", "1"]), ["1", "-1", "0"]),
        ([1, -1, 0], ["model.labels=[-1,0,1]"], (ONE, ["-1", "0", "1"]), ["1", "-1", "0"]),
        ([1, -1, 0, 9], ["model.no_label=[9]"], (ONE, ["-1", "0", "1"]), ["1", "-1", "0", M]),
        ([1, -1, 0], ["model.labels=[a,b]"], (ONE, ["a", "b"]), ["b", M, "a"]),
        (["None", "mild", "nan"], [], (ONE, ["None", "mild"]), ["None", "mild", M]),
        (["EU", "NA", "N/A"], [], (ONE, ["EU", "NA"]), ["EU", "NA", M]),
        ([0.5, 4.0, -1.0, "NA"], [], (NUMBER, ["score"]), [[0.5], [4], M, M]),
        ([-0.5, 4.0, -1.0, -100], [], (NUMBER, ["score"]), [[-0.5], [4], [-1], M]),
        ([1, -1, 0], [f"model.problem_type={NUMBER}"], (NUMBER, ["score"]), [[1], [-1], [0]]),
        ([["a", "b"], [-1], None, ["b", -100, -100]], [], (MANY, ["a", "b"]), [[1, 1], M, M, [0, 1]]),
        ([[1, -1, 0], [0, 1, 1]], ["model.labels=[a,b,c]"], (MANY, ["a", "b", "c"]), [[1, None, 0], [0, 1, 1]]),
        ([0.0, 1.0, 2.0, None], [], (ONE, ["0", "1", "2"]), ["0", "1", "2", M]),
        ([1.0, 0.0, 1, None], [], (ONE, ["0", "1"]), ["1", "0", "1", M]),
        ([120.0, 3400.0, 15.0], [], (NUMBER, ["score"]), [[120], [3400], [15]]),
        (
            ["Spam", "spam", "ham", "spam ", "HAM", "ham"],
            [],
            (ONE, ["ham", "spam"]),
            ["spam", "spam", "ham", "spam", "ham", "ham"],
        ),
        ([NFD, "tea", NFC, NFD], [], (ONE, [NFC, "tea"]), [NFC, "tea", NFC, NFC]),
        (["\uff4f\uff4b", "ok", "no"], [], (ONE, ["no", "ok"]), ["ok", "ok", "no"]),
        (["US", "us"], ["model.labels=[us,US]"], (ONE, ["us", "US"]), ["US", "us"]),
    ],
)
def test_what_is_a_class_and_what_is_masked(labels, overrides, head, expected):
    spec = classifier(labels, *overrides)
    assert (head_of(spec), labels_of(spec)) == (head, expected)


def test_whole_scores_stay_quantities():
    assert head_of(classifier([0.0, 1.0, 2.0], field="score")) == (NUMBER, ["score"])


@pytest.mark.parametrize("overrides", [[], ["model.labels=[bad,fair,good]"]])
def test_a_common_minus_one_beside_zero_and_one_is_not_guessed(overrides):
    with pytest.raises(IsotronError, match=r"as common as a class.*model.no_label=\[-1\]"):
        labels_of(classifier([-1, 0, 1] * 20, *overrides))
    assert labels_of(classifier([-1, 0, 1] * 20, *overrides, "model.no_label=[-1]")).count(MASKED) == 20


@pytest.mark.parametrize(
    ("labels", "message"), [([-1, 0, 1] * 20, "as common as a class"), ([-1, 0], "since -1 is read as no label")]
)
def test_a_resumed_run_keeps_a_class_that_a_new_run_would_refuse(labels, message):
    with pytest.raises(IsotronError, match=message):
        labels_of(classifier(labels))
    assert labels_of(resumed(classifier(labels), list(map(str, sorted(set(labels)))))) == list(map(str, labels))


def test_rows_without_a_label_are_counted_and_not_scored(jobs, caplog):
    job = jobs["Classify"]
    unlabelled = [{"text": "a", "label": -1}, {"text": "b", "label": None, "score": 1}]
    path = write_jsonl("val.jsonl", [*unlabelled, *job.valid_rows])
    metrics = validate(job.recipe, *job.overrides, f"model.data.validation_ds.file_names=[{path}]")
    assert (metrics["val_samples"], metrics["val_masked_samples"]) == (6, 2)
    assert metrics["val_loss"] == pytest.approx(job.loss(job.load()).item(), rel=reference.TOLERANCE)
    assert "1 of 8 samples with '-1', which is read as no label and masked (val.jsonl:1)" in caplog.text


def test_words_without_a_tag_are_masked():
    tags = [["O", -100, "B-X"], ["-", "U-X", None], None, [], [-1, -1, -1]]
    spec = spec_on("bert_tag", [{"tokens": ["a", "b", "c"], "tags": each} for each in tags])
    assert spec.architecture.head.labels == ("O", "B-X", "U-X")
    assert labels_of(spec) == ["O B-X", "U-X", MASKED, MASKED, MASKED]
    assert np.flatnonzero(samples_of(spec)[0].labels["tag"] >= 0).tolist() == [1, 5]


class WithGaps(bert_tasks.MultiLabel):
    labels = ([1, None, 0], None, [1, 1, 1], [-1, -1, 1], [0, 1, 0], [-100, -100, -100], [0, 0, None])

    def loss(self, model):
        losses = []
        for row in self.valid_rows:
            if known := [output for output, value in enumerate(row["label"] or ()) if value in (0, 1)]:
                logits = model(**self.encode(row["text"], row.get("text_pair"))).logits[0, known]
                wanted = torch.tensor([row["label"][output] for output in known]).to(logits)
                losses.append(functional.binary_cross_entropy_with_logits(logits, wanted))
        return torch.stack(losses).mean()


def test_gaps_in_a_vector_add_nothing_to_the_gradient_or_the_metrics(tmp_path):
    job = WithGaps(tmp_path)
    (step,) = take_steps(job.recipe, *job.overrides)
    job.expected_step().check(step)
    task = bare_spec(job.recipe, *job.overrides).task
    outputs = [torch.tensor([[[1.0, 1, -1], [1, torch.nan, 0]]]), torch.tensor([[[-1.0, 1, 1], [0, 1, torch.nan]]])]
    assert task.scores(list(map(task.kept_for_scores, outputs))) == {"accuracy": 1, "f1": 1, "f1_micro": 1}


# A reranker's data.


@pytest.mark.parametrize(
    "rows",
    [
        [{"query": "q", "answer": text, "label": int(text < "c")} for text in "abc"],
        [{"question": "q", "context": text, "score": float(text < "c")} for text in "abc"],
        [{"query": "q", "pos": ["a", "b"], "neg": ["c"], "pos_scores": [9, 8]}],
        [{"anchor": "q", "positive": "a", "negative": None}, {"query": "q", "pos": "b", "negative_1": "c"}],
        [{"query": "q", "positive_passages": [{"text": "a"}, {"text": "b"}], "negative_passages": [{"text": "c"}]}],
        [{"query": "q", "docs": ["a", "b", "c"], "labels": [1, 1, 0]}],
        [{"query": "q", "passages": {"passage_text": ["a", "b", "c"], "is_selected": [1, 1, 0]}}],
    ],
)
def test_a_reranker_gets_a_pair_for_each_document(jobs, rows):
    spec = spec_on("bert_classify", rows, f"model.restore_from_path={jobs['Rerank'].source}")
    tokenizer = bert_tasks.wordpiece_tokenizer()
    assert [sample.tokens.tolist() for sample in samples_of(spec)] == [tokenizer("q", text).input_ids for text in "abc"]
    assert (head_of(spec)[0], labels_of(spec)) == (MANY, [[1], [1], [0]])


def test_lists_of_documents_give_a_new_head_one_output_and_keep_their_rows_mark():
    rows = [{"q": "q", "pos": ["a"], "neg": ["b"], "train": train} for train in (True, False)]
    spec = spec_on("bert_classify", rows, "model.data.text_key=q")
    assert (head_of(spec), labels_of(spec)) == ((MANY, ["score"]), [[1], [0], MASKED, MASKED])


def test_the_label_is_never_the_second_text_and_an_unknown_one_is_pointed_out():
    rows = [{"question": "q", "answer": answer, "notes": "a text of some words"} for answer in ("yes", "no")]
    spec = spec_on("bert_classify", rows, "model.data.train_ds.label_key=answer")
    (dataset,) = spec.load_split("train").datasets
    assert spec.tokenizer.ids_to_text(dataset.sample(0, None).tokens) == "[CLS]q[SEP]"
    assert ["text_pair_key=notes" in note.advice for note in dataset.scan_report.notes] == [True]


# Tagging.


def test_validation_scores_every_word_of_a_long_row_as_the_model_tags_it(jobs):
    source = jobs["Tag"].source
    words = ["the", "Rex", "went", "home", "a", "x" * 60, "."] * 8
    (tagged,) = MegatronBertModel.restore_from(source).tag([words])
    tags = [each["tag"] for each in tagged]
    tags[-1] = "B-PLACE" if tags[-1] == "O" else "O"
    path = write_jsonl("long.jsonl", [{"tokens": words, "tags": tags}])
    settings = [f"model.restore_from_path={source}", f"model.data.validation_ds.file_names=[{path}]"]
    metrics = validate("bert_tag", *settings)
    assert (metrics["val_samples"], metrics["val_tokens"]) == (1, 56)
    assert metrics["val_accuracy"] == pytest.approx(55 / 56)
    with pytest.raises(IsotronError, match="longer than max_seq_length"):
        validate("bert_tag", *settings, "model.data.validation_ds.on_overlong=error")


def as_ioe(mentions, length, marks_every_end):
    tags = ["O"] * length
    starts = {(each.span.start, each.type) for each in mentions}
    for each in mentions:
        tags[each.span.start : each.span.end] = [f"I-{each.type}"] * len(each)
        if marks_every_end or (each.span.end, each.type) in starts:
            tags[each.span.end - 1] = f"E-{each.type}"
    return tags


def restyled(scheme, style):
    encode = get_encoding(scheme).encode_mentions
    return lambda *given: [tag if tag == "O" else style.format(*tag.split("-", 1)) for tag in encode(*given)]


SCHEMES = {
    **{name: get_encoding(name).encode_mentions for name in ("IOB", "BIO", "BIOES", "BILOU", "BMES", "BMEOW", "IO")},
    "IOE1": lambda *given: as_ioe(*given, False),
    "IOE2": lambda *given: as_ioe(*given, True),
    "IO of bare types": restyled("IO", "{1}"),
    "underscores": restyled("BIOES", "{0}_{1}"),
    "suffixes": restyled("BIO", "{1}-{0}"),
    "BMES of one type": restyled("BMES", "{0}"),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_gives_the_scores_of_its_entities(scheme):
    rng = random.Random(0)
    kinds = ["PER"] if "one type" in scheme else ["PER", "creative-work"]
    gap = int(scheme.split()[0] == "IO")  # It cannot tell two neighbours of one type apart.

    def mentions():
        borders = [0, *sorted(rng.sample(range(1, 6), 3)), 6]
        spans = [(start, end - gap) for start, end in itertools.pairwise(borders) if start < end - gap]
        return [Mention(Span(*span), rng.choice(kinds)) for span in spans if rng.random() < 0.8]

    sides = [[mentions() for _ in range(60)] for _ in range(2)]
    found, wanted = ({(row, each) for row, own in enumerate(side) for each in own} for side in sides)
    sentences = [[SCHEMES[scheme](own, 6) for own in side] for side in sides]
    labels = sorted({tag for side in sentences for sentence in side for tag in sentence})
    meanings = dict(zip(labels, entity_tags(labels), strict=True))
    scores = entity_scores(*([[meanings[tag] for tag in sentence] for sentence in side] for side in sentences))
    right = len(found & wanted)
    assert 0 < right < len(wanted)
    assert scores == pytest.approx(
        {"precision": right / len(found), "recall": right / len(wanted), "f1": 2 * right / (len(found) + len(wanted))}
    )


def test_invalid_sequences_are_repaired_as_conlls_script_does():
    rng = random.Random(0)
    labels = ["O", "B-A", "I-A", "B-B", "I-B"]
    sentences = [[rng.choices(labels, k=5) for _ in range(100)] for _ in range(2)]
    meanings = dict(zip(labels, entity_tags(labels), strict=True))
    scores = entity_scores(*([[meanings[tag] for tag in sentence] for sentence in side] for side in sentences))
    expected, _ = score_label_sequences(*sentences, "BIO", repair="conlleval")
    assert scores == {"f1": expected.f1, "precision": expected.precision, "recall": expected.recall}


@pytest.mark.parametrize("labels", ["NOUN VERB ADJ", "N V O S L E", "NN NN-TL -LRB- S", "0 1 2", "U L"])
def test_other_tags_mark_no_entities(labels):
    assert entity_tags(labels.split()) is None
