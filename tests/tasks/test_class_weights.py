"""Class weights and record weights in BERT's tasks, against torch's own weighted losses."""

import json
from pathlib import Path

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from isotron import IsotronError
from isotron.commands.main import main
from tests.support import reference
from tests.support.bert_tasks import Classify, Embed, MultiLabel, Regress, Tag
from tests.support.ranks import CP2, PP2, SP, TP2
from tests.support.runs import QUIET, bare_model, take_steps, validate, write_jsonl

WEIGHTS = [2, 0.5, 30, 1, 3, 0.125, 5]
VALID_WEIGHTS = torch.tensor([*WEIGHTS[:2], *WEIGHTS[3:]]).double()  # The third row is masked.
BALANCED = "model.loss.class_weights=balanced"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return {job: job(tmp_path_factory.mktemp(job.__name__)) for job in (Classify, MultiLabel, Regress, Tag, Embed)}


def step_of(job, *overrides):
    return take_steps(job.recipe, *job.overrides, *overrides)[0]


def with_record_weights(job):
    rows = [row | {"weight": weight} for row, weight in zip(job.rows, WEIGHTS, strict=True)]
    path = write_jsonl(Path("weighted.jsonl").absolute(), rows)
    return [f"model.data.{split}_ds.file_names=[{path}]" for split in ("train", "validation")]


def logits_and_labels(job, model):
    logits = torch.cat([output.logits for output in job.outputs(model)])
    return logits, torch.cat([job.target(row["label"]) for row in job.valid_rows])


def expected_of(job, loss, model):
    return reference.Expected.of(loss, model, job.source, job.recipe)


def class_weights_of(job, rows, *overrides, split="train"):
    """Return the weight that the first sample of each class gets, by label."""
    files = f"model.data.train_ds.file_names=[{write_jsonl('rows.jsonl', rows)}]"
    spec = bare_model(job.recipe, *job.overrides, files, *overrides)._spec
    (dataset,) = spec.load_split(split).datasets
    samples = [sample for index in range(len(dataset)) if not (sample := dataset.sample(index, None)).is_masked]
    return {spec.architecture.head.labels[each.labels["class"][0]]: each.target_weights[0] for each in samples}


@pytest.mark.parametrize(
    ("setting", "by_class", "ranks", "layout"),
    [
        ("[0.5,4,0]", [0.5, 4, 0], 1, []),
        ("{None:4,pet:0.5}", [0.5, 4, 1], 2, ["model.micro_batch_size=1"]),
        ("[1e-200,3e-200,5e-201]", [1, 3, 0.5], 2, [TP2, SP]),
    ],
)
def test_a_classifier_has_torchs_weighted_cross_entropy(jobs, on_ranks, setting, by_class, ranks, layout):
    job = jobs[Classify]
    model = job.load()
    loss = cross_entropy(*logits_and_labels(job, model), weight=torch.tensor(by_class).double())
    expected_of(job, loss, model).check(
        on_ranks(ranks, step_of, job, f"model.loss.class_weights={setting}", *layout)[0]
    )


def test_a_tagger_has_torchs_weighted_cross_entropy_per_token(jobs, on_ranks):
    job = jobs[Tag]
    model = job.load()
    logits, labels = map(torch.cat, zip(*job.outputs(model), strict=True))
    loss = cross_entropy(logits, labels, weight=len(labels) / (4 * labels.bincount().double()))
    expected_of(job, loss, model).check(on_ranks(2, step_of, job, BALANCED, "model.loss.reduction=per_token", CP2)[0])


def test_a_taggers_words_have_their_rows_weight_and_their_tags(jobs):
    job = jobs[Tag]
    model = job.load()
    by_class = torch.tensor([0.25, 2, 0, 9]).double()
    total = divisor = 0
    for weight, (logits, labels) in zip(VALID_WEIGHTS, job.outputs(model), strict=True):
        total += weight * cross_entropy(logits, labels, weight=by_class, reduction="sum") / len(labels)
        divisor += weight * by_class[labels].mean()
    overrides = [*with_record_weights(job), "model.loss.class_weights=[0.25,2,0,9]"]
    expected_of(job, total / divisor, model).check(step_of(job, *overrides, "model.data.packed_sequence=false"))


