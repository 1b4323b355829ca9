"""Puts an answer's reasoning back where a template drops it even from the last answer, as DeepSeek-R1's does."""

import re
from dataclasses import replace

from isotron.data.text.chat.conversation import Turn
from isotron.data.text.chat.turn_marks import split_prefill
from isotron.data.text.piece import Piece

OPENING = "<think>"
CLOSING = "</think>"
_INLINE = re.compile(rf"(?:\s*{OPENING})?(.*{CLOSING}\s*)", re.DOTALL)
_EMPTY = re.compile(rf"(?:\s*{OPENING})?\s*{CLOSING}\s*")


def split_reasoning(turn: Turn) -> tuple[Piece, Turn]:
    """Return the reasoning, and the turn without it. Reasoning from the content keeps its closing tag."""
    content = Piece(turn.content or "", excluded=turn.excluded.get("content", ()))
    if turn.reasoning or not (inline := _INLINE.match(content.text)):
        reasoning = Piece(turn.reasoning or "", excluded=turn.excluded.get("reasoning", ()))
        return reasoning, replace(turn, reasoning=None, excluded={"content": content.excluded})
    rest = content.excerpt(inline.end(), len(content.text))
    return content.excerpt(*inline.span(1)), replace(turn, content=rest.text, excluded={"content": rest.excluded})


def with_reasoning(answer: Piece, reasoning: Piece, prefill: str) -> Piece:
    """Insert `reasoning` at the start of the supervised text of `answer`, whose generation prompt ends in `prefill`."""
    (start, stop), *later_spans = answer.spans
    prompt = split_prefill(answer.text[:start])[0]
    if empty := _EMPTY.match(answer.text, start, stop):  # The template has written empty reasoning of its own.
        start = empty.end()
    if not reasoning.text.rstrip().endswith(CLOSING):
        line_break = "\n" if "\n" in prefill or not prefill else ""
        reasoning = reasoning._replace(text=reasoning.text + line_break + CLOSING + 2 * line_break).after(line_break)

    if prefill.rstrip().endswith(OPENING):
        prompt += prefill
        if prefill != prefill.rstrip():
            reasoning = reasoning.excerpt(len(reasoning.text) - len(reasoning.text.lstrip()), len(reasoning.text))
    else:
        reasoning = reasoning.after(OPENING)
    reasoning = reasoning.after(prompt)
    shift = len(reasoning.text) - start
    rest = answer.excerpt(start, len(answer.text)).after(reasoning.text)
    spans = [(len(prompt), stop + shift), *((first + shift, end + shift) for first, end in later_spans)]
    return rest._replace(spans=spans, excluded=[*reasoning.excluded, *rest.excluded])
