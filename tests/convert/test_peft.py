"""Adapters give the same logits in peft and in Isotron, whichever of the two wrote them."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from isotron import IsotronError
from isotron.commands.main import main
from isotron.models import MegatronGPTModel, MegatronNevaModel
from isotron.models.stored import restore_any
from tests.support import reference
from tests.support.runs import bare_model, train
from tests.support.tasks import TASKS

IDS = torch.arange(40).view(2, 20)
PIXELS = torch.linspace(-1, 1, 768).view(1, 3, 16, 16)
WITH_PICTURE = IDS[:1].index_fill(1, torch.arange(2, 6), 258)
LORA = ["model.peft.peft_scheme=lora", "model.peft.lora_tuning.adapter_dim=4", "model.peft.lora_tuning.alpha=6"]
CLASSES = {"flan-t5": transformers.T5ForConditionalGeneration, "neva": transformers.LlavaForConditionalGeneration}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    gpts = {name: reference.save_tiny_model(name, folder / name) for name in ("gpt2", "llama", "qwen3")}
    return gpts | {name: TASKS[name](folder / name).source for name in CLASSES}


def with_random_adapters(model):
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def our_logits(model):
    if isinstance(model, MegatronNevaModel):
        return model(WITH_PICTURE, PIXELS, WITH_PICTURE == 258)
    return model(IDS) if isinstance(model, MegatronGPTModel) else model(IDS, IDS)


def their_logits(model):
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {})
    if model.config.model_type == "llava":
        inputs = {"input_ids": WITH_PICTURE, "pixel_values": PIXELS.double()}
    with torch.no_grad():
        return model.double().eval()(**inputs).logits


def save_ours(recipe, *overrides):
    model = bare_model(recipe, *LORA, *overrides)
    with_random_adapters(model._runtime.engine.chunks)
    model.save_to("ours")
    return model.eval()


def save_theirs(bases, name, **options):
    base = CLASSES.get(name, transformers.AutoModelForCausalLM).from_pretrained(bases[name])
    model = with_random_adapters(peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **options)))
    model.save_pretrained("theirs")
    return model


def tuning(**keys):
    return [f"model.peft.lora_tuning.{key}={value}" for key, value in keys.items()]


@pytest.mark.parametrize(
    ("name", "recipe", "keys", "loader"),
    [
        ("llama", "gpt_sft", tuning(target_modules="[all]"), peft.AutoPeftModelForCausalLM),
        ("qwen3", "gpt_sft", tuning(layer_selection="[2,4]"), peft.AutoPeftModelForCausalLM),
        ("gpt2", "gpt_sft", tuning(target_modules="[attention]"), peft.AutoPeftModelForCausalLM),
        ("flan-t5", "t5_sft", tuning(target_modules="[all]"), peft.AutoPeftModelForSeq2SeqLM),
        ("neva", "neva_sft", tuning(target_modules="[all]"), peft.AutoPeftModel),
    ],
)
def test_peft_loads_our_adapters_and_they_come_back_as_they_were(bases, name, recipe, keys, loader):
    ours = save_ours(recipe, f"model.restore_from_path={bases[name]}", *keys)
    main(["export", "ours", "out", "--format", "peft"])
    assert not Path("out/base").exists()
    reference.assert_close(our_logits(ours), their_logits(loader.from_pretrained("out")))
    again = bare_model(
        recipe, *LORA, f"model.restore_from_path={bases[name]}", "model.peft.restore_from_path=out", *keys
    )
    assert torch.equal(our_logits(again.eval()), our_logits(ours))


def test_a_base_that_transformers_cannot_open_is_written_with_the_adapters():
    """This T5 also scales its attention scores, which the adapters' queries have to take on."""
    base = bare_model("t5_sft")
    reference.randomised(base._runtime.engine.chunks, std=0.07)
    base.save_to("saved")
    ours = save_ours("t5_sft", "model.restore_from_path=saved")
    main(["export", "ours", "out", "--format", "peft"])
    reference.assert_close(our_logits(ours), their_logits(peft.AutoPeftModelForSeq2SeqLM.from_pretrained("out")))
    Path("out").rename("moved")
    reference.assert_close(our_logits(restore_any("moved")), our_logits(ours))
    with pytest.raises(SystemExit, match="saved has no LoRA adapters"):
        main(["export", "saved", "out", "--format", "peft"])


def test_a_reward_models_head_goes_with_its_adapters(bases):
    ours = save_ours("gpt_reward", f"model.restore_from_path={bases['qwen3']}")
    main(["export", "ours", "out", "--format", "peft"])
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained("out", num_labels=1).double()
    reference.assert_close(ours(IDS[:1])[:, -1:], theirs(IDS[:1]).logits)
    reference.assert_close(restore_any("out")(IDS), ours(IDS))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target_modules": ["q_proj", "v_proj"]}),
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        (
            "qwen3",
            {
                "target_modules": ["k_proj", "v_proj", "up_proj", "embed_tokens"],
                "rank_pattern": {"k_proj": 2},
                "alpha_pattern": {r"layers\.1\.self_attn\.v_proj": 3},
                "modules_to_save": ["lm_head", "norm"],
            },
        ),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True, "bias": "lora_only"}),
        ("flan-t5", {"target_modules": ["q", "v", "wi_1"]}),
        ("neva", {"target_modules": ["q_proj", "linear_1"]}),
    ],
)
def test_pefts_adapters_open_as_a_model(bases, name, options):
    theirs = save_theirs(bases, name, **options)
    reference.assert_close(our_logits(restore_any("theirs")), their_logits(theirs))


