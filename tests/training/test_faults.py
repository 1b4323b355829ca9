"""A cluster's faults lose no work, and training never goes on silently after one."""

import collections
import io
import json
import os
import pickle
import resource
import shutil
import threading
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from isotron import IsotronError
from isotron.checkpoint import save_load as checkpoint
from isotron.commands.main import main
from isotron.configs.migration import CHECKPOINT_FORMAT
from isotron.convert.checkpoint.chunks import read_metadata
from isotron.convert.checkpoint.manifest import DamagedCheckpointError, Manifest, checksums
from tests.support.resuming import KEEP_ALL, At, CrashError, assert_same_run, crash, steps_kept
from tests.support.runs import final_weights, logged, train

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
FORMAT_1_JOB = json.loads((FORMAT_1 / "expected.json").read_text())["overrides"]
STOPPING = "exp_manager.early_stopping_callback_params"


def test_a_run_that_stopped_early_stays_stopped_until_it_is_given_more_patience(run):
    settings = ["exp_manager.create_early_stopping_callback=true", f"{STOPPING}.min_delta=5"]
    run("run", *settings, f"{STOPPING}.patience=2")
    written = Path("run/model/model_weights.safetensors").stat()
    assert run("run", *settings, f"{STOPPING}.patience=2").trainer.global_step == 6
    assert max(logged("run", "lr")) == 6
    assert Path("run/model/model_weights.safetensors").stat().st_ino == written.st_ino
    assert run("run", *settings, f"{STOPPING}.patience=3").trainer.global_step == 8


def test_early_stopping_starts_afresh_on_other_validation_data(run):
    settings = ["exp_manager.create_early_stopping_callback=true", f"{STOPPING}.min_delta=5", f"{STOPPING}.patience=2"]
    run("run", *settings, "trainer.max_steps=4")
    assert run("run", *settings, "trainer.limit_val_batches=1", "trainer.max_steps=20").trainer.global_step == 10


def test_a_damaged_best_checkpoint_is_kept_aside_and_its_model_stays(run, caplog):
    settings = ["exp_manager.checkpoint_callback_params={save_best_model:true,monitor:lr,mode:max}"]
    run("run", *settings, "trainer.max_steps=4")
    best = final_weights("run")
    path = Path("run/checkpoints/step-00000002/checkpoint.json")
    path.write_text(path.read_text().replace('"global_step": 2', '"global_step": 3'))
    run("run", *settings, "trainer.max_steps=4")
    assert "step-00000002 is damaged, and is set aside" in caplog.text
    assert final_weights("run") == best
    assert Path("run/checkpoints/damaged-1-step-00000002").exists()


class Ruin(Callback):
    """Makes the update of `step` a huge one."""

    def __init__(self, step):
        self.step = step

    def on_before_optimizer_step(self, trainer, model, optimizer):
        if trainer.global_step + 1 == self.step:
            optimizer.set_learning_rate(1e4)


@pytest.mark.parametrize(
    ("step", "settings", "message", "kept"),
    [
        (7, [], "Step 8 was not taken: reduced_train_loss is", 6),
        (4, [], "The weights of step 4 give outputs that are not finite", 2),
        (9, ["exp_manager.create_checkpoint_callback=false"], "The weights of step 9", None),
    ],
)
def test_ruined_fp16_weights_are_never_saved(run, step, settings, message, kept):
    half = ["trainer.precision=16", "model.native_amp_init_scale=8", "trainer.limit_val_batches=0"]
    with pytest.raises(IsotronError, match=message):
        run("run", *half, *settings, callbacks=[Ruin(step)])
    assert steps_kept("run") == ([kept] if kept else [])
    assert not Path("run/model").exists()


def test_a_run_whose_steps_were_all_skipped_says_so(run, caplog):
    run("run", "trainer.precision=16", "model.native_amp_init_scale=1e15", "trainer.max_steps=2")
    assert "All 2 steps were skipped, so no weight has changed. Each overflowed fp16" in caplog.text


