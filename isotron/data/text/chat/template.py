"""Renders conversations with a Jinja chat template, and probes the template for the message formats it accepts."""

import json
import re
import string
from collections.abc import Mapping
from contextlib import suppress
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


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str, name: str, kwargs: Mapping[str, Any]) -> None:
        """Wrap `source`. Errors refer to it as `name`, and `kwargs` are its arguments, such as enable_thinking."""
        self.tokenizer = tokenizer
        self.name = name
        self.kwargs = kwargs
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
        call = {"id": "123456789", "type": "function", "function": {"name": PROBE, "arguments": {"a": "b"}}}
        no_contents: list[dict[str, Any]] = [{}, {"content": self._content("")}, {"content": None}]
        for wants_json_text, no_content in product((False, True), no_contents):
            calls = [_with_json_text(call) if wants_json_text else call]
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
