"""Nothing that a config names is called unless it is a class of the right kind."""

import re
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Callback

from isotron import IsotronError
from isotron.commands.main import main
from isotron.configs.objective import build_objective
from isotron.configs.targets import build_target
from isotron.losses import CrossEntropy


def function(**arguments):
    Path("called").touch()


class Stranger:
    def __init__(self, *arguments, **options):
        function()


class Holder(CrossEntropy):
    def __init__(self, *parts, inner: object = None, every: list[timedelta] | None = None, **others):
        function()
        self.parts, self.inner, self.every, self.others = parts, inner, every, others


FUNCTION, STRANGER, HOLDER = ({"_target_": f"{__name__}.{name}"} for name in ("function", "Stranger", "Holder"))


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        ("plan", {"model": {"objective": FUNCTION}}),
        ("check-data", {"model": {"objective": STRANGER}}),
        ("check-data", {"model": {"objective": HOLDER | {"first": HOLDER, "inner": STRANGER}}}),
        ("check-data", {"model": {"objective": HOLDER | {"_args_": [{"deep": [FUNCTION | {"_partial_": True}]}]}}}),
        ("train", {"trainer": {"callbacks": [FUNCTION]}}),
        ("train", {"trainer": {"callbacks": {"mine": HOLDER}}}),
        ("plan", {"hydra": {"callbacks": {"mine": STRANGER}}}),
        ("plan", {"hydra": {"job_logging": {"version": 1, "filters": {"mine": {"()": FUNCTION["_target_"]}}}}}),
    ],
)
def test_a_target_of_another_kind_is_refused_before_anything_is_called(command, keys):
    Path("config.yaml").write_text(yaml.safe_dump({"recipe": "gpt_sft", **keys}))
    with pytest.raises(SystemExit, match=rf"names {__name__}\.\w+, but should name a class that derives from"):
        main([command, "--config-path", ".", "--config-name", "config"])
    assert not Path("called").exists()


def test_arguments_may_be_objectives_modules_and_what_their_annotations_say():
    arguments = {
        "_args_": [{"_target_": "torch.nn.ReLU", "_partial_": True}, "${text}"],
        "inner": {"_target_": "isotron.losses.DPO", "beta": 0.5},
        "every": [{"_target_": "datetime.timedelta", "seconds": 3}],
        "later": HOLDER | {"_recursive_": False, "inner": STRANGER},
    }
    built = build_objective(HOLDER | arguments, None, "per_sample")
    assert isinstance(built.parts[0](), torch.nn.ReLU)
    assert (built.parts[1], built.inner.beta, built.every) == ("${text}", 0.5, [timedelta(seconds=3)])
    assert built.others["later"].inner == STRANGER


def test_a_packages_program_is_not_imported(monkeypatch):
    Path("tool").mkdir()
    Path("tool/__main__.py").write_text("open('called', 'w').close()")
    monkeypatch.syspath_prepend(".")
    with pytest.raises(IsotronError, match=re.escape("names tool.__main__.Mine, but")):
        build_target("trainer.callbacks.0", {"_target_": "tool.__main__.Mine"}, Callback)
    assert not Path("called").exists()
