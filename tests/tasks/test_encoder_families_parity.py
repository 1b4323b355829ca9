"""A training step of DistilBERT, MPNet and ModernBERT against transformers, at each kind of layout."""

from functools import cache

import pytest

from isotron.training.callbacks.probe import relative_error
from tests.support import reference
from tests.support.encoder_families import JOBS
from tests.support.pretend_runs import second_step
from tests.support.ranks import CP2, DISTRIBUTED, INTERLEAVED, PP2, RECOMPUTE, SP, TP2
from tests.support.runs import bare_model, only_on_cpu, take_steps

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


@pytest.mark.parametrize(
    ("name", "task", "ranks", "overrides"),
    [
        ("distilbert", "Classify", 1, [PADDED]),
        ("distilbert", "Pretrain", 2, [TP2, SP]),
        ("mpnet", "Classify", 1, []),
        ("mpnet", "Classify", 2, [CP2, PADDED]),
        ("mpnet", "Tag", 2, [TP2, SP, SELECTIVE]),
        ("mpnet", "Tag", 2, [*OVERLAP, RECOMPUTE]),
        ("mpnet", "Embed", 2, [PP2, INTERLEAVED, RECOMPUTE]),
        ("mpnet", "Pretrain", 2, [PP2, PADDED]),
        ("modernbert", "Classify", 1, [PADDED]),
        ("modernbert", "Classify", 2, [CP2]),
        ("modernbert", "Pretrain", 2, [PP2, INTERLEAVED, RECOMPUTE]),
        ("modernbert-unusual", "Classify", 1, []),
        ("modernbert-unusual", "Tag", 2, [CP2, PADDED]),
        ("modernbert-unusual", "Pretrain", 2, [TP2, SP]),
        ("modernbert-untied", "Embed", 1, []),
    ],
)
def test_loss_and_gradient_equal_transformers(job_of, expected, on_ranks, name, task, ranks, overrides):
    job = job_of(name, task)
    expected(job).check(on_ranks(ranks, step_of, job, *overrides)[0])


@pytest.mark.parametrize("name", ["mpnet", "modernbert"])
def test_dropout_follows_no_split(job_of, expected, on_ranks, name):
    job = job_of(name, "Classify")
    whole = step_of(job, *DROPOUT, "model.micro_batch_size=7")
    assert relative_error(whole.gradient, expected(job).gradient) > 0.1
    reference.Expected(whole.loss, whole.gradient).check(on_ranks(2, step_of, job, *DROPOUT, CP2)[0])


@pytest.mark.parametrize(
    ("name", "task", "overrides", "hidden", "head"),
    [
        ("distilbert", "Classify", [], 0.1, 0.2),
        ("distilbert", "Tag", [], 0.1, 0.1),
        ("distilbert", "Classify", ["model.hidden_dropout=0.05"], 0.05, 0.05),
        ("modernbert", "Classify", ["model.classifier_dropout=0.3"], 0.0, 0.3),
    ],
)
def test_a_head_has_its_familys_dropout_unless_one_is_set(job_of, name, task, overrides, hidden, head):
    job = job_of(name, task)
    given = [each for each in job.overrides if "dropout" not in each]
    (network,) = bare_model(job.recipe, *given, *overrides)._runtime.engine.chunks
    assert (network.embedding_dropout.prob, network.head_dropout.prob) == (hidden, head)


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
        ("modernbert", 1, [], {"fp32_flash": True, "transformer_engine": True}),
        ("modernbert", 2, [CP2], {"fp32_flash": True}),
    ],
)
def test_a_gpus_kernels_take_the_same_step(job_of, expected, on_ranks, name, ranks, overrides, options):
    job = job_of(name, "Classify")
    engine = ["model.transformer_engine=true"] * ("transformer_engine" in options)
    step, backend = on_ranks(ranks, gpu_step_of, job, *overrides, *engine, **options)[0]
    expected(job).check(step)
    assert ("attention" in backend.fused_kernels) == ("fp32_flash" in options)
    assert backend.transformer_engine_attention == bool(engine)
