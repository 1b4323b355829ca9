"""GPT, BERT, T5 and NeVA against transformers, however the batch is split."""

from functools import cache

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities import move_data_to_device

from isotron import IsotronError
from isotron.models import MegatronBertModel, MegatronNevaModel, MegatronT5Model
from tests.support.covering import slow_except
from tests.support.ranks import CP2, DISTRIBUTED, INTERLEAVED, PP2, RECOMPUTE, SP, TP2
from tests.support.reference import TOLERANCE, Expected, assert_close
from tests.support.runs import bare_model, final_weights, logged, only_on_cpu, take_steps, train, validate
from tests.support.tasks import TASKS

PADDED, SELECTIVE = "model.data.packed_sequence=false", "model.activations_checkpoint_granularity=selective"
SPLITS = {
    "micro-batch 1": (1, ["model.micro_batch_size=1"]),
    "micro-batch 7": (1, ["model.micro_batch_size=7", RECOMPUTE]),
    "padded": (1, ["model.micro_batch_size=3", PADDED, SELECTIVE]),
    "token budget": (1, ["model.micro_batch_tokens=90", PADDED]),
    "DP2": (2, ["model.micro_batch_size=2", DISTRIBUTED]),
    "TP2": (2, [TP2]),
    "TP2 SP padded": (2, [TP2, SP, PADDED]),
    "PP2": (2, ["model.micro_batch_size=2", PP2]),
    "CP2": (2, [CP2]),
    "PP2 interleaved": (2, [PP2, INTERLEAVED, "model.micro_batch_tokens=120"]),
    "PP2 uneven": (2, [PP2, "model.num_layers_in_first_pipeline_stage=1"]),
    "DP2 x PP2": (4, ["model.micro_batch_tokens=60", PP2, DISTRIBUTED]),
    "TP2 x PP2 SP": (4, [TP2, PP2, SP, RECOMPUTE]),
}
VARIANTS = {"flan-t5": ("padded", "TP2", "PP2"), "siglip-neva": ("micro-batch 7", "TP2")}
CASES = [
    (name, split)
    for name in TASKS
    for split in VARIANTS.get(name, SPLITS)
    if not (name == "t5" and split in ("CP2", "PP2 interleaved", "PP2 uneven"))
]
# GPT has every layout in test_layouts.py. Each other model meets each kind of parallelism that it supports.
QUICK_SPLITS = {
    "gpt": ["token budget"],
    "bert": ["micro-batch 7", "DP2", "TP2 SP padded", "PP2 interleaved", "CP2"],
    "t5": ["token budget", "DP2 x PP2", "TP2 x PP2 SP"],
    "neva": ["DP2", "TP2 SP padded", "PP2 uneven", "CP2"],
    "flan-t5": ["TP2", "PP2"],
    "siglip-neva": ["TP2"],
}
QUICK_CASES = [(name, split) for name, splits in QUICK_SPLITS.items() for split in splits]
NO_DROPOUT = ["model.hidden_dropout=0", "model.attention_dropout=0"]
FROZEN = ["model.mm_cfg.llm.freeze=true", "model.mm_cfg.vision_encoder.freeze=true"]
FROZEN_SPLITS = {"DP2": [DISTRIBUTED], "PP2": [PP2, RECOMPUTE], "PP2 distributed": [PP2, DISTRIBUTED], "CP2": [CP2]}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return {name: task(tmp_path_factory.mktemp(name)) for name, task in TASKS.items()}


def step_and_scores(task, *split):
    def scores(drop_last):
        settings = ["model.global_batch_size=3", f"model.data.validation_drop_last={drop_last}"]
        return validate(task.recipe, *task.overrides, *split, *settings)

    return take_steps(task.recipe, *task.overrides, *split)[0], scores("false"), scores("true")


