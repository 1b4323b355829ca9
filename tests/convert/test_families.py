"""The later families' folders: as the Hub has them, as transformers writes them, and as peft adapts them."""

import json
from functools import cache
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from isotron import IsotronError
from isotron.commands.main import main
from isotron.convert.source import open_any
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.models import MegatronGPTModel
from tests.convert.test_export import IDS, ROPE, load_whole
from tests.convert.test_peft import save_ours, their_logits, tuning, with_random_adapters
from tests.support import families, reference
from tests.support.covering import slow_except
from tests.support.runs import bare_model

CLASSIFIER = transformers.AutoModelForSequenceClassification
LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2] * 48}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: families.save(name, tmp_path_factory.mktemp(name)))


def architecture_of(model_type, **fields):
    """Of a config with transformers' defaults but for `fields`."""
    Path("config.json").write_text(json.dumps({"model_type": model_type, **fields}))
    return open_any(".", "path").architecture


def assert_same_tensors(one, other):
    torch.testing.assert_close(*(load_file(f"{each}/model.safetensors") for each in (one, other)), rtol=0, atol=0)


@pytest.mark.parametrize("name", families.GPTS)
def test_import_then_export_gives_the_same_model(saved, name):
    main(["export", str(saved(name)), "out"])
    assert_same_tensors(saved(name), "out")
    assert torch.equal(reference.load("out")(IDS).logits, reference.load(saved(name))(IDS).logits)


@pytest.mark.parametrize("name", families.WITH_EXPERTS)
def test_fused_experts_open_and_are_exported_one_by_one(saved, name):
    main(["export", str(saved(name)), "fused"])
    weights = load_whole(saved(name)).state_dict()
    assert any(key.endswith("mlp.experts.gate_up_proj") for key in weights)
    save_file({key: each.contiguous() for key, each in weights.items()}, "fused/model.safetensors")
    main(["export", "fused", "out"])
    assert_same_tensors(saved(name), "out")


