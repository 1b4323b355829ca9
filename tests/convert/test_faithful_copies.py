"""What a model brings with it stays with it: through training, saving and export."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from isotron.commands.main import main
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.models import MegatronGPTModel, MegatronT5Model
from tests.support import reference
from tests.support.runs import bare_model, train, validate, write_jsonl
from tests.support.tasks import TASKS

IDS = torch.arange(40).view(2, 20)
DEFAULTS = {"do_sample": True, "temperature": 0.6, "top_k": 20, "eos_token_id": 257, "suppress_tokens": [5]}
TEMPLATE = "Q: {question}\nA: {answer}"
ROWS = [{"question": "Why?", "answer": "Because."}, {"question": "And how?", "answer": "So."}]


@pytest.fixture
def folder(llama):
    return Path(shutil.copytree(llama, "llama"))


def read(path):
    return json.loads(Path(path).read_text())


def test_generation_defaults_last_through_a_run_and_an_export(folder):
    (folder / "generation_config.json").write_text(json.dumps(DEFAULTS))
    train("gpt_sft", "run", "model.restore_from_path=llama", "trainer.max_steps=1", "trainer.limit_val_batches=0")
    shutil.rmtree(folder)
    for number, source in enumerate(["run/model", "run/checkpoints/step-00000001"]):
        main(["export", source, f"out{number}"])
        exported = transformers.GenerationConfig.from_pretrained(f"out{number}")
        assert {key: getattr(exported, key) for key in DEFAULTS} == DEFAULTS


def test_generation_defaults_in_an_old_config_are_kept_but_ids_not_under_another_tokenizer(folder):
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text(json.dumps(read(folder / "config.json") | DEFAULTS))
    MegatronGPTModel.restore_from(folder, {"tokenizer": {"library": "byte-level"}}).save_to("saved")
    main(["export", "saved", "out"])
    exported = read("out/generation_config.json")
    assert exported["temperature"] == 0.6
    assert "suppress_tokens" not in exported


def test_an_exported_tokenizer_has_the_spellings_that_transformers_4_reads(folder):
    tokenizer = byte_tokenizer().backend
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    tokenizer.save_pretrained(folder)
    main(["export", "llama", "out"])
    config = read("out/tokenizer_config.json")
    assert "extra_special_tokens" not in config
    assert config["additional_special_tokens"] == ["<turn>"]
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
    exported = transformers.AutoTokenizer.from_pretrained("out")
    assert exported("a<turn>") == tokenizer("a<turn>")
    assert exported.all_special_tokens == tokenizer.all_special_tokens


@pytest.mark.parametrize(("recipe", "model_class"), [("gpt_sft", MegatronGPTModel), ("t5_sft", MegatronT5Model)])
def test_a_saved_and_an_exported_model_remember_their_prompt_template(recipe, model_class):
    rows = write_jsonl("rows.jsonl", ROWS)
    data = [f"model.data.{split}_ds.file_names=[{rows}]" for split in ("train", "validation")]
    model = bare_model(recipe, *data, f"model.data.train_ds.prompt_template='{TEMPLATE}'").eval()
    reference.randomised(model._runtime.engine.chunks, std=0.07)
    model.save_to("saved")
    main(["export", "saved", "out"])
    scores = model.score(ROWS, prompt_template=TEMPLATE)
    answer = model.generate(["Q: Why?\nA:"], {"max_length": 3})["token_ids"]
    for path in ("saved", "out"):
        restored = model_class.restore_from(path)
        assert restored.score(ROWS) == pytest.approx(scores, rel=1e-5)
        assert restored.generate([{"question": "Why?"}], {"max_length": 3})["token_ids"] == answer
    loss = validate(recipe, "model.restore_from_path=saved", *data)["val_loss"]
    assert loss == pytest.approx(sum(scores) / 2, rel=1e-5)


def test_records_of_another_shape_are_not_forced_into_the_remembered_template(llama):
    plain = MegatronGPTModel.restore_from(llama)
    MegatronGPTModel.restore_from(llama, {"data": {"train_ds": {"prompt_template": "<{input}> {output}"}}}).save_to("m")
    remembering = MegatronGPTModel.restore_from("m")
    others = [{"instruction": "Add.", "input": "1, 2", "output": "3"}, {"prompt": "a", "completion": "b"}]
    assert remembering.score(others) == plain.score(others)
    assert remembering.score([{"input": "a", "output": "b"}]) == plain.score([{"input": "<a>", "output": "b"}])


def test_pairs_follow_the_remembered_template(llama):
    MegatronGPTModel.restore_from(llama, {"data": {"train_ds": {"prompt_template": TEMPLATE}}}).save_to("saved")
    rows = write_jsonl("pairs.jsonl", [{"question": "Why?", "chosen": "So.", "rejected": "No."}])
    model = bare_model("gpt_dpo", "model.restore_from_path=saved", f"model.data.train_ds.file_names=[{rows}]")
    (pairs,) = model._spec.load_split("train").datasets
    assert model.tokenizer.ids_to_text(pairs.sample(0, None).tokens) == "Q: Why?\nA: So.Q: Why?\nA: No."


@pytest.mark.parametrize(("name", "kept"), [("t5", "lm_head.weight"), ("flan-t5", "decoder.embed_tokens.weight")])
def test_a_t5_may_keep_its_embeddings_under_any_of_their_names(tmp_path, name, kept):
    task = TASKS[name](tmp_path)
    expected = task.load()(IDS, decoder_input_ids=IDS).logits
    weights = load_file(task.source / "model.safetensors")
    weights[kept] = weights.pop("shared.weight")
    save_file(weights, task.source / "model.safetensors")
    reference.assert_close(MegatronT5Model.restore_from(task.source)(IDS, IDS), expected)


def test_a_rope_key_that_transformers_ignores_is_named_and_ignored(tmp_path, caplog):
    folder = reference.save_tiny_model("qwen2-yarn", tmp_path / "model")
    config = read(folder / "config.json")
    config["rope_parameters"]["attn_factor"] = 0.5
    (folder / "config.json").write_text(json.dumps(config))
    reference.assert_close(MegatronGPTModel.restore_from(folder)(IDS), reference.load(folder)(IDS).logits)
    assert "attn_factor, which has no effect" in caplog.text