def projector_run(task, name, *split):
    """Train the projector on three batches. One leaves a rank with text alone, and one has no picture to learn from."""
    settings = [*task.overrides, *FROZEN, "model.global_batch_size=2", "model.optim.eps=1e-4", *split]
    for limit in ("00:00:00:00", "null"):
        train(
            task.recipe, task.folder / name, *settings, "trainer.max_steps=3", f"exp_manager.max_time_per_run={limit}"
        )
    return logged(task.folder / name, "grad_norm"), logged(task.folder / name, "val_loss")


def logits_of(task, arguments, *split):
    model = bare_model(task.recipe, *task.overrides, *split)
    model.trainer.validate(model, verbose=False)
    with torch.no_grad():
        return move_data_to_device(model.eval()(*arguments), "cpu")


@pytest.fixture(scope="module")
def calls(tasks):
    """Map each model to our class, its arguments, and transformers' answer."""
    ids = torch.randint(256, (2, 30), generator=torch.Generator().manual_seed(0))
    mask, types = torch.arange(30) < torch.tensor([[30], [11]]), (torch.arange(30) > 5).long().expand(2, -1)
    inputs, _ = tasks["neva"].inputs(*tasks["neva"].chats[4])
    with torch.no_grad():
        bert = tasks["bert"].load()(ids, mask, types)
        t5 = tasks["t5"].load()(ids, mask, decoder_input_ids=ids[:, :25]).logits
        neva = tasks["neva"].load()(**inputs).logits
    return {
        "bert": (MegatronBertModel, (ids, mask, types), (bert.prediction_logits[mask], bert.seq_relationship_logits)),
        "t5": (MegatronT5Model, (ids, ids[:, :25], mask), t5),
        "neva": (MegatronNevaModel, (*inputs.values(), inputs["input_ids"] == 258), neva),
    }


@pytest.fixture(scope="module")
def projector_on_one_rank(tasks):
    return projector_run(tasks["neva"], "one rank")


@pytest.fixture(scope="module")
def expected(tasks):
    return cache(lambda name: (tasks[name].expected_step(), *map(tasks[name].expected_validation, (7, 6))))


@pytest.mark.parametrize(("name", "split"), slow_except(CASES, QUICK_CASES))
def test_no_split_changes_the_loss_the_gradient_or_the_validation(tasks, on_ranks, expected, name, split):
    ranks, overrides = SPLITS[split]
    by_rank = on_ranks(ranks, step_and_scores, tasks[name], *overrides)
    step, *scores = expected(name)
    step.check(by_rank[0][0])
    for _, *ours in by_rank:
        for metrics, wanted in zip(ours, scores, strict=True):
            assert {key: metrics[key] for key in wanted} == pytest.approx(wanted, rel=TOLERANCE)


@pytest.mark.parametrize("tensor_size", [1, 2])
@pytest.mark.parametrize("name", ["bert", "t5", "neva"])
def test_logits_equal_transformers(tasks, calls, on_ranks, name, tensor_size):
    model_class, arguments, theirs = calls[name]
    if tensor_size == 1:
        ours = model_class.restore_from(tasks[name].source)(*arguments)
    else:
        ours = on_ranks(2, logits_of, tasks[name], arguments, TP2)[1]
    if name == "bert":
        assert_close(ours[1], theirs[1])
        ours, theirs = ours[0][arguments[1]], theirs[0]
    assert_close(ours, theirs)


def test_only_the_projector_is_trained_in_the_first_stage(tasks, expected):
    task, whole = tasks["neva"], expected("neva")[0]
    projector = {name: tensor for name, tensor in whole.gradient.items() if name.startswith("projector.")}
    Expected(whole.loss, projector).check(take_steps(task.recipe, *task.overrides, *FROZEN, RECOMPUTE)[0])