def test_a_flipped_bit_of_the_manifest_that_changes_it_is_noticed(run):
    run("run", "trainer.max_steps=2")
    folder = Path("run/checkpoints/step-00000002")
    whole, text = Manifest.read(folder), (folder / "checkpoint.json").read_bytes()
    noticed = 0
    for bit in range(0, 8 * len(text), 13):
        (folder / "checkpoint.json").write_bytes((int.from_bytes(text) ^ 1 << bit).to_bytes(len(text)))
        try:
            assert Manifest.read(folder) == whole
        except DamagedCheckpointError:
            noticed += 1
    assert noticed > 0.99 * 8 * len(text) / 13


def test_a_flipped_bit_in_a_manifest_of_format_1_is_noticed():
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    path = Path("run/checkpoints/step-00000002/checkpoint.json")
    text = path.read_text()
    for key in ("global_step", "optimizer_updates"):
        path.write_text(text.replace(f'"{key}": 2', f'"{key}": 3'))
        with pytest.raises(IsotronError, match=r"Every checkpoint .* is damaged"):
            train("gpt_sft", "run", *FORMAT_1_JOB)


def test_what_a_power_cut_leaves_in_the_log_does_not_block_the_resume(run):
    run("whole")
    crash(run, "broken", 5)
    log = Path("broken/metrics.jsonl")
    *whole_lines, last = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join([*whole_lines, b"\0" * 40, last[40:], b"\xff\0\0", last]))
    run("broken")
    assert_same_run("broken", "whole")


def test_tensorboard_has_each_step_once_and_a_full_disk_costs_no_step(run, capfd, caplog):
    def fill_the_disk():
        (events,) = Path("run").glob("events.out.*")
        resource.setrlimit(resource.RLIMIT_FSIZE, (events.stat().st_size + 7, limits[1]))  # A record is cut short.

    def free_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(CrashError):
            run("run", "trainer.val_check_interval=6", callbacks=[At(2, fill_the_disk), At(4, free_the_disk), At(8)])
    finally:
        free_the_disk()
    assert caplog.text.count("Cannot write run/events.out.") == 1
    assert "Traceback" not in capfd.readouterr().err
    assert steps_kept("run") == [6]
    run("run")
    scalars = EventAccumulator("run").Reload().Scalars("reduced_train_loss")
    assert {each.step: each.value for each in scalars} == pytest.approx(logged("run", "reduced_train_loss"))
    assert len(scalars) == 9


class Planted:
    def __reduce__(self):
        return os.mkdir, (str(Path("ran").absolute()),)


