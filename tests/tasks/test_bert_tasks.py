"""BERT's tasks as users meet them: their labels, their records, their heads and the model in an application."""

import itertools

import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from isotron import IsotronError, load_recipe
from isotron.commands.main import main
from isotron.data.text.frame import longest_first
from isotron.models import MegatronBertModel
from isotron.training.sample_rows import sample_texts
from tests.support import bert_tasks, reference
from tests.support.bert_tasks import MAX_LENGTH
from tests.support.runs import bare_model, final_weights, logged, take_steps, train, validate, write_jsonl
from tests.tasks.specs import bare_spec

ONE, MANY, NUMBER = "single_label_classification", "multi_label_classification", "regression"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return {
        name: bert_tasks.JOBS[name](tmp_path_factory.mktemp(name)) for name in ("Classify", "Rerank", "Tag", "Embed")
    }


def spec_on(recipe, rows, *overrides, validation=None):
    files = [f"model.data.train_ds.file_names=[{write_jsonl('train.jsonl', rows)}]"]
    files += [f"model.data.validation_ds.file_names=[{write_jsonl('val.jsonl', validation)}]"] if validation else []
    return bare_spec(recipe, *files, *overrides)


def samples_of(spec, split="train"):
    (dataset,) = spec.load_split(split).datasets
    return [dataset.sample(index, None) for index in range(len(dataset))]


def targets_of(spec):
    return [
        sample.labels["class"][0] if sample.label_vector is None else sample.label_vector.tolist()
        for sample in samples_of(spec)
    ]


@pytest.mark.parametrize(
    ("labels", "overrides", "problem_type", "names", "targets"),
    [
        (["spam", "ham"], [], ONE, ("ham", "spam"), [1, 0]),
        ([10, 2, 2], [], ONE, ("2", "10"), [1, 0, 0]),
        ([True, False], [], ONE, ("false", "true"), [1, 0]),
        ([1, 0], ["model.labels=[no,yes]"], ONE, ("no", "yes"), [1, 0]),
        ([0.0, 2.0], ["model.labels=[a,b,c]"], ONE, ("a", "b", "c"), [0, 2]),
        ([[0, 0, 1], [0, 1, 1]], ["model.labels=[0,1,2]"], MANY, ("0", "1", "2"), [[0, 0, 1], [0, 1, 1]]),
        (["4,5", "3"], [f"model.problem_type={ONE}"], ONE, ("3", "4,5"), [1, 0]),
        (["1,2", "few", "many"], [], ONE, ("1,2", "few", "many"), [0, 1, 2]),
        ([0.5, 3], [], NUMBER, ("score",), [[0.5], [3]]),
        ([1, 5], [f"model.problem_type={NUMBER}"], NUMBER, ("score",), [[1], [5]]),
        ([[1.5, 2], [0, -1]], [], NUMBER, ("LABEL_0", "LABEL_1"), [[1.5, 2], [0, -1]]),
        ([1.0, 0.0], [], ONE, ("0", "1"), [1, 0]),
        ([True, 0], ["model.labels=[relevant]"], MANY, ("relevant",), [[1], [0]]),
        ([["b", "a"], [], ["b"]], [], MANY, ("a", "b"), [[1, 1], [0, 0], [0, 1]]),
        ([[0, 1], [1]], [], MANY, ("0", "1"), [[1, 1], [0, 1]]),
        ([[0, 1], [1]], ["model.labels=[a,b]"], MANY, ("a", "b"), [[1, 1], [0, 1]]),
        ([[0, 1, 1], [1, 0, 0]], ["model.labels=[a,b,c]"], MANY, ("a", "b", "c"), [[0, 1, 1], [1, 0, 0]]),
    ],
)
def test_the_labels_choose_the_head(labels, overrides, problem_type, names, targets):
    spec = spec_on("bert_classify", [{"text": "a", "label": label} for label in labels], *overrides)
    assert (spec.architecture.head.problem_type, spec.architecture.head.labels) == (problem_type, names)
    assert targets_of(spec) == targets


