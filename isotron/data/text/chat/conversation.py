"""The common form of a conversation, whichever trainer's format it was written in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from isotron.data.records.notes import Note
from isotron.data.text.piece import Span

PLACEHOLDER = "<image>"
"""The placeholder for an image in a turn's text."""
SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Turn:
    role: str
    """One of system, developer, user, assistant and tool."""
    content: str | None
    """The text. It can be None only if the turn has tool calls or reasoning."""
    supervised: bool = False
    reasoning: str | None = None
    tool_calls: Sequence[Mapping[str, Any]] = ()
    """The calls in OpenAI's format, with the arguments as a mapping."""
    excluded: Mapping[str, Sequence[Span]] = field(default_factory=dict)
    """The character spans that the record excludes from the loss, under the keys `content` and `reasoning`."""
    images: Sequence[Any] = ()
    """The image of each image part, or None if that image is in the record's own field."""
    speaker: str | None = None
    """The name that NeMo's markers show, if it is not the role."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Other keys, such as `name` and `tool_call_id`, for the templates that read them."""
    weight: float = 1.0
    """The weight of its supervised tokens in the loss."""

    @property
    def texts(self) -> dict[str, str]:
        """The reasoning and the content by name, leaving out any that is None."""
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
    """The record's notes, to which rendering adds."""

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
