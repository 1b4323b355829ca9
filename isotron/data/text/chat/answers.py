"""Finds each answer in a rendered conversation, from the end of its generation prompt through its end marker.

Both boundaries are found by rendering a few turns around the answer, so the cost is linear in the number of turns.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator

from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.anchors import Anchor, RenderedChat
from isotron.data.text.chat.conversation import SYSTEM_ROLES
from isotron.data.text.chat.template import PREFILL
from isotron.data.text.piece import Piece, Span


class AnswerFinder:
    """Finds the supervised spans in one rendering of a conversation."""

    def __init__(self, chat: RenderedChat) -> None:
        conversation, self._template, self._anchored, self._text, self._places, self._repeated = chat
        self._turns = conversation.turns
        self._marks = chat.template.marks
        self._open_until: int | None = None
        """The end of the latest answer, if the template wrote no end marker because the next answer continues it."""
        self._in_order = list(self._places)
        self._positions = list(self._places.values())

    def piece(self) -> Piece:
        """Mark the supervised answers. With a built-in template, each starts at its own text and not at its header."""
        marked = sorted(self._weighted_spans())
        piece = Piece(self._text, spans=[span for span, _ in marked], excluded=sorted(self._excluded()))
        return piece.weighted([weight for _, weight in marked])

    def _weighted_spans(self) -> Iterator[tuple[Span, float]]:
        for index, context in self._contexts():
            if self._turns[index].supervised:
                yield from ((span, self._turns[index].weight) for span in self._spans_of(index, context))
            else:
                self._open_until = None

    def _excluded(self) -> Iterator[Span]:
        """Yield the parts of supervised answers that the record excludes from the loss."""
        for index, turn in enumerate(self._turns):
            for part, ranges in turn.excluded.items() if turn.supervised else ():
                anchors = self._kept(index, part)
                if not anchors or not ranges:
                    continue
                text = turn.texts[part]
                shift = self._places[anchors[-1]] - anchors[-1].offset
                for start, stop in ranges:
                    start += len(text[start:stop]) - len(text[start:stop].lstrip())
                    excerpt = text[start:stop].rstrip()
                    if not self._text.startswith(excerpt, max(start + shift, 0)):
                        raise BadRecordError(
                            f"turn {index + 1} has a part that is not to be trained on, but {self._template.name} "
                            "rewrites that text. Give reasoning in the field reasoning_content."
                        )
                    yield start + shift, start + shift + len(excerpt)

    def _contexts(self) -> Iterator[tuple[int, list[int]]]:
        """Yield each answer with the turns that affect its opening: system prompt, question and latest tool call."""
        system = [0] if self._turns[0].role in SYSTEM_ROLES else []
        question: list[int] = []
        since: list[int] = []
        for index, turn in enumerate(self._turns):
            if turn.role == "assistant":
                yield index, [*system, *question, *since]
                since = [index]
            elif turn.role == "user":
                question = [index]
                since = []
            elif [index] != system:
                since.append(index)

    def _spans_of(self, index: int, context: list[int]) -> Iterator[Span]:
        turn = self._turns[index]
        anchors = self._kept(index)
        start = self._start_of(index, context)
        # A function's name may recur in its reply. But if a text appears twice, the answer's copy is unknown.
        if start is None or any(each in self._repeated and each.part != "tool_calls" for each in anchors):
            raise self._unclear(index)

        # Gemma 4 puts the tools' replies between a turn's calls and its text.
        limit = self._next_other_turn(index, start)
        later = [anchor for anchor in anchors if self._places[anchor] > limit]
        anchors = anchors[: len(anchors) - len(later)]
        if (later and not (anchors and turn.tool_calls)) or (anchors and self._places[anchors[0]] < start):
            raise self._unclear(index)
        if turn.tool_calls:
            yield start, self._end_of_calls(index, context, anchors, limit)
        else:
            yield start, self._end_of_text(index, self._content_end(anchors[-1]) if anchors else start)
        if later:
            yield self._content_start(later[0]), self._end_of_text(index, self._content_end(later[-1]))

    def _start_of(self, index: int, context: list[int]) -> int | None:
        anchors = self._kept(index)
        open_until, self._open_until = self._open_until, None
        if not (self._template.is_built_in and anchors) and (start := self._after_prompt(index, context)) is not None:
            return start
        if open_until is not None:
            header = self._marks.header
            return open_until + len(header) if self._is_at(open_until, header) else open_until
        # The header is specific to this turn, with a name or a number in it. Only plain text can still be located.
        is_plain = not self._turns[index].tool_calls and not self._kept(index, "reasoning")
        return self._content_start(anchors[0]) if anchors and is_plain else None

    def _after_prompt(self, index: int, context: list[int]) -> int | None:
        """Find the end of that answer's generation prompt, such as ChatML's `assistant`, or return None."""
        try:
            prompt = self._anchored.render(context, add_generation_prompt=True)
        except BadRecordError:  # An answer with no question before it has no prompt, but it has the usual header.
            return self._after_header(index)
        last = next((anchor for anchor in reversed(prompt.places) if anchor in self._places), None)
        if last is None and len(context) < index:  # No anchor is left to align with, so render all earlier turns.
            return self._after_prompt(index, list(range(index)))
        position = self._places[last] if last else 0
        opening = prompt.text[prompt.places[last] if last else 0 :]
        without_prefill = PREFILL.sub("", opening)
        if not without_prefill.endswith(self._marks.header) and self._is_at(position, opening + self._marks.header):
            return position + len(opening + self._marks.header)
        if self._is_at(position, opening):
            return position + len(opening)
        # An answer that does not continue the prefill has written its own.
        for expected in (without_prefill + self._marks.earlier_prefill, without_prefill):
            if self._is_at(position, expected):
                return position + len(expected)
        is_named = "name" in self._turns[index].extras
        header = without_prefill.rstrip()
        return position + len(header) if self._is_at(position, header) and not is_named else None

    def _after_header(self, index: int) -> int | None:
        anchors = self._kept(index)
        found = self._text.rfind(self._marks.header, 0, self._content_start(anchors[0])) if anchors else -1
        if found < 0 or not self._marks.header or self._next_other_turn(index, found) < self._places[anchors[0]]:
            return None
        prefill = self._marks.prefill
        position = found + len(self._marks.header)
        return position + len(prefill) if self._is_at(position, prefill) else position

    def _is_at(self, position: int, text: str) -> bool:
        return self._text.startswith(text, position)

    def _end_of_text(self, index: int, position: int) -> int:
        marks = self._marks
        limit = self._next_other_turn(index, position)
        if index == len(self._turns) - 1:
            if not marks.last_end:
                return max(position, len(self._text.rstrip()))
            found = self._text.find(marks.last_end, position)
            if found < 0:
                raise self._unclear(index)
            return self._through_eos(found + len(marks.last_end))
        pattern = re.compile(re.escape(marks.end) if marks.last_end else marks.opening)
        if end := pattern.search(self._text, position, limit):
            return end.end()
        later = (self._turns[each].role for each in range(index + 1, len(self._turns)))
        if next((role for role in later if role != "tool"), None) == "assistant":  # The template merges them.
            self._open_until = position
            return position
        raise self._unclear(index)

    def _end_of_calls(self, index: int, context: list[int], anchors: list[Anchor], limit: int) -> int:
        """Find the end of tool calls. Arguments can hold anything, so compare with a rendering that ends there."""
        marks = self._marks
        alone = self._anchored.render([*context, index])
        last = next((anchor for anchor in reversed(anchors) if anchor in alone.places), None)
        if last is None:
            raise self._unclear(index)
        position = self._places[last]
        rest = alone.text[alone.places[last] :].rstrip().removesuffix(marks.footer).rstrip()
        moved = [anchor for anchor in self._kept(index, "content") if self._places[anchor] > limit]
        if moved and moved[0] in alone.places and moved[-1] in alone.places:
            start, stop = (alone.places[anchor] - alone.places[last] for anchor in (moved[0], moved[-1]))
            rest = rest[:start] + rest[stop:]
        for expected in (rest, rest.removesuffix(marks.last_end) + marks.end):
            if self._text.startswith(expected, position, limit):
                end = position + len(expected)
                opening = None if marks.last_end else re.compile(rf"\s*(?:{marks.opening})").match(self._text, end)
                return opening.end() if opening else self._through_eos(end)
        raise self._unclear(index)

    def _through_eos(self, end: int) -> int:
        """Extend `end` over a final EOS, which Phi's templates write after the last answer's end marker."""
        eos = self._template.tokenizer.backend.eos_token
        is_closing = eos and self._marks.footer.strip() == eos and self._text[end : end + 256].strip() == eos
        return self._text.rindex(eos) + len(eos) if is_closing else end

    def _content_start(self, first: Anchor) -> int:
        """Find the start of a text, including any tags and whitespace that the template kept before its anchor."""
        position = self._places[first]
        before = self._turns[first.turn].texts.get(first.part, "")[: first.offset]
        kept = next((each for each in (before, before.lstrip()) if self._text.endswith(each, 0, position)), "")
        return position - len(kept)

    def _content_end(self, last: Anchor) -> int:
        position = self._places[last]
        after = self._turns[last.turn].texts.get(last.part, "")[last.offset :]
        kept = next((each for each in (after, after.rstrip()) if self._text.startswith(each, position)), "")
        # Whitespace that the template trimmed may look like the start of its end marker.
        if not self._text.startswith((self._marks.end, self._marks.last_end), position + len(kept)):
            kept = kept.rstrip()
        return position + len(kept)

    def _kept(self, index: int, part: str | None = None) -> list[Anchor]:
        """Return the turn's anchors that appear in the rendered text, in text order."""
        anchors = [each for each in self._anchored.by_turn[index] if each in self._places and part in (None, each.part)]
        return sorted(anchors, key=self._places.__getitem__)

    def _next_other_turn(self, index: int, position: int) -> int:
        """Find where the next text of any other turn starts."""
        for number in range(bisect_right(self._positions, position), len(self._positions)):
            if self._in_order[number].turn != index:
                return self._positions[number]
        return len(self._text)

    def _unclear(self, index: int) -> BadRecordError:
        return BadRecordError(
            f"cannot tell where {self._template.name} puts the answer in turn {index + 1}, and its end. "
            "Name another template in model.data.chat_template, or split the chat there."
        )
