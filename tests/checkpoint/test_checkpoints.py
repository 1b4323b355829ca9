import gc
import json
import resource
import shutil
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

import isotron
from isotron import IsotronError
from isotron.checkpoint.retention import prune
from isotron.configs.job import parse_job
from isotron.configs.trainer import CheckpointConfig
from isotron.runs.folder import RunFolder
from tests.support.resuming import KEEP_ALL, At, assert_same_run, crash, nine_steps, steps_kept
from tests.support.runs import UNEVEN_ROWS, bare_model, final_weights, logged, validate, write_jsonl

SAVING = "exp_manager.checkpoint_callback_params"


class Earliness(Callback):
    """Logs a score that falls with every step."""

    def on_train_batch_end(self, trainer, model, *args):
        model.log("earliness", -float(trainer.global_step))


@pytest.fixture(scope="module")
def finished_runs(tmp_path_factory):
    return tmp_path_factory.mktemp("finished")


@pytest.fixture
def whole(run, finished_runs):
    """Put the unbroken run in `whole/`. Only the first test that asks for it trains it."""
    if not (finished_runs / "whole").exists():
        run("whole")
        shutil.copytree("whole", finished_runs / "whole")
    shutil.copytree(finished_runs / "whole", "whole", dirs_exist_ok=True)


@pytest.mark.parametrize(
    "settings", [[], ["trainer.precision=bf16"], ["model.optim.name=distributed_fused_adam"]], ids=str
)
def test_a_resumed_run_is_bit_identical(run, settings):
    settings = [*settings, "trainer.limit_val_batches=1"]
    run("whole", *settings)
    for step in (1, 5, 7):  # Before any checkpoint; then from the middle of an epoch, and from its end.
        crash(run, "broken", step, *settings)
    model = run("broken", *settings)
    assert_same_run("broken", "whole")
    assert (model.trainer.global_step, model.trainer.current_epoch) == (9, 3)


def test_a_time_limit_saves_at_any_step_and_skips_no_validation(run, whole):
    for step in (1, 2, 3):
        run("broken", "exp_manager.max_time_per_run=00:00:00:00")
        assert steps_kept("broken")[-1] == step
        assert not Path("broken/model").exists()
    run("broken")
    assert_same_run("broken", "whole")


def test_a_finished_run_is_left_as_it_is_and_can_be_extended(run, whole):
    run(shutil.copytree("whole", "run"))
    assert_same_run("run", "whole")
    run("run", "trainer.max_steps=11")
    assert list(logged("run", "lr")) == list(range(1, 12))


def test_a_damaged_checkpoint_is_skipped_with_the_reason(run, whole, caplog):
    damages = {
        "__0_0.distcp has 100 of": lambda path: path.write_bytes(path.read_bytes()[:100]),
        "__0_0.distcp fails its checksum": lambda path: path.write_bytes(path.read_bytes()[::-1]),
        "__0_0.distcp is missing": lambda path: path.unlink(),
        "checkpoint.json is missing or unreadable": lambda path: path.with_name("checkpoint.json").write_text("{"),
    }
    run("broken", KEEP_ALL)
    shutil.rmtree("broken/model")
    steps = [4, 6, 8, 9]
    for step, damage in zip(steps, damages.values(), strict=True):
        damage(Path(f"broken/checkpoints/step-{step:08d}/__0_0.distcp"))
    run("broken")
    for step, reason in zip(steps, damages, strict=True):
        assert f"step-{step:08d} is damaged: {reason}" in caplog.text
    assert_same_run("broken", "whole")


def test_with_no_whole_checkpoint_the_run_stops_and_keeps_its_log(run):
    crash(run, "run", 3)
    Path("run/checkpoints/step-00000002/.metadata").unlink()
    with pytest.raises(IsotronError, match=r"Every checkpoint .* is damaged"):
        run("run")
    assert list(logged("run", "lr")) == [1, 2, 3]


def test_a_different_run_is_refused_by_name_and_harms_nothing(run):
    def contents():
        return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    crash(run, "run", 3)
    before = contents()
    for override, message in {
        "model.hidden_size=32": "model.hidden_size was 64 and is now 32",
        "model.softmax_scale=0.5": "model.softmax_scale was None and is now 0.5",
        "model.seed=1": "model.seed was 1234 and is now 1",
        "model.global_batch_size=2": "model.global_batch_size was 3 and is now 2",
        "model.data.train_ds.add_eos=true": "the training samples",
        "exp_manager.resume_if_exists=false": "holds a run, and exp_manager.resume_if_exists is false",
    }.items():
        with pytest.raises(IsotronError, match=message):
            run("run", override)
    write_jsonl("rows.jsonl", UNEVEN_ROWS[::-1])
    with pytest.raises(IsotronError, match="the training samples"):
        run("run")
    assert contents() == before


