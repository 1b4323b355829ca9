"""All that the assistant produced is supervised, and nothing else, under each habit that real templates have."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from isotron import IsotronError
from isotron.commands.main import main
from isotron.data.records.messages import read_conversation
from isotron.data.records.record import Record
from isotron.data.text.chat.masks import Chat
from isotron.data.text.chat.template import ChatTemplate
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.models import MegatronGPTModel
from tests.support import reference
from tests.support.runs import take_steps, write_jsonl
from tests.support.shown import TAGS, assistant, dataset_of, shown, user

CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1.5, "b": [2]}'}}
CALLED = '<call>{"name": "add", "arguments": {"a": 1.5, "b": [2]}}</call>'
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"minimum": 0}}}]
HAS = '<has>{"type": "function", "function": {"name": "add", "parameters": {"minimum": 0}}}'
REPLY = {"role": "tool", "tool_call_id": "c1", "content": "3.5"}
TOOL_CHAT = {"tools": TOOLS, "messages": [user("Sum?"), assistant(None, tool_calls=[CALL]), REPLY, assistant("3.5")]}
TWO = [user("a"), assistant("b"), user("c"), assistant("d")]
THOUGHT = [user("a"), assistant("<think>x</think>b"), user("c"), assistant("<think>y</think>d")]


def loop(body, prompt="<assistant>", after=""):
    return f"{{% for m in messages %}}{body}{{% endfor %}}{{{{ {prompt!r} if add_generation_prompt else {after!r} }}}}"


PLAIN = "<{{ m.role }}>{{ m.content }}{{ eos_token }}"
ALWAYS_THINKS = (
    "<{{ m.role }}>{{ '<think></think>' if m.role == 'assistant' and '<think>' not in m.content }}"
    "{{ m.content }}{{ eos_token }}"
)
HABITS = {
    "a date": (
        "{{ strftime_now('%d %b %Y') if strftime_now is defined }}" + loop(PLAIN),
        TWO[:2],
        "26 Jul 2024<user>a$<assistant>«b$»",
    ),
    "reasoning in a field": (
        TAGS,
        [user("a"), assistant("b", reasoning_content="x")],
        "<user>a$<assistant>«<think>x</think>b$»",
    ),
    "reasoning under its other name": (
        TAGS,
        [user("a"), assistant("b", thinking="x")],
        "<user>a$<assistant>«<think>x</think>b$»",
    ),
    "a prompt that opens the reasoning": (
        loop(PLAIN, "<assistant><think>"),
        [*THOUGHT[:3], TWO[3]],
        "<user>a$<assistant><think>«x</think>b$»<user>c$<assistant>«d$»",
    ),
    "a prompt that closes it": (
        loop(ALWAYS_THINKS, "<assistant><think></think>"),
        [*TWO[:3], THOUGHT[3]],
        "<user>a$<assistant><think></think>«b$»<user>c$<assistant>«<think>y</think>d$»",
    ),
    "empty reasoning that the model must write": (
        loop(ALWAYS_THINKS),
        TWO[:2],
        "<user>a$<assistant>«<think></think>b$»",
    ),
    "no generation prompt": (loop(PLAIN, ""), TWO, "<user>a$<assistant>«b$»<user>c$<assistant>«d$»"),
    "a generation prompt that is always there": (
        loop("<turn>{{ m.role }} {{ m.content }}<end>", "<turn>assistant ", "<turn>assistant "),
        TWO,
        "<turn>user a<end><turn>assistant «b<end>»<turn>user c<end><turn>assistant «d<end>»<turn>assistant ",
    ),
    "another end for the last answer": (
        loop("<{{ m.role }}>{{ m.content }}{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}"),
        TWO,
        "<user>a<|end|><assistant>«b<|return|>»|<user>a<|end|><assistant>b<|end|><user>c<|end|><assistant>«d<|return|>»",
    ),
    "an end of two tags": (
        loop("<{{ m.role }}>{{ m.content }}</text></turn>\n"),
        TWO,
        "<user>a</text></turn>\n<assistant>«b</text></turn>»\n<user>c</text></turn>\n<assistant>«d</text></turn>»\n",
    ),
    "EOS after the last end": (
        loop("<{{ m.role }}>{{ m.content }}<|end|>\n", after="<|eos|>"),
        TWO,
        "<user>a<|end|>\n<assistant>«b<|end|>»\n<user>c<|end|>\n<assistant>«d<|end|>\n$»",
    ),
    "the next turn's opening as the end": (
        loop("<|{{ m.role }}|>{{ m.content }}", "<|assistant|>"),
        TWO,
        "<|user|>a<|assistant|>«b<|user|>»c<|assistant|>«d<|user|>»",
    ),
    "numbered turns": (
        "{% for m in messages %}<{{ m.role }}{{ loop.index }}>{{ m.content }}{{ eos_token }}{% endfor %}"
        "{{ '<assistant%d>' % (messages | length + 1) if add_generation_prompt }}",
        TWO,
        "<user1>a$<assistant2>«b$»<user3>c$<assistant4>«d$»",
    ),
    "the system text in the last question": (
        "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
        + loop(
            "{% if m.role != 'system' %}<{{ m.role }}>"
            "{{ messages[0].content if m is sameas last and messages[0].role == 'system' }}"
            "{{ m.content }}{{ eos_token }}{% endif %}"
        ),
        [{"role": "system", "content": "S"}, *TWO],
        "<user>Sa$<assistant>«b$»|<user>a$<assistant>b$<user>Sc$<assistant>«d$»",
    ),
    "a look at how a question ends": (
        loop(PLAIN.replace("{{ eos", "{{ '!' if m.role == 'user' and not m.content.endswith('?') }}{{ eos")),
        [user("a?"), *TWO[1:]],
        "<user>a?$<assistant>«b$»<user>c!$<assistant>«d$»",
    ),
    "content as parts": (
        loop("<{{ m.role }}>{% for part in m.content %}{{ part.text }}{% endfor %}{{ eos_token }}"),
        TWO[:2],
        "<user>a$<assistant>«b$»",
    ),
    "empty turns, and two answers in a row": (
        TAGS,
        [user(""), assistant(""), assistant("b"), user("c")],
        "<user>$<assistant>«$»<assistant>«b$»<user>c$",
    ),
    "a greeting, where a prompt needs a question": (
        "{{ raise_exception('Ask.') if 'user' not in messages | map(attribute='role') }}" + loop(ALWAYS_THINKS),
        [{"role": "system", "content": "S"}, TWO[1], *TWO[2:]],
        "<system>S$<assistant>«<think></think>b$»<user>c$<assistant>«<think></think>d$»",
    ),
    "an answer with no question": (TAGS, [assistant("b")], "<assistant>«b$»"),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_templates_habit(habit):
    template, messages, expected = HABITS[habit]
    assert shown({"messages": messages}, template=template) == expected


def test_tools_calls_and_replies():
    assert shown(TOOL_CHAT) == f"{HAS}<user>Sum?$<assistant>«{CALLED}$»<tool>3.5$<assistant>«3.5$»"


def test_a_template_that_takes_arguments_only_as_text():
    template = TAGS.replace("call.function | tojson", "call.function.name + call.function.arguments")
    assert '«<call>add{"a": 1.5, "b": [2]}</call>$»' in shown(TOOL_CHAT, template=template)


def test_a_template_that_puts_replies_inside_the_answer():
    calls = "{% for call in m.tool_calls or [] %}<call>{{ call.function.name }}<reply>{% endfor %}"
    reply = "{{ loop.nextitem.content + '</reply>' if m.tool_calls and loop.nextitem }}"
    turn = "<{{ m.role }}>" + calls + reply + "{{ m.content }}{{ eos_token if loop.nextitem or not m.tool_calls }}"
    messages = [user("a"), assistant("b", tool_calls=[CALL]), REPLY, *TWO[2:]]
    assert shown({"messages": messages}, template=loop("{% if m.role != 'tool' %}" + turn + "{% endif %}")) == (
        "<user>a$<assistant>«<call>add<reply>»3.5</reply>«b$»<user>c$<assistant>«d$»"
    )


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        (
            {"messages": [user("a"), assistant("[THINK]x[/THINK]b")]},
            loop(PLAIN.replace("m.content", "m.content.split('[/THINK]')[-1]")),
            "drops the reasoning of turn 2, its last .*chat_t",
        ),
        (
            {"messages": [user("a"), assistant("b", reasoning_content="x"), *TWO[2:]]},
            loop(PLAIN),
            "drops the reasoning of turn 2",
        ),
        (
            {"messages": [user("a"), assistant("b", reasoning_content="x")]},
            loop(PLAIN),
            "drops the reasoning of turn 2",
        ),
        ({"messages": TWO}, loop(PLAIN.replace("m.content", "m.content if loop.revindex < 3")), "leaves out turn 1"),
        (TOOL_CHAT, loop(PLAIN), "it has tools, but .* no place"),
        ({"messages": TOOL_CHAT["messages"]}, loop(PLAIN), "drops the tool calls of turn 2"),
        (
            {"messages": [user("a"), assistant("", tool_calls=[CALL, CALL])]},
            TAGS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            "drops the further tool calls",
        ),
        ({"messages": TWO}, loop(PLAIN.replace("m.content", "m.content | reverse")), "rewrites their text"),
        ({"messages": TWO, "chat_template_kwargs": {"tokenize": True}}, TAGS, "has 'tokenize'"),
    ],
)
def test_what_a_template_would_lose_is_an_error(record, template, message):
    with pytest.raises(IsotronError, match=f"rows.jsonl:1: .*{message}"):
        shown(record, template=template)


def test_template_arguments_come_from_the_config_and_then_the_record(caplog):
    template = "{{ mood }}{{ effort + 1 }}" + TAGS
    config = "model.data.chat_template_kwargs={mood:calm,effort:1,unknown:1}"
    record = {"messages": TWO[:2], "chat_template_kwargs": {"effort": 6}}
    assert shown(record, config, template="{% set effort = effort or 0 %}" + template).startswith("calm7<user>")
    assert "the template argument 'unknown', which the chat template never reads" in caplog.text


def test_a_template_that_needs_its_arguments():
    template = "{{ raise_exception('Say how.') if not mood }}" + TAGS
    assert "«b$»" in shown({"messages": TWO}, "model.data.chat_template_kwargs.mood=calm", template=template)


TRICKY = st.lists(
    st.sampled_from(["<assistant>", "<user>", "<|eos|>", "<think>", "</think>", " ", "\n", "a", "é"])
).map("".join)


@given(st.lists(st.tuples(st.sampled_from(["user", "assistant", "tool"]), TRICKY), max_size=6), st.booleans())
def test_no_text_can_move_a_mask(turns, trims):
    """The reference is the template's own `{% generation %}`, which Isotron does not read."""
    content = "{{ m.content | trim }}" if trims else "{{ m.content }}"
    answer = "{% generation %}" + content + "{{ eos_token }}{% endgeneration %}"
    tokenizer = byte_tokenizer()
    tokenizer.backend.chat_template = loop(
        "<{{ m.role }}>{% if m.role == 'assistant' %}" + answer + "{% else %}" + content + "{{ eos_token }}{% endif %}"
    )
    messages = [user("?"), *({"role": role, "content": text} for role, text in turns)]
    piece = Chat(tokenizer).piece(read_conversation(Record("", {"messages": messages})))
    ids, offsets = tokenizer.texts_to_ids_and_offsets([piece.text])[0]
    expected = tokenizer.backend.apply_chat_template(messages, return_assistant_tokens_mask=True)
    assert ids == expected["input_ids"]
    assert [any(start <= at < stop for start, stop in piece.spans) for at, _ in offsets] == expected["assistant_masks"]


