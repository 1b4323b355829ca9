"""A run that began in format 1 goes on with the tokens and the masks that it had. That release wrote the fixture."""

import json
import shutil
from pathlib import Path

import pytest

import isotron
from isotron import IsotronError
from isotron.models import MegatronGPTModel
from tests.support.runs import QUIET, bare_model, logged, train

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1-samples"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
CHECKPOINT = Path("run/checkpoints/step-00000002")
LATER_LOSSES = pytest.approx(dict(EXPECTED["later losses"]), rel=1e-5)


@pytest.fixture(autouse=True)
def _on_a_copy():
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("case", EXPECTED["samples"])
def test_the_samples_are_those_it_had(case):
    runtime = bare_model(*EXPECTED["samples"][case]["arguments"])._runtime
    runtime.follow(CHECKPOINT, {})
    assert runtime.data.identity["model.data (the training samples)"] == EXPECTED["samples"][case]["fingerprints"]


def test_it_resumes_again_and_again_as_the_unbroken_run_went_on(caplog):
    train("gpt_sft", "run", *EXPECTED["overrides"])
    shutil.rmtree("run/checkpoints/step-00000005")
    train("gpt_sft", "run", *EXPECTED["overrides"])
    assert logged("run", "reduced_train_loss") == LATER_LOSSES
    assert "it keeps the tokenizer and the masks that it had" in caplog.text


def test_it_branches_off_by_ckpt_path():
    cfg = isotron.load_recipe("gpt_sft", [*QUIET, *EXPECTED["overrides"], "exp_manager.explicit_log_dir=branch"])
    trainer = isotron.build_trainer(cfg)
    trainer.fit(MegatronGPTModel(cfg.model, trainer), ckpt_path=CHECKPOINT)
    assert logged("branch", "reduced_train_loss") == LATER_LOSSES


def test_changed_data_and_newer_keys_are_still_refused():
    with pytest.raises(IsotronError, match=r"model.data.special_tokens_as_text cannot apply"):
        train("gpt_sft", "run", *EXPECTED["overrides"], "model.data.special_tokens_as_text=true")
    Path("sft.jsonl").write_text(Path("sft.jsonl").read_text().replace("Three", "Four"))
    with pytest.raises(IsotronError, match=r"model.data \(the training samples\) was"):
        train("gpt_sft", "run", *EXPECTED["overrides"])
