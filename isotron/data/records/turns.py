"""Reads turns and their parts in the formats of OpenAI, Anthropic, ShareGPT, LLaVA, NeMo and other trainers."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from isotron.data.records import notes
from isotron.data.records.loss_marks import take_details, take_switch, take_weight
from isotron.data.records.record import BadRecordError, as_json, as_text, given_keys, plain_name, require_few
from isotron.data.records.tools import read_calls
from isotron.data.text.chat.conversation import PLACEHOLDER, Turn
from isotron.data.text.piece import Span

_CALL = "call"
"""A temporary role. Such a turn becomes a tool call by the assistant."""
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "tool_response", "function_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call", "tool_calls"), _CALL),
    "system": "system",
    "developer": "developer",
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")
_TEXT_EXTRAS = ("name", "label", "tool_call_id")
_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("reasoning", "thinking")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_TEXT_KEYS = ("text", "value", "content", "thinking", "reasoning")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "value", "source")


@dataclass
class Content:
    """The parts of one turn, sorted by kind."""

    is_trained: bool
    """The default for a part that has no mark of its own."""
    texts: dict[str, list[tuple[str, bool]]] = field(default_factory=dict)
    """Each part's text and whether it is trained on, under the keys `content` and `reasoning`."""
    images: list[Any] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    replies: list[dict[str, Any]] = field(default_factory=list)
    """The tool results, which Anthropic's format nests inside the user's turn."""

    def add(self, value: Any, kind: str, what: str) -> None:
        """Add a text or a list of parts. `kind` says whether plain text is content or reasoning."""
        parts = value if isinstance(value, list | tuple) else [value]
        require_few(len(parts), "parts", what=what)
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
            raise BadRecordError(f"{what} has the type {part_type!r}. Isotron reads text, images and tool calls.")

    def _add_text(self, kind: str, text: str, is_trained: bool) -> None:
        parts = self.texts.setdefault(kind, [])
        if self.images and parts and parts[-1][0] == PLACEHOLDER and not text.startswith("\n"):
            parts.append(("\n", is_trained))  # This matches LLaVA's own files and templates.
        parts.append((text, is_trained))


def read_turns(value: Any, name: str, found: set[notes.Note], masked: str | None = None) -> list[Turn]:
    """Read a list of turns. `masked` names the user as NeMo does, and every other speaker is then an assistant."""
    if not isinstance(value, list | tuple) or not value or not all(isinstance(each, Mapping) for each in value):
        raise BadRecordError(f"the field {name!r} should be a list of turns, each with a role and a content.")
    require_few(len(value), "turns", what=f"the field {name!r}")
    turns: list[Turn] = []
    for number, given in enumerate(value, start=1):
        for keys in _speakers_of(given_keys(given)):
            _append(turns, keys, f"turn {number}", found, masked)
        require_few(len(turns), "turns", what=f"the field {name!r}")  # Each tool result is a turn too.
    if masked and not any(turn.role == "user" for turn in turns):
        raise BadRecordError(f"the field 'mask' is {masked!r}, but nobody of that name speaks.")
    return turns


