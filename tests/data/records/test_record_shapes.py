"""What is supervised in each shape of record. In these tests it stands between « and »."""

import csv
import json
import re
from itertools import groupby
from pathlib import Path

import pytest

from isotron import IsotronError
from tests.support.runs import bare_model, write_jsonl
from tests.support.shown import as_shown, dataset_of

CHATML = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>\n{{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
    "{{ '<assistant>\n' if add_generation_prompt }}"
)
FORGETFUL = CHATML.replace("m.content | trim", "m.content if loop.last else m.content.split('</think>')[-1]")
TURNS = [
    ("user", "Hi"),
    ("assistant", "<think>a</think>Hi"),
    ("user", "{{ 1 + 1 }} {x}"),
    ("assistant", "<think>b</think>Hi"),
]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]


def shown(record, *overrides, template=None, name="rows.jsonl"):
    if template:
        Path("chat.jinja").write_text(template)
        overrides += ("model.data.chat_template=chat.jinja",)
    model = bare_model(
        "gpt_sft", f"model.data.train_ds.file_names={write_jsonl(name, [record]) if record else name}", *overrides
    )
    sample = model._runtime.data.training.mixture.datasets[0].sample(0, 0)
    labels = sample.labels["lm"].tolist()
    ids = [*sample.tokens.tolist(), labels[-1]] if labels[-1] >= 0 else sample.tokens.tolist()
    runs = groupby(zip(ids, [-1, *labels], strict=False), lambda pair: pair[1] >= 0)
    return "".join(
        ("«{}»" if on else "{}").format(model.tokenizer.ids_to_text([i for i, _ in run])) for on, run in runs
    )


def test_prompt_and_completion_are_joined_as_they_are():
    assert shown({"prompt": "def f():\n", "completion": "    pass "}) == "def f():\n«    pass <|eos|>»"


def test_alpaca_with_and_without_an_input():
    assert shown({"instruction": "Add.", "input": "1, 2", "output": 3}).endswith(
        "### Instruction:\nAdd.\n\n### Input:\n1, 2\n\n### Response:\n«3<|eos|>»"
    )
    assert shown({"instruction": "Wave.", "input": None, "output": "o/"}).endswith(
        "### Instruction:\nWave.\n\n### Response:\n«o/<|eos|>»"
    )


def test_a_template_takes_any_fields_in_any_case():
    assert (
        shown(
            {"The Question": "{answer}?", "Answer": 1.5},
            "model.data.train_ds.prompt_template='Q: {the_question} {answer}'",
        )
        == "Q: {answer}?« 1.5<|eos|>»"
    )


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES},
        {"Messages": json.dumps(MESSAGES)},
        {
            "conversations": [
                {"from": {"user": "human", "assistant": "gpt"}[role], "value": text} for role, text in TURNS
            ]
        },
    ],
)
def test_only_the_assistants_text_and_end_marker_are_supervised_in_every_turn(record):
    assert shown(record, "model.data.train_ds.add_bos=true", template=CHATML) == (
        "<|bos|><user>\nHi<|eos|>\n<assistant>\n«<think>a</think>Hi<|eos|>»\n"
        "<user>\n{{ 1 + 1 }} {x}<|eos|>\n<assistant>\n«<think>b</think>Hi<|eos|>»"
    )


def test_a_template_that_strips_earlier_reasoning():
    text = shown({"messages": MESSAGES}, template=FORGETFUL)
    assert [part.split("»")[0] for part in text.split("«")[1:]] == [
        "<think>a</think>Hi<|eos|>",
        "<think>b</think>Hi<|eos|>",
    ]


def test_a_conversational_prompt_carries_no_loss():
    assert shown({"prompt": MESSAGES[:3], "completion": MESSAGES[3:]}, template=CHATML).count("«") == 1


def test_nemos_markers():
    turns = [
        {"from": name, "value": text} for name, text in (("Ann", "Hi"), ("Bot", "Yes"), ("Ann", "So"), ("Bot", "No"))
    ]
    assert shown({"system": "Be.", "mask": "Ann", "conversations": turns}, "model.data.chat=true") == (
        "<extra_id_0>System\nBe.\n<extra_id_1>Ann\nHi\n<extra_id_1>Bot\n«Yes\n<extra_id_1>»Ann\nSo\n"
        "<extra_id_1>Bot\n«No\n<extra_id_1>»"
    )


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        ({"messages": MESSAGES}, None, "has no chat template"),
        ({"messages": MESSAGES}, "{% for m in messages %}{{ m.content }} {% endfor %}", "puts no end marker"),
        ({"messages": MESSAGES}, CHATML.replace("{{ m.content | trim }}", "{{ m.content * 2 }}"), "cannot tell where"),
        ({"messages": MESSAGES}, "{{ messages.__class__.__mro__ }}", "chat template chat.jinja refuses it"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, CHATML, "turn 1 has the role 'narrator'"),
        ({"instruction": "a", "output": "b", "history": ["c", "d"]}, None, "'history' should be a list of pairs"),
    ],
)
def test_a_mask_that_cannot_be_established_is_an_error_that_names_the_row(record, template, message):
    with pytest.raises(IsotronError, match=f"rows.jsonl:1: .*{message}"):
        shown(record, template=template)


def test_a_given_template_is_always_followed():
    record = {"input": "a", "output": "b", "instruction": "only a note"}
    assert shown(record, "model.data.train_ds.prompt_template='{input} {output}'") == "a« b<|eos|>»"
    assert shown({"Q (en)": "a", "A": "b"}, "model.data.train_ds.prompt_template='{Q (en)} { a }'") == "a« b<|eos|>»"


def test_text_that_looks_like_a_conversation_stays_text_and_eos_is_not_doubled():
    answer = '[{"role": "user", "content": "Hi"}]<|eos|>'
    assert shown({"prompt": "JSON:", "completion": answer}) == f"JSON:«{answer}»"


def test_a_conversation_that_python_printed_into_a_table():
    with Path("rows.csv").open("w") as file:
        csv.writer(file).writerows([["prompt", "completion"], [MESSAGES[:1], MESSAGES[1:2]]])
    assert shown(None, template=CHATML, name="rows.csv") == shown({"messages": MESSAGES[:2]}, template=CHATML)


@pytest.mark.parametrize("switch", [{"weight": 0}, {"weight": False}, {"train": False}])
def test_a_turn_can_be_switched_off(switch):
    assert shown({"messages": [MESSAGES[0], MESSAGES[1] | switch, *MESSAGES[2:]]}, template=CHATML).count("«") == 1


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [*MESSAGES[:2], {"role": "system", "content": "Lost."}, *MESSAGES[2:]]}, "leaves out turn 3"),
        ({"messages": MESSAGES, "tools": [{"name": "add"}]}, "it has tools"),
    ],
)
def test_no_part_of_a_record_is_dropped_silently(record, message):
    with pytest.raises(IsotronError, match=f"rows.jsonl:1: .*{message}"):
        shown(record, "model.data.chat=true")


def test_unknown_fields_get_one_suggestion_of_a_template_that_works():
    rows = [{"id": "a", "question": "Why?", "answer": "So."}] * 3
    with pytest.raises(IsotronError, match="no field 'input'") as raised:
        dataset_of(rows)
    (override,) = re.findall(r'such as "(.*)"', str(raised.value))
    assert as_shown(dataset_of(rows, override)) == "Why?« So.$»"
