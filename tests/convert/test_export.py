from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from isotron.commands.main import main
from isotron.models import MegatronGPTModel
from tests.support import reference
from tests.support.runs import bare_model, train
from tests.support.tasks import TASKS

IDS = torch.arange(40).view(2, 20)
ROPE = "model.position_embedding_type=rope model.normalization=rmsnorm model.activation=swiglu model.bias=false"


def load_whole(folder):
    """By the class that the folder names, with no weight missing or left over."""
    model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, report = model_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("name", [*reference.TINY_MODELS, *sorted(TASKS.keys() - {"gpt"})])
def test_import_then_export_gives_the_same_tensors(tmp_path, name):
    folder = TASKS[name](tmp_path).source if name in TASKS else reference.save_tiny_model(name, tmp_path / "model")
    main(["export", str(folder), "out"])
    before, after = load_whole(folder), load_whole("out")
    assert type(after) is type(before)
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if "t5" in name else {})
    assert torch.equal(after(**inputs)[0], before(**inputs)[0])


@pytest.mark.parametrize(
    ("recipe", "shape"),
    [
        ("gpt_sft", ""),
        ("gpt_sft", f"{ROPE} model.qkv_bias=true model.window_size=5"),
        ("gpt_reward", ROPE),
        ("gpt_reward", ""),
        ("bert_pretrain", ""),
        ("bert_pretrain", "model.bert_binary_head=false model.share_embeddings_and_output_weights=false"),
        ("t5_sft", ""),
        ("t5_sft", "model.share_decoder_tokens_head_embeddings=false model.scale_decoder_outputs=true"),
        ("t5_sft", "model.encoder.activation=geglu model.decoder.activation=geglu"),
    ],
)
def test_a_shape_of_ones_own_has_the_same_logits_in_transformers(recipe, shape):
    model = bare_model(recipe, *shape.split()).eval()
    reference.randomised(model._runtime.engine.chunks, std=0.07)
    model.save_to("saved")
    main(["export", "saved", "out"])
    theirs = load_whole("out").double()
    if recipe == "t5_sft":
        ours, expected = model(IDS, IDS), theirs(IDS, decoder_input_ids=IDS).logits
    elif recipe == "gpt_reward":
        ours, expected = model(IDS[:1])[:, -1:], theirs(IDS[:1]).logits
        assert torch.equal(MegatronGPTModel.restore_from("out")(IDS), model(IDS))
    else:
        ours, expected = model(IDS)[0] if recipe == "bert_pretrain" else model(IDS), theirs(IDS)[0]
    reference.assert_close(ours, expected)


@pytest.mark.parametrize(
    "shape", ["", f"{ROPE} model.mm_cfg.mm_mlp_adapter_type=mlp2x_gelu model.data.image_aspect_ratio=pad"]
)
def test_an_exported_neva_answers_alike_through_its_processor(shape):
    model, picture = (
        bare_model("neva_sft", *shape.split()).eval(),
        Image.effect_mandelbrot((50, 30), (-2, -1, 1, 1), 9).convert("RGB"),
    )
    reference.randomised(model._runtime.engine.chunks, std=0.07)
    model.save_to("saved")
    main(["export", "saved", "out"])
    processor, question = (
        transformers.AutoProcessor.from_pretrained("out"),
        [{"role": "user", "content": "<image>\nWhat?"}],
    )
    text = processor.tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    logits = load_whole("out").double()(**processor(images=picture, text=text, return_tensors="pt")).logits[0, -1, :258]
    (ours,) = model.generate([{"prompt": question, "image": picture}], {"max_length": 1, "all_probs": True})
    reference.assert_close(ours["full_logprob"][0][-1], logits.log_softmax(0))


def test_a_checkpoint_becomes_the_model_that_its_run_saved():
    train("gpt_sft", "run", "trainer.max_steps=1", "trainer.limit_val_batches=0", "trainer.precision=bf16")
    checkpoint, saved = map(MegatronGPTModel.restore_from, ("run/checkpoints/step-00000001", "run/model"))
    assert torch.equal(checkpoint(IDS), saved(IDS))
    main(["export", "run/checkpoints/step-00000001", "out", "--format", "isotron"])
    ours, theirs = (load_file(f"{folder}/model_weights.safetensors") for folder in ("out", "run/model"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_what_cannot_be_exported_is_named_and_nothing_is_replaced(llama):
    bare_model("gpt_sft", "model.normalization=rmsnorm").save_to("saved")
    with pytest.raises(SystemExit, match=r"nearest, gpt2, cannot have model\.normalization=rmsnorm\."):
        main(["export", "saved", "out"])
    assert not Path("out").exists()
    with pytest.raises(SystemExit, match="saved exists, so it is left alone"):
        main(["export", str(llama), "saved"])
