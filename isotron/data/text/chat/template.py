"""Renders conversations with a Jinja chat template, and probes which messages it accepts and how it marks answers."""

import json
import re
import string
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import product
from typing import Any

from isotron.data.records.record import BadRecordError
from isotron.data.text.chat import sandbox
from isotron.data.text.chat.conversation import Conversation, Turn
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError

TAG = re.compile(r"<[^<>\s]{1,48}>|\[/?[A-Z_]{2,32}\]")
"""Matches tags such as <|im_end|>, </think> or [INST], which need not be tokens of the tokenizer."""
PROBE = "isotronprobe"
"""A word that no template contains, for probing templates."""
QUESTION = Turn("user", "?")
_PROBE_CALL = {"id": "123456789", "type": "function", "function": {"name": PROBE, "arguments": {"a": "b"}}}
_SHORT_CHAT = 10_000

# Some templates print today's date, but a run must see the same samples tomorrow. transformers passes a template
# only plain data, so a macro shadows its `strftime_now`.
_FIXED_TIME = datetime(2024, 7, 26)
_TIME_CODES = ["%" + flag + letter for flag in ("-", "") for letter in string.ascii_letters]
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set now = namespace(text=format) %}"
    f"{{% for code, value in {[[code, _FIXED_TIME.strftime(code)] for code in _TIME_CODES]} %}}"
    "{% set now.text = now.text.replace(code, value) %}{% endfor %}{{ now.text }}{% endmacro %}\n"
)
PREFILL = re.compile(r"(?:[<\[][^<>\[\]\s]*(?:think|thought|reason|channel)[^<>\[\]\s]*[>\]]\w*\s*)+$", re.IGNORECASE)
"""The part of a generation prompt that opens the reasoning for the model, or closes it at once."""
OPENING_TOKEN = re.compile(r"<\|\w+\|>")
"""The token that opens the next turn, which is what ends an answer in GLM's templates."""
_MAX_PREFILL_LENGTH = 256


