"""Format 1's chats: an answer is its content alone, found by rendering a marker in its place."""

import re
from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import Any

from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.built_in import LLAVA_TEMPLATES
from isotron.data.text.chat.conversation import Conversation
from isotron.data.text.piece import Piece, Span
from isotron.data.text.tokenizer import Tokenizer

_MARKER = "\ufdd0answer\ufdd1"
_ASKED = {"role": "user", "content": "?", "speaker": "User"}

Messages = list[dict[str, Any]]


class MarkerChat:
    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        self._backend = tokenizer.backend
        self._source = source

    def piece(self, conversation: Conversation) -> Piece:
        turns = conversation.turns
        messages = [
            {"role": each.role, "content": each.content, "speaker": each.speaker, **each.extras} for each in turns
        ]
        text = self._render(messages)
        return Piece(text, spans=[self._span(text, messages, i) for i, turn in enumerate(turns) if turn.supervised])

    @cached_property
    def end_marker(self) -> str:
        answer = {"role": "assistant", "content": _MARKER, "speaker": "Assistant"}
        closing = self._render([_ASKED, answer]).partition(_MARKER)[2]
        if not (closing if self._source else closing.strip()):
            raise BadRecordError("the chat template puts no end marker after an answer.")
        tokens = sorted(filter(str.strip, self._backend.get_added_vocab()), key=len, reverse=True)
        first = re.search("|".join(map(re.escape, tokens)) or "$^", closing)
        return closing[: first.end()] if first else closing

    def _span(self, text: str, messages: Messages, turn: int) -> Span:
        marked = [*messages[:turn], messages[turn] | {"content": _MARKER}, *messages[turn + 1 :]]
        before, _, after = self._render(marked).partition(_MARKER)
        if turn and not text.startswith(before):
            before = self._render(messages[:turn], add_generation_prompt=True)
        return len(before), len(text) - len(after) + len(self.end_marker)

    @cached_property
    def _wants_parts(self) -> bool:
        with suppress(BadRecordError):
            return _MARKER not in self._apply([_ASKED | {"content": _MARKER}])
        return False

    def _render(self, messages: Messages, **options: Any) -> str:
        if self._wants_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        return self._apply(messages, **options)

    def _apply(self, messages: Messages, **options: Any) -> str:
        options |= {"chat_template": self._source, "strftime_now": date(2024, 7, 26).strftime}
        try:
            return self._backend.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRecordError(f"the chat template refuses it: {error}") from error


def llava_chat(tokenizer: Tokenizer, conv_template: str) -> MarkerChat:
    with suppress(BadRecordError):
        if conv_template == "auto" and (chat := MarkerChat(tokenizer)).end_marker:
            return chat
    return MarkerChat(tokenizer, LLAVA_TEMPLATES.get(conv_template, LLAVA_TEMPLATES["v1"]))
