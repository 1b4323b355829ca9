"""Short ways to run Isotron from a test."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from string import ascii_letters
from unittest.mock import patch

import pytest

import isotron
from isotron.commands.launch.jobs import build_model
from isotron.configs.job import parse_job
from isotron.nn import output_layer
from isotron.training.callbacks.probe import GradientProbe
from isotron.training.trainer import bare_trainer
from tests.support.composing import load_recipe

ISOTRON = [sys.executable, "-m", "isotron"]
ON_GPU = bool(os.environ.get("ISOTRON_TEST_GPU"))
QUIET = [
    "trainer.precision=32",
    f"trainer.accelerator={'gpu' if ON_GPU else 'cpu'}",
    "trainer.enable_progress_bar=false",
    "trainer.default_epochs=1",
    "trainer.val_check_interval=100",
    # Left to itself, a job would put most tiny batches into one micro-batch, and never replicate its optimizer.
    "model.micro_batch_size=4",
    "model.optim.name=fused_adam",
]
CHOSEN = ["model.micro_batch_size=null", "model.optim.name=auto"]
only_on_cpu = pytest.mark.skipif(ON_GPU, reason="It needs tensors on the host, or the CPU's bit-exact kernels.")

# Answers of 0 to 40 bytes. Without EOS, the empty ones are fully masked.
UNEVEN_ROWS = [
    {"input": "Name a colour.", "output": "Red"},
    {"input": "Say nothing at all, please.", "output": ""},
    {"input": "Count.", "output": "one two three four five six seven eight"},
    {"input": "?", "output": "!"},
    {"input": "Hush.", "output": ""},
    {"input": "", "output": "An answer to no question"},
    {"input": "A long question that has a very short answer, as many do?", "output": "Sí"},
]
# Nested prefixes, twins, a sample that is another's prefix, and shared tokens that only some samples supervise.
BRANCHING_ROWS = [
    {"input": "Be brief. Name a colour.", "output": "Dark red"},
    {"input": "Other.", "output": "Alone"},
    {"input": "Be brief. Name a tree.", "output": "Oak"},
    {"input": "Be brief. Name a colour.", "output": "Dark green, I think"},
    {"input": "Be brief.", "output": "Name a colour. Dark blue"},
    {"input": "Be brief. Name a tree.", "output": ""},
    {"input": "Be brief. Name a colour.", "output": "Dark red"},
    {"input": "Be brief. Name a tree.", "output": "Oak or ash"},
    {"input": "Be kind.", "output": "Yes"},
    {"input": "Be brief. Name a colour.", "output": "Dark"},
]
MANY_BRANCHES = [{"input": "A long start that all these rows have.", "output": 3 * letter} for letter in ascii_letters]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def on_rows(path, batch_size=None):
    """Overrides that train and validate on a file of `UNEVEN_ROWS`, in order."""
    return [
        f"model.data.train_ds.file_names=[{path}]",
        f"model.data.validation_ds.file_names=[{path}]",
        "model.data.train_ds.shuffle=false",
        "model.data.train_ds.add_eos=false",
        f"model.global_batch_size={batch_size or len(UNEVEN_ROWS)}",
    ]


def bare_model(recipe, *overrides, callbacks=()):
    """A model under a trainer that has no run folder."""
    job = parse_job(load_recipe(recipe, [*QUIET, *overrides]))
    return build_model(job, bare_trainer(job, callbacks))


def take_steps(recipe, *overrides, steps=1):
    """The loss and the whole gradient of each real training step."""
    probe = GradientProbe()
    model = bare_model(
        recipe, f"trainer.max_steps={steps}", "trainer.limit_val_batches=0", *overrides, callbacks=[probe]
    )
    model.trainer.fit(model)
    return probe.steps


def validate(recipe, *overrides):
    model = bare_model(recipe, *overrides)
    model.trainer.validate(model, verbose=False)
    return model._run.metrics.latest


def train(recipe, folder, *overrides, callbacks=()):
    """A whole run in `folder`, through the public interface."""
    cfg = load_recipe(recipe, [*QUIET, f"exp_manager.explicit_log_dir={folder}", *overrides])
    trainer = isotron.build_trainer(cfg, callbacks=callbacks)
    model = build_model(parse_job(cfg), trainer)
    trainer.fit(model)
    return model


def command(*arguments, **options):
    return subprocess.run([*ISOTRON, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options)


def logged(folder, name):
    """A metric's values by step. No step may appear twice."""
    rows = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    pairs = [(row["global_step"], row[name]) for row in rows if name in row]
    assert len(dict(pairs)) == len(pairs), f"{name} has a step twice: {pairs}"
    return dict(pairs)


def final_weights(folder):
    return (Path(folder) / "model" / "model_weights.safetensors").read_bytes()


@contextmanager
def tiles_of(height, width, kept_bytes=0):
    """Yields the shape of every piece of logits that is computed meanwhile."""
    shapes, compute = [], output_layer._logits

    def recorded(*arguments):
        logits = compute(*arguments)
        shapes.append(logits.shape)
        return logits

    tiles, kept = (dict.fromkeys(("cpu", "cuda"), value) for value in ((height, width), kept_bytes))
    with patch.multiple(output_layer, TILES=tiles, KEPT_BYTES=kept, _logits=recorded):
        yield shapes
