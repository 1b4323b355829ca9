"""Records as other trainers write them, and that no text and no mark in one is lost in silence."""

import json

import pyarrow as pa
import pytest
from pyarrow.parquet import write_table

from isotron import IsotronError
from isotron.commands.main import main
from tests.support.runs import write_jsonl
from tests.support.shown import as_shown, assistant, dataset_of, shown, user

ADD = {"name": "add", "parameters": {"type": "object"}}
CALL = {"name": "add", "arguments": {"a": 1}}
WITH_TOOLS = (
    '<has>{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}<user>q$'
    '<assistant>«t<call>{"name": "add", "arguments": {"a": 1}}</call>$»<tool>{"sum": 1}$<assistant>«a$»'
)


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def parts(**texts):
    return [{"type": kind, "value": text} for kind, text in texts.items()]


TOOL_FORMS = {
    "OpenAI": {
        "tools": [{"type": "function", "function": ADD}],
        "parallel_tool_calls": False,
        "messages": [
            user("q"),
            assistant("t", tool_calls=[{"id": "1", "function": CALL | {"arguments": '{"a":1}'}}]),
            {"role": "tool", "content": {"sum": 1}},
            assistant("a"),
        ],
    },
    "OpenAI's older one": {
        "functions": [ADD],
        "messages": [
            user("q"),
            assistant("t", function_call=CALL),
            {"role": "function", "content": '{"sum": 1}'},
            assistant("a"),
        ],
    },
    "ShareGPT": {
        "tools": json.dumps([ADD]),
        "conversations": sharegpt(
            ("human", "q"),
            ("gpt", "t"),
            ("function_call", json.dumps(CALL)),
            ("observation", '{"sum": 1}'),
            ("gpt", "a"),
        ),
    },
    "LLaMA-Factory's parts": {
        "tools": [json.dumps(ADD | {"parameters": '{"type": "object"}'})],
        "messages": [
            user(parts(text="q")),
            assistant(parts(text="t", tool_call=json.dumps(CALL))),
            {"role": "tool", "content": parts(text='{"sum": 1}')},
            assistant(parts(text="a")),
        ],
    },
    "Anthropic": {
        "tools": [{"name": "add", "input_schema": {"type": "object"}}],
        "messages": [
            user("q"),
            assistant(
                [{"type": "text", "text": "t"}, {"type": "tool_use", "id": "1", "name": "add", "input": {"a": 1}}]
            ),
            user([{"type": "tool_result", "tool_use_id": "1", "content": '{"sum": 1}'}]),
            assistant("a"),
        ],
    },
}


@pytest.mark.parametrize("form", TOOL_FORMS)
def test_every_form_of_tool_use_is_the_same_chat(form):
    assert shown(TOOL_FORMS[form]) == WITH_TOOLS


def test_in_parquet_a_call_has_only_its_own_arguments():
    calls = [{"function": {"name": "add", "arguments": arguments}} for arguments in ({"a": 1}, {"b": 2})]
    write_table(
        pa.Table.from_pylist([{"messages": [user("q"), assistant("", tool_calls=[each])]} for each in calls]),
        "a.parquet",
    )
    assert '"arguments": {"b": 2}}' in as_shown(dataset_of(None, name="a.parquet"), 1)


HISTORY = "<system>s$<user>h$<assistant>«i$»<user>q$<assistant>«a$»"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"system": "s", "history": [["h", "i"]], "query": "q", "response": "a"}, HISTORY),
        (
            {"system": "s", "conversation": [{"human": "h", "assistant": "i"}, {"human": "q", "assistant": "a"}]},
            HISTORY,
        ),
        ({"system": "s", "history": "[['h', 'i']]", "input": "q", "output": "a"}, HISTORY),
        ({"system_prompt": "s", "prompt": "q", "completion": "a"}, "<system>s$<user>q$<assistant>«a$»"),
        (
            {"system": "s", "history": [["h", "i"]], "instruction": "q", "output": "a"},
            "s\n\n### Instruction:\nh\n\n### Response:\n«i$»\n\n### Instruction:\nq\n\n### Response:\n«a$»",
        ),
        (
            {"messages": [user("q"), assistant(parts(reasoning="r", text="a"))]},
            "<user>q$<assistant>«<think>r</think>a$»",
        ),
        ({"conversation": [{"system": "s", "input": "h", "output": "i"}, {"input": "q", "output": "a"}]}, HISTORY),
        ({"system": [{"type": "text", "text": "s"}], "history": [["h", "i"]], "query": "q", "response": "a"}, HISTORY),
        (
            {"messages": [user("q", constraints="x"), assistant(None, refusal="a", thinking=False)]},
            "<user>q$<assistant>«a$»",
        ),
        (
            {"messages": [user("q"), assistant("a", reasoning_content="", thinking="r")]},
            "<user>q$<assistant>«<think>r</think>a$»",
        ),
        ({"text": " All of it. ", "url": "x"}, "« All of it. $»"),
        ({"segments": [{"label": False, "text": "a "}, {"label": True, "text": "b"}]}, "a «b$»"),
        ({"input": "Is it?", "output": True}, "Is it?« true$»"),
        ({"input": "def f():", "output": "    pass"}, "def f():«    pass$»"),
    ],
)
def test_shapes_for_fine_tuning(record, expected):
    assert shown(record) == expected


