"""A Hugging Face family is one file and one registration. Here the file is gpt_neox.py."""

from pathlib import Path

import pytest

from isotron import IsotronError
from isotron.commands.main import main
from isotron.convert.hf.architectures import FAMILIES
from isotron.convert.source import open_any
from isotron.models import MegatronGPTModel
from tests.convert import gpt_neox
from tests.convert.test_export import IDS, load_whole
from tests.convert.test_families import adapted_by_peft, assert_same_tensors, in_peft
from tests.convert.test_peft import save_ours, tuning
from tests.support import reference
from tests.support.runs import UNEVEN_ROWS, on_rows, take_steps, write_jsonl

OPTIONS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "layer_norm_eps": 1e-3,
    "rotary_pct": 0.5,
    "rotary_emb_base": 50.0,
    "use_parallel_residual": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return reference.save_random_model("gpt_neox", tmp_path_factory.mktemp("gpt_neox"), OPTIONS)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, "gpt_neox", gpt_neox.FAMILY)


def test_without_its_registration_the_family_is_unknown(folder, monkeypatch):
    monkeypatch.delitem(FAMILIES, "gpt_neox")
    with pytest.raises(IsotronError, match="has model_type 'gpt_neox'"):
        open_any(str(folder), "path")


def test_logits_equal_transformers(folder):
    reference.assert_close(MegatronGPTModel.restore_from(folder)(IDS), reference.load(folder)(IDS).logits)


@pytest.mark.parametrize("is_packed", [True, False])
def test_loss_and_gradient_equal_transformers(folder, is_packed):
    assert not all(row["output"] for row in UNEVEN_ROWS)
    rows = on_rows(write_jsonl(Path("rows.jsonl"), UNEVEN_ROWS))
    split = ["model.micro_batch_size=2", f"model.data.packed_sequence={is_packed}"]
    (step,) = take_steps("gpt_sft", f"model.restore_from_path={folder}", *rows, *split)
    reference.expected_step(folder, UNEVEN_ROWS).check(step)


def test_a_saved_model_is_exported_as_it_came(folder):
    MegatronGPTModel.restore_from(folder).save_to("saved")
    main(["export", "saved", "out"])
    assert type(load_whole("out")) is type(load_whole(folder))
    assert_same_tensors(folder, "out")
    assert reference.load("out")(IDS).logits.equal(reference.load(folder)(IDS).logits)


def test_adapters_go_to_peft_and_come_from_it(folder):
    ours = save_ours("gpt_sft", f"model.restore_from_path={folder}", *tuning(target_modules="[all]"))
    main(["export", "ours", "out", "--format", "peft"])
    assert not Path("out/base").exists()
    reference.assert_close(ours(IDS), in_peft("out"))

    adapted_by_peft(folder, target_modules="all-linear")
    reference.assert_close(MegatronGPTModel.restore_from("theirs")(IDS), in_peft("theirs"))


def test_the_family_names_its_own_dropout_fields():
    reference.save_random_model("gpt_neox", "model", OPTIONS | {"hidden_dropout": 0.2, "attention_dropout": 0.3})
    assert open_any("model", "path").dropout == {"hidden_dropout": 0.2, "attention_dropout": 0.3}


def test_a_field_that_the_family_does_not_read_must_have_its_default():
    reference.save_random_model("gpt_neox", "model", OPTIONS | {"attention_bias": False})
    with pytest.raises(IsotronError, match="attention_bias is False"):
        open_any("model", "path")
