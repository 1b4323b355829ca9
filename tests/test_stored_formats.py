"""What released versions wrote must open for good. Add to tests/fixtures, and never change what is there."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from isotron import models
from isotron.commands.main import main
from tests.support.runs import logged, train

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture(autouse=True)
def _on_a_copy():
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("folder", EXPECTED["scores"])
def test_a_saved_model_scores_as_it_did(folder):
    case = EXPECTED["scores"][folder]
    model = getattr(models, case["class"]).restore_from(folder)
    assert model.score([case["record"]]) == pytest.approx([case["loss"]], rel=1e-5)


def test_a_checkpoint_resumes_as_the_unbroken_run_went_on():
    train("gpt_sft", "run", *EXPECTED["overrides"])
    assert logged("run", "reduced_train_loss") == pytest.approx(dict(EXPECTED["later losses"]), rel=1e-5)


def test_a_checkpoint_exports():
    main(["export", "run/checkpoints/step-00000002", "exported", "--format", "isotron"])
    exported, saved = (models.MegatronGPTModel.restore_from(name) for name in ("exported", "gpt"))
    assert torch.equal(exported(torch.arange(9)[None]), saved(torch.arange(9)[None]))