def test_several_labels_have_torchs_pos_weight(jobs, on_ranks):
    job = jobs[MultiLabel]
    model = job.load()
    logits, labels = logits_and_labels(job, model)
    ratios = (VALID_WEIGHTS @ (1 - labels)) / (VALID_WEIGHTS @ labels)
    losses = binary_cross_entropy_with_logits(logits, labels, pos_weight=ratios, reduction="none").mean(1)
    expected = expected_of(job, VALID_WEIGHTS @ losses / VALID_WEIGHTS.sum(), model)
    expected.check(on_ranks(2, step_of, job, *with_record_weights(job), BALANCED, PP2)[0])


def test_a_querys_weight_scales_its_own_term(jobs, on_ranks):
    job = jobs[Embed]
    model = job.load()
    queries, positives, negatives = job.texts()
    documents = [*positives, *negatives]
    vectors = job.embed(model, documents)
    losses = []
    for own, (query, vector) in enumerate(zip(queries, job.embed(model, queries), strict=True)):
        wrong = [number for number, document in enumerate(documents) if job.is_wrong(query, document)]
        losses.append(-(job.scale * job.similarity(vector, vectors[[own, *wrong]])).log_softmax(0)[0])
    expected = expected_of(job, VALID_WEIGHTS @ torch.stack(losses) / VALID_WEIGHTS.sum(), model)
    expected.check(on_ranks(2, step_of, job, *with_record_weights(job))[0])


@pytest.mark.parametrize("kind", [Classify, MultiLabel])
@torch.no_grad()
def test_only_the_validation_loss_is_weighted(jobs, kind):
    job = jobs[kind]
    logits, labels = logits_and_labels(job, job.load())
    by_class = torch.tensor([0.5, 4, 2]).double()
    if kind is Classify:
        own = cross_entropy(logits, labels, reduction="none")
        weights, losses = VALID_WEIGHTS * by_class[labels], own
    else:
        own = binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1)
        weights = VALID_WEIGHTS
        losses = binary_cross_entropy_with_logits(logits, labels, pos_weight=by_class, reduction="none").mean(1)
    settings = [*with_record_weights(job), "model.loss.class_weights=[0.5,4,2]", "model.global_batch_size=2"]
    settings.append("write_sample_losses=true")
    main(["validate", "--config-name", job.recipe, *QUIET, *job.overrides, *settings, "exp_manager.explicit_log_dir=v"])
    metrics, *rows = (
        json.loads(line)
        for name in ("metrics.jsonl", "sample_losses.jsonl")
        for line in next(Path("v").rglob(name)).read_text().splitlines()
    )
    plain = validate(job.recipe, *job.overrides)
    assert metrics["val_loss"] == pytest.approx((weights @ losses / weights.sum()).item(), reference.TOLERANCE)
    assert (metrics["val_accuracy"], metrics["val_f1"]) == (plain["val_accuracy"], plain["val_f1"])
    assert sorted(row["loss"] for row in rows if row["tokens"]) == pytest.approx(sorted(own.tolist()), 1e-5)


def test_balanced_counts_the_valid_training_rows_with_their_weights(jobs):
    rows = [{"text": "a", "label": "pet"}] * 4 + [{"text": "b", "label": "pet", "weight": 2}]
    rows += [{"text": "c", "label": "none"}] * 2 + [{"text": "d", "label": "both", "train": False}]
    weights = class_weights_of(jobs[Classify], rows, BALANCED, split="validation")
    assert weights == pytest.approx({"pet": 8 / (2 * 6), "none": 8 / (2 * 2), "both": 1})


def test_balanced_leaves_out_the_rows_that_are_held_out(jobs):
    rows = [{"text": f"a {'b' * number}", "label": "none" if number % 4 else "pet"} for number in range(18)]
    files = [
        f"model.data.train_ds.file_names=[{write_jsonl('rows.jsonl', rows)}]",
        "model.data.validation_fraction=0.4",
    ]
    job = jobs[Classify]
    spec = bare_model(job.recipe, *job.overrides, *files, "model.data.validation_ds.file_names=null", BALANCED)._spec
    (training,), (held_out,) = (spec.load_split(split).datasets for split in ("train", "validation"))
    labels = [training.sample(index, None).labels["class"][0] for index in range(len(training))]
    assert len(labels) < len(rows)
    for sample in (held_out.sample(index, None) for index in range(len(held_out))):
        expected = len(labels) / (2 * labels.count(sample.labels["class"][0]))
        assert sample.target_weights.tolist() == pytest.approx([expected])


