"""Finds each turn's text in a rendered conversation, with one further rendering however long it is.

Templates trim, rewrite, move and drop text, and a user may have typed anything, so searching for it would mislead.
The conversation is rendered again with a numbered anchor at both ends of each text. If taking the anchors out gives
the real rendering, then they did not disturb the template, and their places hold for it.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.conversation import SYSTEM_ROLES, Conversation, Turn
from isotron.data.text.chat.template import TAG, ChatTemplate

# Digits, because no template escapes them or changes their case.
_PREFIX = "90417736528311"
_MOST_TAGS = 10_000
_ANCHOR = re.compile(_PREFIX + r"([0-9]{8})")


class Anchor(NamedTuple):
    turn: int
    part: str
    """content, reasoning or tool_calls."""
    offset: int
    """Where it stands in that text, or the number of the call."""


@dataclass(frozen=True)
class _Style:
    at_starts: bool = True
    at_ends: bool = True
    in_blanks: bool = False
    in_system: bool = True


_STYLES = (_Style(in_blanks=True), _Style(), _Style(at_ends=False), _Style(at_starts=False), _Style(in_system=False))
"""The later ones are for a template that looks at how a text starts or ends, or at whether there is any."""


class Rendering(NamedTuple):
    text: str
    places: dict[Anchor, int]
    """Where each anchor first appears, in the text's order. Those that the template dropped are missing."""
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
        """Of the turns with those `indices`, or of all."""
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
        """Inside the whitespace, which templates trim, of each stretch between the tags that they may split at."""
        tags = list(islice((tag.span() for tag in TAG.finditer(text) if tag[0] in self._template.tags), _MOST_TAGS + 1))
        if len(tags) > _MOST_TAGS:
            raise BadRecordError(f"a turn has more than {_MOST_TAGS:,} of its template's tags, which is the limit.")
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


def locate(conversation: Conversation, template: ChatTemplate, as_prompt: bool = False) -> tuple[Anchored, Rendering]:
    """The rendering's text is the template's own for `conversation`."""
    text = template.render(conversation, as_prompt)
    for style in _STYLES:
        anchored = Anchored(conversation, template, style)
        try:
            rendering = anchored.render(add_generation_prompt=as_prompt)
        except BadRecordError:
            continue
        if rendering.text == text:
            return anchored, rendering
    raise BadRecordError(f"cannot tell where {template.name} puts its turns, because it rewrites their text.")
