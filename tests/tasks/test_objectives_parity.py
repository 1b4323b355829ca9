"""Each objective against its plain computation, however the batch is split."""

import math
from datetime import timedelta
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import isotron
from isotron import IsotronError
from isotron.configs.layout import Layout
from isotron.losses import DPO, Objective, undo_megatron_averaging
from isotron.models import MegatronGPTModel
from isotron.parallel import mcore
from isotron.parallel.groups import Groups
from isotron.parallel.patches import megatron_on
from tests.support import reference
from tests.support.covering import pairs
from tests.support.objectives import OBJECTIVE_TASKS, ROWS, encode
from tests.support.ranks import CP2, DISTRIBUTED, PP2, SP, TP2
from tests.support.runs import (
    QUIET,
    bare_model,
    final_weights,
    logged,
    on_rows,
    only_on_cpu,
    take_steps,
    train,
    validate,
    write_jsonl,
)

PADDED = "model.data.packed_sequence=false"
SPLITS = {
    "micro-batch 1": (1, ["model.micro_batch_size=1"]),
    "micro-batch 7": (1, ["model.micro_batch_size=7"]),
    "padded": (1, ["model.micro_batch_size=3", PADDED]),
    "token budget": (1, ["model.micro_batch_tokens=60"]),
    "DP2 with filler": (2, ["model.micro_batch_size=1", DISTRIBUTED]),
    "TP2": (2, [TP2, SP]),
    "PP2": (2, ["model.micro_batch_size=2", PP2]),
    "CP2": (2, [CP2]),
    "CP2 padded": (2, [CP2, PADDED]),
}
# The objectives that are not linear in their tokens meet context ranks, and those with a first pass meet stages.
QUICK_SPLITS = {
    "dpo": ["micro-batch 1", "padded", "DP2 with filler", "TP2", "PP2", "CP2"],
    "kto": ["micro-batch 7", "token budget", "DP2 with filler", "PP2", "CP2 padded"],
    "reward": ["token budget", "TP2", "PP2", "CP2 padded"],
    "clipped": ["padded", "DP2 with filler", "CP2"],
}
INPUTS = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))  # Micro-batches, tokens, channels.


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return {name: task(tmp_path_factory.mktemp(name)) for name, task in OBJECTIVE_TASKS.items()}


def step_and_scores(task, *split):
    return take_steps(task.recipe, *task.overrides, *split)[0], validate(task.recipe, *task.overrides, *split)


