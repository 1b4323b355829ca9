"""What a template leaves out of a conversation is an error or, where its model is served so too, a note."""

from isotron.data.records import notes
from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.anchors import Anchor, Anchored, Rendering
from isotron.data.text.chat.conversation import Conversation, Turn
from isotron.data.text.chat.template import ChatTemplate

_ANOTHER_TEMPLATE = "Name a template that keeps it in model.data.chat_template"


def review_arguments(conversation: Conversation, template: ChatTemplate) -> None:
    if conversation.tools and not template.renders_tools:
        if not template.mentions("tool_calls"):
            raise BadRecordError(
                f"it has tools, but {template.name} has no place for them. "
                "Name one that has a place in model.data.chat_template."
            )
        conversation.notes.add(notes.TOOLS_NOT_SHOWN)  # DeepSeek's models read of their tools in the system text.
    for name in template.kwargs:
        if not template.mentions(name):
            conversation.notes.add(notes.unread_argument(name))
    for name in {name for turn in conversation.turns for name in turn.extras} - {"reasoning"}:
        if not template.mentions(name):
            conversation.notes.add(notes.unused(f"a turn's {name}"))


def review_turns(
    conversation: Conversation, template: ChatTemplate, anchored: Anchored, rendering: Rendering, keeps_questions: bool
) -> None:
    turns = conversation.turns
    last_question = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    last_answer = conversation.last_answer
    for index, (turn, anchors) in enumerate(zip(turns, anchored.by_turn, strict=True)):
        lost = [anchor for anchor in anchors if anchor not in rendering.places]
        if not lost or turn.is_empty or (turn.role == "user" and not keeps_questions):
            continue
        if turn.role != "assistant":
            extent = "turn" if lost == anchors else "a part of turn"
            raise BadRecordError(f"{template.name} leaves out {extent} {index + 1}, which has the role {turn.role}.")
        what = _what_is_lost(turn, anchors, lost)
        is_last = index == last_answer and index > last_question and turn.supervised
        if what == "reasoning" and not is_last:
            conversation.notes.add(notes.EARLIER_REASONING)
        elif what == "text" and turn.tool_calls and not is_last:
            conversation.notes.add(notes.TEXT_BESIDE_CALLS)
        else:
            which = ", its last answer" if is_last else ""
            raise BadRecordError(
                f"{template.name} drops the {what} of turn {index + 1}{which}. "
                f"{_ANOTHER_TEMPLATE}, or take it out of the data."
            )


def _what_is_lost(turn: Turn, anchors: list[Anchor], lost: list[Anchor]) -> str:
    if calls := [anchor for anchor in lost if anchor.part == "tool_calls"]:
        return "tool calls" if len(calls) == len(turn.tool_calls) else "further tool calls"
    content = [anchor for anchor in anchors if anchor.part == "content"]
    # Reasoning that is written into the content comes first, and ends with a tag.
    is_text_lost = content and content[-1] in lost and "</" not in (turn.content or "")[content[-1].offset :]
    return "text" if is_text_lost else "reasoning"