@pytest.mark.parametrize("split", slow_except(FROZEN_SPLITS, ["DP2", "PP2", "CP2"]))
def test_ranks_without_pictures_or_trained_weights_keep_step_and_resume(tasks, on_ranks, projector_on_one_rank, split):
    norms, losses = projector_on_one_rank
    assert norms[2] == 0 < norms[1]
    ours, _ = on_ranks(2, projector_run, tasks["neva"], split, *FROZEN_SPLITS[split])
    assert ours == (pytest.approx(norms, rel=TOLERANCE), pytest.approx(losses, rel=TOLERANCE))


@pytest.mark.parametrize("recipe", ["bert_pretrain", "t5_pretrain", "neva_sft"])
@only_on_cpu
def test_a_resumed_run_is_bit_identical(recipe):
    job = [
        "trainer.max_steps=3",
        "trainer.limit_val_batches=1",
        "model.hidden_dropout=0.1",
        "model.global_batch_size=3",
    ]
    train(recipe, "whole", *job)
    assert train(recipe, "broken", *job, "exp_manager.max_time_per_run=00:00:00:00").global_step == 1
    train(recipe, "broken", *job)
    assert final_weights("broken") == final_weights("whole")


@pytest.mark.parametrize("name", ["bert", "t5", "neva"])
def test_fully_masked_samples_are_reported(tasks, name, caplog):
    take_steps(tasks[name].recipe, *tasks[name].overrides)
    assert caplog.text.count("all-zero loss mask") == 1
    with pytest.raises(IsotronError, match="all-zero loss mask"):
        take_steps(tasks[name].recipe, *tasks[name].overrides, "model.data.on_empty_mask=error")


@pytest.mark.parametrize("layout", [CP2, "model.pipeline_model_parallel_size=4", f"{PP2} {INTERLEAVED}"])
def test_t5_refuses_a_layout_that_it_cannot_run(layout):
    with pytest.raises(IsotronError, match=r"context_parallel_size=1|take a stage each"):
        bare_model("t5_sft", *layout.split())


@pytest.mark.parametrize("size", [1, 2, 5, 8])
@only_on_cpu
def test_a_perfect_sentence_classifier_scores_near_zero_at_every_size(size):
    class Oracle(Callback):
        """Writes each sample's label into its first hidden state, and a head that reads it."""

        def on_validation_start(self, trainer, model):
            network = self.network = model.network[0]
            network.pooler.dense.weight.data = torch.eye(64)
            network.binary_head.weight.data = torch.outer(torch.tensor([-20.0, 20.0]), torch.eye(64)[0])
            network.register_forward_pre_hook(lambda _, args: setattr(self, "batch", args[0]))
            network.encoder.register_forward_hook(self.reveal)

        def reveal(self, module, args, hidden):
            targets, rows = (
                self.network._last_layer.located(self.batch.targets["sop"]),
                hidden.transpose(0, 1).clone(memory_format=torch.contiguous_format),
            )
            rows.view(-1, 64)[targets.index, 0] = 10.0 * (2 * targets.labels - 1)
            return rows.transpose(0, 1)

    settings = [
        f"model.micro_batch_size={size}",
        f"model.data.packed_sequence={size > 2}",
        "trainer.limit_val_batches=2",
    ]
    model = bare_model("bert_pretrain", *settings, callbacks=[Oracle()])
    (metrics,) = model.trainer.validate(model, verbose=False)
    assert (metrics["val_sop_accuracy"], metrics["val_sop_loss"]) == (1, pytest.approx(0, abs=1e-6))
    assert metrics["val_loss"] == pytest.approx(metrics["val_lm_loss"])


@pytest.mark.parametrize("name", ["bert", "neva"])
def test_a_recipes_own_shape_takes_the_step_of_one_rank(tasks, on_ranks, name):
    """The recipes have what transformers' classes lack: a pre-LN BERT, and a linear projector."""
    job = [tasks[name].recipe, *NO_DROPOUT, *tasks[name].data]
    (alone,) = take_steps(*job)
    for layout in (TP2, PP2):
        Expected(alone.loss, alone.gradient).check(on_ranks(2, take_steps, *job, layout)[0][0])
