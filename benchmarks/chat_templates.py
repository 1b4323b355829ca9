"""Isotron's masks under the real chat templates that the trl package ships: `python -m benchmarks.chat_templates`.

Each `*_training.jinja` marks the assistant's text with `{% generation %}`, which Isotron does not read. Those marks
are the reference, also for a model's original template wherever the two render the same text. Elsewhere the reference
is the chat itself: every word of the assistant's is supervised, no word of another's, and no generation prompt.

A second check is of the sequences that are trained: each answer must follow the generation prompt that transformers
renders for the turns before it, have all its own words, and end with a marker at which generation stops.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator
from datetime import date
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from isotron.data.records.messages import read_conversation
from isotron.data.records.record import BadRecordError, Record
from isotron.data.text.chat.conversation import Conversation
from isotron.data.text.chat.masks import Chat
from isotron.data.text.chat.template import split_prefill
from isotron.data.text.tokenizer import byte_tokenizer

_TOKENIZER = byte_tokenizer()
_DATE = date(2024, 7, 26)
_OPEN = "\ue000"
_CLOSE = "\ue001"
_MARK = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_WORD = re.compile(r"\b(?:said|given)_\w+")
"""The assistant's words start with said_, and everybody else's with given_."""


def _turn(role: str, content: str | None, **keys: Any) -> dict[str, Any]:
    return {"role": role, **({} if content is None else {"content": content}), **keys}


def _call(number: int) -> dict[str, Any]:
    function = {"name": "tide", "arguments": {"port": f"said_port{number}", "days": number}}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def _reply(number: int) -> dict[str, Any]:
    return _turn("tool", f"given_reply{number}", name="tide", tool_call_id=f"call0000{number}")


_ARGUMENTS = {"port": {"type": "string", "description": "Where"}, "days": {"type": "integer", "description": "When"}}
_SCHEMA = {"type": "object", "properties": _ARGUMENTS, "required": ["port"]}
_TOOLS = [{"type": "function", "function": {"name": "tide", "description": "given_description", "parameters": _SCHEMA}}]
_SYSTEM = _turn("system", "given_system")
_ASKED = _turn("user", "given_first?")
_ASKED_AGAIN = _turn("user", "given_second?")
_ANSWER = _turn("assistant", "said_first.")
_LAST = _turn("assistant", "said_last,\n\n    and more.")
_THOUGHT = {"reasoning_content": "said_thought.", "thinking": "said_thought."}
_INLINE = _turn("assistant", "<think>\nsaid_thought.\n</think>\n\nsaid_last.")
CHATS: dict[str, dict[str, Any]] = {
    "plain": {"messages": [_ASKED, _LAST]},
    "system": {"messages": [_SYSTEM, _ASKED, _LAST]},
    "multi-turn": {"messages": [_SYSTEM, _ASKED, _ANSWER, _ASKED_AGAIN, _ANSWER, _ASKED, _LAST]},
    "greeting": {"messages": [_SYSTEM, _ANSWER, _ASKED, _LAST]},
    "assistant first": {"messages": [_ANSWER, _ASKED, _LAST]},
    "thinking off": {"messages": [_ASKED, _ANSWER, _ASKED_AGAIN, _LAST], "kwargs": {"enable_thinking": False}},
    "reasoning field": {"messages": [_ASKED, _LAST | _THOUGHT]},
    "reasoning inline": {"messages": [_ASKED, _INLINE]},
    "earlier reasoning": {"messages": [_ASKED, _ANSWER | _THOUGHT, _ASKED_AGAIN, _LAST]},
    "reasoning in each turn": {"messages": [_SYSTEM, _ASKED, _ANSWER | _THOUGHT, _ASKED_AGAIN, _LAST | _THOUGHT]},
    "inline reasoning in each turn": {"messages": [_ASKED, _INLINE, _ASKED_AGAIN, _INLINE]},
    "tool call": {"messages": [_ASKED, _turn("assistant", None, tool_calls=[_call(1)])], "tools": _TOOLS},
    "tool reply": {
        "messages": [_SYSTEM, _ASKED, _turn("assistant", "", tool_calls=[_call(1)]), _reply(1), _LAST],
        "tools": _TOOLS,
    },
    "text and calls": {
        "messages": [_ASKED, _ANSWER | {"tool_calls": [_call(1), _call(2)]}, _reply(1), _reply(2), _LAST],
        "tools": _TOOLS,
    },
    "text beside each call": {
        "messages": [
            _ASKED,
            _ANSWER | {"tool_calls": [_call(1)]},
            _reply(1),
            _ANSWER | {"tool_calls": [_call(2)]},
            _reply(2),
            _LAST,
        ],
        "tools": _TOOLS,
    },
    "agent": {
        "messages": [
            *(_ASKED, _turn("assistant", "", tool_calls=[_call(1)], **_THOUGHT), _reply(1)),
            *(_turn("assistant", "", tool_calls=[_call(2)]), _reply(2), _ANSWER, _ASKED_AGAIN, _LAST),
        ],
        "tools": _TOOLS,
    },
}


def rendered(source: str, chat: dict[str, Any], **options: Any) -> str | None:
    """Render a chat with transformers, on Isotron's fixed date. Multimodal templates get the content as parts."""
    source = re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda call: repr(_DATE.strftime(call[2])), source)
    options |= {"chat_template": source, "tools": chat.get("tools"), "tokenize": False, **chat.get("kwargs", {})}
    as_parts = [
        turn | {"content": [{"type": "text", "text": turn["content"]}]} if "content" in turn else turn
        for turn in chat["messages"]
    ]
    for messages in (chat["messages"], as_parts):
        try:
            text = _TOKENIZER.backend.apply_chat_template(messages, **options)
        except Exception:
            continue
        if "given_first" in text and "'type': 'text'" not in text:
            return text
    return None


