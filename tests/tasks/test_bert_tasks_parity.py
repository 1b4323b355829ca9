"""Classifying, tagging and embedding against transformers, at each kind of layout."""

from functools import cache

import numpy as np
import pytest
import torch

from isotron.training.callbacks.probe import relative_error
from tests.support import reference
from tests.support.bert_tasks import JOBS
from tests.support.covering import pairs, rotating_pairs
from tests.support.ranks import CP2, DISTRIBUTED, INTERLEAVED, PP2, RECOMPUTE, SP, TP2
from tests.support.runs import take_steps, validate

PADDED = "model.data.packed_sequence=false"
LAYOUTS = {
    "DP2 distributed optimizer": [DISTRIBUTED, "model.optim.overlap_grad_sync=true", "model.micro_batch_size=1"],
    "TP2 SP": [TP2, SP],
    "PP2 interleaved recompute": [PP2, INTERLEAVED, RECOMPUTE],
    "CP2": [CP2],
    "CP2 padded": [CP2, PADDED],
}
# Every kind of head meets context ranks, and embeddings meet every layout, since their loss spans the whole batch.
QUICK_LAYOUTS = {
    "Classify": ["TP2 SP", "CP2 padded"],
    "MultiLabel": ["PP2 interleaved recompute"],
    "Tag": ["DP2 distributed optimizer", "TP2 SP", "CP2"],
    "Embed": ["DP2 distributed optimizer", "PP2 interleaved recompute", "CP2 padded"],
    "EmbedWithPrompts": ["TP2 SP", "CP2"],
}
SPLITS = {"micro-batch 1": ["model.micro_batch_size=1"], "padded": ["model.micro_batch_size=7", PADDED]}
MAIN_JOBS = ["Classify", "Tag", "Embed"]
LORA = ["model.peft.peft_scheme=lora", "model.peft.lora_tuning={target_modules:[all],row_init_method:xavier}"]
DROPOUT = ["model.hidden_dropout=0.2", "model.attention_dropout=0.2"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return {name: job(tmp_path_factory.mktemp(name)) for name, job in JOBS.items()}


def step_of(job, *overrides):
    return take_steps(job.recipe, *job.overrides, *overrides)[0]


def metrics_of(job, *overrides):
    return validate(job.recipe, *job.overrides, *overrides)


@pytest.fixture(scope="module")
def metrics_on_one_rank(jobs):
    return cache(lambda name: metrics_of(jobs[name]))


@pytest.fixture(scope="module")
def expected(jobs):
    return cache(lambda name: jobs[name].expected_step())


@pytest.mark.parametrize(("name", "split"), rotating_pairs(JOBS, SPLITS))
def test_loss_and_gradient_equal_transformers(jobs, expected, name, split):
    expected(name).check(step_of(jobs[name], *SPLITS[split]))


@pytest.mark.parametrize(("name", "layout"), pairs(LAYOUTS, QUICK_LAYOUTS))
def test_no_layout_changes_the_step_or_the_metrics(jobs, expected, metrics_on_one_rank, on_ranks, name, layout):
    whole = metrics_on_one_rank(name)
    assert whole["val_loss"] == pytest.approx(expected(name).loss, rel=reference.TOLERANCE)
    assert (whole["val_samples"], whole["val_masked_samples"]) == (6, 1)
    expected(name).check(on_ranks(2, step_of, jobs[name], *LAYOUTS[layout])[0])
    for metrics in on_ranks(2, metrics_of, jobs[name], *LAYOUTS[layout]):
        assert metrics == pytest.approx(whole, rel=reference.TOLERANCE)


@pytest.mark.parametrize("name", MAIN_JOBS)
def test_dropout_follows_no_split(jobs, expected, on_ranks, name):
    whole = step_of(jobs[name], *DROPOUT, "model.micro_batch_size=7")
    assert relative_error(whole.gradient, expected(name).gradient) > 0.1
    reference.Expected(whole.loss, whole.gradient).check(on_ranks(2, step_of, jobs[name], *DROPOUT, CP2)[0])


@pytest.mark.parametrize(("name", "heads"), [("Classify", 4), ("Tag", 2), ("Embed", 0)])
def test_lora_trains_the_adapters_and_the_head(jobs, on_ranks, name, heads):
    whole = step_of(jobs[name], *LORA)
    others = [key for key in whole.gradient if ".lora_" not in key]
    assert len(others) == heads
    assert all(key.startswith(("classifier.", "pooler.")) for key in others)
    reference.Expected(whole.loss, whole.gradient).check(on_ranks(2, step_of, jobs[name], *LORA, TP2)[0])


def test_the_replay_has_the_first_pass_dropout(jobs):
    """The gradient must be that of the logged loss, which a finite difference of that loss shows."""
    job = jobs["Embed"]
    step = step_of(job, *DROPOUT)
    name = "embedding.layernorm.bias"
    direction = step.gradient[name] / step.gradient[name].norm()
    losses = []
    for distance in (0.01, -0.01):
        model = job.load().float()
        model.embeddings.LayerNorm.bias.data += distance * direction
        model.save_pretrained("moved")
        moved = ["model.restore_from_path=moved", f"model.tokenizer.type={job.source}"]
        losses.append(step_of(job, *DROPOUT, *moved).loss)
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(float(step.gradient[name].norm()), rel=2e-3)


def f1(predicted, wanted):
    """Return the F1 score of two sets."""
    return 2 * len(predicted & wanted) / (len(predicted) + len(wanted))


@torch.no_grad()
def test_a_classifier_reports_the_whole_set_whatever_the_batch(jobs):
    for name in ("Classify", "MultiLabel"):
        job = jobs[name]
        logits = torch.cat([output.logits for output in job.outputs(job.load())])
        wanted = torch.cat([job.target(row["label"]) for row in job.valid_rows])
        predicted = logits > 0
        if name == "Classify":
            predicted, wanted = (torch.eye(3)[each] for each in (logits.argmax(1), wanted))
        by_label = [f1(*({*each[:, i].nonzero()[:, 0].tolist()} for each in (predicted, wanted))) for i in range(3)]
        metrics = metrics_of(job, "model.global_batch_size=2")
        assert metrics["val_accuracy"] == pytest.approx(float((predicted == wanted).all(1).double().mean()))
        assert metrics["val_f1"] == pytest.approx(np.mean(by_label))
        assert 0 < metrics["val_f1"] < 1

    job = jobs["Regress"]
    pair = [[output.logits.item() for output in job.outputs(job.load())], [row["label"] for row in job.valid_rows]]
    metrics = metrics_of(job, "model.global_batch_size=2")
    assert metrics["val_pearson"] == pytest.approx(np.corrcoef(pair)[0, 1], abs=1e-4)
    assert metrics["val_spearman"] == pytest.approx(np.corrcoef(np.argsort(np.argsort(pair)))[0, 1], abs=1e-4)


@torch.no_grad()
def test_a_tagger_reports_its_accuracy_by_word(jobs):
    job = jobs["Tag"]
    right = torch.cat([logits.argmax(1) == labels for logits, labels in job.outputs(job.load())])
    metrics = metrics_of(job, "model.global_batch_size=2")
    assert (metrics["val_tokens"], metrics["val_accuracy"]) == (len(right), pytest.approx(right.double().mean().item()))


@pytest.mark.parametrize("name", ["Embed", "EmbedWithPrompts", "EmbedByDistance"])
@torch.no_grad()
def test_each_query_searches_the_whole_set(jobs, name):
    job = jobs[name]
    model = job.load()
    queries, positives, negatives = job.texts()
    ranks = []
    for query in set(queries):
        right = {text for own, text in zip(queries, positives, strict=True) if own == query}
        corpus = sorted(right | {text.lower() for text in (*positives, *negatives) if job.is_wrong(query, text)})
        (vector,) = job.embed(model, [query], job.prompts[0])
        order = job.similarity(vector, job.embed(model, corpus, job.prompts[1])).argsort(descending=True).tolist()
        ranks.append(np.array([rank for rank, i in enumerate(order, start=1) if corpus[i] in right]))
    metrics = metrics_of(job, "model.global_batch_size=2", "model.recall_at=[1,3]")
    assert metrics["val_mrr"] == pytest.approx(np.mean([1 / own.min() for own in ranks]))
    for k in (1, 3):
        assert metrics[f"val_recall_at_{k}"] == pytest.approx(np.mean([(own <= k).mean() for own in ranks]))