@pytest.mark.parametrize(
    "labels", [[[0, 0, 1], [0, 1], [1, 0, 0]], [[0, 0, 1], [], [1, 0, 0]], [0.5, "high", 4.75], [["a"], ["b", "b"]]]
)
def test_one_odd_label_is_an_error_and_no_other_kind_of_head(labels):
    spec = spec_on("bert_classify", [{"text": "a", "label": label} for label in labels])
    with pytest.raises(IsotronError, match=r"^train.jsonl:2: its label is [^\n]*$"):
        spec.load_split("train")


@pytest.mark.parametrize("labels", [["4,5", "0,25"], ["3", "4,5", "2"], ["8, 20", "27"]])
def test_numbers_with_commas_do_not_become_classes(labels):
    with pytest.raises(IsotronError, match="labels with a comma"):
        spec_on("bert_classify", [{"text": "a", "label": label} for label in labels])


def test_a_masked_rows_label_is_no_class():
    rows = [{"text": "a", "label": 0}, {"text": "b", "label": 7, "train": False}, {"text": "c", "label": 1}]
    spec = spec_on("bert_classify", rows)
    assert (spec.architecture.head.labels, targets_of(spec)) == (("0", "1"), [0, -100, 1])


def test_a_saved_classifier_reads_as_in_training():
    rows = write_jsonl("rows.jsonl", [{"text": "a long text", "label": label} for label in ([0, 1], [1])])
    cutting = ["model.data.train_ds.max_seq_length=6", "model.data.train_ds.truncation_method=left"]
    bare_model("bert_classify", f"model.data.train_ds.file_names=[{rows}]", "model.labels=[a,b]", *cutting).save_to("m")
    whole, cut = MegatronBertModel.restore_from("m").classify(["a long text", "text"])
    assert whole["logits"] == pytest.approx(cut["logits"], abs=1e-6)
    one_row = write_jsonl("one.jsonl", [{"text": "a", "label": [0, 1]}])
    spec = bare_spec("bert_classify", "model.restore_from_path=m", f"model.data.validation_ds.file_names=[{one_row}]")
    assert samples_of(spec, "validation")[0].label_vector.tolist() == [1, 1]


def test_a_reranker_is_validated_as_it_would_be_trained(jobs):
    job = jobs["Rerank"]
    metrics = validate(job.recipe, *job.overrides, "model.data.train_ds.file_names=null")
    assert metrics["val_loss"] == pytest.approx(job.loss(job.load()).item(), rel=reference.TOLERANCE)


def test_negatives_are_read_or_warned_of_and_written_as_what_they_are():
    row = {"query": "q", "pos_doc": "d", "hard_negatives": ["n"], "others": ["one more long text"]}
    files = f"model.data.validation_ds.file_names=[{write_jsonl('val.jsonl', [row])}]"
    (dataset,) = bare_spec("bert_embed", files).load_split("validation").datasets
    assert [(note.text, note.is_warning) for note in dataset.scan_report.notes] == [
        ("with an unused field: others", True)
    ]
    texts = sample_texts(dataset.sample(0, None), dataset, 0, dataset.formatter.tokenizer)
    assert texts == {"query": "[CLS]q[SEP]", "pos_doc": "[CLS]d[SEP]", "neg_doc": ["[CLS]n[SEP]"]}


def test_a_table_and_glues_fields_are_read():
    with open("rows.csv", "w") as file:  # noqa: PTH123
        file.write('sentence1,sentence2,labels\nab,c,"[""x"", ""y""]"\nd,e,[]\n')
    spec = bare_spec("bert_classify", "model.data.train_ds.file_names=[rows.csv]")
    first, _ = samples_of(spec)
    assert spec.tokenizer.ids_to_text(first.tokens) == "[CLS]ab[SEP]c[SEP]"
    assert first.token_types.tolist() == [0, 0, 0, 0, 1, 1]
    assert targets_of(spec) == [[1, 1], [0, 0]]


