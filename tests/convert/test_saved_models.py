import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import isotron
from isotron import IsotronError
from isotron.commands.main import main
from isotron.models import MegatronGPTModel
from tests.support import reference
from tests.support.runs import QUIET

TOKENS = torch.arange(40).view(2, 20)


@pytest.fixture
def folder(llama):
    return Path(shutil.copytree(llama, "llama"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    save_file(change(weights), folder / "model.safetensors")


def test_a_saved_model_comes_back_exactly(llama):
    model = MegatronGPTModel.restore_from(llama)
    model.save_to("saved")
    model.save_to("saved")
    restored = MegatronGPTModel.restore_from("saved")
    assert torch.equal(restored(TOKENS), model(TOKENS))
    assert restored.tokenizer.text_to_ids("é<|eos|>") == model.tokenizer.text_to_ids("é<|eos|>")
    assert load_file("saved/model_weights.safetensors")["embedding.word_embeddings.weight"].shape == (259, 32)
    assert {path.suffix for path in Path("saved").iterdir()} == {".yaml", ".safetensors", ".json"}


def test_saving_never_replaces_another_folder(folder):
    with pytest.raises(IsotronError, match="is not a saved model, so it is left alone"):
        MegatronGPTModel.restore_from(folder).save_to(folder)
    assert (folder / "config.json").exists()


def test_an_edited_saved_model_is_refused(llama):
    MegatronGPTModel.restore_from(llama).save_to("saved")
    path = Path("saved/model_config.yaml")
    text = path.read_text()
    for old, new, message in [
        ("format_version: 5", "format_version: 6", "needs a newer Isotron"),
        ("kind: gpt", "kind: !!python/object/apply:os.getcwd []", "is not the config"),
        ("architecture:", "architecture:\n  _target_: os.getcwd", "_target_ is not a known key"),
        ("ffn_hidden_size: 48", "ffn_hidden_size: 64", "do not belong together"),
    ]:
        path.write_text(text.replace(old, new))
        with pytest.raises(IsotronError, match=message):
            MegatronGPTModel.restore_from("saved")


def test_sharded_and_bare_body_checkpoints_import(llama):
    model = reference.load(llama).float()
    model.save_pretrained("sharded", max_shard_size="40KB")
    model.model.save_pretrained("bare")
    for name in ("sharded", "bare"):
        reference.assert_close(MegatronGPTModel.restore_from(name)(TOKENS), reference.load(llama)(TOKENS).logits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba'"),
        ({"hidden_act": "tanh"}, "hidden_act is 'tanh'"),
        ({"attention_bias": True}, "mlp_bias is False"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config is unknown"),
        ({"num_hidden_layers": 3}, r"no place in the model: model\.layers\.3"),
        ({"tie_word_embeddings": False}, r"has no lm_head\.weight"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_an_error(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(IsotronError, match=message):
        MegatronGPTModel.restore_from(folder)


def test_gpt2_options_that_change_attention_are_errors(tmp_path):
    folder = reference.save_tiny_model("gpt2", tmp_path / "gpt2")
    edit_config(folder, scale_attn_by_inverse_layer_idx=True)
    with pytest.raises(IsotronError, match="scale_attn_by_inverse_layer_idx is True"):
        MegatronGPTModel.restore_from(folder)


def test_a_tied_head_that_differs_is_an_error(folder):
    edit_weights(folder, lambda weights: weights | {"lm_head.weight": torch.zeros(259, 32)})
    with pytest.raises(IsotronError, match="although the config ties them"):
        MegatronGPTModel.restore_from(folder)


def test_a_folder_without_a_tokenizer_says_so(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(IsotronError, match=r"model\.tokenizer\.type"):
        _ = MegatronGPTModel.restore_from(folder).tokenizer


@pytest.mark.parametrize(
    ("name", "message"),
    [("org/name", "write hf://org/name"), ("gpt.nemo", "does not exist"), (".", "should be a folder with")],
)
def test_other_sources_get_advice(name, message):
    with pytest.raises(IsotronError, match=message):
        MegatronGPTModel.restore_from(name)


def test_saving_again_keeps_the_users_own_files(llama):
    model = MegatronGPTModel.restore_from(llama)
    model.save_to("saved")
    Path("saved/tokenizer_notes.txt").write_text("mine")
    model.save_to("saved")
    assert Path("saved/tokenizer_notes.txt").read_text() == "mine"


def test_adapters_never_replace_a_model_that_they_rest_on(llama):
    lora = {"peft": {"peft_scheme": "lora"}}
    MegatronGPTModel.restore_from(llama).save_to("base")
    MegatronGPTModel.restore_from("base", lora).save_to("adapters")
    for path in ("base", "adapters"):
        with pytest.raises(IsotronError, match="left alone"):
            MegatronGPTModel.restore_from("adapters", lora).save_to(path)


def test_a_restored_model_outlives_its_folder(folder):
    model = MegatronGPTModel.restore_from(folder).bfloat16()
    shutil.rmtree(folder)
    model.save_to("saved")
    assert torch.equal(MegatronGPTModel.restore_from("saved").bfloat16()(TOKENS), model(TOKENS))


def test_all_of_a_models_eos_tokens_stop_it_also_once_saved_and_exported(folder):
    second = MegatronGPTModel.restore_from(folder).generate(["Hi"])["token_ids"][0][3]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [257, second]}))
    MegatronGPTModel.restore_from(folder).save_to("saved")
    assert MegatronGPTModel.restore_from("saved").generate(["Hi"])["token_ids"][0][-1] == second
    main(["export", "saved", "exported"])
    assert json.loads(Path("exported/generation_config.json").read_text())["eos_token_id"] == [257, second]


def test_a_trainer_refuses_a_model_that_would_ignore_its_config(llama):
    cfg = isotron.load_recipe("gpt_sft", [*QUIET, "model.optim.lr=0.01", "trainer.max_steps=1"])
    with pytest.raises(IsotronError, match=r"differ in model\.micro_batch_size, model\.optim\.lr"):
        isotron.build_trainer(cfg).fit(MegatronGPTModel.restore_from(llama))
    trainer = isotron.build_trainer(cfg)
    trainer.fit(MegatronGPTModel.restore_from(llama, cfg.model, trainer=trainer))
    assert trainer.global_step == 1


def test_generating_never_touches_the_random_state_that_other_threads_share(llama):
    model, states = MegatronGPTModel.restore_from(llama), []
    model.network[0].decoder.register_forward_hook(lambda *_: states.append(torch.get_rng_state()))
    model.generate(["Hi"], {"max_length": 1})
    assert torch.equal(states[0], torch.get_rng_state())


def test_a_kill_between_the_two_renames_of_a_save_loses_none_of_the_users_files(llama):
    model = MegatronGPTModel.restore_from(llama)
    model.save_to("saved")
    Path("saved/notes.txt").write_text("Mine.")
    Path("saved").rename(".saved.replaced")
    model.save_to("saved")
    assert Path("saved/notes.txt").read_text() == "Mine."
