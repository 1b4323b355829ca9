"""A training step of DistilBERT, MPNet and ModernBERT against transformers, at each kind of layout."""

import shutil
from functools import cache
from pathlib import Path

import pytest
from torch.nn import functional

from isotron.models import MegatronBertModel
from isotron.nn.dropout import Mask
from isotron.runs.stored_run import read_chosen
from isotron.training.callbacks.probe import relative_error
from tests.convert.encoders import edit_json
from tests.support import reference
from tests.support.encoder_families import JOBS
from tests.support.pretend_runs import second_step
from tests.support.ranks import CP2, DISTRIBUTED, INTERLEAVED, PP2, RECOMPUTE, SP, TP2
from tests.support.runs import bare_model, logged, only_on_cpu, take_steps, train

PADDED = "model.data.packed_sequence=false"
SELECTIVE = "model.activations_checkpoint_granularity=selective"
OVERLAP = [DISTRIBUTED, "model.optim.overlap_grad_sync=true", "model.micro_batch_size=1"]
DROPOUT = ["model.hidden_dropout=0.2", "model.attention_dropout=0.2"]


@pytest.fixture(scope="module")
def job_of(tmp_path_factory):
    return cache(lambda name, task: JOBS[task](name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def expected():
    return cache(lambda job: job.expected_step())


def step_of(job, *overrides):
    return take_steps(job.recipe, *job.overrides, *overrides)[0]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "task", "ranks", "overrides"),
    [
        ("distilbert", "Classify", 1, [PADDED]),
        slow("distilbert", "Pretrain", 2, [TP2, SP]),
        slow("mpnet", "Classify", 1, []),
        ("mpnet", "Classify", 2, [CP2, PADDED]),
        ("mpnet", "Tag", 2, [TP2, SP, SELECTIVE]),
        ("mpnet", "Tag", 2, [*OVERLAP, RECOMPUTE]),
        ("mpnet", "Embed", 2, [PP2, INTERLEAVED, RECOMPUTE]),
        slow("mpnet", "Pretrain", 2, [PP2, PADDED]),
        slow("modernbert", "Classify", 1, [PADDED]),
        ("modernbert", "Classify", 2, [CP2]),
        ("modernbert", "Pretrain", 2, [PP2, INTERLEAVED, RECOMPUTE]),
        slow("modernbert-unusual", "Classify", 1, []),
        ("modernbert-unusual", "Tag", 2, [CP2, PADDED]),
        ("modernbert-unusual", "Pretrain", 2, [TP2, SP]),
        slow("modernbert-untied", "Embed", 1, []),
    ],
)
def test_loss_and_gradient_equal_transformers(job_of, expected, on_ranks, name, task, ranks, overrides):
    job = job_of(name, task)
    expected(job).check(on_ranks(ranks, step_of, job, *overrides)[0])


@pytest.mark.parametrize(
    ("name", "layout"), [("mpnet", [CP2]), ("modernbert", [TP2, SP]), slow("modernbert", [CP2, RECOMPUTE])]
)
def test_dropout_follows_no_split(job_of, expected, on_ranks, name, layout):
    job = job_of(name, "Classify")
    whole = step_of(job, *DROPOUT, "model.micro_batch_size=7")
    assert relative_error(whole.gradient, expected(job).gradient) > 0.1
    reference.Expected(whole.loss, whole.gradient).check(on_ranks(2, step_of, job, *DROPOUT, *layout)[0])


def without_dropout_keys(job):
    return [each for each in job.overrides if "_dropout=" not in each]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("distilbert", {"dropout": 0.15, "attention_dropout": 0.3, "seq_classif_dropout": 0.4}),
        ("mpnet", {"hidden_dropout_prob": 0.15, "attention_probs_dropout_prob": 0.3}),
        (
            "modernbert",
            {"embedding_dropout": 0.1, "mlp_dropout": 0.1, "attention_dropout": 0.3, "classifier_dropout": 0.4},
        ),
    ],
)
def test_dropout_is_where_transformers_has_it(name, fields, tmp_path, monkeypatch):
    ours, theirs = {}, []
    widths = {32: "hidden states", 48: "inside the MLP"}

    def record_ours(mask, values, first_channel=0):
        ours.setdefault(mask.seed, (mask.prob, widths.get(values.shape[-1], "attention")))
        return values

    def record_theirs(values, p, *_, **__):
        theirs.extend([(p, widths.get(values.shape[-1], "attention"))] if p else [])
        return values

    job = JOBS["Classify"](name, tmp_path)
    edit_json(job.source / "config.json", **fields)
    monkeypatch.setattr(Mask, "apply", record_ours)
    monkeypatch.setattr(functional, "dropout", record_theirs)
    take_steps(job.recipe, *without_dropout_keys(job))
    job.model_class.from_pretrained(job.source, attn_implementation="eager").train()(**job.encode("the cat"))
    assert list(ours.values()) == theirs


@pytest.mark.parametrize(
    ("name", "task", "overrides", "probs"),
    [
        ("distilbert", "Classify", [], (0.1, 0.1, 0.2)),
        ("distilbert", "Tag", [], (0.1, 0.1, 0.1)),
        ("distilbert", "Classify", ["model.hidden_dropout=0.05"], (0.05, 0.1, 0.05)),
        ("modernbert", "Classify", [], (0, 0, 0)),
        ("modernbert", "Classify", ["model.classifier_dropout=0.3"], (0, 0, 0.3)),
    ],
)
def test_a_saved_model_has_its_familys_dropout_unless_one_is_set(job_of, name, task, overrides, probs):
    job = job_of(name, task)
    MegatronBertModel.restore_from(str(job.source)).save_to("saved")
    model = bare_model(job.recipe, *without_dropout_keys(job), "model.restore_from_path=saved", *overrides)
    (network,) = model._runtime.engine.chunks
    assert (network.embedding_dropout.prob, network.config.attention_dropout, network.head_dropout.prob) == probs


def test_a_run_keeps_its_heads_dropout_after_its_starting_weights_are_gone(tmp_path):
    job = JOBS["Classify"]("distilbert", tmp_path)
    edit_json(job.source / "config.json", seq_classif_dropout=0.4)
    train(job.recipe, "run", *without_dropout_keys(job), "trainer.max_steps=1")
    shutil.rmtree(job.source)
    train(job.recipe, "run", *without_dropout_keys(job), "trainer.max_steps=2")
    assert list(logged("run", "reduced_train_loss")) == [1, 2]
    assert read_chosen(Path("run"))["model.classifier_dropout"] == 0.4


def gpu_step_of(job, *overrides, **options):
    outcome = second_step(job.recipe, *job.overrides, *overrides, **options)
    assert not outcome.faults
    return outcome.step, outcome.backend


@only_on_cpu
@pytest.mark.parametrize(
    ("name", "ranks", "overrides", "options"),
    [
        ("mpnet", 1, [], {}),
        ("modernbert-unusual", 1, [], {"fp32_flash": True}),
        slow("modernbert", 1, [], {"fp32_flash": True, "transformer_engine": True}),
        slow("modernbert", 2, [CP2], {"fp32_flash": True}),
    ],
)
def test_a_gpus_kernels_take_the_same_step(job_of, expected, on_ranks, name, ranks, overrides, options):
    job = job_of(name, "Classify")
    engine = ["model.transformer_engine=true"] * ("transformer_engine" in options)
    step, backend = on_ranks(ranks, gpu_step_of, job, *overrides, *engine, **options)[0]
    expected(job).check(step)
    assert ("attention" in backend.fused_kernels) == ("fp32_flash" in options)
    assert backend.transformer_engine_attention == bool(engine)