def test_training_goes_on_from_pefts_adapters_with_the_sum_of_their_ranks(bases):
    theirs = save_theirs(bases, "llama", target_modules=["q_proj", "v_proj"])
    keys = [*LORA, f"model.restore_from_path={bases['llama']}", "model.peft.restore_from_path=theirs"]
    with pytest.raises(IsotronError, match="They have adapter_dim 8"):
        bare_model("gpt_sft", *keys)
    ours = bare_model("gpt_sft", *keys, *tuning(adapter_dim=8, alpha=12)).eval()
    reference.assert_close(ours(IDS), their_logits(theirs))


@pytest.mark.parametrize(
    ("options", "edits", "message"),
    [
        ({"lora_bias": True}, {}, "lora_bias is True"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa', which changes the base"),
        ({}, {"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({}, {"base_model_name_or_path": "/gone/model"}, "'/gone/model', which is not there"),
        ({}, {"base_model_name_or_path": "{qwen3}"}, "does not fit its weight"),
        ({}, {"base_model_name_or_path": "{gpt2}"}, "changes weights that .* does not have"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(bases, options, edits, message):
    save_theirs(bases, "llama", target_modules=["q_proj"], **options)
    path = Path("theirs/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {k: v.format(**bases) for k, v in edits.items()}))
    with pytest.raises(IsotronError, match=message):
        restore_any("theirs")


def test_a_neva_of_parts_saves_its_adapters_alone(bases):
    shutil.copytree(bases["llama"], "here/llm")
    reference.load(bases["neva"], CLASSES["neva"]).float().model.vision_tower.save_pretrained("here/tower")
    parts = ["model.mm_cfg.llm.from_pretrained=here/llm", "model.mm_cfg.vision_encoder.from_pretrained=./here/tower"]
    steps = ["trainer.max_steps=1", "trainer.limit_val_batches=0", "model.optim.lr=0.03", "model.global_batch_size=2"]
    steps.append("model.data.conv_template=plain")  # The usual one opens with more than the 128 positions.
    expected = our_logits(train("neva_sft", "here/run", *LORA, *parts, *steps).eval())
    again = bare_model("neva_sft", *LORA, *parts, "model.peft.restore_from_path=here/run/model")
    assert torch.equal(our_logits(again.eval()), expected)

    Path("here").rename("there")
    for path in ("there/run/model", "there/run/checkpoints/step-00000001"):
        model = restore_any(path)
        assert all("lora" in name or "projector" in name for name in model._spec.source.own_tensors)
        reference.assert_close(our_logits(model), expected)
    main(["export", "there/run/model", "out", "--format", "peft"])
    reference.assert_close(expected, their_logits(peft.AutoPeftModel.from_pretrained("out"))[..., :259])

    Path("there").rename("here")
    weights = Path("here/tower/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(IsotronError, match=r"(?s)weights have changed.*parts\.vision_encoder\.path"):
        restore_any("here/run/model")
    with pytest.raises(IsotronError, match=r"vision_encoder\.from_pretrained \(its weights\) was"):
        train("neva_sft", "here/run", *LORA, *parts, *steps, "trainer.max_steps=2")


def test_a_base_that_the_hub_lacks_is_found_beside_the_adapters(bases):
    expected = our_logits(save_ours("gpt_sft", f"model.restore_from_path={bases['llama']}", *LORA))
    main(["export", "ours", "moved/adapter", "--format", "peft"])
    shutil.copytree(bases["llama"], "moved/llama")
    config = Path("moved/adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "models/llama"}))
    reference.assert_close(our_logits(restore_any("moved/adapter")), expected)


@pytest.mark.download
def test_an_adapter_of_smollm2_gives_the_same_logits_in_both_directions():
    name = "HuggingFaceTB/SmolLM2-135M"
    ours = save_ours("gpt_sft", f"model.restore_from_path=hf://{name}", *tuning(target_modules="[all]"))
    ids = torch.tensor([ours.tokenizer.text_to_ids("The capital of France is Paris, and that of Italy is")])
    main(["export", "ours", "out", "--format", "peft"])
    assert json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"] == name
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("out", dtype="float32")
    assert_near(ours(ids), theirs(ids).logits)

    base = theirs.unload()
    theirs = with_random_adapters(peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")))
    theirs.save_pretrained("theirs")
    assert_near(restore_any("theirs")(ids), theirs(ids).logits)


def assert_near(ours, theirs):
    """The tolerance for pretrained weights."""
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
