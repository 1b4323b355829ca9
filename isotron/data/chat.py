"""Renders a conversation with any Jinja chat template, and finds exactly what the assistant says in it.

Templates trim, rewrite and drop text, and few mark the answers. So each answer is located by rendering the
conversation again with a marker in its place: what differs is what the template made of the answer.
"""

import re
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any

from isotron.data.encoding import Piece
from isotron.data.messages import Message
from isotron.data.records import BadRecordError
from isotron.data.tokenizer import Tokenizer

_MARKER = "\ufdd0answer\ufdd1"
_FIXED_DATE = date(2024, 7, 26)  # Some templates print today's, and a run must see the same samples tomorrow.


class Chat:
    def __init__(self, tokenizer: Tokenizer, template: str | None = None, name: str | None = None) -> None:
        """By default with the tokenizer's own template."""
        self._tokenizer, self.template = tokenizer, template
        self._name = name or "the tokenizer's chat template"

    def piece(self, messages: Sequence[Message]) -> Piece:
        """The whole conversation, with each answer and its end marker supervised."""
        if any(_MARKER[0] in message["content"] for message in messages):
            raise BadRecordError("it has the noncharacter U+FDD0, which is not text.")
        text = self._render(messages)
        for turn, message in enumerate(messages):
            is_missing = message["role"] in ("system", "tool") and message["content"].strip() not in text
            if is_missing and _MARKER not in self._with_marker(messages, turn):
                raise BadRecordError(f"{self._name} leaves out turn {turn + 1}, which has the role {message['role']}.")
        spans = [self._span(text, messages, i) for i, message in enumerate(messages) if message["supervised"]]
        return Piece(text, spans=spans)

    def prompt(self, messages: Sequence[Message]) -> str:
        """The text after which the assistant's next answer begins."""
        return self._render(messages, add_generation_prompt=True)

    @cached_property
    def end_marker(self) -> str:
        """What follows an answer, up to the first special token. The line break after that is not the model's."""
        turns = [{"role": "user", "content": "?", "speaker": "User"}]
        turns.append({"role": "assistant", "content": _MARKER, "speaker": "Assistant"})
        _, found, closing = self._render(turns).partition(_MARKER)
        if not found or not (closing if self.template else closing.strip()):  # Only our own may end with a space.
            raise BadRecordError(f"{self._name} {'puts no end marker after' if found else 'leaves out'} an answer.")
        special = [token for token in self._tokenizer.backend.get_added_vocab() if token.strip()]
        first = re.search("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "$^", closing)
        return closing[: first.end()] if first else closing

    def _with_marker(self, messages: Sequence[Message], turn: int) -> str:
        return self._render([*messages[:turn], {**messages[turn], "content": _MARKER}, *messages[turn + 1 :]])

    def _span(self, text: str, messages: Sequence[Message], turn: int) -> tuple[int, int]:
        before, *rest = self._with_marker(messages, turn).split(_MARKER)
        if turn and not text.startswith(before):  # As when the template lays out the answer's reasoning itself.
            before = self.prompt(messages[:turn])
        after = rest[0] if len(rest) == 1 else ""
        start, stop = len(before), len(text) - len(after)
        if not (start <= stop and text.startswith(before) and text.endswith(after)) or not after.startswith(
            self.end_marker
        ):
            raise BadRecordError(f"cannot tell where {self._name} puts the answer in turn {turn + 1}, and its end.")
        return start, stop + len(self.end_marker)

    @cached_property
    def _wants_parts(self) -> bool:
        """Multimodal templates take a list of parts, and make nothing of a string."""
        try:
            return _MARKER not in self._apply([{"role": "user", "content": _MARKER, "speaker": "User"}])
        except BadRecordError:
            return False

    def _render(self, messages: Sequence[Message], **options: Any) -> str:
        if self._wants_parts:
            messages = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]
        return self._apply(messages, **options)

    def _apply(self, messages: Sequence[Message], **options: Any) -> str:
        backend = self._tokenizer.backend
        if self.template is None and backend.chat_template is None:
            raise BadRecordError(
                "it is a conversation, but the tokenizer has no chat template. "
                "Name one in model.data.chat_template, or set model.data.chat=true for NeMo's markers."
            )
        try:  # transformers runs the template in Jinja's sandbox.
            return backend.apply_chat_template(
                list(messages),
                chat_template=self.template,
                tokenize=False,
                strftime_now=_FIXED_DATE.strftime,
                **options,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRecordError(f"{self._name} refuses it: {error}") from error
