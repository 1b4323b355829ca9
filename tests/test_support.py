"""The shortcuts in `tests.support` do what they stand in for."""

import subprocess
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import isotron
from isotron.configs.job import RECIPES
from tests.support.composing import load_recipe
from tests.support.processes import run_python
from tests.support.runs import QUIET

REPORT = """
import atexit, os, signal, sys
print(__name__, sys.argv[1:], os.getcwd(), os.environ["ADDED"], signal.pthread_sigmask(signal.SIG_BLOCK, []))
atexit.register(print, "The end")
sys.exit("A message")
"""


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_that_is_composed_once_equals_a_fresh_one(recipe):
    overrides = [*QUIET, "model.unknown={a: [1, '2']}", "+model.optim={lr: 1}", "model.seed=${trainer.max_steps}"]
    load_recipe(recipe, overrides).model.unknown.a.append("It must not reach the next copy.")
    ours, fresh = load_recipe(recipe, overrides), isotron.load_recipe(recipe, overrides)
    assert OmegaConf.to_yaml(ours) == OmegaConf.to_yaml(fresh)
    assert OmegaConf.is_struct(ours) == OmegaConf.is_struct(fresh)


@pytest.mark.parametrize("start", [["-c", REPORT], ["-m", "report"], ["report.py"]], ids=["code", "module", "script"])
def test_a_fork_behaves_like_a_fresh_python(start, monkeypatch):
    Path("report.py").write_text(REPORT)
    forked = run_python(*start, "argument", env={"ADDED": "1"})
    monkeypatch.setenv("ADDED", "1")
    fresh = subprocess.run([sys.executable, *start, "argument"], capture_output=True, text=True)
    assert (forked.returncode, forked.stdout, forked.stderr) == (fresh.returncode, fresh.stdout, fresh.stderr)