def _speakers_of(keys: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the turns in one object. ms-swift puts a question and its answer in one, keyed by their roles."""
    if not keys.keys() & {"role", "from"}:  # XTuner has the same form under other names.
        keys = {{"input": "user", "output": "assistant"}.get(name, name): value for name, value in keys.items()}
    speakers = [name for name in keys if name in ROLES]
    if keys.keys() & {"role", "from"} or not speakers:
        yield keys
        return
    rest = {name: value for name, value in keys.items() if name not in speakers}
    for speaker in sorted(speakers, key=lambda name: (ROLES[name] == "assistant", ROLES[name] != "system")):
        yield {"role": speaker, "content": keys[speaker], **(rest if ROLES[speaker] == "assistant" else {})}


def _append(turns: list[Turn], keys: dict[str, Any], what: str, found: set[notes.Note], masked: str | None) -> None:
    speaker = as_text(keys.pop("role", None) or keys.pop("from", None), f"the role of {what}")
    role = _role(speaker, what, masked)
    weight = take_weight(keys, what)
    switch = take_switch(keys, what)
    content = _take_content(keys, role, switch is not False, what)
    for reply in content.replies:
        _append(turns, given_keys(reply), what, found, None)
    if content.replies and not content.texts:
        return

    turn = _turn(role, content, keys, what)
    if weight != 1:
        turn = replace(turn, weight=weight)
    if switch is False or any(turn.excluded.values()):
        found.add(notes.MARKED_OFF)
    if turn.role != "assistant" and switch:
        found.add(notes.MARKED_QUESTION)
    if role == _CALL and turns and turns[-1].role == "assistant":
        turns[-1] = _joined(turns[-1], turn, switch, what)
    else:
        turns.append(replace(turn, speaker=speaker) if masked else turn)


def _role(speaker: str, what: str, masked: str | None) -> str:
    role = ROLES.get(speaker.strip().lower())
    if masked and role in (None, "user", "assistant"):
        return "user" if plain_name(speaker) in map(plain_name, masked.split(",")) else "assistant"
    if role is None:
        raise BadRecordError(f"{what} has the role {speaker!r}, but should have system, user, assistant or tool.")
    return role


def _take_content(keys: dict[str, Any], role: str, is_trained: bool, what: str) -> Content:
    content = Content(is_trained)
    if (reasoning := _take_reasoning(keys, what)) is not None:
        content.add(reasoning, "reasoning", what)
    if keys.get("refusal") and not keys.get("content"):  # OpenAI stores refusals separately.
        keys["content"] = keys.pop("refusal")

    value = keys.pop(next(filter(keys.__contains__, ("content", "value", "text")), ""), None)
    if role == _CALL and value is not None:
        if isinstance(value, str) and value.lstrip().startswith("<think>"):  # LLaMA-Factory's way.
            thought, closing, value = value.partition("</think>")
            content.add(thought + closing, "content", what)
        content.calls += read_calls(value, what)
    elif value is not None:
        content.add(as_reply(value, what) if role == "tool" else value, "content", what)
    for name in ("tool_calls", "function_call"):
        content.calls += read_calls(keys.pop(name, None), f"the {name} of {what}")
    if value is None and not content.calls and not content.texts:
        raise BadRecordError(f"the content of {what} is null, but should be text.")
    return content


def _take_reasoning(keys: dict[str, Any], what: str) -> Any:
    """Pop the reasoning text. A boolean under one of its keys is a template's switch, and is left alone."""
    names = [name for name in _REASONING_KEYS if name in keys and not isinstance(keys[name], bool)]
    values = [keys.pop(name) for name in names]
    texts = [value for value in values if value]
    if any(text != texts[0] for text in texts):
        raise BadRecordError(f"{what} has two different texts among {', '.join(_REASONING_KEYS)}.")
    if "reasoning" in names:  # transformers does not copy the other two to this name, so it is kept only if given.
        keys["reasoning"] = ""
    return next(iter(texts or values), None)


def _turn(role: str, content: Content, keys: dict[str, Any], what: str) -> Turn:
    """Build a turn. `keys` holds what is left after the role, the marks and the content were removed."""
    role = "assistant" if role == _CALL else role
    if role != "assistant" and (content.calls or content.text("reasoning")):
        raise BadRecordError(f"{what} has tool calls or reasoning, which only the assistant's turns can have.")
    if media := [name for name in _MEDIA_KEYS if keys.get(name)]:
        raise BadRecordError(f"{what} has the key {media[0]!r}. Put images in its content, or in the field 'images'.")
    excluded = {kind: content.excluded(kind) for kind in content.texts}
    excluded["content"] = [*excluded.get("content", ()), *take_details(keys, content.text("content") or "", what)]
    has_trained_part = any(is_trained for parts in content.texts.values() for _, is_trained in parts)
    if content.calls and has_trained_part and not content.is_trained:
        raise BadRecordError(f"{what} is to be trained on in part, but not its tool calls. Mark the whole turn.")
    extras = {
        name: as_text(value, f"the {name} of {what}") if name in _TEXT_EXTRAS else as_json(value, what)
        for name, value in keys.items()
        if name not in _REASONING_KEYS or not isinstance(value, bool)
    }
    turn = Turn(
        role,
        content.text("content") if role == "assistant" else content.text("content") or "",
        reasoning=content.text("reasoning") if role == "assistant" else None,
        tool_calls=content.calls,
        excluded=excluded,
        images=content.images,
        extras=extras,
    )
    # If all of its text is switched off, so is its end marker.
    lengths = [sum(stop - start for start, stop in excluded.get(kind, ())) for kind in turn.texts]
    is_all_off = 0 < sum(lengths) >= sum(map(len, turn.texts.values())) and not content.calls
    is_trained = (content.is_trained or has_trained_part) and not is_all_off
    return replace(turn, supervised=role == "assistant" and is_trained)


def _joined(before: Turn, call: Turn, switch: bool | None, what: str) -> Turn:
    """Merge a call into the answer or call before it. An unmarked call inherits the first call's mark."""
    is_marked_apart = switch is not None or not before.tool_calls
    if is_marked_apart and call.supervised != before.supervised:
        raise BadRecordError(f"{what} continues the turn before it, but only one of them is to be trained on.")
    if is_marked_apart and call.weight != before.weight:
        raise BadRecordError(f"{what} continues the turn before it, but has another weight.")
    if call.texts:
        raise BadRecordError(f"{what} continues the turn before it, so it cannot start with reasoning.")
    require_few(len(before.tool_calls) + len(call.tool_calls), "calls", what=what)
    return replace(before, tool_calls=[*before.tool_calls, *call.tool_calls])


def as_reply(value: Any, what: str) -> Any:
    """Serialize a tool's JSON result as text, since templates take only text or parts."""
    items = value if isinstance(value, list) else [value]
    part_types = (*_TEXT_TYPES, *_IMAGE_TYPES)
    is_parts = bool(items) and all(isinstance(each, Mapping) and each.get("type") in part_types for each in items)
    is_data = isinstance(value, Mapping | list) and not is_parts
    return json.dumps(as_json(value, what), ensure_ascii=False) if is_data else value
