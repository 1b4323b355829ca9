"""What released versions wrote must open for good. Add to tests/fixtures, and never change what is there."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from isotron import models
from isotron.commands.main import main
from tests.support.runs import logged, train, validate

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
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


def test_format_2s_sharded_model_and_checkpoint():
    """Two ranks wrote them, with the distributed optimizer, in the job of format 1's fixture."""
    shutil.rmtree("run")
    shutil.copytree(FIXTURES.with_name("format-2"), ".", dirs_exist_ok=True)
    case = EXPECTED["scores"]["gpt"]
    assert models.MegatronGPTModel.restore_from("sharded").score([case["record"]]) == pytest.approx(
        [case["loss"]], rel=1e-5
    )
    train("gpt_sft", "run", *EXPECTED["overrides"])
    assert logged("run", "reduced_train_loss") == pytest.approx(dict(EXPECTED["later losses"]), rel=1e-5)


@pytest.mark.parametrize("folder", ["gpt", "neva-lora", "bert"])
def test_format_3s_parts_and_nemo_bert_and_a_remembered_template(folder, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES.with_name("format-3"), "3"))
    case = json.loads(Path("expected.json").read_text())["scores"][folder]
    model = getattr(models, case["class"]).restore_from(folder)
    assert model.score([case["record"]]) == pytest.approx([case["loss"]], rel=1e-5)


def test_format_4s_layers_experts_and_heads():
    folder = FIXTURES.with_name("format-4")
    expected = json.loads((folder / "expected.json").read_text())
    for name, case in expected["scores"].items():
        model = getattr(models, case["class"]).restore_from(folder / name)
        assert model.score([case["record"]]) == pytest.approx([case["loss"]], rel=1e-5)
    (vector,) = models.MegatronBertModel.restore_from(folder / "embedder").embed([expected["embedding"]["text"]])
    assert vector.tolist() == pytest.approx(expected["embedding"]["vector"], abs=1e-5)


def test_format_5s_reward_position_prompts_activation_token_rows_and_reference(monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES.with_name("format-5"), "5"))
    expected = json.loads(Path("expected.json").read_text())
    gpt, bert = models.MegatronGPTModel.restore_from, models.MegatronBertModel.restore_from

    case = expected["reward"]
    assert gpt("reward").reward([case["record"]]) == pytest.approx([case["value"]], rel=1e-5)

    case, embedder = expected["embedder"], bert("embedder")
    assert embedder.embed([case["text"]])[0].tolist() == pytest.approx(case["default"], abs=1e-5)
    assert embedder.embed_document([case["text"]])[0].tolist() == pytest.approx(case["document"], abs=1e-5)

    case = expected["reranker"]
    (result,) = bert("reranker").classify(case["pair"][:1], case["pair"][1:])
    assert result["score"] == pytest.approx(case["score"], rel=1e-5)

    case = expected["dpo-lora"]
    assert gpt("dpo-lora").score([case["record"]]) == pytest.approx([case["loss"]], rel=1e-5)
    metrics = validate("gpt_dpo", "model.restore_from_path=dpo-lora", "model.data.validation_ds.file_names=pairs.jsonl")
    assert metrics["val_loss"] == pytest.approx(case["val_loss"], rel=1e-5)


def test_a_checkpoint_exports():
    main(["export", "run/checkpoints/step-00000002", "exported", "--format", "isotron"])
    exported, saved = (models.MegatronGPTModel.restore_from(name) for name in ("exported", "gpt"))
    assert torch.equal(exported(torch.arange(9)[None]), saved(torch.arange(9)[None]))
