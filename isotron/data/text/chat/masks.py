"""A chat's text is what its template renders. All that the assistant produced is supervised, and nothing else."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from isotron.data.records import notes
from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.anchors import locate
from isotron.data.text.chat.answers import AnswerFinder
from isotron.data.text.chat.conversation import Conversation
from isotron.data.text.chat.omissions import review_arguments, review_turns
from isotron.data.text.chat.template import ChatTemplate
from isotron.data.text.chat.turn_marks import TurnMarks, through_first_marker
from isotron.data.text.piece import Piece
from isotron.data.text.special_tokens import SpecialTokens, unescaped
from isotron.data.text.tokenizer import Tokenizer


class Chat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str | None = None,
        name: str = "the tokenizer's chat template",
        kwargs: Mapping[str, Any] | None = None,
        special: SpecialTokens | None = None,
    ) -> None:
        """`source` is a built-in template, by default the tokenizer's. A conversation's own `kwargs` win over these."""
        self.source = source
        self._tokenizer = tokenizer
        self._name = name
        self._template_kwargs = kwargs or {}
        self._special_tokens = special or SpecialTokens(tokenizer, as_text=False)
        # Bounded, because each record may have arguments of its own.
        self._template = lru_cache(maxsize=32)(self._new_template)
        self._marks_of = lru_cache(maxsize=32)(partial(TurnMarks.of, may_end_in_whitespace=source is not None))

    def piece(self, conversation: Conversation) -> Piece:
        """The whole conversation, with each answer and its end marker supervised."""
        template = self._template_for(conversation)
        conversation = self._prepared(conversation, template)
        anchored, rendering = locate(conversation, template)
        # LLaVA's `plain` template reduces a question to its pictures on purpose.
        review_turns(conversation, template, anchored, rendering, keeps_questions=self.source is None)
        answers = [turn for turn in conversation.turns if turn.supervised]
        if not answers:
            return Piece(rendering.text)

        marks = self._marks_of(template)
        if conversation.turns[-1].supervised and not marks.last_end:
            conversation.notes.add(notes.NO_END_MARKER)
        if any(turn.is_empty for turn in answers):
            conversation.notes.add(notes.EMPTY_ANSWER)
        finder = AnswerFinder(conversation.turns, template, marks, anchored, rendering)
        spans = sorted(finder.spans(from_content=self.source is not None))
        return Piece(rendering.text, spans=spans, excluded=sorted(finder.excluded()))

    def prompt(self, conversation: Conversation) -> str:
        """The text after which the assistant's next answer begins."""
        template = self._template_for(conversation)
        conversation = self._prepared(conversation, template)
        anchored, rendering = locate(conversation, template, as_prompt=True)
        review_turns(conversation, template, anchored, rendering, keeps_questions=self.source is None)
        return rendering.text

    def end_marker(self, conversation: Conversation | None = None) -> str:
        """The text at which generation stops."""
        template = self._template_for(conversation or Conversation([]))
        marks = self._marks_of(template)
        end = marks.last_end or marks.end
        return through_first_marker(template, end) or end

    def _prepared(self, conversation: Conversation, template: ChatTemplate) -> Conversation:
        review_arguments(conversation, template)
        turns = [
            replace(turn, content=self._special_tokens.guarded(turn.content or "", conversation.notes))
            if turn.role in ("user", "tool")
            else turn
            for turn in conversation.turns
        ]
        guarded = conversation.with_turns(turns)
        if turns != list(conversation.turns) and unescaped(template.render(guarded)) != template.render(conversation):
            raise BadRecordError(f"it has a special token's name that {template.name} reads, so it cannot stay text.")
        return guarded

    def _template_for(self, conversation: Conversation) -> ChatTemplate:
        kwargs = {**self._template_kwargs, **conversation.template_kwargs}
        return self._template(bool(conversation.tools), json.dumps(kwargs))

    def _new_template(self, has_tools: bool, kwargs_json: str) -> ChatTemplate:
        """A tokenizer may have a second template for conversations with tools."""
        backend = self._tokenizer.backend
        if self.source is None and backend.chat_template is None:
            raise BadRecordError(
                "it is a conversation, but the tokenizer has no chat template. "
                "Name one in model.data.chat_template, or set model.data.chat=true for NeMo's markers."
            )
        try:
            source = self.source or backend.get_chat_template(tools=[] if has_tools else None)
        except ValueError as error:
            raise BadRecordError(f"{error} Name one in model.data.chat_template.") from error
        return ChatTemplate(self._tokenizer, source, self._name, json.loads(kwargs_json))
