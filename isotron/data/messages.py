"""Reads a conversation from a record: OpenAI's `messages`, or ShareGPT's, LLaVA's and NeMo's `conversations`."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from isotron.data.readers.json_records import decode_json
from isotron.data.records import BadRecordError, Cell, Record, as_numbers, as_text, plain_name

Message = dict[str, Any]
"""A `role` and a `content`, as chat templates read them, with the `speaker`'s own name and a `supervised` flag."""

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}
_CONVERSATION = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from|value)\1""")
_EXTRAS = ("name", "label", "reasoning_content")


def is_conversation(record: Record) -> bool:
    return record.get("messages") is not None or record.get("conversations") is not None


def as_turns(value: Any, is_expected: bool = False) -> Any:
    """A table's cell may hold a conversation, as JSON or as Python prints it. Any other value stays as it is."""
    if not isinstance(value, str if is_expected else Cell) or not (start := _CONVERSATION.match(value)):
        return value
    try:
        return decode_json(value) if start[1] == '"' else ast.literal_eval(value.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
        raise BadRecordError("a cell starts like a conversation, but is neither JSON nor a Python list.") from error


def read_conversation(record: Record) -> list[Message]:
    name = "conversations" if record.get("messages") is None else "messages"
    turns = as_turns(record.require(name, "a conversation"), is_expected=True)
    if record.get("tools") not in (None, "", "[]", []):
        raise BadRecordError("it has tools, which Isotron does not lay out. Write them into its system turn.")
    masked = record.get("mask")
    messages = read_messages(turns, name, as_text(masked, "the field 'mask'") if masked else None)
    if record.get("type") and any(turn.get("label") for turn in turns):
        raise BadRecordError("its turns have SteerLM labels, which Isotron does not support.")
    if (system := record.get("system")) and messages[0]["role"] != "system":
        messages.insert(0, _message("system", "System", as_text(system, "the field 'system'"), False))
    if masked:  # In NeMo's form the opening turn carries no loss, whoever speaks it.
        next((each for each in messages if each["role"] != "system"), messages[0])["supervised"] = False
    return messages


def read_messages(turns: Any, name: str, masked: str | None = None) -> list[Message]:
    """`masked` is NeMo's way to name the user. Every other speaker is then an assistant."""
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, Mapping) for turn in turns):
        raise BadRecordError(f"the field {name!r} should be a list of turns, each with a role and a content.")
    messages = [_read_turn(turn, f"turn {number}", masked) for number, turn in enumerate(turns, start=1)]
    if masked and not any(message["role"] == "user" for message in messages):
        raise BadRecordError(f"the field 'mask' is {masked!r}, but nobody of that name speaks.")
    return messages


def _read_turn(turn: Mapping[str, Any], what: str, masked: str | None) -> Message:
    turn = {plain_name(key): value for key, value in turn.items()}
    speaker = as_text(turn.get("role") or turn.get("from"), f"the role of {what}")
    role = _ROLES.get(speaker.strip().lower())
    if masked and role not in ("system", "tool"):
        role = "user" if plain_name(speaker) in map(plain_name, masked.split(",")) else "assistant"
    if role is None:
        raise BadRecordError(f"{what} has the role {speaker!r}, but should have system, user, assistant or tool.")
    if turn.get("tool_calls") or turn.get("function_call"):
        raise BadRecordError(f"{what} has tool calls, which Isotron cannot mask. Write them into its content.")
    content = turn["value"] if turn.get("content") is None and "value" in turn else turn.get("content")
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "".join(as_text(part.get("text"), f"the content of {what}") for part in content)
    switches = [key for key in ("weight", "loss", "train") if turn.get(key) is not None]
    weights = [as_numbers(turn[key], f"the {key} of {what}") for key in switches]
    if any(weight not in (0, 1) for weight in weights):
        raise BadRecordError(f"the {switches[0]} of {what} should be 0 or 1.")
    is_left_out = 0 in weights
    name = speaker if masked else role.title()
    message = _message(role, name, as_text(content, f"the content of {what}"), role == "assistant" and not is_left_out)
    # For the templates that lay these out.
    return message | {key: as_text(turn[key], f"the {key} of {what}") for key in _EXTRAS if turn.get(key) is not None}


def _message(role: str, speaker: str, content: str, supervised: bool) -> Message:
    return {"role": role, "content": content, "speaker": speaker, "supervised": supervised}
