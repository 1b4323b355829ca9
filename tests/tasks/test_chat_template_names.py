"""`model.data.chat_template` as the name of a format or of another model."""

import json
from pathlib import Path

import pytest
import transformers

from isotron import IsotronError
from isotron.commands.main import main
from isotron.data.text.chat.conversation import Conversation, Turn
from isotron.data.text.chat.masks import Chat
from isotron.data.text.chat.well_known import FORMATS
from isotron.data.text.tokenizer import Tokenizer, byte_tokenizer, stop_ids
from isotron.tasks.chat_template import use_chat_template
from tests.support import reference
from tests.support.runs import train, write_jsonl

TURNS = [("system", "S"), ("user", "Q"), ("assistant", "A"), ("user", "R"), ("assistant", "B")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
# The trained text is in braces.
EXPECTED = {
    "alpaca": (
        "S\n\n### Instruction:\nQ\n\n### Response:\n{A<|eos|>}\n\n### Instruction:\nR\n\n### Response:\n{B<|eos|>}"
    ),
    "chatml": (
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n{A<|im_end|>}\n"
        "<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n{B<|im_end|>}\n"
    ),
    "gemma": (
        "<|bos|><start_of_turn>user\nS\n\nQ<end_of_turn>\n<start_of_turn>model\n{A<end_of_turn>}\n"
        "<start_of_turn>user\nR<end_of_turn>\n<start_of_turn>model\n{B<end_of_turn>}\n"
    ),
    "llama3": (
        "<|bos|><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n{A<|eot_id|>}"
        "<|start_header_id|>user<|end_header_id|>\n\nR<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n{B<|eot_id|>}"
    ),
    "mistral": "<|bos|>[INST] S\n\nQ[/INST] {A<|eos|>}[INST] R[/INST] {B<|eos|>}",
    "phi3": (
        "<|system|>\nS<|end|>\n<|user|>\nQ<|end|>\n<|assistant|>\n{A<|end|>}\n"
        "<|user|>\nR<|end|>\n<|assistant|>\n{B<|end|>}\n"
    ),
    "zephyr": (
        "<|system|>\nS<|eos|>\n<|user|>\nQ<|eos|>\n<|assistant|>\n{A<|eos|>}\n"
        "<|user|>\nR<|eos|>\n<|assistant|>\n{B<|eos|>}\n"
    ),
}


def with_template(name, tokenizer=None):
    tokenizer = tokenizer or byte_tokenizer()
    use_chat_template(tokenizer, name)
    return Tokenizer(tokenizer.backend)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_trains_its_answers_and_stops_at_their_last_token(name):
    tokenizer = with_template(name)
    backend, text = tokenizer.backend, EXPECTED[name].replace("{", "").replace("}", "")
    assert backend.apply_chat_template(MESSAGES, tokenize=False) == text
    prompt = backend.apply_chat_template(MESSAGES[:2], tokenize=False, add_generation_prompt=True)
    assert prompt == EXPECTED[name].partition("{")[0].removesuffix(" ")
    (piece,) = Chat(tokenizer).pieces(Conversation([Turn(*turn, supervised=turn[0] == "assistant") for turn in TURNS]))
    answers = [piece.text[start:stop] for start, stop in piece.spans]
    assert answers == [part.partition("}")[0] for part in EXPECTED[name].split("{")[1:]]
    assert tokenizer.text_to_ids(answers[0])[-1] in stop_ids(tokenizer)
    assert not {"<", "["} & set(backend.decode(tokenizer.text_to_ids(text), skip_special_tokens=True))


def test_a_prompt_has_the_tokens_that_it_has_before_an_answer():
    vocabulary = byte_tokenizer().backend.get_vocab() | {"ĊĊ": 258}
    like_gpt2 = transformers.GPT2Tokenizer(vocabulary, [("Ċ", "Ċ")])
    assert like_gpt2.tokenize("\n\nA\n\n") == ["Ċ", "Ċ", "A", "ĊĊ"]
    render = with_template("llama3", Tokenizer(like_gpt2)).backend.apply_chat_template
    prompt = render(MESSAGES[:2], add_generation_prompt=True)["input_ids"]
    assert render(MESSAGES[:3])["input_ids"][:-2] == prompt


def test_another_models_template_brings_the_tokens_that_it_writes():
    other = byte_tokenizer().backend
    other.add_special_tokens({"bos_token": "<s>"})
    other.add_tokens(["<|unused|>", "<|user|>", "<|assistant|>", "<|done|>"], special_tokens=True)
    other.add_tokens(["<think>"])
    other.chat_template = (
        "{% for m in messages %}{{ bos_token + '<|' + m.role + '|>' + m.content + '<|done|>' }}{% endfor %}"
        "{{ '<think>' if thinks }}"
    )
    other.save_pretrained("other")
    without_bos = byte_tokenizer()
    without_bos.backend.bos_token = None
    tokenizer = with_template("other", without_bos)
    added = {token.content: token.special for i, token in tokenizer.backend.added_tokens_decoder.items() if i > 257}
    assert added == {"<|user|>": True, "<|assistant|>": True, "<|done|>": True, "<think>": False}
    assert stop_ids(tokenizer) == [257, 260]
    assert tokenizer.backend.apply_chat_template(MESSAGES[1:2], tokenize=False) == "<|user|>Q<|done|>"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ChatML", r"Did you mean chatml\?\n.*alpaca, chatml, gemma"),
        ("gone.jinja", "no file, folder or known format"),
        ("plain", "plain has no chat template"),
        (".", "cannot read the tokenizer"),
    ],
)
def test_a_bad_name_says_what_can_be_named(name, message):
    byte_tokenizer().backend.save_pretrained("plain")
    with pytest.raises(IsotronError, match=rf"model\.data\.chat_template.*{message}"):
        with_template(name)


def test_the_exports_serve_the_chats_that_were_trained(capsys):
    reference.save_tiny_model("llama", "base", vocab_size=258, num_hidden_layers=1)
    job = ["model.restore_from_path=base", "model.data.chat_template=chatml", "model.global_batch_size=1"]
    job += [f"model.data.train_ds.file_names=[{write_jsonl('chats.jsonl', [{'messages': MESSAGES}])}]"]
    model = train("gpt_sft", "run", *job, "model.peft.peft_scheme=lora", "trainer.max_steps=1")
    main(["export", "run/model", "served"])
    ids = transformers.AutoTokenizer.from_pretrained("served").apply_chat_template(MESSAGES, return_tensors="pt")
    ids = ids["input_ids"]
    (samples,) = model._spec.load_split("train").datasets
    tokens = samples.sample(0, 0).tokens.tolist()
    assert tokens.count(258) == len(TURNS)
    assert ids[0].tolist()[: len(tokens)] == tokens
    served = reference.load("served")
    reference.assert_close(model.eval()(ids), served(ids).logits)
    assert served.lm_head.weight[259].dot(eos := served.lm_head.weight[257]) > 0.95 * eos.dot(eos)
    assert json.loads(Path("served/generation_config.json").read_text())["eos_token_id"] == [257, 259]

    main(["export", "run/model", "adapters", "--format", "peft"])
    assert "would not stop at <|im_end|>." in capsys.readouterr().err
    program = Path("adapters/README.md").read_text().partition("```python")[2].partition("```")[0]
    exec(program, variables := {})
    for stop in (257, 259):
        assert variables["model"].generate(ids, max_new_tokens=3, sequence_bias=[[[stop], 99.0]])[0, -2] != stop