@pytest.mark.parametrize("exchange", [TWO[:2], TOOL_CHAT["messages"][1:3]])
def test_the_turns_rendered_grow_in_proportion_to_the_chat(exchange, monkeypatch):
    rendered, render = [], ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate,
        "render",
        lambda self, chat, *args, **kwargs: rendered.append(len(chat.turns)) or render(self, chat, *args, **kwargs),
    )
    counts = []
    for repeats in (40, 400):
        rendered.clear()
        dataset_of([{"messages": [user("?"), *exchange * repeats]}])
        counts.append(sum(rendered))
    assert counts[1] <= 10 * counts[0]


def test_the_step_on_tool_chats_is_that_of_transformers_on_the_templates_own_marks(llama):
    marked = TAGS.replace("<{{ m.role }}>", "<{{ m.role }}>{% set text %}").replace(
        "{{ eos_token }}",
        "{{ eos_token }}{% endset %}{% if m.role == 'assistant' and m.weight != 0 %}"
        "{% generation %}{{ text }}{% endgeneration %}{% else %}{{ text }}{% endif %}",
    )
    call = CALL | {"function": {"name": "add", "arguments": {"a": 1}}}
    records = [
        {"messages": [user("Sum?"), assistant("", tool_calls=[call], reasoning_content="Hm."), REPLY, assistant("1")]},
        {"messages": [user("a"), assistant("No.", weight=0)]},
        {"messages": TWO},
    ]
    Path("chat.jinja").write_text(TAGS)
    settings = [f"model.restore_from_path={llama}", "model.data.chat_template=chat.jinja", "model.global_batch_size=3"]
    (step,) = take_steps("gpt_sft", *settings, f"model.data.train_ds.file_names={write_jsonl('rows.jsonl', records)}")

    model = reference.load(llama).double()
    losses = []
    for record in records:
        encoded = byte_tokenizer().backend.apply_chat_template(
            record["messages"], chat_template=marked, return_assistant_tokens_mask=True, return_tensors="pt"
        )
        ids, mask = encoded["input_ids"], encoded["assistant_masks"][0, 1:].bool()
        losses.append(torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none")[mask])
    reference.Expected.of(reference.reduce(losses), model, llama).check(step)


def test_generate_and_score_take_tools_and_template_arguments(caplog):
    model = MegatronGPTModel({"data": {"chat_template_kwargs": {"mood": "calm"}}})
    model.tokenizer.backend.chat_template = "{{ mood }}" + TAGS
    asked = {"tools": TOOLS, "messages": TOOL_CHAT["messages"][:3]}
    texts = model.generate([asked, asked | {"chat_template_kwargs": {"mood": "sad"}}], {"max_length": 0})["sentences"]
    prompt = f"{HAS}<user>Sum?$<assistant>{CALLED}$<tool>3.5$<assistant>".replace("$", "<|eos|>")
    assert texts == ["calm" + prompt, "sad" + prompt]
    last = {"tools": TOOLS, "prompt": asked["messages"], "completion": [assistant("3.5")]}
    assert model.score([last]) == model.score(
        [{"segments": [{"text": "calm" + prompt, "label": False}, {"text": "3.5", "label": True}]}]
    )
    with pytest.raises(IsotronError, match="Prompt 0: it has the key 'tool'"):
        model.generate([asked | {"tool": TOOLS}])


def test_the_command_takes_tools_and_template_arguments():
    model = MegatronGPTModel({})
    model.tokenizer.backend.chat_template = "{{ raise_exception(mood ~ ' ' ~ tools[0].function.name) }}"
    model.save_to("saved")
    Path("tools.json").write_text(json.dumps(TOOLS))
    with pytest.raises(SystemExit, match="refuses it: calm add"):
        main(["generate", "saved", "Hi", "--tools", "tools.json", "--chat-template-kwargs", '{"mood": "calm"}'])
