"""An archive of each kind and layout gives the logits that transformers gives with the same weights."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import isotron
from isotron import IsotronError
from isotron.commands.main import main
from isotron.configs.job import parse_job
from isotron.models import MegatronBertModel, MegatronGPTModel, MegatronNevaModel, MegatronT5Model
from tests.convert.nemo_files import write_archive
from tests.convert.nemo_models import (
    HEADS,
    LLAMA,
    SIZES,
    VOCAB_SIZE,
    Rank,
    all_ranks,
    bert_state,
    gpt_state,
    t5_state,
    tensors_of,
    tiny,
    under,
)
from tests.support.reference import assert_close, randomised
from tests.support.runs import bare_model, train

IDS = torch.arange(3, 43).view(2, 20)
MCORE_LLAMA = LLAMA | {"mcore_gpt": True, "num_query_groups": 2}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def exact(model, *inputs, **options):
    with torch.no_grad():
        return copy.deepcopy(model).double()(*inputs, **options)


def write_gpt(path, model, config, layout=(1, 1), **options):
    return write_archive(path, "gpt", config, all_ranks(gpt_state, model, config, *layout), **options)


@pytest.mark.parametrize(
    ("keys", "activation", "layout", "packing"),
    [
        ({}, "gelu_new", (1, 1), "w"),
        ({"bias_activation_fusion": False}, "gelu", (2, 1), "w:gz"),
        ({"bias_activation_fusion": False, "openai_gelu": True}, "gelu_new", (1, 4), None),
        ({"megatron_legacy": True, "normalization": "layernorm1p"}, "gelu_new", (2, 2), "w"),
        ({"mcore_gpt": True, "activation": "squared-relu", "normalization": "layernorm1p"}, "relu2", (2, 2), "w"),
    ],
)
def test_a_classic_gpt(keys, activation, layout, packing):
    theirs = tiny("gpt2", activation_function=activation)
    write_gpt("gpt.nemo", theirs, SIZES | keys, layout, packing=packing)
    assert_close(MegatronGPTModel.restore_from("gpt.nemo")(IDS), exact(theirs, IDS).logits)


@pytest.mark.parametrize(
    ("model_type", "options", "keys", "layout", "backend"),
    [
        ("llama", {}, LLAMA | {"activation": "swiglu"}, (2, 1), None),
        ("llama", {}, LLAMA, (2, 2), None),
        ("qwen2", {}, MCORE_LLAMA | {"qkv_bias": True}, (2, 2), None),
        ("mistral", {"sliding_window": 6}, MCORE_LLAMA | {"window_size": [5, 0]}, (1, 1), "zarr"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}},
            MCORE_LLAMA | {"seq_len_interpolation_factor": 2.0, "rotary_base": 50},
            (1, 1),
            "torch_dist",
        ),
        (
            "llama",
            {
                "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **_LLAMA3},
                "max_position_embeddings": 2**14,
            },
            MCORE_LLAMA | {"scale_positional_embedding": True, "rotary_base": 5e5},
            (1, 1),
            "torch_dist",
        ),
    ],
)
def test_a_llama(model_type, options, keys, layout, backend):
    theirs = tiny(model_type, num_key_value_heads=keys.get("num_query_groups", HEADS), **options)
    write_gpt("llama.nemo", theirs, keys, layout, backend=backend)
    assert_close(MegatronGPTModel.restore_from("llama.nemo")(IDS), exact(theirs, IDS).logits)


@pytest.mark.parametrize("backend", [None, "zarr", "torch_dist"])
def test_weights_in_bfloat16(backend):
    theirs = tiny("llama", num_key_value_heads=2, vocab_size=63)
    for parameter in theirs.parameters():
        parameter.data = parameter.data.bfloat16()
    write_gpt("llama.nemo", theirs, MCORE_LLAMA, backend=backend)
    assert_close(MegatronGPTModel.restore_from("llama.nemo")(IDS), exact(theirs, IDS).logits)


def test_the_names_of_old_and_of_o2_models():
    theirs = tiny("gpt2")
    config = SIZES | {"megatron_legacy": True}
    ((state,),) = all_ranks(gpt_state, theirs, config)
    renames = {"encoder": "transformer", "self_attention": "attention", "language_model": "module.language_model"}
    state = {".".join(renames.get(word, word) for word in key.split(".")): value for key, value in state.items()}
    write_archive("old.nemo", "gpt", config, [[state]])
    assert_close(MegatronGPTModel.restore_from("old.nemo")(IDS), exact(theirs, IDS).logits)


@pytest.mark.parametrize(
    ("model_type", "keys", "layout", "backend"),
    [
        ("megatron-bert", {"megatron_legacy": True, "bias_activation_fusion": False}, (2, 2), None),
        ("bert", {"transformer_block_type": "post_ln"}, (2, 1), None),
        ("megatron-bert", {"mcore_bert": True}, (1, 1), "zarr"),
        ("bert", {"mcore_bert": True, "transformer_block_type": "post_ln"}, (1, 1), "torch_dist"),
    ],
)
def test_a_bert_has_the_tanh_form_in_its_layers_and_the_exact_one_in_its_head(model_type, keys, layout, backend):
    options = {"hidden_act": "gelu_new", "layer_norm_eps": 1e-5, "max_position_embeddings": 32}
    theirs = tiny(model_type, transformers.AutoModelForPreTraining, **options).double()
    theirs.cls.predictions.transform.transform_act_fn = nn.GELU()
    if model_type == "bert" and keys.get("mcore_bert"):
        theirs.bert.encoder.ln = randomised(nn.LayerNorm(32)).double()
        theirs.bert.encoder.layer[-1].output.register_forward_hook(lambda _, __, hidden: theirs.bert.encoder.ln(hidden))
    ranks = all_ranks(bert_state, copy.deepcopy(theirs).float(), SIZES | keys, *layout)
    write_archive("bert.nemo", "bert", SIZES | keys, ranks, backend)
    MegatronBertModel.restore_from("bert.nemo").save_to("saved")
    types = (IDS % 20 > 8).long()
    expected = theirs(IDS, token_type_ids=types)
    assert_close(MegatronBertModel.restore_from("saved")(IDS, None, types), tuple(expected.values()))


def test_a_bert_without_a_sentence_head_has_no_token_types():
    theirs = tiny("megatron-bert", transformers.AutoModelForPreTraining, layer_norm_eps=1e-5)
    config = SIZES | {"bias_gelu_fusion": False, "bert_binary_head": False}
    ((state,),) = all_ranks(bert_state, theirs, config)
    state = {key: value for key, value in state.items() if "tokentype" not in key and "binary_head" not in key}
    write_archive("bert.nemo", "bert", config, [[state]])
    theirs.bert.embeddings.token_type_embeddings.weight.data.zero_()
    main(["export", "bert.nemo", "out"])
    exported = transformers.AutoModelForMaskedLM.from_pretrained("out")
    assert_close(exported(IDS).logits, exact(theirs, IDS).prediction_logits)
    assert len(MegatronBertModel.restore_from("bert.nemo").fill_mask(["the [MASK] sat"])[0]) == 1


T5_STACK = LLAMA | {"activation": "geglu", "bias_activation_fusion": False, "position_embedding_type": "relative"}
T5_STACK |= {"normalize_attention_scores": False, "apply_query_key_layer_scaling": False}
T5 = {"share_decoder_tokens_head_embeddings": False, "max_position_embeddings": 32}


def tiny_t5():
    sizes = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 4, "num_heads": HEADS, "vocab_size": VOCAB_SIZE}
    config = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu", tie_word_embeddings=False)
    config.dense_act_fn = "gelu"
    model = transformers.T5ForConditionalGeneration(config)
    model.lm_head.weight = nn.Parameter(model.shared.weight.clone())
    return randomised(model, 0.07).eval()


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        ({"encoder": T5_STACK, "decoder": T5_STACK, "pipeline_model_parallel_split_rank": 2}, (2, 4)),
        (T5_STACK | {"megatron_legacy": True}, (2, 1)),
    ],
)
def test_a_legacy_t5(config, layout):
    theirs = tiny_t5()
    write_archive("t5.nemo", "t5", T5 | config, all_ranks(t5_state, theirs, config, *layout))
    ours = MegatronT5Model.restore_from("t5.nemo")
    assert_close(ours(IDS, IDS[:, :7]), exact(theirs, IDS, decoder_input_ids=IDS[:, :7]).logits)
    main(["export", "t5.nemo", "out"])
    assert json.loads(Path("out/config.json").read_text())["decoder_start_token_id"] == ours.tokenizer.bos_id == 1


def test_an_mcore_t5_has_one_table_of_positions_and_scales_its_scores():
    theirs = tiny_t5()
    stack = T5_STACK | {"position_embedding_type": "learned_absolute"}
    config = T5 | {"mcore_t5": True, "encoder": stack, "decoder": {"num_layers": 4}}
    ((state,),) = all_ranks(t5_state, theirs, config)
    positions = randomised(nn.Embedding(32, 32)).weight.detach()
    state["enc_dec_model.embedding.position_embeddings.weight"] = positions
    write_archive("t5.nemo", "t5", config, [[state]], "torch_dist")
    for name, parameter in theirs.named_parameters():
        parameter.data *= 0 if "relative" in name else 8**-0.5 if name.endswith(".q.weight") else 1
    embedded = theirs.shared(IDS).double() + positions[:20]
    expected = exact(theirs, inputs_embeds=embedded, decoder_inputs_embeds=embedded[:, :7]).logits
    assert_close(MegatronT5Model.restore_from("t5.nemo")(IDS, IDS[:, :7]), expected)


def lora_ranks(model, layers, tensor_size, num_stages):
    """Adapters of rank 4 on all of a Llama's projections. They are merged into `model`, with alpha 8."""
    generator = torch.Generator().manual_seed(0)
    ranks = [[{} for _ in range(tensor_size)] for _ in range(num_stages)]
    for number in layers:
        attention, mlp = model.layers[number].self_attn, model.layers[number].mlp
        stage, local = divmod(number, 4 // num_stages)
        for path, modules in {
            "self_attention.adapter_layer.lora_kqv": [attention.q_proj, attention.k_proj, attention.v_proj],
            "self_attention.adapter_layer.lora_dense_attention": [attention.o_proj],
            "mlp.adapter_layer.lora_hto4h": [mlp.gate_proj, mlp.up_proj],
            "mlp.adapter_layer.lora_4htoh": [mlp.down_proj],
        }.items():
            a = {"weight": 0.1 * torch.randn(4, modules[0].in_features, generator=generator)}
            bs = [{"weight": 0.1 * torch.randn(each.out_features, 4, generator=generator)} for each in modules]
            for module, b in zip(modules, bs, strict=True):
                module.weight.data += 2 * b["weight"] @ a["weight"]
            for tensor, state in enumerate(ranks[stage]):
                rank = Rank(MCORE_LLAMA, True, tensor, tensor_size)
                prefix = f"model.decoder.layers.{local}.{path}_adapter"
                state |= under(f"{prefix}.linear_in", rank.rows(a) if len(bs) > 1 else rank.columns(a))
                state |= under(
                    f"{prefix}.linear_out", rank.attention_inputs(*bs) if len(bs) == 3 else rank.fused(bs, 1)
                )
    return ranks


LORA = {"peft": {"peft_scheme": "lora", "lora_tuning": {"adapter_dim": 4, "alpha": 8}}}


def test_adapters_find_their_base_beside_them_and_can_be_trained_on(caplog):
    theirs = tiny("llama", num_key_value_heads=2)
    write_gpt("base.nemo", theirs, MCORE_LLAMA, backend="zarr")
    config = MCORE_LLAMA | LORA | {"restore_from_path": "/nowhere/base.nemo"}
    write_archive("lora.nemo", "gpt", config, lora_ranks(theirs.model, [0, 3], 2, 2))
    expected = exact(theirs, IDS).logits
    assert_close(MegatronGPTModel.restore_from("lora.nemo")(IDS), expected)
    assert "base.nemo is taken for it" in caplog.text

    Path("base.nemo").rename("other.nemo")
    with pytest.raises(IsotronError, match=r"restore_from_path, '/nowhere/base.nemo', which is not there"):
        MegatronGPTModel.restore_from("lora.nemo")
    tuning = {"adapter_dim": 4, "alpha": 8, "target_modules": ["all"], "layer_selection": [1, 4]}
    peft = {"peft_scheme": "lora", "restore_from_path": "lora.nemo", "lora_tuning": tuning}
    MegatronGPTModel.restore_from("other.nemo", {"peft": peft}).save_to("ours")
    assert_close(MegatronGPTModel.restore_from("ours")(IDS), expected)


@pytest.mark.parametrize("trained", ["projector", "adapters", "everything"])
def test_a_neva_finds_its_frozen_parts(trained):
    stack = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": HEADS}
    text = stack | {"model_type": "llama", "vocab_size": VOCAB_SIZE, "num_key_value_heads": 2}
    vision = stack | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=63)
    theirs = randomised(transformers.LlavaForConditionalGeneration(config)).eval()
    theirs.model.vision_tower.save_pretrained("tower")
    write_gpt("llm.nemo", theirs, MCORE_LLAMA)

    ranks = [[{}, {}]]
    own = {}
    if trained == "adapters":
        ranks = lora_ranks(theirs.model.language_model, range(4), 2, 1)
    if trained == "everything":
        Path("llm.nemo").unlink()
        ranks = all_ranks(gpt_state, theirs, MCORE_LLAMA, 2)
        own = under("vision_encoder.vision_model", randomised(theirs.model.vision_tower, 0.1).state_dict())
    for theirs_name, number in (("linear_1", 0), ("linear_2", 2)):
        linear = tensors_of(getattr(theirs.model.multi_modal_projector, theirs_name))
        own |= under(f"adapter_layer.mm_projector_adapter.mm_projector.{number}", linear)
    ranks = [[state | under("model.embedding.word_embeddings", own) for state in ranks[0]]]
    parts = {"llm": {"from_pretrained": "/nowhere/llm.nemo"}, "vision_encoder": {"from_pretrained": "tower"}}
    keys = MCORE_LLAMA | LORA | {"mm_cfg": parts | {"mm_mlp_adapter_type": "mlp2x_gelu"}}
    write_archive("neva.nemo", "neva", keys, ranks)

    ids = IDS[:1].index_fill(1, torch.arange(2, 6), 63)
    pixels = torch.linspace(-1, 1, 768).view(1, 3, 16, 16)
    expected = exact(theirs, ids, pixel_values=pixels.double()).logits
    assert_close(MegatronNevaModel.restore_from("neva.nemo")(ids, pixels, ids == 63), expected)


