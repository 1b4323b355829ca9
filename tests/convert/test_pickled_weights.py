"""pytorch_model.bin opens as it does in transformers, and nothing in it is ever run."""

import json
import os
import pickle
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from isotron import IsotronError
from isotron.commands.main import main
from isotron.convert.source import open_any
from isotron.convert.tensors import open_tensors
from isotron.models import MegatronGPTModel
from tests.support.hub import as_the_only_hub
from tests.support.runs import train

FORMATS = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "before torch 1.6"])


def save(value, path, is_zip=True):
    torch.save(value, path, _use_new_zipfile_serialization=is_zip)


@pytest.fixture
def pickled(llama):
    """A Llama whose safetensors have been replaced by two pickled shards."""
    folder = Path(shutil.copytree(llama, "pickled"))
    weights = load_file(folder / "model.safetensors")
    files = {name: f"pytorch_model-0000{number % 2 + 1}-of-00002.bin" for number, name in enumerate(weights)}
    for file in set(files.values()):
        save({name: weights[name] for name in weights if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "model.safetensors").unlink()
    return folder


@FORMATS
def test_views_shared_storages_and_every_dtype_read_as_in_torch(is_zip):
    storage = torch.randn(12, 10)
    tensors = {"whole": storage, "tied": storage, "transposed": storage.t(), "strided": storage[3::2, 1::3]}
    tensors |= {"half": storage.half(), "bfloat": storage.bfloat16()[5:], "parameter": torch.nn.Parameter(storage + 1)}
    tensors |= {"positions": torch.arange(7).expand(2, -1), "mask": storage > 0, "scalar": torch.tensor(-1e4)}
    save(tensors, "a.bin", is_zip)
    opened = open_tensors(Path("a.bin"))
    assert list(opened) == list(tensors)
    for name, tensor in tensors.items():
        expected = tensor.detach() if tensor.is_floating_point() else tensor.float()
        torch.testing.assert_close(opened[name].whole(), expected, rtol=0, atol=0)
    assert torch.equal(opened["transposed"].part([2, 4], [3, 5]).whole(), storage.t()[2:5, 4:9])


def test_an_old_bert_without_a_tokenizer_exports_with_its_outputs():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    theirs = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=50, pad_token_id=3, **sizes)).eval()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    theirs.config.save_pretrained("old")
    weights = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for name, tensor in theirs.state_dict().items()
    }
    save(weights | {"bert.embeddings.position_ids": torch.arange(512)[None]}, "old/pytorch_model.bin", is_zip=False)
    main(["export", "old", "out"])
    exported = transformers.AutoModelForMaskedLM.from_pretrained("out")
    ids = torch.randint(50, (2, 9))
    assert torch.equal(exported(ids).logits, theirs(ids).logits)
    assert exported.config.pad_token_id == 3
    assert not list(Path("out").glob("tokenizer*"))


def test_shards_are_the_base_of_adapters_and_a_change_in_them_is_noticed(pickled, llama):
    ours, reference = (open_any(str(each), "key").own_tensors for each in (pickled, llama))
    assert ours.keys() == reference.keys()
    assert all(ours[name].equal(reference[name]) for name in reference)
    job = [f"model.restore_from_path={pickled}", "model.peft.peft_scheme=lora", "trainer.limit_val_batches=0"]
    train("gpt_sft", "run", *job, "trainer.max_steps=1")
    MegatronGPTModel.restore_from("run/model")

    shard = pickled / "pytorch_model-00002-of-00002.bin"
    save({name: tensor + 1 for name, tensor in torch.load(shard).items()}, shard)
    with pytest.raises(IsotronError, match="Its weights have changed since"):
        MegatronGPTModel.restore_from("run/model")
    with pytest.raises(IsotronError, match=r"restore_from_path \(its weights\)"):
        train("gpt_sft", "run", *job, "trainer.max_steps=2")


def test_pefts_pickled_adapters_merge_as_in_peft(pickled):
    base = transformers.AutoModelForCausalLM.from_pretrained(pickled)
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False))
    theirs.save_pretrained("adapters", safe_serialization=False)
    assert Path("adapters/adapter_model.bin").exists()
    main(["export", "adapters", "out"])
    expected = theirs.merge_and_unload().state_dict()
    for name, weight in load_file("out/model.safetensors").items():
        torch.testing.assert_close(weight, expected[name])
    assert open_any("adapters", "key").fingerprint != open_any(str(pickled), "key").fingerprint


def test_the_hub_sends_pickles_only_when_it_has_no_safetensors(pickled, llama, monkeypatch, tmp_path):
    old, new = ({path.name: path.read_bytes() for path in Path(each).iterdir()} for each in (pickled, llama))
    old["training_args.bin"] = b"never needed"
    with as_the_only_hub({"org/old": {"main": old}, "org/both": {"main": old | new}}, monkeypatch, tmp_path) as hub:
        assert open_any("hf://org/both", "key").fingerprint == open_any(str(llama), "key").fingerprint
        assert not [name for name in hub.fetched if name.endswith(".bin")]
        assert open_any("hf://org/old", "key").fingerprint == open_any(str(pickled), "key").fingerprint
        assert "training_args.bin" not in hub.fetched


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@FORMATS
def test_a_pickle_that_would_run_code_is_refused(is_zip):
    weights = torch.nn.Linear(2, 2).state_dict()
    weights._metadata = MakesAFolder()  # The tensors themselves are in order.
    save(weights, "a.bin", is_zip)
    with pytest.raises(IsotronError, match=r"a\.bin is refused, because loading it would call \w+\.mkdir"):
        open_tensors(Path("a.bin"))
    assert not Path("ran").exists()
    torch.load("a.bin", weights_only=False)
    assert Path("ran").exists()


@FORMATS
def test_a_truncated_file_is_refused_as_it_is_opened(is_zip):
    save({"a": torch.ones(500), "b": torch.ones(500)}, "a.bin", is_zip)
    content = Path("a.bin").read_bytes()
    for size in (0, 10, 200, len(content) // 2, len(content) - 1):
        Path("a.bin").write_bytes(content[:size])
        with pytest.raises(IsotronError, match=r"a\.bin is damaged"):
            open_tensors(Path("a.bin"))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 1\n"), "git lfs pull"),
        (lambda path: path.write_bytes(pickle.dumps(MakesAFolder())), "torch.save did not write"),
        (lambda path: save({"state_dict": {"a": torch.ones(1)}}, path), "state_dict is no plain tensor"),
        (lambda path: path.unlink(), "00001-of-00002.bin: No such file"),
    ],
)
def test_a_shard_that_holds_no_weights_says_what_it_is(pickled, write, message):
    write(pickled / "pytorch_model-00001-of-00002.bin")
    with pytest.raises(IsotronError, match=message):
        open_any(str(pickled), "key").weights()
    assert not Path("ran").exists()
