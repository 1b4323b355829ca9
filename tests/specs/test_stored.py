"""An export checks every weight against the config, from a description that must agree with the real networks."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from isotron.commands.main import main
from isotron.convert.weight_shapes import weight_shapes
from isotron.engine.local_model import shards_without_storage
from isotron.specs.stored import stored_spec, stored_weights
from tests.support import families, reference
from tests.support.runs import bare_model, train
from tests.tasks.specs import bare_spec

FIXTURES = Path(__file__).parents[1] / "fixtures"


def shapes_for_export(spec):
    return {name: weight.shape for name, weight in stored_weights(spec).items()}


def shapes_of_network(spec):
    shards = shards_without_storage(spec.build_chunk, spec.config, spec.architecture.vocab_size)
    return {shard.name: shard.whole_shape for shard in shards}


def stored_models():
    configs = FIXTURES.rglob("model_config.yaml")
    return sorted(str(path.parent.relative_to(FIXTURES)) for path in configs if path.parent.name != "tower")


@pytest.mark.parametrize("name", stored_models())
def test_export_finds_the_weights_that_the_network_has(name, monkeypatch):
    release, rest = name.split("/", 1)
    monkeypatch.chdir(shutil.copytree(FIXTURES / release, "copy"))
    spec = stored_spec(rest)
    assert shapes_for_export(spec) == shapes_of_network(spec)


@pytest.mark.parametrize("name", [*families.GPTS, "gpt2", "llama-untied-biased", "mistral-window", "qwen3"])
def test_export_finds_the_weights_of_each_family(name):
    (families.save if name in families.GPTS else reference.save_tiny_model)(name, Path("model"))
    spec = stored_spec("model")
    assert shapes_for_export(spec) == shapes_of_network(spec)


@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        ("gpt_pretrain", "qk_layernorm=true sublayer_norms=both num_query_groups=2 kv_channels=24 bias=true"),
        ("gpt_pretrain", "num_moe_experts=3 moe_shared_expert_intermediate_size=40 activation=gelu bias=true"),
        ("bert_pretrain", "transformer_block_type=pre_ln share_embeddings_and_output_weights=false num_tokentypes=3"),
        ("bert_pretrain", "transformer_block_type=post_ln normalization=rmsnorm bias=false bert_binary_head=false"),
        ("t5_pretrain", "tokens_head_bias=true encoder.position_embedding_type=learned_absolute decoder.bias=true"),
        ("t5_pretrain", "share_decoder_tokens_head_embeddings=false decoder.kv_channels=24 encoder.activation=geglu"),
    ],
)
def test_the_description_covers_the_keys_that_no_family_combines(recipe, keys):
    spec = bare_spec(recipe, *(f"model.{key}" for key in keys.split()))
    assert weight_shapes(spec.architecture) == shapes_of_network(spec)


def test_export_leaves_out_the_heads_that_only_the_base_of_adapters_has():
    base = f"model.restore_from_path={FIXTURES / 'format-3/bert'}"
    train(
        "bert_embed", "run", base, "model.peft.peft_scheme=lora", "trainer.max_steps=1", "trainer.limit_val_batches=0"
    )
    spec = stored_spec("run/model")
    assert spec.source.has_tensor("lm_head.dense.weight")
    assert shapes_for_export(spec) == shapes_of_network(spec)


def assert_refused(source, message, formats=("huggingface", "isotron")):
    for each in formats:
        with pytest.raises(SystemExit, match=message):
            main(["export", source, "out", "--format", each])
        assert not Path("out").exists()


@pytest.mark.parametrize("change", [{"intermediate_size": 64}, {"num_attention_heads": 8}, {"num_key_value_heads": 4}])
def test_export_refuses_a_config_that_does_not_fit_the_weights(llama, change):
    path = shutil.copytree(llama, Path("base")) / "config.json"
    bare_model("gpt_sft", "model.restore_from_path=base", "model.peft.peft_scheme=lora").save_to("adapters")
    main(["export", "adapters", "peft", "--format", "peft"])
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert_refused("base", "do not belong together")
    assert_refused("peft", "do not belong together|belongs to another model", ("huggingface", "isotron", "peft"))


@pytest.mark.parametrize("name", ["format-1/t5", "format-1/neva", "format-4/classifier", "format-5/reward"])
def test_export_refuses_a_saved_model_with_any_weight_missing_or_cut_short(name):
    path = shutil.copytree(FIXTURES / name, Path("saved")) / "model_weights.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(path).items()}
    for key in (min(weights), max(weights), *sorted(weights)[5::12]):
        save_file({other: tensor for other, tensor in weights.items() if other != key}, path)
        assert_refused("saved", f"The weight {key} is missing", ["isotron"])
        save_file(weights | {key: weights[key][1:].clone()}, path)
        assert_refused("saved", f"The weight {key} has shape", ["isotron"])