def test_an_archive_is_the_base_of_a_run_whose_adapters_move_with_it():
    Path("here").mkdir()
    write_gpt("here/gpt.nemo", tiny("gpt2"), SIZES, (2, 1))
    settings = ["model.peft.peft_scheme=lora", "trainer.max_steps=2", "trainer.limit_val_batches=0"]
    trained = train("gpt_sft", "here/run", "model.restore_from_path=here/gpt.nemo", *settings).eval()
    shutil.move("here", "there")
    main(["export", "there/run/model", "out"])
    assert_close(trained(IDS), exact(transformers.AutoModelForCausalLM.from_pretrained("out"), IDS).logits)


@pytest.mark.parametrize(
    ("recipe", "keys", "expected"),
    [
        ("gpt_pretrain", ["bias_activation_fusion=true"], {"activation": "gelu-tanh"}),
        ("gpt_pretrain", ["bias_activation_fusion=false", "megatron_legacy=false"], {}),
        ("bert_pretrain", ["bias_gelu_fusion=true"], {"activation": "gelu-tanh", "lm_head_activation": "gelu"}),
        (
            "t5_pretrain",
            ["encoder.activation=fast-geglu", "encoder.bias_activation_fusion=true"],
            {"encoder": {"activation": "geglu-tanh"}},
        ),
    ],
)
def test_a_fusion_in_a_config_chooses_the_activation(recipe, keys, expected):
    job = parse_job(isotron.load_recipe(recipe, [f"++model.{key}" for key in keys]))
    assert job.model.architecture == expected
    assert job.note is None


