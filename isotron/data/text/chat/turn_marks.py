"""Finds the text that a template writes before and after an answer, by rendering probe conversations."""

import re
from contextlib import suppress
from dataclasses import dataclass

from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.conversation import Conversation, Turn
from isotron.data.text.chat.template import PROBE, QUESTION, TAG, ChatTemplate

PREFILL = re.compile(r"(?:[<\[][^<>\[\]\s]*(?:think|thought|reason|channel)[^<>\[\]\s]*[>\]]\w*\s*)+$", re.IGNORECASE)
"""The part of a generation prompt that opens the reasoning for the model, or closes it at once."""
OPENING_TOKEN = re.compile(r"<\|\w+\|>")
"""The token that opens the next turn, which is what ends an answer in GLM's templates."""
_MAX_PREFILL_LENGTH = 256


@dataclass(frozen=True)
class TurnMarks:
    header: str
    """The text that opens an answer. Some templates write it even where their generation prompt lacks it."""
    prefill: str
    """The text that follows the header in a generation prompt."""
    earlier_prefill: str
    """The text that replaces the prefill after an earlier question. An answer without a question lacks it."""
    end: str
    """The text that ends an answer if another turn follows."""
    last_end: str
    """The text that ends the final answer. It is empty if only the next turn's opening ends an answer."""
    footer: str
    """The text that follows `last_end`."""
    call_end: str
    """The marker that ends a turn of tool calls, such as <|observation|> or <|call|>. It may be empty."""
    stop: str
    """The text at which the generation of a plain answer stops."""

    @classmethod
    def of(cls, template: ChatTemplate, may_end_in_whitespace: bool) -> "TurnMarks":
        answer = Turn("assistant", PROBE)
        before, found, after_last = template.render(Conversation([QUESTION, answer])).rpartition(PROBE)
        if not found:
            raise BadRecordError(f"{template.name} leaves out an answer.")
        after = template.render(Conversation([QUESTION, answer, QUESTION, Turn("assistant", "!")])).rpartition(PROBE)[2]
        end, last_end = _ends(template, after, after_last if may_end_in_whitespace else after_last.rstrip())
        footer = after_last.removeprefix(last_end).rstrip()
        ends = end, last_end, footer, _call_end(template, last_end, footer), _stop(template, last_end or end)
        return cls(*_header_and_prefill(template, before), _earlier_prefill(template), *ends)

    @property
    def opening(self) -> str:
        """A pattern for the start of the next turn, which ends an answer where `last_end` is empty."""
        return "|".join([OPENING_TOKEN.pattern, *(re.escape(end.strip()) for end in (self.end, self.call_end) if end)])


def split_prefill(prompt: str) -> tuple[str, str]:
    """Return `prompt` without its prefill, and the prefill."""
    prefill = PREFILL.search(prompt, max(len(prompt) - _MAX_PREFILL_LENGTH, 0))
    return (prompt[: prefill.start()], prefill[0]) if prefill else (prompt, "")


def _stop(template: ChatTemplate, end: str) -> str:
    """Return the first marker of `end`, or all of `end` if that marker closes the reasoning too."""
    first = through_first_marker(template, end) or end
    with suppress(BadRecordError):
        parts = template.render(Conversation([QUESTION, Turn("assistant", PROBE, reasoning=PROBE)])).split(PROBE)
        if any(first in between for between in parts[1:-1]):
            return end
    return first


def _call_end(template: ChatTemplate, last_end: str, footer: str) -> str:
    def after_calls(count: int, *later: Turn) -> str:
        calls = [{"id": "123456789", "type": "function", "function": {"name": PROBE, "arguments": {"a": "b"}}}] * count
        text = template.render(Conversation([QUESTION, Turn("assistant", None, tool_calls=calls), *later]))
        return text.partition(PROBE)[2].rstrip().removesuffix(footer).rstrip()

    try:
        alone = after_calls(1)
        if not last_end:
            answered = after_calls(1, Turn("tool", "!"))
            is_extended = alone and answered.startswith(alone)
            return _leading_marker(template, answered.removeprefix(alone)) if is_extended else ""
    except BadRecordError:
        return ""
    tags = TAG.findall(alone)
    if not tags or not alone.endswith(tags[-1]) or tags[-1].startswith(("</", "[/")):
        return ""
    with suppress(BadRecordError):  # A tag that closes each call does not end the turn.
        alone = after_calls(2)
    return tags[-1] if alone.count(tags[-1]) == 1 and alone.endswith(tags[-1]) else ""


def _header_and_prefill(template: ChatTemplate, before_answer: str) -> tuple[str, str]:
    question = template.render(Conversation([QUESTION]))
    prompt = template.render(Conversation([QUESTION]), add_generation_prompt=True)
    if prompt == question:
        return before_answer.removeprefix(question) if before_answer.startswith(question) else "", ""
    opening = prompt.removeprefix(question) if prompt.startswith(question) else ""
    header = PREFILL.sub("", opening)
    return header, opening.removeprefix(header)


def _earlier_prefill(template: ChatTemplate) -> str:
    answer = Turn("assistant", PROBE)
    with suppress(BadRecordError, ValueError):  # Many templates refuse two answers in a row.
        asked, unasked, _ = template.render(Conversation([QUESTION, answer, answer, QUESTION])).split(PROBE)
        if (prefill := PREFILL.search(asked)) and not unasked.endswith(prefill[0]):
            return prefill[0]
    return ""


def _ends(template: ChatTemplate, after: str, after_last: str) -> tuple[str, str]:
    eos = template.tokenizer.backend.eos_token
    if after_last and after.startswith(after_last):
        end = after_last[: after_last.index(eos) + len(eos)] if eos and eos in after_last else after_last
        return end, end
    if not after_last and (opening := _leading_marker(template, after)):
        return opening, ""
    end = through_first_marker(template, after)
    last_end = through_first_marker(template, after_last)
    if not end or not last_end:
        raise NoEndMarkerError(f"{template.name} puts no end marker after an answer.")
    return end, last_end


class NoEndMarkerError(BadRecordError):
    """The template writes nothing that ends an answer."""


def through_first_marker(template: ChatTemplate, text: str) -> str:
    """Return `text` through its first added token or tag, or an empty string if it has neither."""
    first = _first_marker(template, text)
    return text[: first.end()] if first else ""


def _leading_marker(template: ChatTemplate, text: str) -> str:
    """Return the added token or tag that `text` starts with, and the whitespace before it."""
    first = _first_marker(template, text)
    return text[: first.end()] if first and not text[: first.start()].strip() else ""


def _first_marker(template: ChatTemplate, text: str) -> re.Match[str] | None:
    tokens = sorted((each for each in template.tokenizer.backend.get_added_vocab() if each.strip()), key=len)
    return re.search("|".join([*map(re.escape, reversed(tokens)), TAG.pattern]), text)