@pytest.mark.parametrize("name", [".metadata", "trainer_state.pt", "common.pt", "__0_0.distcp"])
@pytest.mark.parametrize("version", [1, CHECKPOINT_FORMAT])
def test_no_file_of_a_checkpoint_can_run_code(name, version):
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    if version != 1:
        shutil.rmtree("run")
        train("gpt_sft", "run", *FORMAT_1_JOB, "trainer.max_steps=2")
    folder = Path("run/checkpoints/step-00000002")
    if name == ".metadata":
        (folder / name).write_bytes(pickle.dumps(Planted()))
    else:
        torch.save(Planted(), planted := io.BytesIO())
        (folder / name).write_bytes(planted.getvalue())
    if "distcp" in name:  # Every chunk is now that one.
        metadata = read_metadata(folder / ".metadata")
        for info in metadata.storage_data.values():
            info.offset, info.length = 0, len(planted.getvalue())
        (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    manifest, path = Manifest.read(folder), folder / "checkpoint.json"
    files = {"files": checksums(folder, manifest.files)}
    if version == 1:
        path.write_text(json.dumps(json.loads(path.read_text()) | files))
    else:
        Manifest(**vars(manifest) | files).write(folder)

    outcomes = []
    for use in (
        lambda: main(["export", str(folder), "exported", "--format", "isotron"]),
        lambda: train("gpt_sft", "run", *FORMAT_1_JOB),
    ):
        try:
            use()
            outcomes.append(False)
        except (IsotronError, SystemExit) as error:
            outcomes.append("is refused" in str(error) or str(error))
    assert not Path("ran").exists()
    # Export has no use for the trainer's state, and nothing reads common.pt.
    assert outcomes == [name in (".metadata", "__0_0.distcp"), name != "common.pt"]


@dataclass
class Habit:
    count: int


def test_a_callbacks_state_may_hold_plain_data_and_its_own_classes(run):
    class Remembering(Callback):
        state = None

        def state_dict(self):
            recent = collections.deque([np.float32(1), np.int64(2)], 5)
            recent.append(collections.defaultdict(list, a=[1]))
            config = OmegaConf.create({"a": [1, {"b": "${a.0}"}]})
            return {
                "config": config,
                "own": Habit(3),
                "recent": recent,
                "place": Path("x"),
                "array": np.arange(3.0),
                "seen": {1},
            }

        def load_state_dict(self, state):
            self.state = state

    run("run", "trainer.max_steps=2", callbacks=[Remembering()])
    run("run", "trainer.max_steps=3", callbacks=[resumed := Remembering()])
    assert repr(resumed.state) == repr(resumed.state_dict())


def test_a_state_that_could_not_be_read_is_named_at_the_first_save(run, caplog):
    callback = type("Exact", (Callback,), {"state_dict": lambda self: {"share": Fraction(1, 3)}})()
    run("run", "trainer.max_steps=4", callbacks=[callback])
    assert caplog.text.count("will not resume as they are: it names fractions.Fraction") == 1


@pytest.mark.parametrize("hook", ["on_validation_epoch_end", "on_train_batch_end"])
def test_a_callbacks_metric_is_logged_at_its_step_and_keeps_the_best_checkpoint(run, hook):
    def log(self, trainer, model, *args):
        model.log("distance", float(abs(trainer.global_step - 4)))

    monitor = "exp_manager.checkpoint_callback_params={monitor:distance,mode:min}"
    run("run", monitor, callbacks=[type("Measure", (Callback,), {hook: log})()])
    assert steps_kept("run") == [4, 9]
    assert all(value == abs(step - 4) for step, value in logged("run", "distance").items())
    assert 9 in logged("run", "distance")


def test_an_interrupted_step_does_not_get_a_callbacks_earlier_score(run):
    class Measure(Callback):
        def on_validation_epoch_end(self, trainer, model):
            model.log("score", 1.0)

    for _ in range(3):  # The third start validates step 2, and then takes step 3.
        run("run", KEEP_ALL, "exp_manager.max_time_per_run=00:00:00:00", callbacks=[Measure()])
    for steps in (1, 2, 3):
        assert ("score" in Manifest.read(Path(f"run/checkpoints/step-{steps:08d}")).metrics) == (steps == 2)


@pytest.mark.parametrize(("slow", "steps_meanwhile"), [("write_metadata", 4), ("write_chunks", 3)])
def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(run, monkeypatch, slow, steps_meanwhile):
    """The write of step 2 is held until a later step's backward pass is over."""
    run("whole", KEEP_ALL)
    released, original, forward = threading.Event(), getattr(checkpoint, slow), checkpoint.Engine.forward_backward

    def forward_backward(engine, batch, objective, fields, step):
        accumulator = forward(engine, batch, objective, fields, step)
        if step + 1 == steps_meanwhile:
            assert steps_kept("run") == []
            threading.Timer(0.3, released.set).start()  # An update that did not wait would be over by then.
        return accumulator

    monkeypatch.setattr(checkpoint, slow, lambda *arguments: released.wait(60) and original(*arguments))
    monkeypatch.setattr(checkpoint.Engine, "forward_backward", forward_backward)
    run("run", KEEP_ALL)
    for step in steps_kept("whole"):
        ours, theirs = (Path(name, f"checkpoints/step-{step:08d}/__0_0.distcp") for name in ("run", "whole"))
        assert ours.read_bytes() == theirs.read_bytes()
    assert final_weights("run") == final_weights("whole")
