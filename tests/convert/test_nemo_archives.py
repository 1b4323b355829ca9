"""The container, its tokenizers, and what is refused."""

import gzip
import io
import json
import os
import pickle
import random
import tarfile
from pathlib import Path

import pytest
import sentencepiece
import torch

from isotron import IsotronError
from isotron.convert import byte_ranges, location
from isotron.convert.nemo import archive
from isotron.convert.source import open_any
from isotron.data.text.tokenizer import byte_tokenizer, prompt_template_of
from isotron.models import MegatronGPTModel
from tests.convert.nemo_files import TOKENIZER_FILE, sentencepiece_model, write_archive
from tests.convert.nemo_models import SIZES, all_ranks, gpt_state, t5_state, tiny
from tests.convert.test_nemo_models import IDS, T5, T5_STACK, tiny_t5

TEXT = "the cat ran on mat 7"


@pytest.fixture(scope="module")
def gpt2():
    return tiny("gpt2")


@pytest.fixture
def write(gpt2):
    def write(keys=None, tensors=None, path="gpt.nemo", **options):
        config = SIZES | (keys or {})
        ((state,),) = all_ranks(gpt_state, gpt2, config)
        state = {key: value for key, value in (state | (tensors or {})).items() if value is not None}
        return write_archive(path, "gpt", config, [[state]], **options)

    return write


def opened(path):
    return open_any(str(path), "the path")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_pickle_is_run(write):
    MegatronGPTModel.restore_from(write(tensors={"model.x._extra_state": Payload()}))
    with pytest.raises(IsotronError, match=r"model\.x is no plain tensor, but \w+\.mkdir"):
        opened(write(tensors={"model.x": Payload()}, path="other.nemo"))
    folder = write({"mcore_gpt": True}, path="folder", backend="torch_dist", packing=None)
    (folder / "model_weights/.metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(IsotronError, match=r"\.metadata in .* is damaged"):
        opened(folder)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("../outside", tarfile.REGTYPE, "its path ../outside leaves it"),
        ("/outside", tarfile.REGTYPE, "its path /outside leaves it"),
        ("link", tarfile.SYMTYPE, "link is a link"),
        ("link", tarfile.LNKTYPE, "link is a link"),
    ],
)
def test_a_path_cannot_leave_a_packed_archive(write, name, kind, message):
    entry = tarfile.TarInfo(name)
    entry.type, entry.linkname = kind, "../outside"
    with tarfile.open(write(), "a") as tar:
        tar.addfile(entry, io.BytesIO())
    with pytest.raises(IsotronError, match=message):
        opened("gpt.nemo")


def test_a_path_cannot_leave_an_unpacked_archive(write):
    outside = Path("outside.model").absolute()
    outside.write_bytes(sentencepiece_model())
    for number, cited in enumerate([str(outside), "nemo:../outside.model"]):
        folder = write({"tokenizer": {"library": "sentencepiece", "model": cited}}, path=f"{number}", packing=None)
        with pytest.raises(IsotronError, match="Files outside it are not read"):
            opened(folder).tokenizer()
    (folder / "outside.model").symlink_to(outside)
    with pytest.raises(IsotronError, match=r"outside\.model is a link that leaves it"):
        opened(folder)


@pytest.mark.parametrize("backend", [None, "zarr", "torch_dist"])
def test_only_the_rows_that_are_asked_for_are_read(write, monkeypatch, backend):
    name = "embedding.word_embeddings.weight"
    embeddings = torch.arange(2.0**20).view(-1, 32)
    path = write({"mcore_gpt": True}, {f"model.{name}": embeddings}, backend=backend)
    sizes = []
    read = byte_ranges._read_file
    monkeypatch.setattr(byte_ranges, "_read_file", lambda *arguments: sizes.append(arguments[-1]) or read(*arguments))
    assert torch.equal(opened(path).own_tensors[name].rows(16000, 500).whole(), embeddings[16000:16500])
    assert sum(sizes) < path.stat().st_size / 4
    assert list(Path().iterdir()) == [path]


