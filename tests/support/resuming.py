"""A short run that can be broken off and resumed."""

from pathlib import Path

import pytest
from lightning.pytorch import Callback

from tests.support.runs import UNEVEN_ROWS, final_weights, logged, on_rows, train, write_jsonl

KEEP_ALL = "exp_manager.checkpoint_callback_params.save_last_k=-1"


def nine_steps():
    """Three to an epoch, shuffled and with dropout."""
    return [
        *on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS), batch_size=3),
        "model.data.train_ds.shuffle=true",
        "model.num_layers=1",
        "model.hidden_dropout=0.1",
        "model.attention_dropout=0.1",
        "model.optim.lr=1e-2",
        "trainer.max_steps=9",
        "trainer.val_check_interval=2",
    ]


def runner():
    settings = nine_steps()
    return lambda folder, *overrides, **options: train("gpt_sft", folder, *settings, *overrides, **options)


class CrashError(Exception):
    pass


class At(Callback):
    """Calls `action` when `step` steps are done."""

    def __init__(self, step, action=None):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self.step:
            if self.action is None:
                raise CrashError
            self.action()


def crash(run, folder, step, *overrides):
    with pytest.raises(CrashError):
        run(folder, *overrides, callbacks=[At(step)])


def steps_kept(folder):
    return sorted(int(path.name[5:]) for path in Path(folder, "checkpoints").glob("step-*"))


def assert_same_run(folder, other):
    assert final_weights(folder) == final_weights(other)
    for name in ("reduced_train_loss", "grad_norm", "lr", "consumed_samples", "val_loss"):
        assert logged(folder, name) == logged(other, name)
