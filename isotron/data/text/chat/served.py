"""Formats a chat so that each answer follows the exact prompt that it would be generated from.

Many templates write a turn differently once others follow it. Qwen3's drops its reasoning, and Mistral's moves the
system prompt and tools to the latest question. No single text then has every answer in its own context, so the chat
becomes several sequences that start alike.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.anchors import RenderedChat, locate_turns
from isotron.data.text.chat.answers import AnswerFinder
from isotron.data.text.chat.conversation import Conversation, Turn, unsupervised
from isotron.data.text.chat.template import split_prefill
from isotron.data.text.piece import Piece

OPENING = "<think>"
CLOSING = "</think>"
_INLINE = re.compile(rf"(?:\s*{OPENING})?(.*{CLOSING}\s*)", re.DOTALL)
_EMPTY = re.compile(rf"(?:\s*{OPENING})?\s*{CLOSING}\s*")


class ServedChat:
    def __init__(self, whole: RenderedChat) -> None:
        """Wrap a rendered conversation, which must have at least one supervised answer."""
        self._whole = whole
        self._conversation = whole.conversation
        self._turns = whole.conversation.turns
        self._template = whole.template
        self._marks = whole.template.marks
        self._roles = [*(turn.role for turn in self._turns), None]
        """The turns' roles, followed by None, which also serves as the role before the first turn."""
        self._answers = list(self._first_turns_of_answers())

    def pieces(self, is_too_long: Callable[[str], bool]) -> list[Piece]:
        """Return a piece for each sequence, in the chat's order. Each answer is supervised in exactly one of them."""
        if all(map(self._matches_whole_chat, self._representative_answers())):
            with suppress(BadRecordError):  # A part that the whole chat loses may survive if its answer comes last.
                last = self._conversation.closing_answer
                self._whole.review(range(len(self._turns)), are_answers_trained=True, last=last)
                return [self._closed_piece(self._whole)]
        pieces: list[Piece] = []
        for piece in self._each_alone(is_too_long):
            if pieces and self._continues(piece.text, pieces[-1].text):
                before = pieces.pop()
                excluded = [*before.excluded, *piece.excluded]
                weights = [*before.span_weights, *piece.span_weights]
                piece = piece._replace(spans=[*before.spans, *piece.spans], excluded=excluded).weighted(weights)
            pieces.append(piece)
        return pieces

    def _representative_answers(self) -> list[int]:
        """Return the first and the last answer of each kind.

        Templates treat turns by their kind, and checking them all would cost the square of a chat's length.
        """
        last_question = self._conversation.last_question
        by_kind: dict[object, list[int]] = {}
        for index in self._answers:
            turn = self._turns[index]
            parts = bool(turn.reasoning), bool(turn.content), "</" in (turn.content or ""), min(len(turn.tool_calls), 2)
            kind = self._roles[index - 1], self._roles[index + 1], index > last_question, parts
            by_kind.setdefault(kind, []).append(index)
        return sorted({index for indices in by_kind.values() for index in (indices[0], indices[-1])})

    def _matches_whole_chat(self, index: int) -> bool:
        """Tell whether the whole chat renders that answer and its prompt as it would if nothing followed them."""
        if not self._has_history(self._whole.text, self._prompt(index)):
            return False
        try:
            own = self._up_to(index)
            if len(own.turns) == len(self._turns):
                return True
            return self._continues(self._whole.text, self._template.render(own).rstrip() + self._closing(own.turns[-1]))
        except BadRecordError:  # Some templates refuse a greeting that no question follows.
            return True

    def _continues(self, text: str, earlier: str) -> bool:
        return text.startswith(earlier.rstrip().removesuffix(self._marks.footer).rstrip())

    def _each_alone(self, is_too_long: Callable[[str], bool]) -> Iterator[Piece]:
        """Yield a piece for each answer, and one for the turns after the last answer.

        An answer whose prompt alone is too long would be cut off, and is left out. Prompts only grow until the next
        question, where the template may drop reasoning, and they grow from one question to the next.
        """
        *earlier, last = self._answers
        checked_length = 0
        is_skipping = False
        for index in earlier:
            follows_a_question = self._roles[index - 1] == "user"
            if is_skipping and not follows_a_question:
                continue
            piece = self._alone(index)
            yield piece
            prompt = piece.text[: piece.spans[0][0]]
            if is_skipping or len(prompt) > 2 * checked_length:  # Each check tokenizes, so they are spaced out.
                checked_length = len(prompt)
                is_skipping = is_too_long(prompt)
                if is_skipping and follows_a_question:
                    break
        yield self._alone(last)
        if later := range(self._last_turn_of(last) + 1, len(self._turns)):
            self._whole.review(later)
            yield Piece(self._whole.text)

    def _alone(self, index: int) -> Piece:
        """Return that answer's generation prompt, followed by the answer as the template writes it when it is last."""
        own = self._up_to(index)
        chat = locate_turns(own, self._template)
        prompt = self._prompt(index)
        prefill = split_prefill(prompt or "")[1]
        reasoning = None
        if chat.lost_part(index) == "reasoning" and (CLOSING in self._template.tags or OPENING in prefill):
            # DeepSeek-R1's template drops even the last answer's reasoning, although the model writes it.
            reasoning, answer = split_reasoning(own.turns[index])
            own = own.with_turns([*own.turns[:index], answer, *own.turns[index + 1 :]])
            chat = locate_turns(own, self._template)
        chat.review(range(index, len(own.turns)), are_answers_trained=True, last=self._conversation.closing_answer)

        has_its_prompt = self._has_history(chat.text, prompt)
        if has_its_prompt:
            chat.review(range(index))
        piece = self._closed_piece(chat)
        if not has_its_prompt:
            piece = self._after_its_prompt(piece, index, chat)
        return piece if reasoning is None else with_reasoning(piece, reasoning, prefill)

    def _after_its_prompt(self, piece: Piece, index: int, chat: RenderedChat) -> Piece:
        """Replace the text before the answer's header with that of the generation prompt."""
        prompt = locate_turns(self._conversation.with_turns(self._turns[:index]), self._template, as_prompt=True)
        prompt.review(range(index))
        start = piece.spans[0][0]
        last = next((each for each in reversed(prompt.places) if chat.places.get(each, start + 1) <= start), None)
        prompt_stop, piece_start = (prompt.places[last], chat.places[last]) if last else (0, 0)
        header = self._marks.header
        headers = prompt.text.rfind(header, prompt_stop), piece.text.rfind(header, piece_start, start)
        if header.strip() and min(headers) >= 0:
            prompt_stop, piece_start = headers
        return piece.excerpt(piece_start, len(piece.text)).after(prompt.text[:prompt_stop])

    def _up_to(self, index: int) -> Conversation:
        """Return the chat up to the end of that answer, with the earlier turns unsupervised."""
        own = self._turns[index : self._last_turn_of(index) + 1]
        return self._conversation.with_turns([*unsupervised(self._turns[:index]), *own])

    def _last_turn_of(self, index: int) -> int:
        """Return the last turn that the template writes as a part of that answer, which is usually the answer's own.

        Gemma 4 writes the tools' replies between a turn's calls and its text, and continues with the next answer.
        """
        roles = self._roles
        while roles[index + 1] == "tool" and max(self._places(index), default=0) > min(
            self._places(index + 1), default=len(self._whole.text)
        ):
            while roles[index + 1] == "tool":
                index += 1
            if roles[index + 1] == "assistant":
                index += 1
        return index

    def _first_turns_of_answers(self) -> Iterator[int]:
        done = -1
        for index, turn in enumerate(self._turns):
            if turn.supervised and index > done:
                yield index
                done = self._last_turn_of(index)

    def _places(self, index: int) -> list[int]:
        places = self._whole.places
        anchors = self._whole.anchored.by_turn[index]
        return [places[each] for each in anchors if each in places and each not in self._whole.repeated]

    def _prompt(self, index: int) -> str | None:
        """Return the generation prompt of that answer, or None if it has none, as a greeting may not."""
        with suppress(BadRecordError):
            return self._template.render(self._conversation.with_turns(self._turns[:index]), add_generation_prompt=True)
        return None

    def _has_history(self, text: str, prompt: str | None) -> bool:
        """Tell whether `text` starts with `prompt`, up to its header. An answer may have its own header or prefill."""
        return prompt is None or text.startswith(split_prefill(prompt)[0].removesuffix(self._marks.header).rstrip())

    def _closed_piece(self, chat: RenderedChat) -> Piece:
        """Mark the answers, and add the model's stop token if the template writes it only to open the next turn."""
        piece = AnswerFinder(chat).piece()
        last_turn = chat.conversation.turns[-1]
        if not last_turn.supervised or not (closing := self._closing(last_turn)):
            return piece
        *spans, (start, stop) = piece.spans
        return piece._replace(text=piece.text[:stop] + closing, spans=[*spans, (start, stop + len(closing))])

    def _closing(self, last_turn: Turn) -> str:
        if self._marks.last_end or last_turn.role != "assistant":
            return ""
        return (self._marks.call_end if last_turn.tool_calls else "") or self._marks.end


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
    return rest._replace(spans=spans, excluded=[*reasoning.excluded, *rest.excluded], weights=answer.weights)