def test_any_part_of_a_gzip_file_is_read_from_a_bookmark_near_it(monkeypatch):
    monkeypatch.setattr(archive, "SPACING", 2**17)
    content = random.Random(0).randbytes(2**21)
    packed = gzip.compress(content, 1)
    reads = []
    index = archive.GzipIndex(lambda offset, size: reads.append(size) or packed[offset : offset + size])
    assert index.size == len(content)
    for offset, size in [(2**21 - 9, 9), (0, 1), (2**20 - 5, 2**17), (70000, 0), (2**20, 3)]:
        reads.clear()
        assert index.read_at(offset, size) == content[offset : offset + size]
        assert sum(reads) < 2**19


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target": "nemo.MegatronRetroModel"}, "target 'nemo.MegatronRetroModel'"),
        ({"num_moe_experts": 8, "headscale": True}, "(?s)num_moe_experts is 8.*headscale is True"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type is 'alibi'"),
        ({"transformer_block_type": "normformer"}, "transformer_block_type is 'normformer'"),
        ({"mcore_gpt": True, "name": "megatron_falcon_gpt"}, "name is 'megatron_falcon_gpt'"),
        ({"mcore_gpt": True, "window_size": [4, 4]}, r"window_size is \[4, 4\]"),
        ({"activation": "approx-gelu", "bias_activation_fusion": False}, "activation is 'approx-gelu'"),
        ({"activation": "squared-relu"}, "bias_activation_fusion is on"),
        ({"peft": {"peft_scheme": "ptuning"}}, r"peft\.peft_scheme is 'ptuning'"),
        ({"peft": "lora"}, "peft is 'lora', but should be a group"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_layers": 3}, r"no place in the model: decoder\.layers\.3"),
        ({"bias": False}, r"no place in the model: decoder\.layers\.0\.mlp\.linear_fc1\.bias"),
        ({"share_embeddings_and_output_weights": False}, r"missing: output_layer\.weight"),
        ({"ffn_hidden_size": 64}, "do not belong together"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(write, keys, message):
    with pytest.raises(IsotronError, match=message):
        MegatronGPTModel.restore_from(write(keys))


def test_damage_is_named(write, gpt2):
    path = write()
    content = path.read_bytes()
    for damaged in (content[: len(content) // 2], b"", b"text", gzip.compress(content)[:9000]):
        path.write_bytes(damaged)
        with pytest.raises(IsotronError, match=r"gpt\.nemo is no \.nemo archive, or is damaged"):
            opened(path)

    folder = write_archive("ranks", "gpt", SIZES, all_ranks(gpt_state, gpt2, SIZES, 2), packing=None)
    (folder / "mp_rank_01/model_weights.ckpt").write_bytes(b"text")
    with pytest.raises(IsotronError, match=r"mp_rank_01/model_weights\.ckpt in .* is damaged"):
        opened(folder)
    (folder / "mp_rank_01/model_weights.ckpt").unlink()
    with pytest.raises(IsotronError, match=r"has no mp_rank_01/model_weights\.ckpt"):
        opened(folder)

    folder = write({"mcore_gpt": True}, path="zarr", backend="zarr", packing=None)
    (folder / "model_weights/model.decoder.final_layernorm.bias/1").write_bytes(b"four")
    with pytest.raises(IsotronError, match=r"final_layernorm\.bias/1 in .* has 4 bytes, but needs 64"):
        opened(folder)


def test_an_archive_on_the_hub_is_named_with_its_file(write, monkeypatch):
    snapshot = write(path="commit/small.nemo").parent.absolute()
    asked = []
    monkeypatch.setattr(location, "_download", lambda *arguments: asked.append(arguments) or snapshot)
    model = MegatronGPTModel.restore_from("hf://org/name/small.nemo@main", {"peft": {"peft_scheme": "lora"}})
    model.save_to("saved")
    assert torch.allclose(MegatronGPTModel.restore_from("saved")(IDS), model(IDS))
    assert asked == [("hf://org/name@main", ["small.nemo"]), ("hf://org/name@commit", ["small.nemo"])]
    with pytest.raises(IsotronError, match="name its file too"):
        opened("hf://org/name")


def test_a_sentencepiece_model_is_found_by_its_stale_path_and_a_fine_tuned_models_layout_is_kept(write):
    keys = {"tokenizer": {"library": "sentencepiece", "model": "/gone/tokenizer.model"}}
    keys["data"] = {"train_ds": {"prompt_template": "Q: {input} A: {output}", "add_bos": True}}
    tokenizer = opened(write(keys)).tokenizer()
    expected = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model()).encode(TEXT)
    assert tokenizer.text_to_ids(TEXT) == expected
    assert tokenizer.backend(TEXT)["input_ids"] == [1, *expected]
    assert prompt_template_of(tokenizer) == "Q: {input} A: {output}"


@pytest.mark.parametrize(
    ("options", "keys", "added"),
    [
        ({}, {}, "cls sep mask pad extra_id_0 extra_id_1"),
        ({"pad_id": 3, "bos_id": -1}, {}, "cls sep mask bos extra_id_0 extra_id_1"),
        (
            {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
            {"add_sentinel_tokens_first": True, "add_sentinel_tokens_in_reverse_order": True},
            "extra_id_1 extra_id_0 cls sep mask bos",
        ),
    ],
)
def test_t5s_tokens_are_appended_in_nemos_order(options, keys, added):
    model = sentencepiece_model(**options)
    keys |= {"library": "sentencepiece", "model": f"nemo:{TOKENIZER_FILE}", "num_sentinel_tokens": 2}
    config = T5 | T5_STACK | {"tokenizer": keys}
    write_archive("t5.nemo", "t5", config, all_ranks(t5_state, tiny_t5(), config), files={TOKENIZER_FILE: model})
    t5 = opened("t5.nemo")
    tokenizer = t5.tokenizer()
    ids = {name: 48 + i for i, name in enumerate(added.split())}
    assert tokenizer.vocab_size == 54
    assert tokenizer.backend.convert_tokens_to_ids([f"<{name}>" for name in ids]) == list(ids.values())
    assert t5.architecture.decoder_start_token_id == ids.get("bos", 1)
    encode = sentencepiece.SentencePieceProcessor(model_proto=model).encode
    assert tokenizer.text_to_ids("the <extra_id_1>sat on") == [*encode("the "), ids["extra_id_1"], *encode("sat on")]


def test_megatrons_and_hugging_faces_tokenizers(write):
    files = {"v.json": json.dumps({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}).encode(), "m.txt": b"a b\n"}
    keys = {"library": "megatron", "type": "GPT2BPETokenizer", "vocab_file": "nemo:v.json", "merge_file": "nemo:m.txt"}
    assert opened(write({"tokenizer": keys}, path="bpe.nemo", files=files)).tokenizer().text_to_ids("aab") == [0, 2]

    files = {"v.txt": b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncat\n##s\n"}
    keys = {"library": "megatron", "type": "megatron-bert-345m-uncased", "vocab_file": "nemo:v.txt"}
    assert opened(write({"tokenizer": keys}, path="wp.nemo", files=files)).tokenizer().text_to_ids("Cats") == [5, 6]

    path = write({"tokenizer": {"library": "huggingface", "type": "/gone/bytes"}})
    with pytest.raises(IsotronError, match="needs the tokenizer /gone/bytes"):
        opened(path).tokenizer()
    byte_tokenizer().backend.save_pretrained("bytes")
    assert opened(path).tokenizer().text_to_ids(TEXT) == byte_tokenizer().text_to_ids(TEXT)
    with pytest.raises(IsotronError, match=r"tokenizer\.library 'tabular'"):
        opened(write({"tokenizer": {"library": "tabular"}}, path="other.nemo")).tokenizer()