def marked(source: str, chat: dict[str, Any]) -> str | None:
    """Render a chat with a marker character at each of the template's generation marks."""

    def visible(mark: re.Match[str]) -> str:
        return f"{{%{mark[1]} if true %}}{_CLOSE if mark[2] else _OPEN}{{% endif {mark[3]}%}}"

    return rendered(_MARK.sub(visible, source), chat) if _MARK.search(source) else None


def masked_characters(text: str) -> list[tuple[str, bool]]:
    """Pair each character except whitespace with whether it is between the marks."""
    is_inside = False
    characters = []
    for character in text:
        if character in (_OPEN, _CLOSE):
            is_inside = character == _OPEN
        elif not character.isspace():
            characters.append((character, is_inside))
    return characters


def verdict(source: str, reference: str | None, chat: dict[str, Any]) -> tuple[str, str]:
    """Compare Isotron's mask with the reference, and return the outcome with its details."""
    text = rendered(source, chat)
    if text is None:
        return "transformers fails", ""
    # A template that ends a turn of tool calls only after a content is given an empty one.
    filled = chat | {"messages": [{"content": ""} | turn for turn in chat["messages"]]}
    if (ended := rendered(source, filled)) and ended.startswith(text) and ended[len(text) :].strip():
        chat, text = filled, ended
    _TOKENIZER.backend.chat_template = source
    try:
        piece = Chat(_TOKENIZER).piece(_conversation(chat))
    except BadRecordError as error:
        is_lossy = set(_WORD.findall(json.dumps(chat).replace("\\n", " "))) - set(_WORD.findall(text))
        return "refused: the template drops a part" if is_lossy else "refused", str(error)
    ours = piece.text
    for start, stop in reversed(piece.spans):
        ours = f"{ours[:start]}{_OPEN}{ours[start:stop]}{_CLOSE}{ours[stop:]}"
    theirs = reference and marked(reference, chat)
    if piece.text != text:
        return "wrong", f"{piece.text!r}\n    {text!r}"
    if theirs and theirs.replace(_OPEN, "").replace(_CLOSE, "") == text:
        is_right = masked_characters(ours) == masked_characters(theirs)
        # Where thinking is off by default, the marks treat the reasoning as a part of the prompt.
        with_reasoning = re.sub(f"(<think>[^<]*said_thought[^<]*</think>\\s*){_OPEN}", f"{_OPEN}\\1", theirs)
        if not is_right and masked_characters(ours) == masked_characters(with_reasoning):
            return "right by the marks, with the reasoning that they leave out", ""
        return "right by the marks" if is_right else "wrong", f"{_shown(ours)}\n    {_shown(theirs)}"
    return "right by the words" if _keeps_to_the_words(ours, source, chat) else "wrong", _shown(ours)


