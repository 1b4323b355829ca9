"""Templates render within limits, and otherwise exactly as transformers renders them."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from isotron.commands.main import main
from isotron.data.records.record import BadRecordError, Record
from isotron.data.text.chat import sandbox
from isotron.data.text.chat.conversation import Conversation, Turn
from isotron.data.text.chat.template import QUESTION, ChatTemplate
from isotron.data.text.template import PromptTemplate
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.errors import IsotronError
from tests.support.runs import write_jsonl

MESSAGES = [
    {"role": "user", "content": " Héllo,\n<b>world</b> ", "items": 3, "meta": {"b": [1, 2.5], "a": None}},
    {"role": "assistant", "content": "<think>Hm.</think>Hi"},
]
# Between them, they have every kind of node that is rewritten, and every kind of call that is measured.
ORDINARY = [
    "{% for m in messages if m.role != 'x' %}\n  {{ loop.index }}{{ bos_token + m['role'] ~ m.content | trim }}\n"
    "{% if loop.last %}{% break %}{% endif %}{% endfor %}{{ messages[::-1][0].content.split('</think>')[-1] }}",
    "{{ messages | tojson }}{{ messages[0].meta | tojson(indent=2, sort_keys=true) }}{{ messages[0].items() | list }}",
    "{{ messages | selectattr('role', 'in', ['user']) | map(attribute='content') | map('upper') | join('|') }}",
    "{{ ', '.join(messages | map(attribute='role')) }}{{ messages[0].get('role') }}{{ messages[0].get('x', 1) }}",
    "{% macro m(x, n=2) %}{{ x * n }}{{ caller() if caller }}{% endmacro %}{% call m('ab') %}c{% endcall %}",
    "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x ** 2 - 7 // 2 + 5 % 3 }}{% endfor %}",
    "{% set ns = namespace(a=[]) %}{% for m in messages %}{% set ns.a = ns.a + [{m.role: 1}] %}{% endfor %}{{ ns.a }}",
    "{{ '%5s (50%%)*' % 'a' }}{{ '{:*>6} {x}'.format(1, x=2) }}{{ '%03d' | format(7) }}{{ 'a'.center(5) }}",
    "{% filter indent(2, first=true) %}a\nb{% endfilter %}{{ 'aba' | replace(count=1, new='c', old='a') }}",
    "{% set text | upper %}{% generation %}{{ messages[1].content }}{% endgeneration %}{% endset %}{{ text }}",
    "{% autoescape true %}{{ messages[0].content + '<' }}{{ '<' ~ (bos_token | safe) }}{% endautoescape %}{{ unset }}",
    "{{ 1 < messages | length <= 2 }}{{ 'meta' in messages[0] }}{{ dict(a=1) | dictsort }}{{ range(4) | sum }}",
]


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.mark.parametrize("source", ORDINARY, ids=range(len(ORDINARY)))
def test_the_text_is_transformers_own(tokenizer, source):
    expected = tokenizer.backend.apply_chat_template(MESSAGES, chat_template=source, tokenize=False)
    assert sandbox.render(tokenizer.backend, source, MESSAGES, {}) == expected


@pytest.mark.parametrize("source", ["{{ messages.append(1) }}", "{{ messages[0].__class__.__mro__ }}"])
def test_transformers_sandbox_still_holds(tokenizer, source):
    with pytest.raises(BadRecordError, match="unsafe"):
        ChatTemplate(tokenizer, source, "it", {}).render(Conversation([QUESTION]))


def test_a_longer_chat_is_allowed_more(tokenizer, monkeypatch):
    monkeypatch.setattr(sandbox, "BASE_STEPS", 1000)
    monkeypatch.setattr(sandbox, "BASE_CHARACTERS", 1000)
    looks_ahead = "{% for later in messages[loop.index:] %}{% if later.role == 'tool' %}!{% endif %}{% endfor %}"
    source = "{% for m in messages %}{{ m.content | trim }}" + looks_ahead + "{% endfor %}"
    template = ChatTemplate(tokenizer, source, "it", {})
    assert template.render(Conversation([Turn("user", "a" * 100_000)])) == "a" * 100_000
    assert template.render(Conversation([Turn("user", "a")] * 700)) == "a" * 700


def test_a_limit_stops_the_command_for_a_short_chat_and_only_the_record_for_a_long_one(tokenizer):
    source = "{{ messages[0].content }}{{ messages[0].content * 10**6 if '!' in messages[0].content }}"
    template = ChatTemplate(tokenizer, source, "mine.jinja", {})
    with pytest.raises(
        IsotronError, match=r"Cannot use mine\.jinja: it writes more than the limit of 1,0\d\d,\d+ char"
    ):
        template.render(Conversation([Turn("user", "!!")]))
    with pytest.raises(BadRecordError, match=r"mine\.jinja needs more than the limit of [\d,]+ steps"):
        template.render(Conversation([Turn("user", "!" * 20_000)]))


@pytest.mark.parametrize("split", ["train", "validation"])
@pytest.mark.parametrize(
    ("source", "reason"),
    [("{{ 'a' * 10**9 }}", "needs more than"), ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recurses")],
)
def test_a_runaway_template_is_blamed_by_its_files_name(source, reason, split):
    Path("mine.jinja").write_text(source)
    write_jsonl("a.jsonl", [{"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]}])
    data = ["model.data.chat_template=mine.jinja", f"model.data.{split}_ds.file_names=[a.jsonl]"]
    with pytest.raises(SystemExit, match=rf"Cannot use the chat template mine\.jinja: it {reason}"):
        main(["check-data", "-cn", "gpt_sft", *data])


def test_threads_have_their_own_template_and_count(tokenizer, monkeypatch):
    monkeypatch.setattr(sandbox, "BASE_STEPS", 200_000)

    def render(loops):
        source = f"{{% for i in range({loops}) %}}{{% endfor %}}{loops}"
        try:
            return ChatTemplate(tokenizer, source, "it", {}).render(Conversation([QUESTION]))
        except IsotronError:
            return "refused"

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(render, [20_000, 99_000, 20_001] * 4)) == ["20000", "refused", "20001"] * 4


@pytest.mark.parametrize("start", [" " * 10**6 + "x", "{a" + " " * 10**6 + ":"], ids=["spaces", "an open brace"])
def test_a_prompt_template_is_parsed_in_one_pass(start):
    """With backtracking, each of these would take hours."""
    template = PromptTemplate(start + "{ first name } {answer:>999999999} {answer}", "key", lambda *_: False)
    assert template.field_names == ["first name", "answer"]


def test_a_prompt_template_cannot_repeat_a_field_without_limit(monkeypatch):
    with pytest.raises(IsotronError, match="fields in key is 1,001, but the limit is 1,000"):
        PromptTemplate("{a}" * 1001, "key", lambda *_: False)
    monkeypatch.setattr("isotron.data.text.template.MAX_FILLED_CHARACTERS", 100)
    template = PromptTemplate("{a}" * 10, "key", lambda *_: False)
    assert len(template.fill(Record("here", {"a": "x" * 10}))) == 10
    with pytest.raises(BadRecordError, match="fills key past the limit of 100 characters"):
        template.fill(Record("here", {"a": "x" * 11}))
