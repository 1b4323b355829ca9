"""Reads a record's conversation and its related fields: system prompt, history, tools and template arguments."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from isotron.configs.data import template_kwargs_problem
from isotron.data.records.literals import LimitError, parse_literal
from isotron.data.records.readers.json_records import decode_json
from isotron.data.records.record import (
    BadRecordError,
    Cell,
    Record,
    as_json,
    as_text,
    require_few,
    shared_number,
    within_limits,
)
from isotron.data.records.tools import read_tools
from isotron.data.records.turns import Content, read_turns
from isotron.data.text.chat.conversation import SYSTEM_ROLES, Conversation, Turn

CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
SYSTEM_FIELDS = ("system", "system_prompt")
TOOL_FIELDS = ("tools", "functions")
_TEMPLATE_SWITCHES = ("enable_thinking", "reasoning_effort")
_IMG_TAG = re.compile(r"<img>[^<>\s]+\.(jpe?g|png|webp)</img>", re.IGNORECASE)
"""An image reference in ms-swift's older format."""
_TURNS = re.compile(r"""\s*+\[?\s*+\{\s*+(["'])(role|content|from|value|human)\1""")


def conversation_field(record: Record) -> str | None:
    name = record.first_of(*CONVERSATION_FIELDS)
    # A field named "conversation" may also hold a transcript or an id.
    return None if name == "conversation" and not isinstance(as_turns(record.peek(name)), list) else name


def as_turns(value: Any, is_expected: bool = False) -> Any:
    """Parse a conversation in a table cell, and wrap a single turn in a list. Return other values unchanged."""
    if isinstance(value, str if is_expected else Cell) and (start := _TURNS.match(value)):
        is_text = start[2] in ("content", "value", "human") and not value.lstrip().startswith("[")
        value = value if is_text else _from_cell(value, "a cell starts like a conversation, but")
    return [value] if isinstance(value, Mapping) else value


def turns_of(record: Record, name: str, role: str) -> list[Turn]:
    """Read a field that holds turns, or else the text of one turn with that `role`."""
    value = as_turns(record.get(name), is_expected=name in CONVERSATION_FIELDS)
    if isinstance(value, list | tuple) or name in CONVERSATION_FIELDS:
        return read_turns(value, name, record.notes)
    return [Turn(role, as_text(value, f"the field {name!r}"), supervised=role == "assistant")]


def read_conversation(record: Record) -> Conversation:
    name = conversation_field(record) or "conversations"
    value = as_turns(record.require(name, "a conversation"), is_expected=True)
    masked = as_text(record.get("mask"), "the field 'mask'") if record.has("mask") else None
    turns = read_turns(value, name, record.notes, masked)
    if record.has("type") and any("label" in turn.extras for turn in turns):
        raise BadRecordError("its turns have SteerLM labels, which Isotron does not support.")
    if masked:  # In NeMo's form the opening turn carries no loss, whoever speaks it.
        first = next(index for index, turn in enumerate(turns) if turn.role not in SYSTEM_ROLES)
        turns[first] = replace(turns[first], supervised=False)
    return in_context(record, turns)


def in_context(record: Record, turns: Sequence[Turn]) -> Conversation:
    """Build a conversation from `turns` and the record's system prompt, history, tools and template arguments."""
    turns = list(turns)
    opening = [turns.pop(0)] if turns[0].role in SYSTEM_ROLES else []
    if not opening and (system := system_of(record)):
        opening = [Turn("system", system)]
    if any(turn.role == "user" and _IMG_TAG.search(turn.content or "") for turn in turns):
        raise BadRecordError("it names an image between <img> tags. Write <image> there, and give it in images.")
    name = next(filter(record.has, TOOL_FIELDS), None)
    tools = read_tools(record.get(name), f"the field {name!r}") if name else []
    return Conversation([*opening, *history_of(record), *turns], tools, _template_kwargs(record), record.notes)


def system_of(record: Record) -> str:
    name = next(filter(record.has, SYSTEM_FIELDS), None)
    if name is None:
        return ""
    content = Content(is_trained=False)  # Anthropic's form has parts here too.
    content.add(record.get(name), "content", f"the field {name!r}")
    if content.images or content.calls or content.replies or content.text("reasoning"):
        raise BadRecordError(f"the field {name!r} should be text.")
    return content.text("content") or ""


def history_of(record: Record) -> list[Turn]:
    """Read the earlier questions and answers. The answers are supervised, as in LLaMA-Factory and ms-swift."""
    if not record.has("history"):
        return []
    history = record.get("history")
    if isinstance(history, str):
        history = _from_cell(history, "the field 'history'")
    if isinstance(history, list) and history and all(isinstance(each, Mapping) for each in history):
        return read_turns(history, "history", record.notes)
    if not isinstance(history, list) or not all(isinstance(each, list | tuple) and len(each) == 2 for each in history):
        raise BadRecordError("the field 'history' should be a list of pairs, each a question and its answer.")
    require_few(2 * len(history), "turns", what="the field 'history'")
    return [
        Turn(role, as_text(text, "a text in the field 'history'"), supervised=role == "assistant")
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _template_kwargs(record: Record) -> dict[str, Any]:
    what = "the field 'chat_template_kwargs'"
    given = record.get("chat_template_kwargs") or {}
    kwargs = as_json(_from_cell(given, what) if isinstance(given, str) else given, what)
    if not isinstance(kwargs, dict):
        raise BadRecordError(f"{what} should be a JSON object.")
    for name in filter(record.has, _TEMPLATE_SWITCHES):
        value = as_json(record.get(name), f"the field {name!r}")
        kwargs.setdefault(name, {"true": True, "false": False}.get(str(value).lower(), value))
    if problem := template_kwargs_problem(kwargs):
        raise BadRecordError(f"{what} {problem}")
    return {name: value for name, value in kwargs.items() if value is not None}


def _from_cell(text: str, what: str) -> Any:
    """Read JSON, or a list as Python and NumPy print it, which is how pandas and datasets write it into a table."""
    try:
        value = decode_json(text)
    except BadRecordError:
        try:
            value = parse_literal(text, shared_number)
        except LimitError as error:
            raise BadRecordError(f"{what} {error}") from error
        except ValueError as error:
            raise BadRecordError(f"{what} is neither JSON nor a Python list.") from error
    return within_limits(value, what)
