"""Mixtures of experts: no split changes the routers' losses, and a run goes on at any expert layout."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from isotron import IsotronError
from isotron.configs.job import parse_job
from isotron.nn.feed_forward import Router
from isotron.runs.identity import job_id
from isotron.training.callbacks.probe import GradientProbe, relative_error
from tests.support import balancing, families, reference
from tests.support.composing import load_recipe
from tests.support.covering import pairs, slow_except
from tests.support.ranks import CP2, DISTRIBUTED, INTERLEAVED, PP2, RECOMPUTE, SP, TP2
from tests.support.runs import BRANCHING_ROWS, UNEVEN_ROWS, bare_model, logged, on_rows, take_steps, train, write_jsonl
from tests.support.tasks import Neva

EP2 = "model.expert_model_parallel_size=2"
OVERLAP = [
    "model.optim.overlap_grad_sync=true",
    "model.optim.overlap_param_sync=true",
    "model.optim.bucket_cap_mb=0.01",
]
LAYOUTS = {
    "one sample at a time": (1, ["model.micro_batch_size=1"]),
    "padded": (1, ["model.micro_batch_size=4", "model.data.packed_sequence=false"]),
    "one micro-batch": (1, ["model.micro_batch_size=10", RECOMPUTE]),
    "DP2": (2, []),
    "DP2, a micro-batch each": (2, ["model.micro_batch_size=5", RECOMPUTE]),
    "EP2": (2, [EP2, "model.micro_batch_size=3"]),
    "TP2": (2, [TP2]),
    "CP2 padded": (2, [CP2, "model.data.packed_sequence=false"]),
    "PP2 interleaved recompute": (2, [PP2, INTERLEAVED, RECOMPUTE]),
    "EP4": (4, ["model.expert_model_parallel_size=4", "model.micro_batch_size=1"]),
    "EP2 x TP2 SP": (4, [EP2, TP2, SP]),
    "EP2 x PP2 recompute": (4, [EP2, PP2, RECOMPUTE]),
    "EP2 over CP2 x DP2, distributed optimizer": (4, [EP2, CP2, DISTRIBUTED, *OVERLAP]),
}
FORMS = {"global": "aux_loss", "per sample": "seq_aux_loss"}
ROWS = {"uneven": UNEVEN_ROWS, "shared": BRANCHING_ROWS}
CASES = {f"{form}, {rows}": (form, rows) for form in FORMS for rows in ROWS}
QUICK_CASES = {
    "one sample at a time": ["global, uneven", "per sample, uneven"],
    "padded": ["global, shared", "per sample, uneven"],
    "one micro-batch": ["global, uneven", "per sample, shared"],
    "DP2": ["global, uneven"],
    "DP2, a micro-batch each": ["global, shared"],
    "EP2": ["global, shared", "per sample, uneven"],
    "TP2": ["global, uneven"],
    "CP2 padded": ["per sample, uneven"],
    "PP2 interleaved recompute": ["global, shared"],
    "EP4": ["global, uneven"],
    "EP2 x TP2 SP": ["per sample, shared"],
    "EP2 x PP2 recompute": ["per sample, shared"],
    "EP2 over CP2 x DP2, distributed optimizer": ["global, uneven"],
}
LORA = ["model.peft.peft_scheme=lora", "model.peft.lora_tuning={target_modules:[mlp],row_init_method:xavier}"]
DROPOUT = ["model.hidden_dropout=0.2"]
RUN_LAYOUTS = {"EP2 x TP2": [EP2, TP2], "EP2 x DP2": [EP2, DISTRIBUTED], "EP2 x PP2": [EP2, PP2, DISTRIBUTED]}


@pytest.fixture(scope="module")
def neva(folder):
    """The language model is frozen, so a micro-batch without pictures needs no gradient for its own sake."""
    language = families.save("mixtral", folder / "mixtral", max_position_embeddings=512)
    frozen = [f"model.mm_cfg.llm.from_pretrained={language}", "model.mm_cfg.llm.freeze=true"]
    return [
        *Neva(folder / "neva").data,
        *frozen,
        "model.global_batch_size=7",
        f"model.moe_aux_loss_coeff={balancing.COEFF}",
    ]


def neva_step(*overrides):
    return take_steps("neva_sft", *overrides)[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    for name, rows in ROWS.items():
        write_jsonl(folder / f"{name}.jsonl", rows)
    balancing.save_model(folder / "model")
    return folder


def one_step(folder, form, rows, *layout):
    probe = GradientProbe()
    model = bare_model(
        "gpt_sft",
        f"model.restore_from_path={folder / 'model'}",
        *on_rows(folder / f"{rows}.jsonl", len(ROWS[rows])),
        f"model.moe_router_load_balancing_type={FORMS[form]}",
        f"model.moe_aux_loss_coeff={balancing.COEFF}",
        f"model.moe_z_loss_coeff={balancing.Z_COEFF}",
        f"model.data.share_prefixes={rows == 'shared'}",
        *("trainer.max_steps=1", "trainer.limit_val_batches=0", "model.micro_batch_size=2", *layout),
        callbacks=[probe],
    )
    model.trainer.fit(model)
    return probe.steps[0], model._run.metrics.latest


def whole_run(folder, name, *overrides):
    """Train from random weights. The first stage has no experts, and each epoch ends with a batch of one sample."""
    shape = ["model.num_moe_experts=4", "model.moe_layer_freq=[0,0,1,1]", "model.moe_ffn_hidden_size=16"]
    settings = [
        "model.moe_aux_loss_coeff=0.1",
        "model.optim.lr=1e-3",
        "model.optim.eps=1e-4",
        "model.micro_batch_size=1",
    ]
    settings += ["trainer.max_steps=4", "trainer.val_check_interval=4"]
    settings += ["model.data.validation_ds={write_predictions_to_file:true,tokens_to_generate:4}"]
    train("gpt_sft", folder / name, *on_rows(folder / "uneven.jsonl", 3), *shape, *settings, *overrides)


def first_steps(folder, name, *layout):
    for _ in range(2):  # One step each time.
        whole_run(folder, name, "exp_manager.max_time_per_run=00:00:00:00", *layout)


@pytest.fixture(scope="module")
def expected(folder):
    return cache(lambda form, rows: balancing.expected_step(folder / "model", ROWS[rows], form == "per sample"))


@pytest.fixture(scope="module")
def plain_run(folder):
    whole_run(folder, "plain", "model.micro_batch_size=3")
    return folder / "plain"


@pytest.mark.parametrize(("name", "case"), pairs(CASES, {name: QUICK_CASES[name] for name in LAYOUTS}))
def test_the_gradient_and_the_routers_metrics_equal_one_batch_in_transformers(on_ranks, folder, expected, name, case):
    ranks, layout = LAYOUTS[name]
    step, metrics = expected(*CASES[case])
    by_rank = on_ranks(ranks, one_step, folder, *CASES[case], *layout)
    step.check(by_rank[0][0])
    for _, logged_metrics in by_rank:
        assert {key: logged_metrics[key] for key in metrics} == pytest.approx(metrics, rel=reference.TOLERANCE)


@pytest.mark.parametrize("extra", [LORA, DROPOUT], ids=["LoRA", "dropout"])
def test_adapters_on_experts_and_dropout_follow_no_split(on_ranks, folder, extra):
    whole, _ = one_step(folder, "global", "uneven", *extra, "model.micro_batch_size=10")
    assert all(gradient.any() for gradient in whole.gradient.values())
    split, _ = on_ranks(4, one_step, folder, "global", "uneven", *extra, EP2, TP2, DISTRIBUTED)[0]
    reference.Expected(whole.loss, whole.gradient).check(split)


@pytest.mark.parametrize("name", slow_except([*RUN_LAYOUTS, "resumed"], ["EP2 x TP2", "EP2 x PP2", "resumed"]))
def test_a_run_from_random_weights_logs_answers_and_saves_what_one_process_does(on_ranks, folder, plain_run, name):
    if name == "resumed":
        on_ranks(4, first_steps, folder, name, EP2, DISTRIBUTED)
    on_ranks(4, whole_run, folder, name, *RUN_LAYOUTS.get(name, ["model.expert_model_parallel_size=4"]))
    run = folder / name
    for metric in ("reduced_train_loss", "grad_norm", "val_loss", "moe_aux_loss", "moe_max_load"):
        assert logged(run, metric) == pytest.approx(logged(plain_run, metric), rel=reference.TOLERANCE)
    ours, theirs = (load_file(each / "model" / "model_weights.safetensors") for each in (run, plain_run))
    assert relative_error(ours, theirs) < reference.TOLERANCE
    (answers,) = run.glob("predictions*")
    assert answers.read_text() == (plain_run / answers.name).read_text()


def test_a_rank_without_pictures_still_serves_the_gradient_of_the_others(on_ranks, neva):
    whole = neva_step(*neva, "model.micro_batch_size=7")
    split, _ = on_ranks(2, neva_step, *neva, EP2, "model.micro_batch_size=1")
    reference.Expected(whole.loss, whole.gradient).check(split)


def test_the_step_repeats_the_first_pass_choices(folder, expected, monkeypatch):
    """The choices stand even where the logits would now choose otherwise, as rounding can make them."""
    choose = Router._choices
    monkeypatch.setattr(
        Router,
        "_choices",
        lambda self, logits, *rest: choose(self, -logits if torch.is_grad_enabled() else logits, *rest),
    )
    expected("global", "uneven")[0].check(one_step(folder, "global", "uneven")[0])


def test_a_batch_with_no_supervised_token_balances_nothing(folder):
    masked = write_jsonl("masked.jsonl", [row for row in UNEVEN_ROWS if not row["output"]] + UNEVEN_ROWS)
    for form in FORMS:
        step, metrics = one_step(folder, form, "uneven", *on_rows(masked, 2), "model.micro_batch_size=1")
        assert (step.grad_norm, metrics["moe_aux_loss"], metrics["moe_z_loss"]) == (0, 0, 0)


def test_only_pretraining_balances_by_default():
    coeffs = [parse_job(load_recipe(name)).model.balancing_coeff for name in ("gpt_pretrain", "gpt_sft", "gpt_dpo")]
    assert coeffs == [0.01, 0, 0]


@pytest.mark.parametrize(("recipe", "default", "other"), [("gpt_pretrain", 0.01, 0), ("gpt_sft", 0, 0.01)])
def test_another_coefficient_is_another_run(recipe, default, other):
    jobs = [parse_job(load_recipe(recipe, [f"model.moe_aux_loss_coeff={each}"])) for each in ("null", default, other)]
    assert jobs[0].model.balancing_coeff == default
    assert job_id(jobs[0]) == job_id(jobs[1]) != job_id(jobs[2])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+model.moe_expert_capacity_factor=1.25"], "depends on how the batch is split"),
        (["model.moe_router_load_balancing_type=sinkhorn"], "moe_router_load_balancing_type is 'sinkhorn'"),
        (["model.expert_model_parallel_size=3"], r"\(3\) must divide model.num_moe_experts \(4\)"),
        (["model.num_moe_experts=null", EP2], "needs a model with experts"),
        (["model.num_moe_experts=null", "model.moe_router_topk=3"], "moe_router_topk needs model.num_moe_experts"),
        (["+model.moe_frequency=2"], "Use model.moe_layer_freq"),
        (["model.moe_router_topk=5"], "is above model.num_moe_experts"),
        (["model.moe_layer_freq=[1,0]"], "has 2 entries, but the model has 4 layers"),
        ([*LORA, "model.peft.lora_tuning.adapter_dropout=0.1"], "not available on experts"),
        ([EP2], r"must be a multiple of .*expert_model_parallel_size \(2\)"),
    ],
)
def test_what_cannot_be_run_is_refused(overrides, message):
    with pytest.raises(IsotronError, match=message):
        bare_model("gpt_sft", "model.num_moe_experts=4", *overrides)
