"""What released versions wrote must open for good. Add to tests/fixtures, and never change what is there."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import yaml

from isotron import IsotronError, models
from isotron.commands.main import main
from isotron.configs.architecture import GPTArchitecture
from isotron.configs.migration import MODEL_FORMAT, migrate_identity
from isotron.configs.model import ModelConfig
from isotron.runs.identity import changed_entries
from tests.support.resuming import At
from tests.support.runs import logged, on_rows, train, validate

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


def test_format_3s_checkpoint():
    """It has the job of format 1's fixture, and an identity that is keyed by config keys."""
    shutil.rmtree("run")
    shutil.copytree(FIXTURES.with_name("checkpoint-3"), ".", dirs_exist_ok=True)
    with pytest.raises(IsotronError, match=r"model\.data \(the training samples\) was changed"):
        train("gpt_sft", "run", *EXPECTED["overrides"], "model.data.train_ds.add_bos=true")
    train("gpt_sft", "run", *EXPECTED["overrides"], callbacks=[At(0)])
    assert logged("run", "reduced_train_loss") == pytest.approx(dict(EXPECTED["later losses"]), rel=1e-5)


def test_a_released_identity_still_refuses_what_it_refused():
    """Every entry of the stored identity must come to be compared, under its new key."""
    checkpoint = Path("run/checkpoints/step-00000002")
    released = json.loads((checkpoint / "checkpoint.json").read_text())["identity"]
    released |= {"CrossEntropy.clip": 1, "CrossEntropy.api_key": "made-up-secret-1"}
    released |= {f"model.data (the content of its {what})": "0" for what in (".bin files", "pictures")}
    migrated = migrate_identity(released)
    assert not any(" " in key or not key.startswith("model.") for key in migrated)
    assert "made-up-secret-1" not in str(migrated)
    for key in released.keys() - {"model.restore_from_path", "model.peft.restore_from_path", "CrossEntropy.api_key"}:
        changed = migrate_identity(released | {key: "other"})
        assert len(changed_entries(migrated, changed)) == 1, key


def test_an_old_model_is_saved_in_the_newest_format_with_all_keys():
    models.MegatronGPTModel.restore_from("gpt").save_to("again")
    values = yaml.safe_load(Path("again/model_config.yaml").read_text())
    assert values["format_version"] == MODEL_FORMAT
    assert values["architecture"].keys() == {each.name for each in fields(GPTArchitecture)}


def test_a_new_key_keeps_no_run_from_resuming_and_no_adapters_from_their_base(monkeypatch):
    job = [*on_rows("rows.jsonl"), "model.restore_from_path=base", "model.peft.peft_scheme=lora"]
    job += ["exp_manager.exp_dir=runs", "trainer.limit_val_batches=0"]
    new_keys = {GPTArchitecture: "reward_pad_token_id", ModelConfig: "hysteresis"}
    start, tokens = models.MegatronGPTModel.restore_from("gpt"), torch.arange(9)[None]
    with monkeypatch.context() as before_the_keys:
        for schema, key in new_keys.items():
            earlier_fields = {name: each for name, each in schema.__dataclass_fields__.items() if name != key}
            before_the_keys.setattr(schema, "__dataclass_fields__", earlier_fields)
        start.save_to("base")
        logits = train("gpt_sft", "null", *job, "trainer.max_steps=1").eval()(tokens)
    (run,) = Path("runs").iterdir()
    written = [Path("base/model_config.yaml"), run / ".job", run / ".identity", *run.rglob("checkpoint.json")]
    assert not any(key in path.read_text() for key in new_keys.values() for path in written)

    torch.testing.assert_close(models.MegatronGPTModel.restore_from(run / "model")(tokens), logits)
    train("gpt_sft", "null", *job, "trainer.max_steps=2", callbacks=[At(0)])  # A run that started over would crash.
    assert list(logged(run, "lr")) == [1, 2]
    assert "hysteresis" in (run / ".job").read_text()
    assert "reward_pad_token_id" in (run / "model" / "model_config.yaml").read_text()


def test_a_checkpoint_exports():
    main(["export", "run/checkpoints/step-00000002", "exported", "--format", "isotron"])
    exported, saved = (models.MegatronGPTModel.restore_from(name) for name in ("exported", "gpt"))
    assert torch.equal(exported(torch.arange(9)[None]), saved(torch.arange(9)[None]))