def test_balanced_counts_rows_as_often_as_their_files_are_sampled(jobs):
    common = write_jsonl("common.jsonl", [{"text": "a", "label": "pet"}] * 9)
    rare = write_jsonl("rare.jsonl", [{"text": "b", "label": "none"}])
    mix = [
        f"model.data.train_ds.file_names=[{common},{rare}]",
        "model.data.train_ds.concat_sampling_probabilities=[0.2,0.8]",
    ]
    weights = class_weights_of(jobs[Classify], [], *mix, BALANCED, split="validation")
    assert weights == pytest.approx({"pet": 1 / (2 * 0.2), "none": 1 / (2 * 0.8), "both": 1})


def test_a_run_and_check_data_name_the_weights(jobs, capsys):
    job = jobs[Classify]
    path = write_jsonl("rows.jsonl", [{"text": "a", "label": "pet"}] * 19 + [{"text": "b", "label": "none"}])
    settings = [*job.overrides, f"model.data.train_ds.file_names=[{path}]", "model.global_batch_size=8", BALANCED]
    for command, *more in (["check-data"], ["train", "trainer.max_steps=1", "trainer.limit_val_batches=0"]):
        main([command, "--config-name", job.recipe, *QUIET, *settings, *more])
        output = "".join(capsys.readouterr())
        assert "Class weights: pet 0.526, none 10, both 1" in output


def test_a_list_follows_the_order_of_the_configured_labels(jobs):
    job = jobs[Classify]
    weights = class_weights_of(job, job.rows, "model.labels=[both,pet,none]", "model.loss.class_weights=[1,2,3]")
    assert weights == {"both": 1, "pet": 2, "none": 3}


def test_a_label_column_called_weight_is_no_loss_weight(jobs):
    rows = [{"text": "a", "weight": number} for number in (0, 1, 2)]
    settings = ["model.new_head=true", "model.data.train_ds.label_key=weight", "model.loss.class_weights={0:5}"]
    assert class_weights_of(jobs[Classify], rows, *settings) == {"0": 5, "1": 1, "2": 1}


@pytest.mark.parametrize(
    ("kind", "setting", "message"),
    [
        (Classify, "[1,2]", "has 2 weights, but should have 3, for the labels pet, none, both in that order"),
        (Classify, "{pets:2}", "names 'pets', but the labels are pet, none, both. Did you mean"),
        (Classify, "{pet:2,PET:3}", "names the label 'pet' twice"),
        (Classify, "[0,0,0]", "gives every label a weight of 0"),
        (Classify, "[1,-1,1]", r"is \[1, -1, 1\], but should be balanced, or numbers of 0 or more"),
        (Classify, "[1,nan,1]", "is .*, but should be balanced, or"),
        (Classify, "auto", "is 'auto', but should be balanced, or"),
        (MultiLabel, "{pet:1e30}", "gives 'pet' a weight of 1e.30, but the limit"),
        (Regress, "balanced", "has no meaning for regression"),
        (Embed, "balanced", "is for bert_classify and bert_tag"),
    ],
)
def test_bad_class_weights_are_refused_by_name(jobs, kind, setting, message):
    job = jobs[kind]
    with pytest.raises(IsotronError, match=f"model.loss.class_weights {message}"):
        bare_model(job.recipe, *job.overrides, f"model.loss.class_weights={setting}")._spec.load_split("train")


def test_class_weights_are_refused_without_classes_or_rows_to_count(jobs):
    with pytest.raises(IsotronError, match="class_weights is for bert_classify and bert_tag"):
        bare_model("gpt_sft", BALANCED)
    job = jobs[Classify]
    spec = bare_model(job.recipe, *job.overrides, BALANCED, "model.data.train_ds.file_names=null")._spec
    with pytest.raises(IsotronError, match="balanced counts the labels of the training data, and there is none"):
        spec.load_split("validation")


def test_changed_class_weights_are_changed_data(jobs):
    job = jobs[Classify]
    settings = ("null", "{pet:2}", "[2,1,1]", "[2,1,3]")
    models = [bare_model(job.recipe, *job.overrides, f"model.loss.class_weights={each}") for each in settings]
    plain, mapping, listed, other = (model._runtime.data for model in models)
    listed.require_same_run(mapping.identity, "last")
    for before, now in ((plain, mapping), (mapping, other), (other, plain)):
        with pytest.raises(IsotronError, match="resume_on_changed_data=true"):
            now.require_same_run(before.identity, "last")
        now.require_same_run(before.identity, "last", True)
