"""A run knows a user's objective by its code, wherever and however often that is defined."""

import subprocess
import sys
from pathlib import Path

import pytest

import isotron
from isotron import IsotronError
from isotron.models import MegatronGPTModel
from isotron.runs.identity import is_same_code
from isotron.runs.objective_identity import objective_digests
from tests.support.runs import QUIET, logged

CELL = """
import logging
import types
import torch
from isotron.losses import Objective

FLOOR = torch.tensor(-20.0)
SETTINGS = types.SimpleNamespace(power=1, steps=2)
LOG = logging.Logger("loss", logging.ERROR)
PRIOR = torch.distributions.Normal(0.0, 1.0)
CALLS = []
COUNTS = {"calls": 0}

@torch.enable_grad()
def clipped(values, top=0):
    return torch.clamp(values, min=FLOOR, max=top)

class Mine(Objective):
    weight = 1
    calls = 0

    def __init__(self):
        self.shifts = [0, 0]
        self.seen = []

    def __call__(self, batch):
        CALLS.append(1)
        COUNTS["calls"] += 1
        Mine.calls += 1
        self.seen.append(1)
        LOG.debug(PRIOR.entropy())
        if "a" in {"a", "b", "c"}:
            return -clipped(batch.log_probs) ** SETTINGS.power * self.weight + sum(x for x in self.shifts)
"""


def defined(cell):
    """Run the cell as a notebook would, with no file to read its source from."""
    exec(cell, names := {"__name__": "__main__"})
    return names["Mine"]()


def fit(objective, *overrides, trainer=None):
    short = ["trainer.max_steps=2", "model.num_layers=1", "trainer.limit_val_batches=1", "exp_manager.exp_dir=runs"]
    cfg = isotron.load_recipe("gpt_sft", [*QUIET, *short, "model.global_batch_size=2", *overrides])
    trainer = trainer or isotron.build_trainer(cfg)
    trainer.fit(MegatronGPTModel(cfg.model, trainer, objective=objective))
    return trainer


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("return -clipped", "return 100 * -clipped", False),
        ("weight = 1", "weight = 2", False),
        ("-20.0", "-2.0", False),
        ("power=1", "power=3", False),
        ("top=0", "top=1", False),
        ("min=FLOOR, max=top", "max=FLOOR, min=top", False),
        ("[0, 0]", "[0, 1]", False),
        ("sum(x for", "sum(-x for", False),
        ("(0.0, 1.0)", "(0.0, 2.0)", False),
        ("logging.ERROR", "logging.INFO", True),
        ("steps=2", "steps=4", True),
        ("CALLS = []", "CALLS = [1]", True),
        ('{"calls": 0}', '{"calls": 5}', True),
        ("calls = 0", "calls = 5", True),
        ("        CALLS.append", '        "A docstring."\n\n        # A comment.\n        CALLS.append', True),
        ("import torch\n", "torch = __import__('torch')\n", True),
    ],
)
def test_what_counts_as_another_objective(old, new, is_same):
    assert old in CELL
    before, now = (objective_digests(defined(cell)) for cell in (CELL, CELL.replace(old, new)))
    assert is_same_code(before, now) == is_same


@pytest.mark.parametrize("reuses_the_trainer", [False, True])
def test_a_redefined_loss_is_trained_and_the_old_one_still_resumes(reuses_the_trainer, caplog):
    trainer = fit(defined(CELL))
    (first,) = Path("runs").iterdir()
    scaled = CELL.replace("return -clipped", "return 100 * -clipped")
    fit(defined(scaled), trainer=trainer if reuses_the_trainer else None)
    (second,) = set(Path("runs").iterdir()) - {first}
    assert f"the one in {first} has another objective" in caplog.text
    for name, step in (("val_loss", 0), ("reduced_train_loss", 1)):
        assert logged(second, name)[step] == pytest.approx(100 * logged(first, name)[step])
    for cell, steps in ((CELL, 3), (scaled, 4)):
        fit(defined(cell), f"trainer.max_steps={steps}")
    assert {each: max(logged(each, "lr")) for each in Path("runs").iterdir()} == {first: 3, second: 4}


def test_a_named_folder_refuses_it_until_it_is_allowed():
    place = "exp_manager.explicit_log_dir=run"
    fit(defined(CELL), place)
    changed = CELL.replace("weight = 1", "weight = 2")
    with pytest.raises(IsotronError, match=r"(?s)its code\) was changed.*exp_manager.resume_on_changed_objective=true"):
        fit(defined(changed), place)
    fit(defined(changed), place, "trainer.max_steps=3", "exp_manager.resume_on_changed_objective=true")
    assert fit(defined(changed), place, "trainer.max_steps=4").global_step == 4


def test_another_process_agrees_and_another_python_goes_by_the_source(monkeypatch):
    for name, cell in (("mine", CELL), ("moved", "\n# Moved.\n" + CELL), ("edited", CELL.replace(" + sum", " - sum"))):
        Path(f"{name}_loss.py").write_text(cell)
    monkeypatch.syspath_prepend(Path.cwd())
    mine, moved, edited = (objective_digests(__import__(f"{name}_loss").Mine()) for name in ("mine", "moved", "edited"))
    script = (
        "from isotron.runs.objective_identity import *; import mine_loss; print(objective_digests(mine_loss.Mine()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(mine)
    elsewhere = mine | {"python": "cpython-399", "bytecode": "other instructions"}
    assert is_same_code(elsewhere, moved)
    assert not is_same_code(elsewhere, edited)
    assert not is_same_code(elsewhere | {"source": None}, objective_digests(defined(CELL)))
