"""A turn's content: a text, or a list of parts in OpenAI's, Anthropic's, TRL's, axolotl's or LLaMA-Factory's form."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from isotron.data.records.loss_marks import take_details, take_switch
from isotron.data.records.record import BadRecordError, as_json, as_text, given_keys, require_at_most
from isotron.data.records.tools import read_calls
from isotron.data.text.chat.conversation import PLACEHOLDER
from isotron.data.text.piece import Span

_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("reasoning", "thinking")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_TEXT_KEYS = ("text", "value", "content", "thinking", "reasoning")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "value", "source")


@dataclass
class Content:
    """All of one turn's parts, sorted by what they are."""

    is_trained: bool
    """For a part that has no mark of its own."""
    texts: dict[str, list[tuple[str, bool]]] = field(default_factory=dict)
    """Under `content` and `reasoning`, each part's text and whether it is trained on."""
    images: list[Any] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    replies: list[dict[str, Any]] = field(default_factory=list)
    """The tools' turns, which Anthropic's form has inside the user's."""

    def add(self, value: Any, kind: str, what: str) -> None:
        """`kind` says what plain text in `value` is: content or reasoning."""
        parts = value if isinstance(value, list | tuple) else [value]
        require_at_most(len(parts), "parts", what=what)
        for part in parts:
            if isinstance(part, Mapping):
                self._add_part(given_keys(part), kind, f"a part of {what}")
            else:
                self._add_text(kind, as_text(part, f"the {kind} of {what}"), self.is_trained)

    def text(self, kind: str) -> str | None:
        return "".join(text for text, _ in self.texts[kind]) if kind in self.texts else None

    def excluded(self, kind: str) -> list[Span]:
        spans = []
        start = 0
        for text, is_trained in self.texts.get(kind, ()):
            if text and not is_trained:
                spans.append((start, start + len(text)))
            start += len(text)
        return spans

    def _add_part(self, part: dict[str, Any], kind: str, what: str) -> None:
        switch = take_switch(part, what)
        is_trained = self.is_trained if switch is None else switch
        part_type = part.get("type", "text")
        if take_details(part, "?", what):
            raise BadRecordError(f"{what} has a train_detail. Give that to its turn, or give the part a train.")
        if part_type in (*_TEXT_TYPES, *_REASONING_TYPES):
            key = next(filter(part.__contains__, _TEXT_KEYS), None)
            if key is None:
                raise BadRecordError(f"{what} has no key 'text'.")
            kind = kind if part_type in _TEXT_TYPES else "reasoning"
            self._add_text(kind, as_text(part[key], f"the {key} of {what}"), is_trained)
        elif part_type in _IMAGE_TYPES:
            self.images.append(next((part[key] for key in _IMAGE_KEYS if key in part), None))
            self._add_text(kind, PLACEHOLDER, is_trained)
        elif part_type in ("tool_call", "tool_use"):
            if is_trained != self.is_trained:
                raise BadRecordError(f"{what} is a tool call with a mark of its own. Mark its whole turn.")
            self.calls += read_calls(part.get("value") or part.get("tool_call") or part | {"type": None}, what)
        elif part_type == "tool_result":
            reply = {"role": "tool", "content": part.get("content", ""), "tool_call_id": part.get("tool_use_id")}
            self.replies.append(reply)
        else:
            raise BadRecordError(f"{what} has the type {part_type!r}. Isotron reads text, pictures and tool calls.")

    def _add_text(self, kind: str, text: str, is_trained: bool) -> None:
        parts = self.texts.setdefault(kind, [])
        if self.images and parts and parts[-1][0] == PLACEHOLDER and not text.startswith("\n"):
            parts.append(("\n", is_trained))  # As LLaVA's own files and templates have it.
        parts.append((text, is_trained))


def as_reply(value: Any, what: str) -> Any:
    """A tool may return any JSON value. Templates take text, or parts."""
    items = value if isinstance(value, list) else [value]
    part_types = (*_TEXT_TYPES, *_IMAGE_TYPES)
    is_parts = bool(items) and all(isinstance(each, Mapping) and each.get("type") in part_types for each in items)
    is_data = isinstance(value, Mapping | list) and not is_parts
    return json.dumps(as_json(value, what), ensure_ascii=False) if is_data else value
