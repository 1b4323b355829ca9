"""A run that is extended warms up again, and one that stops early keeps its best step."""

import re
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping

from isotron.commands.main import main
from isotron.configs.model import OptimizerConfig, ScheduleConfig
from isotron.optim.schedules import Schedule, learning_rate
from tests.support.resuming import assert_same_run, crash, nine_steps
from tests.support.runs import QUIET, final_weights, logged, validate

STOPPING = "exp_manager.early_stopping_callback_params"
SAVING = "exp_manager.checkpoint_callback_params"


@pytest.mark.parametrize("has_state", [True, False], ids=["today's checkpoint", "0.1's"])
@pytest.mark.parametrize(("step", "before", "after"), [(20, 20, 40), (15, 20, 60), (5000, 5000, 9000)])
def test_an_extended_schedule_has_no_jump_and_joins_the_longer_one(step, before, after, has_state):
    config = OptimizerConfig(lr=1.0)
    old = Schedule(config, before)
    new = Schedule(config, after).resumed(step, old.state(step) if has_state else None, old.rate(step - 1))
    rates = [old.rate(step - 1), *map(new.rate, range(step, after))]
    jump = learning_rate(config, step, after) - rates[0]
    assert rates[0] < rates[1] < rates[2] < rates[3]
    assert max(later - earlier for earlier, later in pairwise(rates)) < jump / 10
    assert all(new.rate(each) == learning_rate(config, each, after) for each in range((step + after) // 2, after))


@pytest.mark.parametrize("schedule", [None, ScheduleConfig(max_steps=30), ScheduleConfig(name="WarmupPolicy")])
def test_a_schedule_that_does_not_depend_on_the_length_stays_as_it_is(schedule):
    config = OptimizerConfig(lr=1.0, sched=schedule)
    new = Schedule(config, 40).resumed(20, Schedule(config, 20).state(20), None)
    assert list(map(new.rate, range(20, 40))) == [learning_rate(config, step, 40) for step in range(20, 40)]


def test_an_extended_run_is_the_same_whether_or_not_it_is_killed(run):
    run("whole", "trainer.max_steps=6")
    shutil.copytree("whole", "broken")
    run("whole", "trainer.max_steps=16")
    for step in (7, 9):  # Before the extension's first checkpoint, and after it.
        crash(run, "broken", step, "trainer.max_steps=16")
    run("broken", "trainer.max_steps=16")
    assert_same_run("broken", "whole")
    rates = logged("whole", "lr")
    assert rates[6] < rates[7] < rates[8] < rates[9]
    assert rates[7] < learning_rate(OptimizerConfig(lr=1e-2), 6, 16) / 3


class Closeness(Callback):
    """Logs a metric that is highest at step 4."""

    def on_validation_epoch_end(self, trainer, model):
        model.log("closeness", -float(abs(trainer.global_step - 4)))


def test_the_model_is_the_best_step_by_the_stopping_monitor(run):
    constant = ["model.optim.sched=null", "trainer.max_steps=20"]
    for steps in (4, 8):
        run(f"of-{steps}", "model.optim.sched=null", f"trainer.max_steps={steps}")
    keys = ["exp_manager.create_early_stopping_callback=true", f"{STOPPING}.monitor=closeness"]
    keys += [f"{STOPPING}.mode=max", f"{STOPPING}.patience=2"]
    cases = {
        "default": ([], 4),
        "no-top-k": ([f"{SAVING}.save_top_k=0"], 4),
        "unsaved": (["exp_manager.create_checkpoint_callback=false"], 4),
        "last": ([f"{SAVING}.save_best_model=false"], 8),
    }
    for folder, (more, step) in cases.items():
        assert run(folder, *constant, *keys, *more, callbacks=[Closeness()]).global_step == 8
        assert final_weights(folder) == final_weights(f"of-{step}"), folder
    assert not any(path.is_dir() and path.name != "model" for path in Path("unsaved").iterdir())
    run("own", *constant, callbacks=[Closeness(), EarlyStopping("closeness", patience=2, mode="max")])
    assert final_weights("own") == final_weights("of-4")


def test_the_summary_says_why_it_stopped_and_which_step_it_kept(capsys):
    job = [*QUIET, *nine_steps(), "exp_manager.explicit_log_dir=run", "exp_manager.create_early_stopping_callback=true"]
    job += [f"{STOPPING}.monitor=closeness", f"{STOPPING}.mode=max", f"{STOPPING}.patience=2"]
    job.append(f"+trainer.callbacks.closeness._target_={__name__}.Closeness")
    main(["train", "-cn", "gpt_sft", *job])
    summary = capsys.readouterr().out
    assert "Stopped early at step 8 of 9" in summary
    assert "closeness did not improve by more than 0.001 in the last 2 validations" in summary
    best = logged("run", "val_loss")[4]
    assert re.search(r"best +step 4, closeness ", summary)
    assert "run/model (the best step)" in summary
    assert validate("gpt_sft", *nine_steps(), "model.restore_from_path=run/model")["val_loss"] == best
    main(["train", "-cn", "gpt_sft", *job])
    assert "Its model, of step 4, is run/model" in capsys.readouterr().out