@pytest.mark.parametrize("activation", ["gelu", "gelu-tanh"])
def test_a_restored_model_keeps_its_form_of_gelu(activation):
    bare_model("gpt_sft", f"model.activation={activation}").save_to("saved")
    keys = ["model.restore_from_path=saved", "model.activation=gelu", "+model.bias_activation_fusion=true"]
    assert bare_model("gpt_sft", *keys)._spec.architecture.activation == activation


def test_a_fused_bert_is_exported_with_one_gelu(capsys):
    model = bare_model("bert_pretrain", "+model.bias_gelu_fusion=true").eval()
    model.save_to("saved")
    main(["export", "saved", "out"])
    assert "the masked-word head gets GELU's tanh form" in capsys.readouterr().err
    theirs = transformers.AutoModelForPreTraining.from_pretrained("out")
    theirs.cls.predictions.transform.transform_act_fn = nn.GELU()
    assert_close(model(IDS), tuple(exact(theirs, IDS).values()))


def test_megatron_legacy_in_a_config_must_agree_with_the_archive():
    def warnings(*keys):
        return " ".join(bare_model("gpt_sft", "+model.megatron_legacy=true", *keys)._spec.warnings())

    write_gpt("legacy.nemo", tiny("gpt2"), SIZES | {"megatron_legacy": True})
    write_gpt("newer.nemo", tiny("gpt2"), SIZES)
    assert "megatron_legacy" not in warnings("model.restore_from_path=legacy.nemo")
    assert "this model is from no archive" in warnings()
    with pytest.raises(IsotronError, match=r"newer\.nemo gives its weights another order"):
        warnings("model.restore_from_path=newer.nemo")