def test_a_folder_without_checkpoints_is_not_taken_over(run):
    crash(run, "early", 1)
    with pytest.raises(IsotronError, match="holds a run of another config"):
        run("early", "model.optim.lr=1")
    run("unsaved", "exp_manager.create_checkpoint_callback=false", "trainer.max_steps=1")
    with pytest.raises(IsotronError, match="holds a finished run"):
        run("unsaved")
    Path("foreign/model").mkdir(parents=True)
    with pytest.raises(IsotronError, match="already has a model"):
        run("foreign")


def test_two_live_runs_cannot_share_a_folder(run, monkeypatch):
    monkeypatch.setattr("isotron.runs.folder._LOCK_PATIENCE_SECONDS", 0.1)
    with pytest.raises(IsotronError, match="Another run is using run"):
        run("run", callbacks=[At(1, lambda: run("run"))])


def test_the_default_folder_follows_from_the_job_and_not_from_its_speed():
    def folder(*overrides):
        return RunFolder(parse_job(isotron.load_recipe("gpt_sft", overrides)), "fit").path

    speed = ["model.micro_batch_size=1", "model.tensor_model_parallel_size=2", "trainer.max_steps=7"]
    assert folder(*speed) == folder()
    others = ["model.optim.lr=0.1", "model.num_layers=2", "model.data.train_ds.file_names=a", "model.seed=0"]
    assert len({folder(), *map(folder, others)}) == 5


def test_a_failed_write_is_explained_and_leaves_the_last_checkpoint_whole(run, whole):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill_the_disk = At(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1])))
    try:
        with pytest.raises(IsotronError, match=r"Cannot write the checkpoint .*step-00000004: .*full disk"):
            run("broken", callbacks=[fill_the_disk])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    gc.collect()  # What the error's traceback held must be safe to free.
    assert [path.name for path in Path("broken/checkpoints").iterdir()] == ["step-00000002"]
    run("broken")
    assert_same_run("broken", "whole")


@pytest.mark.parametrize(
    ("config", "data", "kept"),
    [
        ({}, "aaaaa", [2, 5]),
        ({}, "aabbb", [2, 3, 5]),  # Scores on other validation data do not compete.
        ({}, "abcab", [2, 3, 4, 5]),
        ({}, "aaaab", [2, 5]),
        ({"save_top_k": 0}, "aabbb", [5]),
        ({"save_top_k": 2, "save_last_k": 2}, "aaaaa", [2, 3, 4, 5]),
        ({"save_top_k": 0}, "aaaaa", [5]),
        ({"mode": "max"}, "aaaaa", [1, 5]),
        ({"monitor": "val_los"}, "aaaaa", [1, 2, 3, 4, 5]),
        ({"save_top_k": None}, "aaaaa", [1, 2, 3, 4, 5]),
    ],
)
def test_the_best_and_the_latest_are_kept(config, data, kept):
    for step, metrics in enumerate([{"val_loss": 9}, {"val_loss": 1}, {"val_loss": 2}, {"val_loss": 3}, {}], start=1):
        folder = Path(f"run/checkpoints/step-{step:08d}")
        folder.mkdir(parents=True)
        manifest = {"global_step": step, "optimizer_updates": step, "identity": {}, "files": {}, "format_version": 1}
        (folder / "checkpoint.json").write_text(
            json.dumps(manifest | {"metrics": metrics, "scored_on": data[step - 1]})
        )
    prune(Path("run/checkpoints"), CheckpointConfig(**config))
    assert steps_kept("run") == kept


@pytest.mark.parametrize("change", ["trainer.limit_val_batches=1", "model.data.validation_ds.file_names=fewer.jsonl"])
def test_a_run_that_is_extended_on_other_validation_data_keeps_its_earlier_best(run, change):
    write_jsonl("fewer.jsonl", UNEVEN_ROWS[:3])
    earliest_is_best = [f"{SAVING}.monitor=earliness", f"{SAVING}.mode=max", f"{SAVING}.save_best_model=true"]
    run("run", *earliest_is_best, callbacks=[Earliness()])
    best = final_weights("run")
    run("run", *earliest_is_best, "trainer.max_steps=14", change, callbacks=[Earliness()])
    assert steps_kept("run") == [2, 10, 14]
    assert Path("run/earlier-model-1/model_weights.safetensors").read_bytes() == best != final_weights("run")


