"""A run whose samples have changed names the files, and goes on from a sound place when it is allowed to."""

import shutil
from pathlib import Path

import pytest
import yaml
from lightning.pytorch import Callback

from isotron import IsotronError
from tests.support.resuming import KEEP_ALL, assert_same_run, crash
from tests.support.runs import logged, train, write_jsonl

ALLOW = "exp_manager.resume_on_changed_data=true"


def write_rows(name, count, answer="a"):
    write_jsonl(name, [{"input": f"{name} {number}", "output": answer} for number in range(count)])


def run(folder, *overrides, **options):
    """Train for two epochs, on the rows in their order and two at a time."""
    files = [] if any("file_names" in each for each in overrides) else ["model.data.train_ds.file_names=rows.jsonl"]
    data = [*files, "model.data.train_ds.shuffle=false", "model.global_batch_size=2"]
    length = ["trainer.max_epochs=2", "trainer.val_check_interval=1"]
    return train("gpt_sft", folder, "model.num_layers=1", *data, *length, *overrides, **options)


class Seen(Callback):
    def __init__(self):
        self.lines, self.epochs = [], []

    def on_train_batch_start(self, trainer, model, batch, *args):
        self.lines += [int(origin.rpartition(":")[2]) for origin in batch.origins]
        self.epochs.append(trainer.current_epoch)


def test_the_error_names_only_the_files_that_changed_and_the_key():
    for name in ("kept.jsonl", "edited.jsonl", "gone.jsonl"):
        write_rows(name, 2)
    files = 'model.data.train_ds.file_names=["*.jsonl"]'
    crash(run, "run", 1, files)
    write_rows("edited.jsonl", 2, answer="b")
    Path("gone.jsonl").unlink()
    with pytest.raises(IsotronError, match=r"edited.jsonl, gone.jsonl \(now left out\)") as refusal:
        run("run", files)
    assert ALLOW in str(refusal.value)
    assert "kept.jsonl" not in str(refusal.value)
    with pytest.raises(IsotronError, match=r"model.seed was"):
        run("run", files, ALLOW, "model.seed=1")


@pytest.mark.parametrize(
    ("step", "rows", "lines", "epochs"),
    [
        (6, 8, [5, 6, 7, 8], [1, 1]),
        (6, 11, [5, 6, 7, 8, 9, 10, 11], [1, 1, 1, 1]),
        (6, 4, [3, 4], [1]),
        (3, 3, [3, 1, 2, 3], [0, 1, 1]),
        (4, 10, [9, 10, *range(1, 11)], [0, 1, 1, 1, 1, 1]),
    ],
)
def test_it_goes_on_in_the_epoch_that_it_was_in(step, rows, lines, epochs):
    write_rows("rows.jsonl", 8)
    crash(run, "run", step)
    write_rows("rows.jsonl", rows, answer="b")
    run("run", ALLOW, callbacks=[seen := Seen()])
    assert (seen.lines, seen.epochs) == (lines, epochs)
    consumed = logged("run", "consumed_samples")
    assert list(consumed) == list(range(1, step + len(epochs) + 1))
    assert consumed[max(consumed)] == 2 * step + len(lines)


def test_later_restarts_need_no_key_and_change_nothing():
    write_rows("rows.jsonl", 8)
    crash(run, "whole", 6)
    shutil.copytree("whole", "broken")
    write_rows("rows.jsonl", 15)
    run("whole", ALLOW)
    crash(run, "broken", 6, ALLOW)  # Before it has written a checkpoint of the new samples.
    crash(run, "broken", 8, KEEP_ALL)
    Path("broken/checkpoints/step-00000008/.metadata").unlink()
    run("broken")
    assert_same_run("broken", "whole")
    assert "resume_on_changed_data: false" in Path("whole/config.yaml").read_text()
    write_rows("rows.jsonl", 16)
    with pytest.raises(IsotronError, match=ALLOW):
        run("whole")


def test_rows_that_are_appended_to_a_finished_run_are_trained():
    write_rows("rows.jsonl", 4)
    run("run", "trainer.max_epochs=1")
    write_rows("rows.jsonl", 7)
    run("run", "trainer.max_epochs=1", ALLOW, callbacks=[seen := Seen()])
    assert seen.lines == [5, 6, 7]


def test_a_classifier_keeps_the_labels_that_it_began_with():
    def classify(labels, *overrides):
        write_jsonl("texts.jsonl", [{"text": f"Text {i}", "label": label} for i, label in enumerate(labels)])
        job = ["model.num_layers=1", "model.data.train_ds.file_names=texts.jsonl", "model.global_batch_size=2"]
        return train("bert_classify", "run", *job, *overrides)

    classify(["a", "b", "c"], "trainer.max_steps=1")
    with pytest.raises(IsotronError, match="keeps the labels and the vocabulary that it began with"):
        classify(["a", "b", "d"], "trainer.max_steps=2", ALLOW)
    assert classify(["b", "c", "c"], "trainer.max_steps=2", ALLOW).global_step == 2
    assert yaml.safe_load(Path("run/model/model_config.yaml").read_text())["architecture"]["head"]["labels"] == [*"abc"]
