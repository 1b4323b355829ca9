"""Reads preference pairs in the formats of TRL, LLaMA-Factory, axolotl, ms-swift and OpenAI."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from os.path import commonprefix

from isotron.data.records.formats import (
    PROMPT,
    Formatted,
    RecordFormats,
    prompt_field,
    question_turns,
    with_last_answer_only,
)
from isotron.data.records.messages import as_turns, conversation_field, in_context, turns_of
from isotron.data.records.reading import Need
from isotron.data.records.record import BadRecordError, MissingFieldError, Record
from isotron.data.text.chat.conversation import Conversation, Turn, unsupervised
from isotron.errors import IsotronError

_SIDES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("chosen_messages", "rejected_messages"),
    ("preferred_output", "non_preferred_output"),
)
PAIR_NEEDS: Sequence[Need] = (PROMPT, *(Need(names[0], "text", names) for names in zip(*_SIDES, strict=True)))
_NO_PROMPT = "it has no field 'prompt', and its two sides start differently."


def read_pair(record: Record, formats: RecordFormats) -> list[Formatted]:
    """Return the chosen side and the rejected side. Each includes the prompt, which carries no loss."""
    if not formats.goes_by_fields:
        if formats.template.label != "chosen":
            raise IsotronError(
                f"For pairs, {formats.key} must end with {{chosen}}. The rejected one takes its place too."
            )
        return [formats.template.fill(record, label=side) for side in _SIDES[0]]
    record = _flattened(record)
    sides = next((names for names in _SIDES if record.first_of(names[0])), None)
    rejected = record.first_of("rejected_response", "rejected_messages")
    if sides is None and rejected:
        return _read_swift_pair(record, rejected)
    sides = sides or _SIDES[0]
    values = [as_turns(record.require(side, "a preference pair")) for side in sides]
    prompt = prompt_field(record, sides[0])
    if any(isinstance(value, list) for value in values):
        return _conversations(record, prompt, [turns_of(record, side, "assistant") for side in sides])
    if remembered := formats.remembered_for(record):
        return [remembered.fill(record, label=side) for side in sides]
    if prompt:
        return [_judged(formats.exchange(record, prompt, side)) for side in sides]
    return with_implicit_prompt(record, formats, sides)


def _flattened(record: Record) -> Record:
    """Lift the messages and the tools out of `input`, where OpenAI's format nests them."""
    nested = record.peek("input")
    if not isinstance(nested, Mapping) or "messages" not in nested:
        return record
    record.get("input")
    return replace(record, fields={**record.fields, "input": None, **nested})


def _read_swift_pair(record: Record, rejected: str) -> list[Formatted]:
    """Read ms-swift's format, in which the record itself is the chosen side."""
    if name := conversation_field(record):
        chosen = turns_of(record, name, "assistant")
    elif prompt := prompt_field(record, "response"):
        record.require("response", "a preference pair")
        chosen = [*question_turns(record, prompt), *turns_of(record, "response", "assistant")]
    else:
        raise BadRecordError(f"it has {rejected!r}, but no messages with the chosen answer.")
    other = turns_of(record, rejected, "assistant")
    if rejected == "rejected_response":  # It replaces everything after the last question.
        questions = [index for index, turn in enumerate(chosen) if turn.role == "user"]
        other = [*chosen[: max(questions, default=-1) + 1], *other]
    return _conversations(record, None, [chosen, other])


def _conversations(record: Record, prompt_name: str | None, sides: Sequence[list[Turn]]) -> list[Formatted]:
    """Build both conversations. If the two sides start with the same turns, those are the prompt."""
    pairs = zip(sides[0][:-1], sides[1][:-1], strict=False)
    shared = [turn for turn, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    prompt: list[Turn] = []
    has_question = any(turn.role == "user" for turn in shared)
    if prompt_name and (not has_question or isinstance(as_turns(record.peek(prompt_name)), list)):
        prompt = question_turns(record, prompt_name)
        if prompt in sides or (shared and prompt == shared[: len(prompt)]):
            prompt = []
    if not prompt and not shared:
        raise MissingFieldError(record, "prompt", _NO_PROMPT)
    context = in_context(record, [*prompt, *shared])
    earlier = unsupervised(context.turns)
    return [context.with_turns([*earlier, *side[len(shared) :]]) for side in sides]


def with_implicit_prompt(record: Record, formats: RecordFormats, sides: Sequence[str]) -> list[Formatted]:
    texts = [record.text(side, "") for side in sides]
    prompt = commonprefix([text[:-1] for text in texts])  # noqa: RUF071
    prompt = prompt[: max(prompt.rfind(" "), prompt.rfind("\n"), 0)] or prompt  # Never split inside a word.
    if not prompt:
        raise MissingFieldError(record, "prompt", _NO_PROMPT)
    return [formats.joined(prompt, text[len(prompt) :], side) for side, text in zip(sides, texts, strict=True)]


def _judged(side: Formatted) -> Formatted:
    if isinstance(side, Conversation) and side.turns[-2].role == "assistant":
        raise BadRecordError("its prompt ends with an answer, so the chosen and the rejected one would follow that.")
    return with_last_answer_only(side)