@pytest.mark.parametrize(
    ("model_type", "fields", "expected"),
    [
        (
            "gemma2",
            {
                "cache_implementation": "hybrid",
                "hidden_act": "gelu_pytorch_tanh",
                "sliding_window_size": 4096,
                "query_pre_attn_scalar": 144,
            },
            {"softmax_scale": 144**-0.5, "window_attn_skip_freq": (1, 0) * 13, "activation": "geglu-tanh"},
        ),
        (
            "gemma3_text",
            {
                "num_hidden_layers": 6,
                "sliding_window_pattern": 3,
                "rope_theta": 1e6,
                "rope_local_base_freq": 2e4,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
            {"window_attn_skip_freq": (1, 1, 0) * 2, "rotary_base": 1e6, "window_rotary_base": 2e4},
        ),
        (
            "phi3",
            {
                "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
                "num_attention_heads": 24,
                "partial_rotary_factor": 0.75,
                "max_position_embeddings": 131072,
                "rope_scaling": LONG_ROPE,
                "resid_pdrop": 0.1,
                **dict.fromkeys(("full_attn_mod", "interpolate_factor"), 1),
                **dict.fromkeys(("attention_bias", "mlp_bias", "lm_head_bias"), False),
            },
            {"rotary_percentage": 0.75, "position_limit": 4096},
        ),
        (
            "gemma3",
            {
                "text_config": {"model_type": "gemma3_text", "hidden_size": 2560, "sliding_window": 1024},
                "boi_token_index": 7,
            },
            {"model_type": "gemma3_text", "window_size": 1024, "share_embeddings_and_output_weights": True},
        ),
        ("olmo3", {"rope_theta": 500000, "rope_scaling": YARN}, {"rope_scaling": YARN, "window_rotary_base": 5e5}),
        (
            "olmo3",
            {"rope_parameters": {**YARN, "rope_theta": 3e5}},
            {"rope_scaling": YARN, "rotary_base": 3e5, "window_rotary_base": 3e5},
        ),
        ("smollm3", {"pretraining_tp": 2, "max_window_layers": 28}, {"no_rope_freq": (0, 0, 0, 1) * 9}),
        (
            "nemotron",
            {"num_key_value_heads": 8, "kv_channels": 128, "rope_percent": 0.5, "partial_rotary_factor": 0.5},
            {"rotary_channels": 64, "activation": "squared-relu"},
        ),
        ("mixtral", {"router_aux_loss_coef": 0.02, "output_router_logits": True}, {"moe_ffn_hidden_size": 14336}),
        ("qwen2_moe", {"max_window_layers": 21, "sliding_window": 32768}, {"window_size": None}),
        ("qwen3_moe", {"max_window_layers": 48, "num_experts": 64}, {"num_moe_experts": 64, "moe_layer_freq": None}),
    ],
)
def test_the_spellings_of_the_hubs_configs_are_understood(model_type, fields, expected):
    architecture = architecture_of(model_type, **fields)
    assert {key: getattr(architecture, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("mixtral", {"router_jitter_noise": 0.01}, "router_jitter_noise is 0.01"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}, "In text_config: use_bidirectional"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": YARN}}, "sliding_attention that is not scaled"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping is 30"),
        ("olmo2", {"attention_bias": True}, "attention_bias is True"),
        ("granite", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
        ("qwen3", {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}, "layer_types is"),
        ("qwen3_moe", {"decoder_sparse_step": 99}, "decoder_sparse_step is 99"),
        ("qwen2_moe", {"shared_expert_intermediate_size": 0}, "shared_expert_intermediate_size is 0"),
        ("llava", {"text_config": {"model_type": "gemma2"}}, "text_config is of a gemma2 model"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(model_type, fields, message):
    with pytest.raises(IsotronError, match=message):
        architecture_of(model_type, **fields)


def test_a_phi3_of_llamas_shape_stays_a_phi3():
    families.save("phi3", "plain", sliding_window=None, partial_rotary_factor=1.0, rope_scaling=None)
    main(["export", "plain", "out"])
    assert_same_tensors("plain", "out")


def test_a_multimodal_gemma3_opens_as_its_text_model_and_so_do_its_adapters(caplog):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=families.options_of("gemma3_text") | {"vocab_size": 259, "final_logit_softcapping": None},
        vision_config=tower | {"image_size": 16, "patch_size": 8},
        mm_tokens_per_image=4,
    )
    reference.randomised(transformers.Gemma3ForConditionalGeneration(config)).save_pretrained("gemma3")
    byte_tokenizer().backend.save_pretrained("gemma3")
    expected = reference.load("gemma3", transformers.Gemma3ForConditionalGeneration)(IDS).logits
    reference.assert_close(MegatronGPTModel.restore_from("gemma3")(IDS), expected)
    assert "vision tower and its projector are left out" in caplog.text

    ours = save_ours("gpt_sft", "model.restore_from_path=gemma3")
    main(["export", "ours", "out", "--format", "peft"])
    reference.assert_close(ours(IDS), in_peft("out"))

    adapted_by_peft("gemma3", target_modules=["q_proj"])  # The tower has such modules too.
    assert any("vision_tower" in key for key in load_file("theirs/adapter_model.safetensors"))
    reference.assert_close(MegatronGPTModel.restore_from("theirs")(IDS), in_peft("theirs"))


def test_a_model_without_a_head_starts_a_reward_model_and_nothing_else():
    families.save("olmo2", "bare", transformers.AutoModel)
    bare_model("gpt_reward", "model.restore_from_path=bare").save_to("saved")
    main(["export", "saved", "out"])
    torch.testing.assert_close(load_whole("out").model.state_dict(), load_whole("bare").state_dict(), rtol=0, atol=0)
    with pytest.raises(IsotronError, match=r"has no lm_head\.weight.* cannot predict tokens"):
        MegatronGPTModel.restore_from("bare")


@pytest.mark.parametrize(
    "name", slow_except(sorted(families.GPTS.keys() - {"granite", "qwen2"}), ["gemma3_text", "mixtral", "phi3"])
)
def test_a_classifier_with_one_output_is_a_reward_model(name):
    families.save(name, "classifier", CLASSIFIER, num_labels=1)
    expected = reference.load("classifier", CLASSIFIER)(IDS[:1]).logits
    reference.assert_close(MegatronGPTModel.restore_from("classifier")(IDS[:1])[:, -1:], expected)
    main(["export", "classifier", "out"])
    assert type(load_whole("out")) is type(load_whole("classifier"))
    assert_same_tensors("classifier", "out")


def test_a_granite_reward_model_has_no_class_to_be_exported_as(saved):
    bare_model("gpt_reward", f"model.restore_from_path={saved('granite')}").save_to("saved")
    with pytest.raises(SystemExit, match=r"granite, cannot have model\.reward_head=True"):
        main(["export", "saved", "out"])


@pytest.mark.parametrize(
    ("model_type", "shape"),
    [
        ("mixtral", "model.num_moe_experts=4 model.moe_ffn_hidden_size=24"),
        ("qwen3_moe", "model.num_moe_experts=4 model.moe_layer_freq=2 model.qk_layernorm=true"),
        (
            "qwen2_moe",
            "model.num_moe_experts=4 model.moe_shared_expert_intermediate_size=16 model.moe_shared_expert_gate=true",
        ),
        ("phi3", "model.rotary_percentage=0.5"),
        ("granite", "model.residual_multiplier=0.5"),
        ("smollm3", "model.no_rope_freq=2"),
    ],
)
def test_a_shape_of_ones_own_is_exported_as_the_first_family_that_fits(model_type, shape):
    model = bare_model("gpt_sft", *ROPE.split(), *shape.split()).eval()
    reference.randomised(model._runtime.engine.chunks, std=0.07)
    model.save_to("saved")
    main(["export", "saved", "out"])
    assert load_whole("out").config.model_type == model_type
    reference.assert_close(model(IDS), reference.load("out")(IDS).logits)


def test_a_neva_with_a_later_language_model_is_not_exported_as_a_llava(saved):
    bare_model("neva_sft", f"model.mm_cfg.llm.from_pretrained={saved('phi3')}").save_to("saved")
    with pytest.raises(SystemExit, match="language model is a phi3"):
        main(["export", "saved", "out"])
    assert not Path("out").exists()


def adapted_by_peft(folder, **options):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    model = with_random_adapters(peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **options)))
    model.save_pretrained("theirs")


def in_peft(folder):
    return their_logits(reference.load(folder, peft.AutoPeftModelForCausalLM))


@pytest.mark.parametrize(
    "name", slow_except(["phi3", "gemma2", "nemotron", *families.WITH_EXPERTS], ["phi3", "mixtral", "qwen2_moe"])
)
def test_adapters_go_to_peft_and_come_from_it(saved, name):
    ours = save_ours("gpt_sft", f"model.restore_from_path={saved(name)}", *tuning(target_modules="null"))
    main(["export", "ours", "out", "--format", "peft"])
    assert not Path("out/base").exists()
    reference.assert_close(ours(IDS), in_peft("out"))

    adapted_by_peft(saved(name), target_modules="all-linear")
    reference.assert_close(MegatronGPTModel.restore_from("theirs")(IDS), in_peft("theirs"))


@pytest.mark.parametrize(("targets", "layers"), [("[mlp_fc1]", "null"), ("[mlp_fc2]", "null"), ("[mlp]", "[2]")])
def test_adapters_on_some_experts_go_to_peft_and_come_back_to_be_trained(saved, targets, layers):
    shape = tuning(target_modules=targets, layer_selection=layers)
    ours = save_ours("gpt_sft", f"model.restore_from_path={saved('mixtral')}", *shape)
    main(["export", "ours", "out", "--format", "peft"])
    reference.assert_close(ours(IDS), in_peft("out"))
    reference.assert_close(ours(IDS), bare_model("gpt_sft", "model.peft.restore_from_path=out").eval()(IDS))


@pytest.mark.parametrize("is_restored", [True, False])
def test_adapter_dropout_keeps_the_default_targets_off_the_experts(saved, is_restored):
    base = f"model.restore_from_path={saved('mixtral')}" if is_restored else "model.num_moe_experts=2"
    model = bare_model("gpt_sft", base, "model.peft.peft_scheme=lora", "model.peft.lora_tuning.adapter_dropout=0.1")
    adapted = [name for name, _ in model._runtime.engine.chunks.named_parameters() if name.endswith("lora_a")]
    assert adapted
    assert all(".self_attention." in name for name in adapted)


def test_other_parameters_and_single_experts_do_not_come_from_peft(saved):
    adapted_by_peft(saved("mixtral"), target_modules=["q_proj"], target_parameters=["v_proj.weight"])
    with pytest.raises(IsotronError, match=r"(?s)merge_and_unload.*target_parameters is"):
        MegatronGPTModel.restore_from("theirs")

    adapted_by_peft(saved("mixtral"), target_modules=["q_proj"])
    path = "theirs/adapter_model.safetensors"
    older = {key.replace("self_attn.q_proj", "block_sparse_moe.experts.0.w1"): x for key, x in load_file(path).items()}
    save_file(older, path)
    with pytest.raises(IsotronError, match="changes experts"):
        MegatronGPTModel.restore_from("theirs")