def test_parquets_own_types_are_read():
    def samples(recipe, *overrides, **columns):
        parquet.write_table(pa.table(columns), f"{recipe}.parquet")
        return samples_of(bare_spec(recipe, f"model.data.train_ds.file_names=[{recipe}.parquet]", *overrides))

    scored = samples("bert_classify", text=["a", "b"], score=pa.array([4.25, 0.5], pa.float32()))
    assert [sample.label_vector.tolist() for sample in scored] == [[4.25], [0.5]]
    tags = pa.array([[1, 0]], pa.list_(pa.int8()))
    (tagged,) = samples("bert_tag", "model.labels=[O,B-X]", tokens=[["a", "b"]], ner_tags=tags)
    (labels,) = tagged.labels.values()
    assert labels[labels >= 0].tolist() == [1, 0]


def test_a_restored_head_is_kept_for_its_own_labels_in_any_order(jobs):
    source = f"model.restore_from_path={jobs['Classify'].source}"
    rows = [{"text": "a", "label": 0}, {"text": "b", "label": "none"}]
    spec = spec_on("bert_classify", rows, source, "model.labels=[both,pet,none]")
    assert (targets_of(spec), list(spec.warnings())) == ([2, 1], [])
    assert spec.source_of("classifier.weight") is spec.source

    (dataset,) = spec_on("bert_classify", rows, source).load_split("train").datasets
    assert ["0 is pet" in note.text for note in dataset.scan_report.notes] == [True]

    for override in ("model.labels=[0,none]", "model.new_head=true"):
        spec = spec_on("bert_classify", rows, source, override)
        assert (spec.source_of("classifier.weight"), spec.source_of("pooler.dense.weight")) == (None, spec.source)
        assert "is replaced, so a new one starts from random weights" in next(spec.warnings())


@pytest.mark.parametrize("recipe", ["bert_classify", "bert_tag", "bert_pretrain"])
def test_a_missing_head_is_made_new_and_the_run_says_so(jobs, recipe, caplog):
    shorter = ["model.data.seq_length=40"] if recipe == "bert_pretrain" else []
    (step,) = take_steps(recipe, f"model.restore_from_path={jobs['Embed'].source}", *shorter)
    assert "has no" in caplog.text
    assert "random" in caplog.text
    assert all(gradient.any() for gradient in step.gradient.values())


GOOD = {
    "bert_classify": [{"text": "a", "label": "x"}, {"text": "b", "label": "y"}],
    "bert_tag": [{"tokens": ["a", "b"], "tags": ["O", "B-X"]}],
    "bert_embed": [{"query": "a", "pos_doc": "b"}],
}


