"""Matches a conversation's pictures with their places in its text."""

from dataclasses import replace
from typing import Any

from isotron.data.records.record import BadRecordError, Record, as_texts, require_at_most
from isotron.data.text.chat.conversation import PLACEHOLDER, Conversation


def with_pictures(conversation: Conversation, record: Record) -> tuple[Conversation, list[Any]]:
    """The pictures, in order, are those of its content parts and of the record's `images` or `image`."""
    name = next(filter(record.has, ("images", "image")), None)
    listed = as_texts(record.get(name), f"the field {name!r}") if name else []
    turns = list(conversation.turns)
    if any(PLACEHOLDER in (turn.content or "") for turn in turns if turn.role not in ("user", "tool")):
        raise BadRecordError(f"only the user's turns may have {PLACEHOLDER}, and the tools'.")
    places = sum((turn.content or "").count(PLACEHOLDER) for turn in turns)
    require_at_most(places, "pictures")
    if listed and not places:  # As in TRL and ms-swift, they then open the first question.
        first = next((index for index, turn in enumerate(turns) if turn.role == "user"), 0)
        turns[first] = replace(turns[first], content=f"{PLACEHOLDER}\n" * len(listed) + (turns[first].content or ""))
        return conversation.with_turns(turns), listed

    in_parts = [picture for turn in turns for picture in turn.images]
    own = [picture for picture in in_parts if picture is not None]
    if own and len(in_parts) != places:
        raise BadRecordError(f"it has pictures in its content parts, and {PLACEHOLDER} in its text too.")
    if len(own) + len(listed) != places:
        raise BadRecordError(f"it has {len(own) + len(listed)} images, but {PLACEHOLDER} {places} times.")
    rest = iter(listed)
    return conversation, [next(rest) if picture is None else picture for picture in in_parts] if own else listed