def test_a_template_keeps_indentation():
    template = r'model.data.train_ds.prompt_template="Fix:\n{bug}\n{fix}"'
    assert shown({"bug": "  x = 1", "fix": "  x = 2\n  y = 3"}, template) == "Fix:\n  x = 1\n«  x = 2\n  y = 3$»"
    assert shown({"input": "a", "output": "  b"}, recipe="t5_sft", template=None) == "a$|«  b$»"


ASKED = [user("h"), assistant("i"), user("q")]
CONTEXT = "<system>s$<user>h$<assistant>i$<user>q$<assistant>"


@pytest.mark.parametrize(
    "record",
    [
        {"messages": ASKED, "chosen": "y", "rejected": "n"},
        {"prompt": ASKED, "chosen": assistant("y"), "rejected": assistant("n")},
        {
            "conversations": sharegpt(("human", "h"), ("gpt", "i"), ("human", "q")),
            "chosen": {"from": "gpt", "value": "y"},
            "rejected": {"from": "gpt", "value": "n"},
        },
        {"chosen_messages": [*ASKED, assistant("y")], "rejected_messages": [*ASKED, assistant("n")]},
        {"messages": [*ASKED, assistant("y")], "rejected_response": "n"},
        {"messages": [*ASKED, assistant("y")], "rejected_messages": [*ASKED, assistant("n")]},
        {"query": "q", "history": [["h", "i"]], "response": "y", "rejected_response": "n"},
        {"question": "q", "history": [["h", "i"]], "chosen": "y", "rejected": "n"},
        {"input": {"messages": ASKED}, "preferred_output": [assistant("y")], "non_preferred_output": [assistant("n")]},
        {
            "prompt": "h",
            "messages": [*ASKED, assistant("y")],
            "chosen": [*ASKED, assistant("y")],
            "rejected": [*ASKED, assistant("n")],
        },
    ],
)
def test_every_form_of_a_pair_is_the_same_pair(record):
    assert shown(record | {"system": "s"}, recipe="gpt_dpo") == f"{CONTEXT}«y$»|{CONTEXT}«n$»"


def test_a_pair_with_tools():
    record = {"tools": [ADD], "prompt": "q", "chosen": [assistant(None, tool_calls=[CALL])], "rejected": "n"}
    chosen, rejected = shown(record, recipe="gpt_dpo").split("|")
    assert chosen == WITH_TOOLS.partition("<tool>")[0].replace("«t", "«")
    assert rejected == WITH_TOOLS.partition("«")[0] + "«n$»"


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [*ASKED, assistant("n")], "label": False},
        {"prompt": ASKED[:1], "completion": [*ASKED[1:], assistant("n")], "label": False},
        {"query": "q", "history": [["h", "i"]], "response": "n", "kto_tag": False},
    ],
)
def test_kto_judges_the_last_answer(record):
    dataset = dataset_of([record | {"system": "s"}], recipe="gpt_kto")
    assert (as_shown(dataset), dataset.sample(0, 0).fields) == (f"{CONTEXT}«n$»", {"label": 0})


def test_kto_on_an_instruction_with_a_history():
    record = {"instruction": "q", "history": [["h", "i"]], "output": "n", "kto_tag": True}
    assert shown(record, recipe="gpt_kto").partition("«")[2] == "n$»"


@pytest.mark.parametrize(
    "mark",
    [
        {"loss_weight": 0.0},
        {"loss_scale": 0},
        {"loss": False},
        {"training": False},
        {"masked": True},
        {"step_loss_mask": 0},
        {"label": 0},
    ],
)
def test_every_trainers_mark_on_a_turn(mark):
    assert (
        shown({"messages": [user("a"), assistant("NO", **mark), user("b"), assistant("c")]}).partition("«")[2] == "c$»"
    )