class ChatTemplate:
    def __init__(
        self, tokenizer: Tokenizer, source: str, name: str, kwargs: Mapping[str, Any], is_built_in: bool = False
    ) -> None:
        """Wrap `source`. Errors refer to it as `name`, and `kwargs` are its arguments, such as enable_thinking."""
        self.tokenizer = tokenizer
        self.name = name
        self.kwargs = kwargs
        self.is_built_in = is_built_in
        """True for LLaVA's formats. Their answers may end in whitespace, and `plain` drops a question's text."""
        self.tags = set(TAG.findall(source))
        self._words = set(re.findall(r"\w+", source))
        self._source = _FIXED_CLOCK + source if self.mentions("strftime_now") else source

    def mentions(self, word: str) -> bool:
        """Tell whether the source has `word`. A key or an argument that it never names can have no effect."""
        return word in self._words

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        messages = [self._message(turn) for turn in conversation.turns]
        tools = list(conversation.tools) or None
        return self._apply(messages, tools=tools, add_generation_prompt=add_generation_prompt)

    @cached_property
    def marks(self) -> "TurnMarks":
        return TurnMarks.of(self)

    @cached_property
    def renders_tools(self) -> bool:
        function = {"name": PROBE, "description": "?", "parameters": {"type": "object", "properties": {}}}
        with suppress(BadRecordError):
            return PROBE in self.render(Conversation([QUESTION], [{"type": "function", "function": function}]))
        return True  # A template that fails on tools must read them.

    def _message(self, turn: Turn) -> dict[str, Any]:
        role = "system" if turn.role == "developer" and not self.mentions("developer") else turn.role
        message = {**turn.extras, "role": role, "speaker": turn.speaker or role.title()}
        if turn.reasoning is not None:
            # Templates read it under either name. Older transformers do not copy one to the other.
            names = {"reasoning_content", "thinking", *(turn.extras.keys() & {"reasoning"})}
            message |= dict.fromkeys(names, turn.reasoning)
        if turn.tool_calls:
            no_content, wants_json_text = self._call_form
            message |= no_content
            message["tool_calls"] = [_with_json_text(call) if wants_json_text else call for call in turn.tool_calls]
        if turn.content is not None or not turn.tool_calls:
            message["content"] = self._content(turn.content or "")
        return message

    def _content(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self._wants_parts else text

    @cached_property
    def _wants_parts(self) -> bool:
        """True if the template needs content as a list of parts and ignores a string, as multimodal ones do."""
        with suppress(BadRecordError):
            return PROBE not in self._apply([{"role": "user", "content": PROBE, "speaker": "User"}])
        return False

    @cached_property
    def _call_form(self) -> tuple[dict[str, Any], bool]:
        """The content keys for a tool call without text, and whether its arguments must be JSON text."""
        question = self._message(QUESTION)
        no_contents: list[dict[str, Any]] = [{}, {"content": self._content("")}, {"content": None}]
        for wants_json_text, no_content in product((False, True), no_contents):
            calls = [_with_json_text(_PROBE_CALL) if wants_json_text else _PROBE_CALL]
            answer = {"role": "assistant", "tool_calls": calls}
            with suppress(BadRecordError):
                if PROBE not in (text := self._apply([question, answer | no_content])):
                    continue
                with suppress(BadRecordError):  # Some write the end marker only after a content, even an empty one.
                    with_content = self._apply([question, answer | no_contents[1]])
                    if with_content.startswith(text) and with_content[len(text) :].strip():
                        return no_contents[1], wants_json_text
                return no_content, wants_json_text
        return no_contents[1], False

    def _apply(self, messages: list[dict[str, Any]], **options: Any) -> str:
        try:
            return sandbox.render(self.tokenizer.backend, self._source, messages, dict(**self.kwargs, **options))
        except sandbox.TemplateLimitError as error:
            if error.input_size > _SHORT_CHAT:
                raise BadRecordError(f"{self.name} {error} to render it.") from error
            # The template is at fault, and every other record would take as long to fail.
            raise self._unusable(str(error)) from error
        except Exception as error:  # A template is a program, and can fail in any way.
            values = [value for each in (*messages, self.kwargs, options) for value in each.values()]
            if isinstance(error, RecursionError) and not any(isinstance(value, Mapping | list) for value in values):
                raise self._unusable("recurses too deeply") from error  # The chat is flat, so it is not the cause.
            raise BadRecordError(f"{self.name} refuses it: {error}") from error

    def _unusable(self, reason: str) -> IsotronError:
        return IsotronError(
            f"Cannot use {self.name}: it {reason}. Correct it, or name another in model.data.chat_template."
        )


def _with_json_text(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}


@dataclass(frozen=True)
class TurnMarks:
    """The text that a template writes before and after an answer, found by rendering probe conversations."""

    header: str
    """The text that opens an answer. Some templates write it even where their generation prompt lacks it."""
    prefill: str
    """The text that follows the header in a generation prompt."""
    earlier_prefill: str
    """The text that replaces the prefill after an earlier question. An answer without a question lacks it."""
    end: str
    """The text that ends an answer if another turn follows."""
    last_end: str
    """The text that ends the final answer. It is empty if only the next turn's opening ends an answer."""
    footer: str
    """The text that follows `last_end`."""
    call_end: str
    """The marker that ends a turn of tool calls, such as <|observation|> or <|call|>. It may be empty."""
    stop: str
    """The text at which the generation of a plain answer stops."""

    @classmethod
    def of(cls, template: ChatTemplate) -> "TurnMarks":
        answer = Turn("assistant", PROBE)
        before, found, after_last = template.render(Conversation([QUESTION, answer])).rpartition(PROBE)
        if not found:
            raise BadRecordError(f"{template.name} leaves out an answer.")
        after = template.render(Conversation([QUESTION, answer, QUESTION, Turn("assistant", "!")])).rpartition(PROBE)[2]
        end, last_end = _ends(template, after, after_last if template.is_built_in else after_last.rstrip())
        footer = after_last.removeprefix(last_end).rstrip()
        ends = end, last_end, footer, _call_end(template, last_end, footer), _stop(template, last_end or end)
        return cls(*_header_and_prefill(template, before), _earlier_prefill(template), *ends)

    @property
    def opening(self) -> str:
        """A pattern for the start of the next turn, which ends an answer where `last_end` is empty."""
        return "|".join([OPENING_TOKEN.pattern, *(re.escape(end.strip()) for end in (self.end, self.call_end) if end)])


def split_prefill(prompt: str) -> tuple[str, str]:
    """Return `prompt` without its prefill, and the prefill."""
    prefill = PREFILL.search(prompt, max(len(prompt) - _MAX_PREFILL_LENGTH, 0))
    return (prompt[: prefill.start()], prefill[0]) if prefill else (prompt, "")


def _stop(template: ChatTemplate, end: str) -> str:
    """Return the first marker of `end`, or all of `end` if that marker closes the reasoning too."""
    first = _through_first_marker(template, end) or end
    with suppress(BadRecordError):
        parts = template.render(Conversation([QUESTION, Turn("assistant", PROBE, reasoning=PROBE)])).split(PROBE)
        if any(first in between for between in parts[1:-1]):
            return end
    return first


def _call_end(template: ChatTemplate, last_end: str, footer: str) -> str:
    def after_calls(count: int, *later: Turn) -> str:
        text = template.render(
            Conversation([QUESTION, Turn("assistant", None, tool_calls=[_PROBE_CALL] * count), *later])
        )
        return text.partition(PROBE)[2].rstrip().removesuffix(footer).rstrip()

    try:
        alone = after_calls(1)
        if not last_end:
            answered = after_calls(1, Turn("tool", "!"))
            is_extended = alone and answered.startswith(alone)
            return _through_first_marker(template, answered.removeprefix(alone), must_lead=True) if is_extended else ""
    except BadRecordError:
        return ""
    tags = TAG.findall(alone)
    if not tags or not alone.endswith(tags[-1]) or tags[-1].startswith(("</", "[/")):
        return ""
    with suppress(BadRecordError):  # A tag that closes each call does not end the turn.
        alone = after_calls(2)
    return tags[-1] if alone.count(tags[-1]) == 1 and alone.endswith(tags[-1]) else ""


def _header_and_prefill(template: ChatTemplate, before_answer: str) -> tuple[str, str]:
    question = template.render(Conversation([QUESTION]))
    prompt = template.render(Conversation([QUESTION]), add_generation_prompt=True)
    if prompt == question:
        return before_answer.removeprefix(question) if before_answer.startswith(question) else "", ""
    opening = prompt.removeprefix(question) if prompt.startswith(question) else ""
    header = PREFILL.sub("", opening)
    return header, opening.removeprefix(header)


def _earlier_prefill(template: ChatTemplate) -> str:
    answer = Turn("assistant", PROBE)
    with suppress(BadRecordError, ValueError):  # Many templates refuse two answers in a row.
        asked, unasked, _ = template.render(Conversation([QUESTION, answer, answer, QUESTION])).split(PROBE)
        if (prefill := PREFILL.search(asked)) and not unasked.endswith(prefill[0]):
            return prefill[0]
    return ""


def _ends(template: ChatTemplate, after: str, after_last: str) -> tuple[str, str]:
    eos = template.tokenizer.backend.eos_token
    if after_last and after.startswith(after_last):
        end = after_last[: after_last.index(eos) + len(eos)] if eos and eos in after_last else after_last
        return end, end
    if not after_last and (opening := _through_first_marker(template, after, must_lead=True)):
        return opening, ""
    end = _through_first_marker(template, after)
    last_end = _through_first_marker(template, after_last)
    if not end or not last_end:
        raise NoEndMarkerError(f"{template.name} puts no end marker after an answer.")
    return end, last_end


class NoEndMarkerError(BadRecordError):
    """The template writes nothing that ends an answer."""


def _through_first_marker(template: ChatTemplate, text: str, must_lead: bool = False) -> str:
    """Return `text` through its first added token or tag, or "". With `must_lead`, only whitespace may precede it."""
    tokens = sorted((each for each in template.tokenizer.backend.get_added_vocab() if each.strip()), key=len)
    first = re.search("|".join([*map(re.escape, reversed(tokens)), TAG.pattern]), text)
    return text[: first.end()] if first and not (must_lead and text[: first.start()].strip()) else ""
