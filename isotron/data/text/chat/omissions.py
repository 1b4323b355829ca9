"""Checks what a template drops from a conversation. It may shorten earlier answers, as it does in serving."""

from collections.abc import Iterable

from isotron.data.records import notes
from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.anchors import Anchor, Anchored, Rendering
from isotron.data.text.chat.conversation import Conversation
from isotron.data.text.chat.template import ChatTemplate

_ANOTHER_TEMPLATE = "Name a template that keeps it in model.data.chat_template"


def review_arguments(conversation: Conversation, template: ChatTemplate) -> None:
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


class Omissions:
    """The parts of a conversation's turns that one rendering of it lacks."""

    def __init__(
        self,
        conversation: Conversation,
        template: ChatTemplate,
        anchored: Anchored,
        rendering: Rendering,
        is_built_in: bool,
    ) -> None:
        """Wrap a rendering. `is_built_in` allows for LLaVA's `plain`, which reduces a question to its images."""
        self._conversation = conversation
        self._template = template
        self._anchored = anchored
        self._rendering = rendering
        self._is_built_in = is_built_in

    def review(self, indices: Iterable[int], are_answers_trained: bool = False, last: int | None = None) -> None:
        """Raise an error if one of those turns has lost what it needs.

        Answers that are trained in this rendering need their reasoning, and the `last` answer needs everything.
        """
        name = self._template.name
        for index in indices:
            turn = self._conversation.turns[index]
            lost = self._lost(index)
            if not lost or (turn.role == "user" and self._is_built_in):
                continue
            if turn.role != "assistant":
                extent = "turn" if lost == self._anchored.by_turn[index] else "a part of turn"
                raise BadRecordError(f"{name} leaves out {extent} {index + 1}, which has the role {turn.role}.")
            what = self.lost_part(index)
            is_trained = are_answers_trained and turn.supervised
            if what == "text" and turn.tool_calls and index != last:
                if is_trained:
                    self._conversation.notes.add(notes.TEXT_BESIDE_CALLS)
            elif what != "reasoning" or is_trained or index == last:
                which = ", its last answer" if index == last else ""
                raise BadRecordError(
                    f"{name} drops the {what} of turn {index + 1}{which}. "
                    f"{_ANOTHER_TEMPLATE}, or take it out of the data."
                )

    def lost_part(self, index: int) -> str | None:
        """Name the most important part that an answer has lost, or return None if it is whole."""
        turn = self._conversation.turns[index]
        if not (lost := self._lost(index)):
            return None
        if calls := [anchor for anchor in lost if anchor.part == "tool_calls"]:
            return "tool calls" if len(calls) == len(turn.tool_calls) else "further tool calls"
        content = [anchor for anchor in self._anchored.by_turn[index] if anchor.part == "content"]
        # Reasoning that is written into the content comes first, and ends with a tag.
        is_text_lost = content and content[-1] in lost and "</" not in (turn.content or "")[content[-1].offset :]
        return "text" if is_text_lost else "reasoning"

    def _lost(self, index: int) -> list[Anchor]:
        if self._conversation.turns[index].is_empty:
            return []
        return [anchor for anchor in self._anchored.by_turn[index] if anchor not in self._rendering.places]