def served_verdict(source: str, chat: dict[str, Any]) -> tuple[str, str]:
    """Check the sequences that are trained, and return the outcome with its details."""
    if rendered(source, chat) is None:
        return "transformers fails", ""
    _TOKENIZER.backend.chat_template = source
    conversation = _conversation(chat)
    ours = Chat(_TOKENIZER)
    try:
        pieces = ours.pieces(conversation)
    except BadRecordError as error:
        is_lossy = re.search("drops the|no place|leaves out", str(error))
        return "refused: the template drops a part" if is_lossy else "refused", str(error)
    ends = (*ours.end_markers(conversation), _TOKENIZER.backend.eos_token)
    answers = [(piece.text[:start], piece.text[start:stop]) for piece in pieces for start, stop in piece.spans]
    details = "\n    ".join(_shown(f"{before}{_OPEN}{answer}{_CLOSE}") for before, answer in answers)
    for index, turn in enumerate(chat["messages"]):
        if turn["role"] != "assistant":
            continue
        prompt = rendered(source, chat | {"messages": chat["messages"][:index]}, add_generation_prompt=True)
        # A greeting has none. Nor has an answer that Gemma 4 joins to the text that it writes after a tool's reply.
        if prompt is None or re.search(r"given_reply\d[^\n]*said_first[^\n]*\s*$", prompt):
            continue
        history = split_prefill(prompt)[0].rstrip()
        found = [
            answer
            for before, answer in answers
            if (before + answer).startswith(history) and not _WORD.search(before[len(history) :])
            if len(before) >= len(history)
        ]
        words = set(_WORD.findall(json.dumps(turn).replace("\\n", " ")))
        if turn.get("tool_calls"):  # Some templates have no place for the text beside a call, or put it later.
            words -= set(_WORD.findall(turn.get("content") or ""))
        if not any(words <= set(_WORD.findall(answer)) for answer in found):
            return "wrong", f"turn {index + 1} does not follow its prompt\n    {details}"
        if not any(end.strip() in answer for answer in found for end in ends):
            return "wrong", f"turn {index + 1} does not end with one of {ends}\n    {details}"
    return f"as served, in {'one sequence' if len(pieces) == 1 else 'several sequences'}", details


def _conversation(chat: dict[str, Any]) -> Conversation:
    fields = {"messages": chat["messages"], "tools": chat.get("tools"), "chat_template_kwargs": chat.get("kwargs")}
    return read_conversation(Record("", fields))


def _keeps_to_the_words(ours: str, source: str, chat: dict[str, Any]) -> bool:
    stretches = re.split(f"[{_OPEN}{_CLOSE}]", ours)
    given = " ".join(stretches[::2])
    said = " ".join(stretches[1::2])
    first = next(index for index, turn in enumerate(chat["messages"]) if turn["role"] == "assistant")
    prompt = rendered(source, chat | {"messages": chat["messages"][:first]}, add_generation_prompt=True) or ""
    starts_in_prompt = "".join(stretches).startswith(prompt) and len(stretches[0]) < len(prompt)
    return "said_" not in given and "given_" not in said and not starts_in_prompt


def _shown(text: str) -> str:
    return repr(text[max(text.find("given_first") - 20, 0) :].replace(_OPEN, "[[").replace(_CLOSE, "]]"))


def sweep(folder: Path) -> Iterator[tuple[str, str, str, str, str]]:
    for path in sorted(folder.glob("*.jinja")):
        twin = path.with_name(f"{path.stem.removesuffix('_training')}_training.jinja")
        reference = twin.read_text("utf-8") if twin.exists() else None
        for name, chat in CHATS.items():
            yield "masks", path.stem, name, *verdict(path.read_text("utf-8"), reference, chat)
            yield "sequences", path.stem, name, *served_verdict(path.read_text("utf-8"), chat)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="of .jinja files; by default those of the installed trl")
    parser.add_argument("--show", nargs="*", default=["wrong", "refused"], help="the verdicts to list")
    options = parser.parse_args()
    trl = find_spec("trl")
    if options.folder is None and (trl is None or trl.origin is None):
        parser.error("Install the bench extra, or name a --folder.")
    folder = options.folder or Path(trl.origin).parent / "chat_templates"
    tally: Counter[tuple[str, str]] = Counter()
    for check, template, chat, outcome, details in sweep(folder):
        tally[check, outcome] += 1
        if outcome in options.show:
            print(f"{check} {outcome}: {template}, {chat}\n    {details}")
    print(f"{len(list(folder.glob('*.jinja')))} templates, {len(CHATS)} chats")
    for (check, outcome), count in sorted(tally.items()):
        print(f"{count:6,}  {check}: {outcome}")
    raise SystemExit(any(outcome == "wrong" for _, outcome in tally))


if __name__ == "__main__":
    main()