@pytest.mark.parametrize(
    "answer",
    [
        assistant([{"type": "text", "text": "NO", "train": False}, {"type": "text", "text": " yes"}]),
        assistant([{"type": "text", "text": "NO"}, {"type": "text", "text": " yes", "weight": 1}], train=False),
        assistant("NO yes", train_detail=[{"begin_offset": 2, "end_offset": 5, "train": True}]),
    ],
)
def test_a_mark_on_a_part_of_an_answer(answer):
    assert shown({"messages": [user("NO"), answer]}) == "<user>NO$<assistant>NO« yes$»"


def test_a_mark_on_a_part_of_the_reasoning_or_on_a_whole_record():
    thought = [{"text": "NO ", "train": False}, {"text": "so"}]
    dataset = dataset_of(
        [{"messages": [user("q"), assistant("a", reasoning_content=thought)]}, {"text": "NO", "weight": 0}]
    )
    assert [as_shown(dataset, row) for row in (0, 1)] == ["<user>q$<assistant>«<think>»NO« so</think>a$»", "NO$"]


CHAT = [user("q"), assistant("a")]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"role": "system", "content": "One."}, *CHAT], "system": "Two."}, "no place for 'system'"),
        ({"messages": CHAT, "prompt": "Another question."}, "no place for 'prompt'"),
        ({"text": "a", "question": "Lost?"}, "no place for 'question'"),
        ({"input": "q", "output": "a", "images": ["a.png"]}, "'images', but only NeVA"),
        ({"messages": CHAT, "audios": ["a.wav"]}, "'audios', but no recipe"),
        ({"messages": [user([{"type": "image"}]), CHAT[1]]}, "an image among its content parts"),
        ({"messages": [user([{"type": "video"}]), CHAT[1]]}, "the type 'video'"),
        ({"messages": [user([{"type": "text"}]), CHAT[1]]}, "has no key 'text'"),
        ({"messages": [CHAT[0], assistant("a", trainable=2)]}, "trainable of turn 2 should be 0 or 1"),
        ({"messages": [CHAT[0], assistant("a", train_on_this=False)]}, "the key 'train_on_this'"),
        ({"messages": CHAT, "train": [False, True]}, "the mask 'train'"),
        ({"messages": CHAT, "do_not_train": True}, "the mask 'do_not_train'"),
        ({"text": "abc", "labels": [-100, 5]}, "the mask 'labels'"),
        ({"query": "<img>a.jpg</img>What?", "response": "a"}, "between <img> tags"),
        ({"messages": CHAT, "loss_mask": [0, 1]}, "the mask 'loss_mask'"),
        ({"messages": [CHAT[0], assistant("", function_call=CALL | {"arguments": "{a"})]}, "arguments .* as JSON"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(record, message):
    with pytest.raises(IsotronError, match=f"rows.jsonl:1: .*{message}"):
        shown(record)


def test_a_mark_is_not_overridden_by_supervising_everything():
    with pytest.raises(IsotronError, match=r"needs model.data.answer_only_loss=true"):
        shown({"messages": [CHAT[0], assistant("a", weight=0)]}, "model.data.answer_only_loss=false")


def test_a_field_may_go_unused_if_it_is_a_repeat_or_the_user_says_so(caplog):
    expected = shown({"messages": CHAT})
    assert shown({"messages": CHAT, "prompt": "q"}) == expected
    assert (
        shown({"messages": CHAT, "prompt": "Other.", "tools": [ADD]}, "model.data.ignored_fields=[prompt,tools]")
        == expected
    )
    assert not caplog.text
    assert shown({"q": "q", "a": "a", "system": "Be."}, "model.data.train_ds.prompt_template='{q}{a}'") == "q«a$»"
    assert "1 of 1 samples with an unused field: system" in caplog.text


def test_check_data_lists_unused_fields_and_empty_answers(capsys):
    write_jsonl(
        "rows.jsonl", [{"input": "q", "output": "", "id": 1}, {"input": "q", "output": "a", "id": 2, "note": ""}]
    )
    main(["check-data", "-cn", "gpt_sft", "model.data.train_ds.file_names=rows.jsonl"])
    report = capsys.readouterr().out
    assert "1 with an empty answer\n    rows.jsonl:1\n  2 with an unused field: id\n" in report
    assert "note" not in report
