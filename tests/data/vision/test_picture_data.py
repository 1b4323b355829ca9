"""NeVA's data, and a NeVA put together from a tower and a GPT."""

import base64
import json
from pathlib import Path

import pyarrow as pa
import pytest
import torch
import transformers
from PIL import Image
from pyarrow.parquet import write_table
from safetensors.torch import load_file

from isotron import IsotronError
from isotron.data.samples import IMAGE_TOKEN
from tests.support.runs import bare_model, train, write_jsonl
from tests.support.shown import assistant, user


def chat(image, question="<image>What?", answer="A"):
    return {"image": image, "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}


def on_chats(records, *overrides):
    for name in {record["image"] for record in records} - {None, "missing.png"}:
        if not Path(name).exists():
            Image.new("RGB", (40, 20), "red").save(name)
    Path("chats.json").write_text(json.dumps(records))
    return ["model.data.data_path=chats.json", "model.data.validation_fraction=0", *overrides]


def load(split, *overrides):
    model = bare_model("neva_sft", *overrides)
    return model._spec.load_split(split).datasets[0], model.tokenizer


@pytest.mark.parametrize(
    ("template", "prompt", "answer"),
    [
        ("plain", "", "A\n"),
        ("v1", "questions. USER: What? ASSISTANT: ", "A<|eos|>"),
        ("llama_2", "language.\n<</SYS>>\n\nWhat? [/INST] ", "A <|eos|>"),
        ("llama_3", "What?<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n", "A<|eot_id|>"),
        ("nv_dpo", "System\n\n<extra_id_1>User\nWhat?\n<extra_id_1>Assistant\n", "A\n<extra_id_1>"),
    ],
)
def test_conversation_templates(template, prompt, answer):
    samples, tokenizer = load("train", *on_chats([chat("a.png")], f"model.data.conv_template={template}"))
    sample = samples.sample(0, 0)
    labels = sample.labels["lm"]
    assert tokenizer.ids_to_text(labels[labels >= 0]) == answer
    assert tokenizer.ids_to_text(sample.tokens[sample.tokens >= 0]).count(prompt + "A") == 1
    assert (sample.tokens == IMAGE_TOKEN).sum() == 4


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (chat("missing.png"), "missing.png does not exist"),
        (chat("cut.jpg"), "cut.jpg cannot be read"),
        (chat("a.png", "<image><image>"), "1 images, but <image> 2 times"),
        (chat(None), "0 images, but <image> 1 times"),
        (chat("a.png", answer="<image>"), "only the user's turns"),
    ],
)
def test_a_bad_row_is_named_before_training(record, message):
    Image.effect_noise((64, 64), 50).save("cut.jpg")
    Path("cut.jpg").write_bytes(Path("cut.jpg").read_bytes()[:-500])
    with pytest.raises(IsotronError, match=rf"chats.json.*2\)?: .*{message}"):
        load("train", *on_chats([chat("a.png"), record]))


