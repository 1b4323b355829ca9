"""A conversation, whichever trainer's form it was written in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from isotron.data.records.notes import Note
from isotron.data.text.piece import Span

PLACEHOLDER = "<image>"
"""Where a picture stands in a turn's text."""
SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Turn:
    role: str
    """system, developer, user, assistant or tool."""
    content: str | None
    """None only beside tool calls or reasoning."""
    supervised: bool = False
    reasoning: str | None = None
    tool_calls: Sequence[Mapping[str, Any]] = ()
    """In OpenAI's form, with the arguments as a mapping."""
    excluded: Mapping[str, Sequence[Span]] = field(default_factory=dict)
    """Under `content` and `reasoning`, the characters that the record marks as not to be trained on."""
    images: Sequence[Any] = ()
    """For each picture among its content parts, the picture, or None if that is in the record's own field."""
    speaker: str | None = None
    """The name that NeMo's markers show, if it is not the role."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Its other keys, such as `name` and `tool_call_id`, for the templates that read them."""

    @property
    def texts(self) -> dict[str, str]:
        """Those of its two text attributes that it has."""
        texts = {"reasoning": self.reasoning, "content": self.content}
        return {name: text for name, text in texts.items() if text is not None}

    @property
    def is_empty(self) -> bool:
        return not self.tool_calls and not "".join(self.texts.values()).strip()


@dataclass(frozen=True)
class Conversation:
    turns: Sequence[Turn]
    tools: Sequence[Mapping[str, Any]] = ()
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    notes: set[Note] = field(default_factory=set)
    """Its record's, to which rendering adds."""

    def with_turns(self, turns: Sequence[Turn]) -> Self:
        return replace(self, turns=turns)

    @property
    def last_answer(self) -> int | None:
        """The index of the assistant's last turn."""
        return max((index for index, turn in enumerate(self.turns) if turn.role == "assistant"), default=None)

    @property
    def last_question(self) -> int:
        """The index of the user's last turn, or -1."""
        return max((index for index, turn in enumerate(self.turns) if turn.role == "user"), default=-1)

    @property
    def closing_answer(self) -> int | None:
        """The index of the last answer, if it is supervised and no question follows it."""
        last = self.last_answer
        return last if last is not None and last > self.last_question and self.turns[last].supervised else None


def unsupervised(turns: Sequence[Turn]) -> list[Turn]:
    return [replace(turn, supervised=False) for turn in turns]
