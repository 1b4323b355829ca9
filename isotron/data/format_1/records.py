"""Format 1's shapes of record. Most checks are left out: a run's data passed them, and is known by its hash."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from isotron.data.records.formats import Formatted, RecordFormats
from isotron.data.records.messages import as_turns
from isotron.data.records.pairs import with_implicit_prompt
from isotron.data.records.record import BadRecordError, Record, as_numbers, as_text, given_keys, plain_name
from isotron.data.records.turns import ROLES
from isotron.data.text.chat.conversation import Conversation, Turn, unsupervised

_SIDES = ("chosen", "rejected")


def single(record: Record, formats: RecordFormats) -> Formatted:
    if formats.is_chat(record) and record.first_of("messages", "conversations"):
        return conversation(record)
    has_output = record.get("output") is not None
    if formats.goes_by_fields and has_output and record.get("instruction") is not None:
        alpaca = formats.alpaca["input" if record.get("input") else None]
        first, *rest = alpaca.fill(record, keeps_indentation=False)
        return [first, *(piece._replace(continues=True) for piece in rest)]
    if formats.goes_by_fields and not has_output and record.get("completion") is not None:
        return _completion(formats, as_turns(record.get("prompt")), as_turns(record.get("completion")), "completion")
    return formats.template.fill(record, keeps_indentation=False)


def pair(record: Record, formats: RecordFormats) -> list[Formatted]:
    if not formats.goes_by_fields:
        return [formats.template.fill(record, side, keeps_indentation=False) for side in _SIDES]
    prompt = as_turns(record.get("prompt"))
    chosen, rejected = sides = [as_turns(record.require(side, "a preference pair")) for side in _SIDES]
    if isinstance(chosen, list) and isinstance(rejected, list):
        both = zip(chosen[:-1], rejected[:-1], strict=False)
        shared = [turn for turn, _ in takewhile(lambda turns: turns[0] == turns[1], both)]
        if shared and not (isinstance(prompt, list) and prompt != shared[: len(prompt)]):
            prompt = shared
            sides = [side[len(shared) :] for side in sides]
    elif prompt is None:
        return with_implicit_prompt(record, formats, _SIDES)
    return [_completion(formats, prompt, side, name) for side, name in zip(sides, _SIDES, strict=True)]


def conversation(record: Record) -> Conversation:
    given = record.require(record.first_of("messages") or "conversations", "a conversation")
    masked = record.text("mask", "") if record.get("mask") else None
    turns = _turns(as_turns(given, is_expected=True), "user", masked)
    if record.get("system") and turns[0].role != "system":
        turns.insert(0, Turn("system", record.text("system", ""), speaker="System"))
    if masked:
        first = next((index for index, turn in enumerate(turns) if turn.role != "system"), 0)
        turns[first] = replace(turns[first], supervised=False)
    return Conversation(turns)


def _completion(formats: RecordFormats, prompt: Any, completion: Any, name: str) -> Formatted:
    if not isinstance(prompt, list) and not isinstance(completion, list):
        return formats.joined(as_text(prompt, "the field 'prompt'"), as_text(completion, f"the field {name!r}"), name)
    context = [] if prompt is None else unsupervised(_turns(prompt, "user"))
    return Conversation([*context, *_turns(completion, "assistant")])


def _turns(value: Any, role: str, masked: str | None = None) -> list[Turn]:
    given = value if isinstance(value, list) else [{"role": role, "content": value}]
    if not given or not all(isinstance(each, Mapping) for each in given):
        raise BadRecordError("it should have a list of turns, each with a role and a content.")
    return [_turn(given_keys(dict(each)), masked) for each in given]


def _turn(keys: dict[str, Any], masked: str | None) -> Turn:
    speaker = as_text(keys.get("role") or keys.get("from"), "a turn's role")
    name = speaker.strip().lower()
    role = "system" if name == "developer" else ROLES.get(name, name)
    if masked and name not in ("system", "developer", "tool", "observation"):
        role = "user" if plain_name(speaker) in map(plain_name, masked.split(",")) else "assistant"
    content = keys.get("content", keys.get("value"))
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        content = "".join(as_text(part.get("text"), "a turn's content") for part in content)
    is_off = any(as_numbers(keys[key], key) == 0 for key in ("weight", "loss", "train") if key in keys)
    return Turn(
        role,
        as_text(content, "a turn's content"),
        supervised=role == "assistant" and not is_off,
        speaker=speaker if masked else role.title(),
        extras={key: as_text(keys[key], key) for key in ("name", "label", "reasoning_content") if key in keys},
    )