@pytest.mark.parametrize("earlier_is_better", [True, False])
def test_the_earlier_best_competes_for_the_model_on_the_new_validation_data(run, earlier_is_better):
    def loss_of(folder):
        return validate("gpt_sft", *nine_steps(), change, f"model.restore_from_path={folder}")["val_loss"]

    change, best = "trainer.limit_val_batches=1", f"{SAVING}.save_best_model=true"
    run("run", best, "trainer.max_steps=4")
    run("run", best, "trainer.max_steps=8", change, f"model.optim.lr={3 if earlier_is_better else 0.01}")
    earlier, later = loss_of("run/checkpoints/step-00000004"), logged("run", "val_loss")
    assert (earlier < min(later[6], later[8])) == earlier_is_better
    assert loss_of("run/model") == min(earlier, later[6], later[8])


def test_a_run_that_is_extended_without_validation_keeps_its_best(run):
    run("run", "trainer.max_steps=5")
    run("run", "trainer.limit_val_batches=0")
    losses = logged("run", "val_loss")
    assert steps_kept("run") == [min(losses, key=losses.get), 9]


@pytest.mark.parametrize("validation", [1.0, 0])
def test_a_mistyped_monitor_of_the_users_own_costs_no_checkpoint(run, validation):
    settings = [f"{SAVING}.mode=max", f"trainer.limit_val_batches={validation}"]
    run("run", *settings, f"{SAVING}.monitor=earliness", callbacks=[Earliness()])
    with pytest.raises(IsotronError, match=r"'earlyness', which is not a metric.*Did you mean earliness"):
        run("run", *settings, f"{SAVING}.monitor=earlyness", "trainer.max_steps=14", callbacks=[Earliness()])
    assert steps_kept("run") == [2, 9, 10]


@pytest.mark.parametrize(
    ("before", "after", "kept"),
    [
        ([f"{SAVING}.monitor=earliness", f"{SAVING}.mode=max"], [], [2, 8]),
        ([KEEP_ALL], [], [2, 4, 5, 8]),
        ([], [f"{SAVING}.save_top_k=2"], [6, 8]),
    ],
)
def test_what_earlier_settings_kept_stays(run, before, after, kept):
    run("run", *before, "trainer.max_steps=5", callbacks=[Earliness()])
    for steps in (6, 8):
        run("run", *after, f"trainer.max_steps={steps}")
    assert steps_kept("run") == kept


def test_checkpoints_without_a_score_do_not_pile_up_over_restarts(run):
    class Sometimes(Earliness):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step % 4:
                super().on_train_batch_end(trainer, *args)

    for steps in (4, 8, 12):
        settings = [f"{SAVING}.mode=max", f"{SAVING}.monitor=earliness", f"trainer.max_steps={steps}"]
        run("run", *settings, "trainer.limit_val_batches=1", callbacks=[Sometimes()])
    assert steps_kept("run") == [2, 12]


def test_the_last_checkpoint_is_the_last_step_even_when_the_best_is_earlier(run):
    run("run", f"{SAVING}.monitor=earliness", f"{SAVING}.mode=max", callbacks=[Earliness()])
    assert steps_kept("run") == [2, 9]


def test_without_validation_checkpoints_keep_its_pace(run):
    run("run", "trainer.limit_val_batches=0", KEEP_ALL)
    assert steps_kept("run") == [2, 4, 6, 8, 9]


def test_lightnings_own_checkpoint_interface_works():
    class Counter(Callback):
        steps = 0

        def on_train_batch_end(self, *args):
            self.steps += 1

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    settings = ["trainer.max_steps=4", "trainer.limit_val_batches=0"]
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)
    whole = bare_model("gpt_sft", *settings, callbacks=[Counter(), saver])
    whole.trainer.fit(whole)
    resumed = bare_model("gpt_sft", *settings, callbacks=[counter := Counter()])
    resumed.trainer.fit(resumed, ckpt_path="saved/step=2.ckpt")
    assert counter.steps == 4
    assert all(ours.equal(theirs) for ours, theirs in zip(resumed.parameters(), whole.parameters(), strict=True))


def test_a_rerun_with_no_step_left_keeps_the_config_and_the_users_files(run, caplog):
    run("run", "trainer.max_steps=2")
    Path("run/model/README.md").write_text("Mine.")
    config = Path("run/config.yaml").read_text()
    run("run", "trainer.max_steps=2", "model.optim.lr=0.5")
    assert "Changes to model.optim.lr have no effect" in caplog.text
    assert (Path("run/config.yaml").read_text(), Path("run/model/README.md").read_text()) == (config, "Mine.")