def gradient_in_a_loop_of_ones_own(context_size, replicated, wrapped=True):
    """Take a step with megatron-core's own schedule and DDP. The other ranks are data ranks, with the same inputs."""
    if not dist.is_initialized():  # The first job on these ranks joins them.
        take_steps("gpt_sft", "model.num_layers=1")
    groups = Groups.of(Layout(context_parallel_size=context_size), True, timedelta(minutes=2))
    sizes = {"num_layers": 1, "hidden_size": 4, "num_attention_heads": 1, "context_parallel_size": context_size}
    config = mcore.TransformerConfig(
        **sizes, calculate_per_token_loss=True, finalize_model_grads_func=mcore.finalize_model_grads
    )
    layer = torch.nn.Linear(5, 1, bias=False)
    layer.weight.data.fill_(0.3)
    layer.config, layer.model_type, layer.set_input_tensor = config, None, lambda tensor: None

    def loss_fn(output):
        if replicated:
            return mcore.tensor_parallel.gather_from_sequence_parallel_region(
                output, group=groups.context
            ).sum().sin(), {}
        return output.sin().sum(), {}

    if wrapped:
        loss_fn = undo_megatron_averaging(
            loss_fn, num_microbatches=3, context_parallel_size=context_size, replicated_over_cp=replicated
        )
    with megatron_on(torch.device("cpu")):
        model = mcore.DistributedDataParallel(
            config, mcore.DistributedDataParallelConfig(), layer, pg_collection=groups.for_megatron()
        )
        mcore.get_forward_backward_func(1, None)(
            forward_step_func=lambda batches, model: (model(next(batches)), loss_fn),
            data_iterator=iter(INPUTS.chunk(context_size, 1)[groups.context.rank()]),
            model=[model],
            num_microbatches=3,
            seq_length=4,
            micro_batch_size=1,
            pg_collection=groups.for_megatron(),
        )
    return layer.weight.main_grad[0] / (dist.get_world_size() // context_size)


@pytest.fixture(scope="module")
def expected(tasks):
    return cache(lambda name: tasks[name].expected())


@pytest.mark.parametrize(("name", "split"), pairs(SPLITS, {name: QUICK_SPLITS[name] for name in OBJECTIVE_TASKS}))
def test_loss_gradient_and_metrics_equal_the_plain_computation(tasks, expected, on_ranks, name, split):
    ranks, overrides = SPLITS[split]
    by_rank = on_ranks(ranks, step_and_scores, tasks[name], *overrides)
    step, metrics = expected(name)
    step.check(by_rank[0][0])
    wanted = {f"val_{key}": value for key, value in (metrics | {"loss": step.loss}).items()}
    wanted["val_masked_samples"] = 2 if name in ("dpo", "reward") else 1
    for _, scores in by_rank:
        assert {key: scores[key] for key in wanted} == pytest.approx(wanted, rel=reference.TOLERANCE)


@pytest.mark.parametrize("replicated", [False, True])
@pytest.mark.parametrize("context_size", [1, 2])
@only_on_cpu
def test_undoing_megatrons_averaging_gives_the_plain_sums_gradient(on_ranks, context_size, replicated):
    weight = torch.full([5], 0.3, requires_grad=True)
    outputs = INPUTS @ weight
    (outputs.sum(1) if replicated else outputs).sin().sum().backward()
    gradients = partial(on_ranks, 2, gradient_in_a_loop_of_ones_own, context_size, replicated)
    for gradient in gradients():
        torch.testing.assert_close(gradient, weight.grad)
    assert not torch.allclose(gradients(wrapped=False)[0], weight.grad, rtol=0.1)


@pytest.mark.parametrize("lora", [[], ["model.peft.peft_scheme=lora", "model.peft.lora_tuning.row_init_method=xavier"]])
@only_on_cpu
def test_the_reference_is_the_policy_of_step_0_also_after_a_resume(llama, lora):
    job = [
        f"model.restore_from_path={llama}",
        *on_rows(write_jsonl("rows.jsonl", ROWS)),
        "model.optim.lr=1e-3",
        "trainer.max_steps=3",
        *lora,
    ]
    model = train("gpt_dpo", "whole", *job)
    assert train("gpt_dpo", "broken", *job, "exp_manager.max_time_per_run=00:00:00:00").global_step == 1
    train("gpt_dpo", "broken", *job)
    losses = logged("broken", "reduced_train_loss")
    assert losses[1] == pytest.approx(math.log(2), rel=1e-6)
    assert losses[3] < losses[2] < losses[1]
    assert final_weights("broken") == final_weights("whole")
    assert all("lora_" in shard.name for shard in model._runtime.first_pass._reference_weights) == bool(lora)


@pytest.mark.parametrize("recipe", ["gpt_dpo", "gpt_reward"])
def test_held_out_accuracy_rises(recipe):
    train(recipe, "run", "trainer.max_steps=15", "model.optim.lr=1e-3", "model.num_layers=1")
    accuracy = logged("run", "val_accuracy")
    assert accuracy[0] < 0.75 < 0.9 < accuracy[15]


def test_a_reward_model_scores_the_last_token(tasks):
    task, records = tasks["reward"], [{"prompt": row["prompt"], "completion": row["chosen"]} for row in ROWS]
    model = MegatronGPTModel.restore_from(task.source)
    expected = [task.reward(task.load(), row["prompt"], row["chosen"] + "<|eos|>").item() for row in ROWS]
    assert model.reward(records) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(IsotronError, match="This is a reward model"):
        model.generate(["Hi"])


@pytest.mark.parametrize(
    "record",
    [{"prompt": "Sky:", "chosen": " blue", "rejected": " black"}, {"chosen": "Sky: blue", "rejected": "Sky: black"}],
)
def test_a_pairs_prompt_may_be_implicit(record):
    model = bare_model("gpt_dpo", *on_rows(write_jsonl("rows.jsonl", [record])))
    (sample,) = model._runtime.data.training.batch(0).samples
    assert sample.labels["lm"][sample.labels["lm"] >= 0].tolist() == encode(" blue black")
    assert sample.tokens.tolist() == encode("Sky: bluSky: blac")


def test_all_forms_of_a_conversational_pair_are_alike():
    ask, (good, bad) = (
        [{"role": "user", "content": "Sky?"}],
        ([{"role": "assistant", "content": text}] for text in ("blue", "black")),
    )
    forms = [
        {"prompt": ask, "chosen": good, "rejected": bad},
        {"chosen": ask + good, "rejected": ask + bad},
        {"prompt": "Sky?", "chosen": ask + good, "rejected": ask + bad},
        {"prompt": ask, "chosen": "blue", "rejected": "black"},
    ]
    samples = (
        bare_model("gpt_dpo", *on_rows(write_jsonl("rows.jsonl", forms)), "model.data.chat=true")
        ._runtime.data.training.batch(0)
        .samples
    )
    assert len({(sample.tokens.tobytes(), sample.labels["lm"].tobytes()) for sample in samples}) == 1
    assert [label for label in samples[0].labels["lm"] if label >= 0] == encode("blue\n<extra_id_1>black\n<extra_id_1>")


def test_values_per_token_follow_their_tokens_through_truncation(tasks):
    row = {"prompt": "ab", "completion": "cdef", "advantage": 1, "old_log_probs": [1, 2, 3, 4]}
    data = [*tasks["clipped"].extra, *on_rows(write_jsonl("rows.jsonl", [row])), "model.data.train_ds.max_seq_length=4"]
    for side, kept in (("right", [1, 2]), ("left", [3, 4])):
        trimming = ["model.data.train_ds.truncation_field=completion", f"model.data.train_ds.truncation_method={side}"]
        assert (
            bare_model("gpt_sft", *data, *trimming)
            ._runtime.data.training.batch(0)
            .samples[0]
            .fields["old_log_probs"]
            .tolist()
            == kept
        )


class Averaged(Objective):
    def __call__(self, batch):
        return -batch.log_probs.mean()


class Detached(Objective):
    def __call__(self, batch):
        return -batch.log_probs.detach()


@pytest.mark.parametrize(
    ("recipe", "overrides", "row", "message"),
    [
        ("gpt_dpo", ["model.loss.reduction=per_token"], {}, "DPO has a term for each sample"),
        ("gpt_dpo", ["model.objective.beta=0"], {}, "beta is 0"),
        ("gpt_dpo", ["model.objective.betta=1"], {}, "betta"),
        ("gpt_dpo", [], {"rejected": None}, "rows.jsonl:1: the field 'rejected' is null"),
        ("gpt_kto", [], {"label": 3}, "rows.jsonl:1: the field 'label' is 3, but should be true or false"),
        ("gpt_sft", ["model.objective={_target_:nowhere.Loss}"], {}, "cannot be built from nowhere.Loss"),
        ("gpt_sft", [f"model.objective={{_target_:{__name__}.Averaged}}"], {}, "Isotron does the averaging"),
        ("gpt_sft", [f"model.objective={{_target_:{__name__}.Detached}}"], {}, "have no gradient"),
        ("gpt_sft", OBJECTIVE_TASKS["clipped"].extra, {"advantage": 1, "old_log_probs": [1]}, "1 values for 2 super"),
        ("gpt_sft", ["model.reward_head=true"], {}, "A reward model predicts no tokens"),
    ],
)
def test_mistakes_are_named(recipe, overrides, row, message):
    rows = write_jsonl("rows.jsonl", [ROWS[0] | {"completion": "ab"} | row])
    with pytest.raises(IsotronError, match=message):
        take_steps(recipe, *on_rows(rows), *overrides)


def pair_of(record, *overrides):
    files = f"model.data.train_ds.file_names={write_jsonl('rows.jsonl', [record])}"
    model = bare_model("gpt_dpo", files, *overrides)
    rows = model._runtime.data.training.mixture.datasets[0]
    return [model.tokenizer.ids_to_text(ids) for ids in rows.table[0].ids]


@pytest.mark.parametrize(
    ("trimmed", "expected"),
    [
        ("null", ["abcd yes<|eos|>", "abcd no no "]),
        ("'chosen,rejected'", ["abcd yes<|eos|>", "abcd no no<|eos|>"]),
        ("prompt", ["a yes<|eos|>", "a no no no<|eos|>"]),
    ],
)
def test_an_overlong_side_costs_the_other_nothing_but_their_shared_prompt(trimmed, expected):
    settings = ["model.data.train_ds.max_seq_length=11", f"model.data.train_ds.truncation_field={trimmed}"]
    assert pair_of({"prompt": "abcd", "chosen": " yes", "rejected": " no no no"}, *settings) == expected


@pytest.mark.parametrize("field", ["question", "query"])
def test_a_pair_never_loses_its_prompt_silently(field):
    record = {field: "Where?", "chosen": "Paris", "rejected": "London"}
    with pytest.raises(IsotronError, match=r"rows\.jsonl:1: it is a conversation, but .*no chat template"):
        pair_of(record)
    chosen, rejected = pair_of(record, "model.data.chat=true", "model.data.train_ds.max_seq_length=120")
    assert chosen.index("Where?") < chosen.index("Paris")
    assert rejected.index("Where?") < rejected.index("London")


def test_an_objective_with_other_settings_never_resumes_the_earlier_run():
    def fit(beta, *keys):
        cfg = isotron.load_recipe("gpt_dpo", [*QUIET, "trainer.max_steps=1", "trainer.limit_val_batches=0", *keys])
        cfg.model.objective = None
        trainer = isotron.build_trainer(cfg)
        trainer.fit(MegatronGPTModel(cfg.model, trainer, objective=DPO(beta)))

    fit(0.1)
    (first,) = Path("isotron_experiments").glob("gpt_dpo-*")
    with pytest.raises(IsotronError, match=r"model\.objective\.beta was 0\.1 and is now 0\.5"):
        fit(0.5, f"exp_manager.explicit_log_dir={first}")
    fit(0.5)
    assert len(list(Path("isotron_experiments").glob("gpt_dpo-*/model"))) == 2
