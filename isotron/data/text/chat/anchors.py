"""Finds each turn's text in a rendered conversation, with one extra rendering however long the conversation is.

Templates trim, rewrite, move and drop text, and a user may have typed anything, so searching for the text is
unreliable. The conversation is rendered again with a numbered anchor at both ends of each text. If removing the anchors
gives the real rendering, they did not affect the template, and their offsets are valid for it.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from isotron.data.records import notes
from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.conversation import SYSTEM_ROLES, Conversation, Turn
from isotron.data.text.chat.template import TAG, ChatTemplate

# Anchors are digits, because no template escapes digits or changes their case.
_PREFIX = "90417736528311"
_MAX_TAGS = 10_000
_ANCHOR = re.compile(_PREFIX + r"([0-9]{8})")


class Anchor(NamedTuple):
    turn: int
    part: str
    """The part of the turn: content, reasoning or tool_calls."""
    offset: int
    """The offset in that text, or the index of the tool call."""


@dataclass(frozen=True)
class _Style:
    at_starts: bool = True
    at_ends: bool = True
    in_blanks: bool = False
    in_system: bool = True


_STYLES = (_Style(in_blanks=True), _Style(), _Style(at_ends=False), _Style(at_starts=False), _Style(in_system=False))
"""The styles to try in order. Later ones suit templates that test a text's start, its end or its emptiness."""


class Rendering(NamedTuple):
    text: str
    places: dict[Anchor, int]
    """The first offset of each anchor, in text order. Anchors that the template dropped are missing."""
    repeated: set[Anchor]


class Anchored:
    """A conversation with anchors in it."""

    def __init__(self, conversation: Conversation, template: ChatTemplate, style: _Style) -> None:
        self._template = template
        self._style = style
        self._anchors: list[Anchor] = []
        self.by_turn: list[list[Anchor]] = []
        turns = []
        for index, turn in enumerate(conversation.turns):
            first = len(self._anchors)
            turns.append(self._anchored_turn(index, turn))
            self.by_turn.append(self._anchors[first:])
        self._conversation = conversation.with_turns(turns)

    def render(self, indices: list[int] | None = None, add_generation_prompt: bool = False) -> Rendering:
        """Render the turns at `indices`, or all turns."""
        conversation = self._conversation
        if indices is not None:
            conversation = conversation.with_turns([conversation.turns[index] for index in indices])
        first, *rest = _ANCHOR.split(self._template.render(conversation, add_generation_prompt))
        places: dict[Anchor, int] = {}
        repeated = set()
        length = len(first)
        for number, text in zip(map(int, rest[::2]), rest[1::2], strict=True):
            if number < len(self._anchors):
                anchor = self._anchors[number]
                if anchor in places:
                    repeated.add(anchor)
                places.setdefault(anchor, length)
            length += len(text)
        return Rendering("".join([first, *rest[1::2]]), places, repeated)

    def _anchored_turn(self, index: int, turn: Turn) -> Turn:
        if turn.role in SYSTEM_ROLES and not self._style.in_system:
            return turn
        changes: dict[str, Any] = {}
        for part, text in turn.texts.items():
            offsets = sorted(set(self._offsets(text)))
            if part == "content" and turn.is_empty and self._style.in_blanks:
                offsets = [0]
            pieces = []
            for done, offset in zip([0, *offsets], offsets, strict=False):
                pieces += [text[done:offset], self._new(Anchor(index, part, offset))]
            changes[part] = "".join([*pieces, text[max(offsets, default=0) :]])
        calls = [self._anchored_call(index, number, call) for number, call in enumerate(turn.tool_calls)]
        return replace(turn, tool_calls=calls, **changes)

    def _anchored_call(self, index: int, number: int, call: Mapping[str, Any]) -> dict[str, Any]:
        name = call["function"]["name"] + self._new(Anchor(index, "tool_calls", number))
        return {**call, "function": {**call["function"], "name": name}}

    def _offsets(self, text: str) -> Iterator[int]:
        """Yield the ends of each stretch between template tags, inside the whitespace that templates may trim."""
        tags = list(islice((tag.span() for tag in TAG.finditer(text) if tag[0] in self._template.tags), _MAX_TAGS + 1))
        if len(tags) > _MAX_TAGS:
            raise BadRecordError(f"a turn has more than {_MAX_TAGS:,} of its template's tags, which is the limit.")
        starts = [0, *(stop for _, stop in tags)]
        stops = [*(start for start, _ in tags), len(text)]
        for start, stop in zip(starts, stops, strict=True):
            stretch = text[start:stop]
            if stretch.strip() and self._style.at_starts:
                yield stop - len(stretch.lstrip())
            if stretch.strip() and self._style.at_ends:
                yield start + len(stretch.rstrip())

    def _new(self, anchor: Anchor) -> str:
        self._anchors.append(anchor)
        return f"{_PREFIX}{len(self._anchors) - 1:08d}"


