"""Renders a chat with its template, and supervises exactly the text that the assistant produced."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from isotron.data.records import notes
from isotron.data.records.record import BadRecordError, SettingsError
from isotron.data.text.chat.anchors import RenderedChat, locate_turns, review_arguments
from isotron.data.text.chat.answers import AnswerFinder
from isotron.data.text.chat.conversation import SYSTEM_ROLES, Conversation, Turn
from isotron.data.text.chat.served import ServedChat
from isotron.data.text.chat.template import PREFILL, QUESTION, ChatTemplate
from isotron.data.text.piece import Piece
from isotron.data.text.special_tokens import SpecialTokens, spelt_escapes
from isotron.data.text.tokenizer import Tokenizer


class Chat:
    """Renders conversations for training, with their answers marked, or as generation prompts."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str | None = None,
        name: str = "the tokenizer's chat template",
        kwargs: Mapping[str, Any] | None = None,
        special: SpecialTokens | None = None,
    ) -> None:
        """Use the template `source`, or else the tokenizer's. A conversation's own arguments override `kwargs`."""
        self.source = source
        self._tokenizer = tokenizer
        self._name = name
        self._template_kwargs = {name: value for name, value in (kwargs or {}).items() if value is not None}
        self._special_tokens = special or SpecialTokens(tokenizer, as_text=False)
        # The cache is bounded, because each record may have its own arguments.
        self._template = lru_cache(maxsize=32)(self._new_template)

    def pieces(
        self,
        conversation: Conversation,
        is_too_long: Callable[[str], bool] = lambda _: False,
        keeps_last_turns: bool = False,
    ) -> list[Piece]:
        """Return the sequences in which each answer, with its end marker, follows the prompt that it is served with.

        Most chats are one sequence. `is_too_long` says whether a prompt leaves no room for its answer.
        `keeps_last_turns` keeps the turns after the last answer even where they need a sequence of their own.
        """
        if not any(turn.supervised for turn in conversation.turns):
            return [self.piece(conversation)]
        served = ServedChat(self._rendered(conversation))
        pieces = [piece for piece in served.pieces(is_too_long) if piece.spans or keeps_last_turns]
        return [*(piece._replace(is_branch=True) for piece in pieces[:-1]), pieces[-1]]

    def piece(self, conversation: Conversation) -> Piece:
        """Return exactly the template's text for the whole conversation, with the answers marked."""
        chat = self._rendered(conversation)
        chat.review(range(len(conversation.turns)), last=conversation.closing_answer)
        return AnswerFinder(chat).piece() if any(turn.supervised for turn in conversation.turns) else Piece(chat.text)

    def prompt(self, conversation: Conversation) -> str:
        """Render the generation prompt for the assistant's next answer."""
        chat = self._rendered(conversation, as_prompt=True)
        chat.review(range(len(conversation.turns)))
        return chat.text

    def end_markers(self, conversation: Conversation | None = None) -> tuple[str, ...]:
        """Return the texts at which generation stops: a plain answer's end, and that of tool calls if it differs."""
        marks = self._template_for(conversation or Conversation([])).marks
        return (marks.stop,) if marks.call_end.strip() in marks.stop else (marks.stop, marks.call_end)

    def _rendered(self, conversation: Conversation, as_prompt: bool = False) -> RenderedChat:
        template = self._template_for(conversation)
        return locate_turns(self._prepared(conversation, template), template, as_prompt)

    def _prepared(self, conversation: Conversation, template: ChatTemplate) -> Conversation:
        """Note what the template ignores, and escape special tokens' names in text that the model did not write."""
        review_arguments(conversation, template)
        if any(turn.supervised and turn.is_empty for turn in conversation.turns):
            conversation.notes.add(notes.EMPTY_ANSWER)

        def guarded(value: Any, is_instruction: bool = False) -> Any:
            if isinstance(value, str):
                is_meant = partial(self._is_format_tag, template) if is_instruction else None
                return self._special_tokens.guarded(value, conversation.notes, is_meant)
            if isinstance(value, Mapping):
                return {key: guarded(each, is_instruction) for key, each in value.items()}
            return [guarded(each, is_instruction) for each in value] if isinstance(value, list) else value

        turns = [
            turn
            if turn.role == "assistant"
            else replace(turn, content=guarded(turn.content, turn.role in SYSTEM_ROLES), extras=guarded(turn.extras))
            for turn in conversation.turns
        ]
        tools = guarded(list(conversation.tools), is_instruction=True)
        if turns == list(conversation.turns) and tools == list(conversation.tools):
            return conversation
        prepared = replace(conversation, turns=turns, tools=tools)
        if spelt_escapes(template.render(prepared)) > spelt_escapes(template.render(conversation)):
            raise BadRecordError(
                f"it has a special token's name that {template.name} rewrites, so it cannot be kept as text."
            )
        return prepared

    def _is_format_tag(self, template: ChatTemplate, name: str) -> bool:
        """Tell whether `name` is a tag such as <think>, which a system prompt uses to show the model how to answer.

        The tokenizer does not mark such a tag as special, and it separates no turns.
        """
        if name in self._special_tokens.special_names:
            return False
        exchange = Conversation([QUESTION, Turn("assistant", "!"), QUESTION, Turn("assistant", "!")])
        return bool(PREFILL.fullmatch(name)) or name not in template.render(exchange)

    def _template_for(self, conversation: Conversation) -> ChatTemplate:
        kwargs = {**self._template_kwargs, **conversation.template_kwargs}
        return self._template(bool(conversation.tools), json.dumps(kwargs))

    def _new_template(self, has_tools: bool, kwargs_json: str) -> ChatTemplate:
        """Build the template for these arguments. A tokenizer may have a second template for chats with tools."""
        backend = self._tokenizer.backend
        if self.source is None and backend.chat_template is None:
            raise SettingsError(
                "it is a conversation, but the tokenizer has no chat template. "
                "Name one, as in model.data.chat_template=chatml, or set model.data.chat=true for NeMo's markers."
            )
        try:
            source = self.source or backend.get_chat_template(tools=[] if has_tools else None)
        except ValueError as error:
            raise SettingsError(f"{error} Name one in model.data.chat_template.") from error
        return ChatTemplate(self._tokenizer, source, self._name, json.loads(kwargs_json), self.source is not None)