@pytest.mark.parametrize(
    ("recipe", "row", "message"),
    [
        ("bert_classify", {"text": "a", "label": "z"}, "the label 'z', which training never saw"),
        ("bert_classify", {"text": " ", "label": "x"}, "the field 'text' is empty"),
        ("bert_classify", {"text": "a", "text_pair": "", "label": "x"}, "the field 'text_pair' is empty"),
        ("bert_classify", {"text": "a", "label": ["x"]}, "its label is a list"),
        ("bert_classify", {"premise": "a", "hypothesis": None, "label": "x"}, "the field 'hypothesis' is null"),
        ("bert_classify", {"body": "a", "label": "x"}, "no field 'text'"),
        ("bert_tag", {"tokens": ["a", "b"], "tags": ["O"]}, "it has 2 tokens and 1 tags"),
        ("bert_tag", {"tokens": ["a"], "tags": ["I-X"]}, "the label 'I-X', which training never saw"),
        ("bert_tag", {"tokens": [], "tags": []}, "the field 'tokens' is empty"),
        ("bert_tag", {"tokens": "a b", "tags": ["O", "O"]}, "should be a list of words"),
        ("bert_embed", {"query": "a", "pos_doc": "b", "neg_doc": ["c", ""]}, "the field 'neg_doc' is empty"),
        ("bert_embed", {"anchor": "a"}, "no field 'positive'"),
    ],
)
def test_a_bad_record_names_its_row(recipe, row, message):
    spec = spec_on(recipe, GOOD[recipe], validation=[*GOOD[recipe][:1], row])
    with pytest.raises(IsotronError, match=f"val.jsonl:2: .*{message}"):
        spec.load_split("validation")


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        ("bert_classify", "model.data.train_ds.add_eos=false", "add_eos is for prompts"),
        ("bert_classify", "model.labels=[a,a]", "name each label once"),
        ("bert_tag", "model.data.validation_ds.metric.name=rouge", "BERT generates no text"),
        ("bert_embed", "model.loss.reduction=per_token", "must be per_sample"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(recipe, override, message):
    with pytest.raises(IsotronError, match=message):
        bare_spec(recipe, override)


def test_a_pair_is_truncated_as_transformers_does():
    tokenizer = bert_tasks.wordpiece_tokenizer()
    for first, second, room in itertools.product(range(1, 9), range(1, 9), (6, 7)):
        kept = tokenizer("a " * first, "b " * second, truncation=True, max_length=room + 3).sequence_ids()
        assert longest_first([first, second], room) == [kept.count(0), kept.count(1)]


@pytest.mark.parametrize(
    ("wanted", "predicted", "precision", "recall"),
    [
        ("B-A I-A O B-B", "B-A O O B-B", 1 / 2, 1 / 2),  # A span must be exact.
        ("B-A B-A O B-B", "B-A I-A B-A B-B", 1 / 3, 1 / 3),
        ("O B-A I-A B-B", "O I-A I-A O", 1, 1 / 2),  # CoNLL lets an entity begin with I.
        ("S-A B-A E-A O", "S-A B-A E-A S-A", 2 / 3, 1),
        ("I-A E-A I-A E-A", "I-A E-A S-A E-A", 1 / 3, 1 / 2),  # Nothing goes on past an E or an S.
    ],
)
def test_entities_count_as_in_conll(wanted, predicted, precision, recall):
    labels = ["O", "B-A", "I-A", "B-B", "S-A", "E-A"]
    task = bare_spec("bert_tag", f"model.labels=[{','.join(labels)}]").task
    rows = torch.tensor([[labels.index(tag) for tag in tags.split()] for tags in (predicted, wanted)]).T
    scores = task.scores([rows])
    f1 = 2 * precision * recall / (precision + recall)
    assert [scores["precision"], scores["recall"], scores["f1"]] == pytest.approx([precision, recall, f1])


@torch.no_grad()
def test_classify_gives_transformers_outputs(jobs, caplog):
    job = jobs["Classify"]
    model = MegatronBertModel.restore_from(job.source)
    pairs = [row for row in job.valid_rows if "text_pair" in row]
    results = model.classify([row["text"] for row in pairs], [row["text_pair"] for row in pairs])
    for row, result in zip(pairs, results, strict=True):
        inputs = bert_tasks.wordpiece_tokenizer()(row["text"], row["text_pair"], truncation=True, max_length=40)
        logits = job.load()(**inputs.convert_to_tensors("pt", True)).logits[0]
        reference.assert_close(torch.tensor(result["logits"]), logits)
        assert list(result["probabilities"].values()) == pytest.approx(logits.softmax(0).tolist(), abs=1e-5)
        assert result["label"] == job.config["id2label"][int(logits.argmax())]
    assert "1 of 3 texts were truncated to 40 tokens (Text 1)" in caplog.text
    (ranked,) = MegatronBertModel.restore_from(jobs["Rerank"].source).classify(["a"], ["b"])
    assert [ranked["label"]] == ranked["logits"]
    for call, message in [
        (lambda: model.classify(["a", ""]), "Text 1: it is empty"),
        (lambda: model.tag(["a"]), "no head"),
    ]:
        with pytest.raises(IsotronError, match=message):
            call()


@torch.no_grad()
def test_tag_gives_every_word_its_tag(jobs):
    job = jobs["Tag"]
    model = MegatronBertModel.restore_from(job.source)
    logits, _ = list(job.outputs(job.load()))[1]
    from_words, from_text, long = model.tag([["Rex", "went", "home", "."], "Rex went home.", ["dog"] * 100])
    assert [each["tag"] for each in from_words] == [job.config["id2label"][i] for i in logits.argmax(1).tolist()]
    assert [each["probability"] for each in from_text] == pytest.approx(logits.softmax(1).amax(1).tolist(), abs=1e-5)
    assert [(each["start"], each["end"]) for each in from_text] == [(0, 3), (4, 8), (9, 13), (13, 14)]
    assert ["tag" in each for each in long] == [True] * 100
    assert [(each["word"], each["start"]) for each in model.tag(["在北京 Café"])[0]] == [
        ("在", 0),
        ("北", 1),
        ("京", 2),
        ("Café", 4),
    ]


@pytest.mark.parametrize("scheme", ["none", "lora"])
@torch.no_grad()
def test_a_saved_embedding_model_keeps_its_pooling_and_its_length(jobs, scheme):
    job = jobs["Embed"]
    with torch.enable_grad():
        settings = ["model.pooling=cls", "model.optim.lr=0", f"model.peft.peft_scheme={scheme}"]
        train(job.recipe, "run", *job.overrides, *settings)
    texts = ["the cat", "a " * 2 * MAX_LENGTH]
    expected = torch.cat([job.load()(**job.encode(text)).last_hidden_state[:, 0] for text in texts])
    ours = MegatronBertModel.restore_from("run/model").embed(texts)
    reference.assert_close(ours, torch.nn.functional.normalize(expected))


@pytest.mark.parametrize(
    ("recipe", "metric", "least"),
    [("bert_classify", "val_f1", 0.9), ("bert_tag", "val_f1", 0.9), ("bert_embed", "val_mrr", 0.7)],
)
def test_the_built_in_data_is_learnt(recipe, metric, least):
    settings = ["model.attention_dropout=0", "model.global_batch_size=16", "model.micro_batch_size=16"]
    train(recipe, "run", "model.num_layers=1", "model.optim.lr=1e-2", *settings)
    assert logged("run", metric)[0] < least < logged("run", metric)[50]


@pytest.mark.parametrize("recipe", ["bert_classify", "bert_tag", "bert_embed"])
def test_a_run_resumes_exactly(recipe):
    settings = ["model.num_layers=1", "model.global_batch_size=4", "trainer.max_steps=3", "trainer.limit_val_batches=1"]
    train(recipe, "whole", *settings)
    train(recipe, "resumed", *settings, "exp_manager.max_time_per_run=00:00:00:00")
    assert 3 not in logged("resumed", "reduced_train_loss")
    train(recipe, "resumed", *settings)
    assert final_weights("resumed") == final_weights("whole")


def test_adapters_carry_their_head_and_its_labels(jobs):
    source = f"model.restore_from_path={jobs['Embed'].source}"
    lora = [source, "model.peft.peft_scheme=lora", "model.optim.lr=1e-2", "trainer.max_steps=2"]
    trained = train("bert_classify", "run", *lora).classify(["the cat"])[0]
    restored = MegatronBertModel.restore_from("run/model").classify(["the cat"])[0]
    assert list(restored["probabilities"]) == ["adding", "counting", "spelling"]
    assert restored["logits"] == pytest.approx(trained["logits"], abs=1e-5)
    main(["export", "run/model", "peft", "--format", "peft"])
    rows = write_jsonl("val.jsonl", [{"text": "a", "label": "adding"}])
    for adapters in ("run/model", "peft"):
        settings = [f"model.peft.restore_from_path={adapters}", f"model.data.validation_ds.file_names=[{rows}]"]
        (again,) = bare_model("bert_classify", *lora, *settings).classify(["the cat"])
        assert again["probabilities"] == pytest.approx(trained["probabilities"], abs=1e-5)
    with pytest.raises(IsotronError, match="adapters that have another head"):
        bare_model("bert_classify", *lora, "model.peft.restore_from_path=run/model", "model.labels=[a,b,c]")


def test_a_model_is_built_from_a_recipes_keys_alone():
    model = MegatronBertModel(load_recipe("bert_tag").model).eval()
    assert model(torch.ones(2, 5, dtype=torch.long)).shape == (2, 5, 4)
    assert model.score([{"tokens": ["a"], "tags": ["O"]}]) == pytest.approx([1.386], abs=0.3)


def test_check_data_shows_the_labels(jobs, capsys):
    main(["check-data", "--config-name", "bert_tag", *jobs["Tag"].overrides])
    printed = capsys.readouterr().out
    assert "[[ r]]ex[[ w]]ent" in printed
    assert "-> B-PET O B-PLACE O" in printed
