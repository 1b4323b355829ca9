"""An export has its source's dtype, vocabulary files and tokenizer class, which converters such as llama.cpp's need."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from isotron import IsotronError
from isotron.commands.main import main
from isotron.configs.model import TokenizerConfig
from isotron.data.text.tokenizer import configured_tokenizer
from isotron.models import MegatronGPTModel
from tests.convert.nemo_files import sentencepiece_model
from tests.convert.test_peft import save_ours
from tests.support import families, reference
from tests.support.runs import bare_model, train

FIXTURES = Path(__file__).parents[1] / "fixtures"
WEIGHTS = "model.safetensors"
TEXT = "Steps:\n\n1. go 12345"


def read(path):
    return json.loads(Path(path).read_text())


def edit(path, **values):
    Path(path).write_text(json.dumps(read(path) | values))


def stored_as(folder, dtype, but=""):
    weights = load_file(f"{folder}/{WEIGHTS}")
    weights = {name: each if but and but in name else each.to(dtype) for name, each in weights.items()}
    save_file(weights, f"{folder}/{WEIGHTS}")
    return weights


def dtypes_in(path):
    return {each.dtype for each in load_file(path).values()}


def save_with_sentencepiece(model_type, class_name):
    """Make `source` as such models are published: in bf16, with both forms of the vocabulary and an added token."""
    Path("pieces").mkdir()
    Path("pieces/tokenizer.model").write_bytes(sentencepiece_model())
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>", "mask_token": None}
    tokenizer = getattr(transformers, class_name).from_pretrained("pieces", add_bos_token=True, **roles)
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    families.save(model_type, "source", vocab_size=len(tokenizer) + 2)
    tokenizer.save_pretrained("source")
    shutil.move("pieces/tokenizer.model", "source")
    return tokenizer, stored_as("source", torch.bfloat16)


@pytest.mark.parametrize(("model_type", "class_name"), [("gemma2", "GemmaTokenizer"), ("phi3", "LlamaTokenizer")])
def test_dtype_sentencepiece_model_and_class_outlast_the_source(model_type, class_name):
    tokenizer, weights = save_with_sentencepiece(model_type, class_name)
    pieces = Path("source/tokenizer.model").read_bytes()
    main(["export", "source", "direct"])
    torch.testing.assert_close(load_file(f"direct/{WEIGHTS}"), weights, rtol=0, atol=0)
    train("gpt_sft", "run", "model.restore_from_path=source", "trainer.max_steps=1", "trainer.limit_val_batches=0")
    restored = MegatronGPTModel.restore_from("source")
    shutil.rmtree("source")
    restored.save_to("saved")
    main(["export", "run/checkpoints/step-00000001", "own", "--format", "isotron"])
    sources = {"a": "run/model", "b": "run/checkpoints/step-00000001", "c": "saved", "d": "own", "e": "direct"}
    for output, source in sources.items():
        main(["export", source, output])
    for output in ("direct", *sources):
        config = read(f"{output}/tokenizer_config.json")
        assert Path(output, "tokenizer.model").read_bytes() == pieces
        assert (config["tokenizer_class"], config["add_bos_token"], config["add_eos_token"]) == (
            class_name,
            True,
            False,
        )
        assert config["added_tokens_decoder"][str(len(tokenizer) - 1)]["content"] == "<|end|>"
        assert read(f"{output}/added_tokens.json") == {"<|end|>": len(tokenizer) - 1}
        assert read(f"{output}/config.json")["dtype"] == "bfloat16"
        assert dtypes_in(f"{output}/{WEIGHTS}") == {torch.bfloat16}
    assert dtypes_in("run/model/model_weights.safetensors") == {torch.float32}
    assert transformers.AutoTokenizer.from_pretrained("a")(f"{TEXT}<|end|>") == tokenizer(f"{TEXT}<|end|>")


def test_what_a_run_changes_in_the_tokenizer_is_in_each_of_its_files():
    tokenizer, _ = save_with_sentencepiece("gemma2", "GemmaTokenizer")
    model = MegatronGPTModel.restore_from("source")
    model.tokenizer.backend.add_special_tokens({"pad_token": "<new>", "eos_token": "<|end|>"})
    model.tokenizer.backend.chat_template = template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    model.save_to("saved")
    main(["export", "saved", "out"])
    exported = transformers.AutoTokenizer.from_pretrained("out")
    assert (type(exported), exported.chat_template) == (type(tokenizer), template)
    assert (exported.pad_token_id, exported.eos_token) == (len(tokenizer), "<|end|>")
    assert read("out/added_tokens.json")["<new>"] == len(tokenizer)
    assert read("out/special_tokens_map.json")["eos_token"] == "<|end|>"


@pytest.mark.parametrize(("model_type", "expected"), [("phi3", "GPT2Tokenizer"), ("gpt2", "PreTrainedTokenizerFast")])
def test_the_class_is_kept_unless_transformers_would_then_give_other_tokens(model_type, expected):
    """As in Phi-4, this tokenizer.json has a step that GPT2Tokenizer lacks. transformers keeps it for a Phi."""
    (families.save if model_type == "phi3" else reference.save_tiny_model)(model_type, "source")
    shutil.copy(FIXTURES / "format-1-samples/base/tokenizer.json", "source")
    edit("source/tokenizer_config.json", tokenizer_class="GPT2Tokenizer", unk_token="<|eos|>")
    core = tokenizers.Tokenizer.from_file("source/tokenizer.json")
    core.model.save("source")
    main(["export", "source", "out"])
    assert read("out/tokenizer_config.json")["tokenizer_class"] == expected
    assert transformers.AutoTokenizer.from_pretrained("out").encode(TEXT) == core.encode(TEXT).ids
    for name in ("vocab.json", "merges.txt"):
        assert Path("out", name).read_bytes() == Path("source", name).read_bytes()


def test_a_bare_sentencepiece_model_is_exported_too():
    Path("mine.spm").write_bytes(sentencepiece_model())
    bare_model("gpt_sft", "model.tokenizer.library=sentencepiece", "model.tokenizer.model=mine.spm").save_to("saved")
    main(["export", "saved", "out"])
    assert Path("out/tokenizer.model").read_bytes() == Path("mine.spm").read_bytes()
    ours = configured_tokenizer(TokenizerConfig(library="sentencepiece", model="mine.spm"))
    assert transformers.AutoTokenizer.from_pretrained("out").encode(TEXT) == ours.text_to_ids(TEXT)


def test_another_tokenizer_or_model_leaves_none_of_the_earlier_ones_files(llama):
    save_with_sentencepiece("gemma2", "GemmaTokenizer")
    MegatronGPTModel.restore_from("source").save_to("saved")
    MegatronGPTModel.restore_from(llama).save_to("saved")
    main(["export", "saved", "out"])
    assert not Path("out/tokenizer.model").exists()
    assert dtypes_in(f"out/{WEIGHTS}") == {torch.float32}


def test_weights_that_a_half_precision_source_has_in_fp32_stay_exact(llama):
    weights = stored_as(shutil.copytree(llama, "source"), torch.float16, but="norm")
    MegatronGPTModel.restore_from("source").save_to("saved")
    main(["export", "saved", "out"])
    torch.testing.assert_close(load_file(f"out/{WEIGHTS}"), weights, rtol=0, atol=0)
    main(["export", "saved", "chosen", "--dtype", "bfloat16"])
    assert dtypes_in(f"chosen/{WEIGHTS}") == {torch.bfloat16}


def test_adapters_are_merged_in_fp32_and_rounded_once(llama, capsys):
    stored_as(shutil.copytree(llama, "source"), torch.bfloat16)
    save_ours("gpt_sft", "model.restore_from_path=source")
    main(["export", "ours", "exact", "--dtype", "float32"])
    main(["export", "ours", "adapter", "--format", "peft"])
    assert "bfloat16" not in capsys.readouterr().out
    assert dtypes_in("adapter/adapter_model.safetensors") == {torch.float32}
    expected = {name: each.bfloat16() for name, each in load_file(f"exact/{WEIGHTS}").items()}
    for source in ("ours", "adapter"):
        main(["export", source, f"nearest-{source}", "--dtype", "bfloat16"])
        torch.testing.assert_close(load_file(f"nearest-{source}/{WEIGHTS}"), expected, rtol=0, atol=0)
        main(["export", source, f"of-{source}"])
        assert "bfloat16, as the source's were." in capsys.readouterr().out
    torch.testing.assert_close(load_file(f"of-adapter/{WEIGHTS}"), load_file(f"of-ours/{WEIGHTS}"), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_training_that_is_finer_than_the_sources_dtype_survives_the_export(llama, dtype):
    def flat(folder):
        return torch.cat([weight.flatten() for _, weight in sorted(load_file(f"{folder}/{WEIGHTS}").items())]).double()

    stored_as(shutil.copytree(llama, "source"), dtype)
    MegatronGPTModel.restore_from("source").save_to("saved")
    growth = torch.finfo(dtype).eps / 5  # Rounding to the nearest would undo all of it.
    weights = load_file("saved/model_weights.safetensors")
    save_file({name: weight * (1 + growth) for name, weight in weights.items()}, "saved/model_weights.safetensors")
    for output in ("out", "again"):
        main(["export", "saved", output])
    before, after = flat("source"), flat("out")
    assert after.equal(flat("again"))
    assert ((after == before) | (after == before.to(dtype).nextafter(2 * after.to(dtype)))).all()
    assert (after.abs().sum() / before.abs().sum() - 1) / growth == pytest.approx(1, abs=0.05)


def test_a_weight_beyond_fp16s_range_is_refused(llama):
    stored_as(shutil.copytree(llama, "source"), torch.float16)
    MegatronGPTModel.restore_from("source").save_to("saved")
    weights = load_file("saved/model_weights.safetensors")
    weights["decoder.final_layernorm.weight"][3] = -70000
    save_file(weights, "saved/model_weights.safetensors")
    for options in ([], ["--dtype", "float16"]):
        with pytest.raises(SystemExit, match=r"model\.norm\.weight has the value -70000, but float16 ends at 65504"):
            main(["export", "saved", "out", *options])
    assert sorted(path.name for path in Path().iterdir()) == ["saved", "source"]
    Path("saved/source_dtype.json").write_text('{"dtype": "int8"}')
    with pytest.raises(IsotronError, match=r"source_dtype\.json should have a dtype"):
        MegatronGPTModel.restore_from("saved")


def test_a_model_that_the_release_saved_is_exported_in_fp32_with_the_plain_class():
    main(["export", str(FIXTURES / "format-4/classifier"), "out"])
    assert dtypes_in(f"out/{WEIGHTS}") == {torch.float32}
    assert read("out/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