def locate_turns(conversation: Conversation, template: ChatTemplate, as_prompt: bool = False) -> "RenderedChat":
    """Render `conversation` exactly as the template does, and find the offsets of its turns."""
    text = template.render(conversation, as_prompt)
    for style in _STYLES:
        anchored = Anchored(conversation, template, style)
        try:
            rendering = anchored.render(add_generation_prompt=as_prompt)
        except BadRecordError:
            continue
        if rendering.text == text:
            return RenderedChat(conversation, template, anchored, *rendering)
    raise BadRecordError(f"cannot tell where {template.name} puts its turns, because it rewrites their text.")


def review_arguments(conversation: Conversation, template: ChatTemplate) -> None:
    """Report the tools, arguments and keys of turns that the template ignores."""
    if conversation.tools and not template.renders_tools:
        if not template.mentions("tool_calls"):
            raise BadRecordError(
                f"it has tools, but {template.name} has no place for them. "
                "Set model.data.chat_template to a template that supports tools."
            )
        conversation.notes.add(notes.TOOLS_NOT_SHOWN)  # DeepSeek's models get their tools in the system prompt.
    for name in template.kwargs:
        if not template.mentions(name):
            conversation.notes.add(notes.unread_argument(name))
    for name in {name for turn in conversation.turns for name in turn.extras} - {"reasoning"}:
        if not template.mentions(name):
            conversation.notes.add(notes.unused(f"a turn's {name}"))


class RenderedChat(NamedTuple):
    """A conversation and its `Rendering`. The template may shorten earlier answers, as it does in serving."""

    conversation: Conversation
    template: ChatTemplate
    anchored: Anchored
    text: str
    places: dict[Anchor, int]
    repeated: set[Anchor]

    def review(self, indices: Iterable[int], are_answers_trained: bool = False, last: int | None = None) -> None:
        """Raise an error if one of those turns has lost what it needs.

        Answers that are trained in this rendering need their reasoning, and the `last` answer needs everything.
        """
        name = self.template.name
        for index in indices:
            turn = self.conversation.turns[index]
            lost = self._lost(index)
            if not lost or (turn.role == "user" and self.template.is_built_in):
                continue
            if turn.role != "assistant":
                extent = "turn" if lost == self.anchored.by_turn[index] else "a part of turn"
                raise BadRecordError(f"{name} leaves out {extent} {index + 1}, which has the role {turn.role}.")
            what = self.lost_part(index)
            is_trained = are_answers_trained and turn.supervised
            if what == "text" and turn.tool_calls and index != last:
                if is_trained:
                    self.conversation.notes.add(notes.TEXT_BESIDE_CALLS)
            elif what != "reasoning" or is_trained or index == last:
                which = ", its last answer" if index == last else ""
                raise BadRecordError(
                    f"{name} drops the {what} of turn {index + 1}{which}. "
                    "Name a template that keeps it in model.data.chat_template, or take it out of the data."
                )

    def lost_part(self, index: int) -> str | None:
        """Name the most important part that an answer has lost, or return None if it is whole."""
        turn = self.conversation.turns[index]
        if not (lost := self._lost(index)):
            return None
        if calls := [anchor for anchor in lost if anchor.part == "tool_calls"]:
            return "tool calls" if len(calls) == len(turn.tool_calls) else "further tool calls"
        content = [anchor for anchor in self.anchored.by_turn[index] if anchor.part == "content"]
        # Reasoning that is written into the content comes first, and ends with a tag.
        is_text_lost = content and content[-1] in lost and "</" not in (turn.content or "")[content[-1].offset :]
        return "text" if is_text_lost else "reasoning"

    def _lost(self, index: int) -> list[Anchor]:
        if self.conversation.turns[index].is_empty:
            return []
        return [anchor for anchor in self.anchored.by_turn[index] if anchor not in self.places]
