"""A monitor knows which way is better, and a wrong one is refused before the first step."""

import json
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping

from isotron import IsotronError
from isotron.commands.main import main
from isotron.configs.job import RECIPES, parse_job
from isotron.configs.trainer import known_mode
from isotron.losses import CrossEntropy
from isotron.models import MegatronGPTModel
from isotron.runs.stored_run import logged_names, read_metrics
from isotron.training.callbacks.monitors import built_in_metrics
from isotron.training.runtime import runtime_of
from tests.support.resuming import KEEP_ALL, steps_kept
from tests.support.runs import UNEVEN_ROWS, final_weights, logged, train, write_jsonl

SAVING = "exp_manager.checkpoint_callback_params"
STOPPING = "exp_manager.early_stopping_callback_params"
STOPS = "exp_manager.create_early_stopping_callback=true"
UNVALIDATED = "trainer.limit_val_batches=0"
SHORT = ["trainer.max_steps=1", "trainer.limit_val_batches=1", "exp_manager.create_tensorboard_logger=false"]
COUNTS = {"lr", "val_samples", "val_tokens", "val_masked_samples", "val_dropped_samples"}


class Quiet(Callback):
    """It logs nothing, but a run cannot know that."""


class WithGap(CrossEntropy):
    def __call__(self, batch):
        return -batch.log_probs, {"gap": batch.log_probs.exp()}


def assert_declared(model):
    names = set(logged_names(read_metrics(Path("run")))) - {"global_step", "shared_prefix_saving"}
    assert set(built_in_metrics(runtime_of(model))) == names
    return names


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_metric_that_a_recipe_logs_is_declared_and_has_a_direction(recipe):
    names = assert_declared(train(recipe, "run", *SHORT))
    assert {name for name in names if known_mode(name) is None} == COUNTS


@pytest.mark.parametrize("labels", [[0.5, 1.5], [["a", "b"], ["b"]]], ids=["regression", "several labels"])
def test_the_metrics_of_other_labels_and_of_each_file_are_declared(labels):
    for name in ("one", "two"):
        write_jsonl(f"{name}.jsonl", [{"text": f"{name} {label}", "label": label} for label in labels])
    files = ["model.data.train_ds.file_names=one.jsonl", "model.data.validation_ds.file_names=[one.jsonl,two.jsonl]"]
    names = assert_declared(train("bert_classify", "run", *SHORT, *files, f"{SAVING}.monitor=val_loss_two"))
    assert all(known_mode(name, of_one_file=True) or name.startswith(tuple(COUNTS)) for name in names)


def test_the_best_margin_is_the_highest():
    settings = [f"{SAVING}.monitor=val_rewards_margin", f"{SAVING}.save_best_model=true", "model.num_layers=1"]
    settings += ["trainer.max_steps=4", "trainer.val_check_interval=1", "trainer.limit_val_batches=1"]
    train("gpt_dpo", "run", *settings, KEEP_ALL)
    margins = {step: value for step, value in logged("run", "val_rewards_margin").items() if step}
    assert len(set(margins.values())) == 4
    MegatronGPTModel.restore_from(f"run/checkpoints/step-{max(margins, key=margins.get):08d}").save_to("best/model")
    assert final_weights("run") == final_weights("best")


@pytest.mark.parametrize(
    ("overrides", "callbacks", "message"),
    [
        ([f"{SAVING}.monitor=val_los"], [], "'val_los', which is not a metric.*Did you mean val_loss"),
        ([f"{SAVING}.monitor=val_los"], [Quiet()], "mode to max or min. Did you mean val_loss"),
        ([f"{SAVING}.monitor=val_f1"], [], "'val_f1', which is not a metric"),
        ([f"{SAVING}.monitor=val_loss_rows"], [], "not a metric"),
        ([f"{SAVING}.monitor=lr"], [], "mode to max or min"),
        ([STOPS, f"{STOPPING}.monitor=val_los"], [], f"{STOPPING}.monitor is 'val_los'"),
        ([], [EarlyStopping("val_los")], "EarlyStopping.monitor is 'val_los'"),
        ([f"{SAVING}.mode=max"], [], "A lower val_loss is better"),
        (
            ["model.data.validation_ds.metric.name=rouge", f"{SAVING}={{monitor:val_rougeL,mode:min}}"],
            [],
            "A higher val_rougeL is better",
        ),
        ([UNVALIDATED, f"{SAVING}.save_best_model=true"], [], "save_best_model needs validation"),
        ([UNVALIDATED, STOPS], [], "create_early_stopping_callback needs validation"),
        ([UNVALIDATED, f"{SAVING}.monitor=val_token_loss"], [], "which needs validation"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(run, overrides, callbacks, message):
    with pytest.raises(IsotronError, match=message):
        run("run", *overrides, callbacks=callbacks)
    assert not Path("run").exists()


def test_a_metric_of_an_objective_is_checked_by_the_validation_at_the_start(run):
    own = [f"+model.objective._target_={__name__}.WithGap", f"{SAVING}.mode=max"]
    with pytest.raises(IsotronError, match="Did you mean val_gap"):
        run("run", *own, f"{SAVING}.monitor=val_gab")
    assert logged("run", "reduced_train_loss") == {}
    run("run", *own, f"{SAVING}.monitor=val_gap", "trainer.max_steps=2")
    assert steps_kept("run") == [2]


def test_early_stopping_on_a_metric_that_no_callback_logs_ends_with_a_checkpoint(run):
    keys = [STOPS, f"{STOPPING}={{monitor:mine,mode:min}}", "trainer.validate_at_start=false"]
    with pytest.raises(IsotronError, match="'mine', which is not a metric"):
        run("run", *keys, callbacks=[Quiet()])
    assert steps_kept("run") == [2]


def test_a_callback_need_not_log_its_metric_in_the_validation_at_the_start(run):
    class AfterTheStart(Callback):
        def on_validation_epoch_end(self, trainer, model):
            if not trainer.sanity_checking:
                model.log("mine", float(trainer.global_step))

    run("run", f"{SAVING}={{monitor:mine,mode:min}}", "trainer.max_steps=4", callbacks=[AfterTheStart()])
    assert steps_kept("run") == [2, 4]


def test_a_config_of_0_1_gets_the_direction_of_its_metric():
    def direction(monitor):
        manager = {"checkpoint_callback_params": {"monitor": monitor, "mode": "min"}}
        stored = {"recipe": "gpt_dpo", "config_version": 1, "model": {}, "exp_manager": manager}
        return parse_job(stored).exp_manager.checkpoint_callback_params.direction

    assert [direction(name) for name in ("val_rewards_margin", "val_loss", "mine")] == ["max", "min", "min"]


def test_a_listing_compares_only_scores_on_the_latest_validation_data(run, capsys):
    def best_step():
        main(["runs", "run", "--json"])
        return json.loads(capsys.readouterr().out)["best"]["val_loss"]["step"]

    write_jsonl("harder.jsonl", [UNEVEN_ROWS[0] | {"output": "QZXJ#%&@"}])
    run("run", "trainer.max_steps=4")
    run("run", "trainer.max_steps=6", "model.data.validation_ds.file_names=harder.jsonl")
    run("run", "trainer.max_steps=7", UNVALIDATED)
    losses = logged("run", "val_loss")
    assert losses[4] < losses[6]
    assert best_step() == 6
