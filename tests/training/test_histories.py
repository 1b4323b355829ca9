"""Whatever happens to a run, its best and last weights, its finished models and all its adapters still open.

`ISOTRON_TEST_HISTORIES=100 make test-all` tries more histories.
"""

import hashlib
import os
import random
import shutil
import signal
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
from lightning.pytorch import Callback

from isotron import IsotronError
from isotron.models import MegatronGPTModel
from tests.support.covering import slow_except
from tests.support.resuming import nine_steps
from tests.support.runs import UNEVEN_ROWS, on_rows, train, write_jsonl

HISTORIES = int(os.environ.get("ISOTRON_TEST_HISTORIES", "3"))
SAVING = "exp_manager.checkpoint_callback_params"
VALIDATION = {
    "all": [],
    "one batch": ["trainer.limit_val_batches=1"],
    "other rows": ["model.data.validation_ds.file_names=other.jsonl"],
    "none": ["trainer.limit_val_batches=0"],
}
TYPOS = [
    [f"{SAVING}.monitor=val_los"],
    [f"{SAVING}.monitor=val_los", f"{SAVING}.mode=min"],
    [f"{SAVING}.mode=max"],
    [f"+{SAVING}.save_topk=0"],
    ["exp_manager.create_early_stopping_callback=true", "exp_manager.early_stopping_callback_params.monitor=loss"],
]


def digest(model):
    weights = (tensor for _, tensor in sorted(model.named_parameters()))
    return hashlib.sha256(b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in weights)).hexdigest()


def opened(folder):
    return digest(MegatronGPTModel.restore_from(folder))


@contextmanager
def at_file_operation(number, action):
    """Call `action` just before the run flushes, renames or deletes a file for the `number`th time, on any thread."""
    lock, seen = threading.RLock(), []

    def counted(function):
        def call(*args, **kwargs):
            with lock:
                seen.append(function)
                if len(seen) == number:
                    action()
                return function(*args, **kwargs)

        return call

    with patch.multiple(os, **{name: counted(getattr(os, name)) for name in ("fsync", "rename", "replace", "unlink")}):
        yield


class Witness(Callback):
    """Notes the weights and the scores of each step, apart from all that the run writes."""

    def __init__(self, history):
        self.history = history

    def on_train_batch_end(self, trainer, model, *args):
        self.history.latest_step = trainer.global_step
        self.history.weights[trainer.global_step] = digest(model)
        self.history.scores.pop(trainer.global_step, None)

    def on_validation_end(self, trainer, model):
        if not trainer.sanity_checking:
            score = float(trainer.callback_metrics["val_loss"])
            self.history.scores[trainer.global_step] = self.history.validation, score


class History:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.settings = [*nine_steps(), "model.optim.lr=0.05", "exp_manager.create_tensorboard_logger=false"]
        self.keeps_best = self.random.random() < 0.5
        write_jsonl("other.jsonl", [row | {"output": row["input"]} for row in UNEVEN_ROWS[:3]])
        self.root, self.name, self.steps, self.validation = Path("tree"), "run", 0, "all"
        self.weights, self.scores, self.models, self.adapters = {}, {}, set(), {}
        self.saved_step = self.latest_step = 0

    @property
    def run(self):
        return self.root / self.name

    def checkpoints(self):
        return {int(path.name[5:]): path for path in self.run.glob("checkpoints/step-*")}

    def best_steps(self):
        """One for each version of the validation data."""
        return {data: step for step, (data, _) in sorted(self.scores.items(), key=lambda item: -item[1][1])}.values()

    def train(self, *overrides):
        settings = [*self.settings, *VALIDATION[self.validation], f"trainer.max_steps={self.steps}"]
        settings.append(f"{SAVING}.save_best_model={self.keeps_best and self.validation != 'none'}")
        return train("gpt_sft", self.run, *settings, *overrides, callbacks=[Witness(self)]).global_step

    def extend(self):
        self.steps += self.random.randint(1, 5)
        assert self.train() == self.steps == max(self.checkpoints())
        is_best = self.keeps_best and self.validation != "none"
        steps = self.best_steps() if is_best else [self.steps]
        assert opened(self.run / "model") in [self.weights[step] for step in steps]

    def change_validation(self):
        self.validation = self.random.choice([name for name in VALIDATION if name != self.validation])
        self.extend()

    def mistype_a_key(self):
        self.steps += 3
        with pytest.raises(IsotronError):
            self.train(*self.random.choice(TYPOS if self.validation != "none" else TYPOS[:2]))

    def kill(self):
        """A kill leaves the files as they were at that instant, so a copy from that instant replaces them."""
        self.steps += 4
        with at_file_operation(self.random.randint(1, 70), lambda: shutil.copytree(self.root, "killed")):
            self.train()
        if Path("killed").exists():
            shutil.rmtree(self.root)
            Path("killed").rename(self.root)

    def signal(self):
        self.steps += 4
        number = self.random.choice([signal.SIGTERM, signal.SIGINT])
        # Before training has begun, a signal exits.
        with at_file_operation(self.random.randint(1, 70), lambda: os.kill(os.getpid(), number)), suppress(SystemExit):
            self.train()
        assert max(self.checkpoints()) == self.latest_step

    def move(self):
        self.root = self.root.rename(f"{self.root}+")

    def train_adapters(self):
        bases = [*self.run.glob("model"), *(path for _, path in sorted(self.checkpoints().items()))]
        name = f"adapters-{len(self.adapters)}"
        settings = ["model.peft.peft_scheme=lora", "trainer.max_steps=1", "trainer.limit_val_batches=0"]
        base = f"model.restore_from_path={self.random.choice(bases)}"
        train("gpt_sft", self.root / name, *on_rows("rows.jsonl"), *settings, base)
        self.adapters[name] = opened(self.root / name / "model")

    def check(self):
        checkpoints = self.checkpoints()
        assert max(checkpoints) >= self.saved_step
        self.saved_step = self.latest_step = max(checkpoints)
        self.scores = {step: score for step, score in self.scores.items() if step <= self.saved_step}
        for step in {self.saved_step, *self.best_steps()}:
            assert opened(checkpoints[step]) == self.weights[step]
        models = {opened(path) for path in [*self.run.glob("model"), *self.run.glob("earlier-model-*")]}
        assert self.models <= models
        self.models = models
        assert {name: opened(self.root / name / "model") for name in self.adapters} == self.adapters


@pytest.mark.parametrize("seed", slow_except(range(HISTORIES), [0]))
def test_no_history_loses_weights(seed):
    history = History(seed)
    events = ["extend", "change_validation", "mistype_a_key", "kill", "signal", "move", "train_adapters"]
    middle = [*events, *history.random.choices(events, k=3)]
    history.random.shuffle(middle)
    for event in ["extend", *middle, "extend"]:
        print(event)
        getattr(history, event)()
        history.check()