def picture_forms():
    Image.new("RGB", (40, 20), "red").save("a.png")
    Image.new("RGB", (40, 20), "blue").save("b.png")
    inline = base64.b64encode(Path("b.png").read_bytes()).decode()
    answer = assistant([{"type": "text", "text": "A"}])
    question = {"type": "text", "text": "What?"}
    own = [
        {"type": "image", "image": "a.png"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{inline}"}},
    ]
    return [
        {"images": ["a.png", "b.png"], "messages": [user("<image>\n<image>\nWhat?"), answer]},
        {"images": ["a.png", "b.png"], "messages": [user([{"type": "image"}, {"type": "image"}, question]), answer]},
        {"images": [{"path": "a.png"}, "b.png"], "prompt": [user("What?")], "completion": [answer]},
        {"images": ["a.png", "b.png"], "query": "What?", "response": "A"},
        {"messages": [user([*own, question]), answer]},
    ]


def test_every_form_of_a_chat_with_pictures_is_the_same_sample():
    write_jsonl("chats.jsonl", picture_forms())
    dataset, _ = load("train", "model.data.data_path=chats.jsonl", "model.data.validation_fraction=0")
    first, *others = (dataset.sample(index, 0) for index in range(5))
    assert first.images[0]().tolist() != first.images[1]().tolist()
    for sample in others:
        assert sample.labels["lm"].tolist() == first.labels["lm"].tolist()
        assert sample.tokens.tolist() == first.tokens.tolist()
        assert [load().tolist() for load in sample.images] == [load().tolist() for load in first.images]


def test_pictures_that_a_parquet_file_holds():
    record = picture_forms()[0] | {"messages": [user("<image>"), assistant("A")]}
    write_table(
        pa.Table.from_pylist([record | {"images": [{"bytes": Path("b.png").read_bytes(), "path": "x"}]}]), "a.parquet"
    )
    dataset, _ = load("train", "model.data.data_path=a.parquet", "model.data.validation_fraction=0")
    assert dataset.sample(0, 0).images[0]().tolist() == dataset.formatter.pixels(Image.open("b.png")).tolist()


def test_the_tokenizers_template_is_never_replaced_in_silence(caplog):
    def samples(template):
        model = bare_model("neva_sft", *on_chats([chat("a.png")]))
        model.tokenizer.backend.chat_template = template
        return model._runtime.data.training

    samples("{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}")
    assert "laid out with LLaVA's v1 template, because the tokenizer's own ends no answer" in caplog.text
    with pytest.raises(IsotronError, match=r"the tokenizer's chat template refuses it: No."):
        samples("{{ raise_exception('No.') }}")


@pytest.mark.parametrize(("limit", "images", "answer"), [(24, 1, 2), (20, 1, 0), (15, 0, 0)])
def test_length_is_judged_with_the_picture_expanded_and_never_splits_it(limit, images, answer):
    turns = [*chat(None, "a", "b")["conversations"], *chat(None)["conversations"]]
    settings = ["model.data.conv_template=plain", f"model.data.max_seq_length={limit}", "model.vision.patch_size=8"]
    samples, _ = load("train", *on_chats([{"image": "a.png", "conversations": turns}], *settings))
    sample = samples.sample(0, 0)
    assert (len(sample.images), (sample.tokens == IMAGE_TOKEN).sum()) == (images, 16 * images)
    assert sample.supervised("lm") == 2 + answer
    assert len(samples.scan_report.truncated) == (not answer)


def test_no_held_out_picture_is_trained_on():
    records = [chat(f"{i % 10}.png", answer=str(i)) for i in range(30)]
    settings = on_chats(records, "model.data.validation_fraction=0.2")
    trained, held_out = (load(split, *settings)[0] for split in ("train", "validation"))
    assert (len(trained), len(held_out)) == (24, 6)
    assert not set(trained.rows % 10) & set(held_out.rows % 10)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_two_stages_from_a_tower_and_a_gpt(llama, kind):
    stack = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = {**stack, "image_size": 16, "patch_size": 8}
    pair = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind, vision_config=vision, text_config={**stack, "vocab_size": 9})
    )
    pair.save_pretrained("tower")
    data = on_chats([chat("a.png"), chat(None, "Hi.")], "trainer.max_steps=2", "trainer.limit_val_batches=0")
    parts = [f"model.mm_cfg.llm.from_pretrained={llama}", "model.mm_cfg.vision_encoder.from_pretrained=tower"]
    train("neva_pretrain", "first", *data, *parts, "trainer.precision=bf16")
    train("neva_sft", "second", *data, "model.restore_from_path=first/model", "model.data.max_seq_length=256")

    first, second = (load_file(f"{stage}/model/model_weights.safetensors") for stage in ("first", "second"))
    assert torch.equal(
        first["decoder.final_layernorm.weight"], load_file(llama / "model.safetensors")["model.norm.weight"]
    )
    assert not torch.equal(second["decoder.final_layernorm.weight"], first["decoder.final_layernorm.weight"])
    for name, parameter in pair.vision_model.named_parameters():
        assert torch.equal(second[f"vision_tower.{name}"], parameter)
