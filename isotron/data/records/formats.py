"""Formats a record as a prompt and an answer, with the user's template or else according to its fields."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from isotron.configs.data import Formatting
from isotron.data.records import notes
from isotron.data.records.columns import template_columns
from isotron.data.records.loss_marks import take_switch, take_weight
from isotron.data.records.messages import (
    CONVERSATION_FIELDS,
    SYSTEM_FIELDS,
    TOOL_FIELDS,
    as_turns,
    conversation_field,
    history_of,
    in_context,
    read_conversation,
    system_of,
    turns_of,
)
from isotron.data.records.reading import Need
from isotron.data.records.record import (
    BadRecordError,
    MissingFieldError,
    Record,
    as_list,
    as_text,
    given_keys,
    plain_name,
    require_few,
)
from isotron.data.text.chat.conversation import Conversation, Turn, unsupervised
from isotron.data.text.piece import Piece
from isotron.data.text.template import PromptTemplate
from isotron.errors import IsotronError

Formatted = list[Piece] | Conversation
"""A conversation, or pieces of text of which the last is the answer."""

INSTRUCTION = "\n\n### Instruction:\n"
_RESPONSE = "\n\n### Response:\n"
_TASK = f"Write a response that appropriately completes the request.{INSTRUCTION}{{instruction}}"
_WITH_INPUT = "Below is an instruction that describes a task, paired with an input that provides further context. "
ALPACA: dict[str | None, str] = {
    None: f"Below is an instruction that describes a task. {_TASK}{_RESPONSE}{{output}}",
    "input": f"{_WITH_INPUT}{_TASK}\n\n### Input:\n{{input}}{_RESPONSE}{{output}}",
    "context": f"{_WITH_INPUT}{_TASK}\n\n### Input:\n{{context}}{_RESPONSE}{{output}}",
}
"""Alpaca's templates, keyed by the field that holds the task's input."""
DEFAULT_TEMPLATE = "{input} {output}"
_COMPLETION_FIELDS = ("prompt", "completion", "chosen", "rejected")
_TEXT_FIELDS = ("instruction", "input", "output", *_COMPLETION_FIELDS)
_OTHER_FIELDS = ("query", "question", "response", "text", "segments", "chosen_response", "chosen_messages")
_ANSWER_FIELDS = ("output", "completion", "response")
_PROMPT_FIELDS = ("prompt", *CONVERSATION_FIELDS, "instruction", "query", "question", "input")
_PROMPT_FIELDS_BY_ANSWER = {
    "output": ("instruction", "input", "query"),
    "response": (*CONVERSATION_FIELDS, "instruction", "query", "question", "prompt", "input"),
}

CHAT = Need("messages", "chat", CONVERSATION_FIELDS)
PROMPT = Need("prompt", "text", _PROMPT_FIELDS)
COMPLETION = Need("completion", "text", _ANSWER_FIELDS)
INPUT_AND_OUTPUT = (Need("input", "text", key=None), Need("output", "text", key=None))
"""The default template's fields. For a file that lacks them, the error suggests a template."""


class RecordFormats:
    """Chooses a record's format from its fields, unless the user's template sets one."""

    def __init__(
        self,
        formatting: Formatting,
        key: str,
        eos: Piece,
        expects_chats: bool = False,
        can_chat: bool = False,
        remembered: str | None = None,
    ) -> None:
        """Set up formatting. `can_chat` means that a chat template exists, and `remembered` is the model's template."""
        self.key = f"{key}.prompt_template"
        self.goes_by_fields = formatting.prompt_template is None
        self._trimmed = formatting.truncation_field
        self._eos = eos
        self._expects_chats = expects_chats
        self._can_chat = can_chat
        text = DEFAULT_TEMPLATE if formatting.prompt_template is None else formatting.prompt_template
        self.template = template = PromptTemplate(text, self.key, self._is_trimmed)
        if isinstance(formatting.label_key, list):
            raise IsotronError(f"{key}.label_key is a list, but only bert_classify reads a column for each label.")
        if template.label is None or formatting.label_key not in (None, template.label):
            raise IsotronError(
                f"{self.key} is {text!r}, but must end with the label's "
                f"placeholder, {{{formatting.label_key or 'output'}}}. {key}.label_key names the label."
            )
        self.alpaca = {name: PromptTemplate(text, "Alpaca's form", self._is_trimmed) for name, text in ALPACA.items()}
        texts = _TEXT_FIELDS if self.goes_by_fields else template.field_names
        self._remembered = None
        if remembered and self.goes_by_fields:
            self._remembered = PromptTemplate(remembered, "the model's prompt_template", self._is_trimmed)
            texts = list(dict.fromkeys([*texts, *self._remembered.field_names]))
        others = _OTHER_FIELDS if self.goes_by_fields else ()
        self.field_names: Sequence[str] = [*texts, *others, *CONVERSATION_FIELDS]
        if unknown := sorted(self._trimmed_names() - {"auto", *map(plain_name, texts)}):
            raise IsotronError(f"{key}.truncation_field names {unknown[0]!r}, but the fields are {', '.join(texts)}.")

    def needs(self, usual: Sequence[Need]) -> Sequence[Need]:
        """Return the fields of the user's template, or else a recipe's `usual` ones."""
        if self.goes_by_fields:
            return usual
        names = [*self.template.field_names, *["rejected"] * (self.template.label == "chosen")]
        return [*(Need(name, "text") for name in names), *[CHAT] * self._expects_chats]

    def is_chat(self, record: Record) -> bool:
        return (self.goes_by_fields or self._expects_chats) and conversation_field(record) is not None

    def single(self, record: Record) -> Formatted:
        if self.is_chat(record):
            return as_conversation(record)
        if not self.goes_by_fields:
            return self.template.fill(record)
        if (remembered := self.remembered_for(record)) and record.first_of(remembered.label or ""):
            return remembered.fill(record)
        if (answer := record.first_of(*_ANSWER_FIELDS)) is None:
            return self._without_answer(record)
        if prompt := prompt_field(record, answer):
            return self.exchange(record, prompt, answer)
        if answer == "completion" and isinstance(as_turns(record.peek(answer)), list):
            return in_context(record, turns_of(record, answer, "assistant"))
        if answer == "response" and len(record.fields) == 1:  # ms-swift's plain text.
            return [Piece(record.text(answer, ""), supervised=True)]
        if answer == "completion":
            record.require("prompt", "a completion")
            return self.exchange(record, "prompt", answer)
        return self._by_default_template(record)

    def remembered_for(self, record: Record) -> PromptTemplate | None:
        """Return the model's own template, if the record has text for its inputs and no other prompt fields."""
        if (template := self._remembered) is None:
            return None
        inputs = [name for name in template.field_names if name != template.label]
        others = {*_PROMPT_FIELDS, *SYSTEM_FIELDS, *TOOL_FIELDS, "history"} - set(map(plain_name, template.field_names))
        has_inputs = all(record.first_of(name) and not isinstance(as_turns(record.peek(name)), list) for name in inputs)
        return template if has_inputs and not any(map(record.has, others)) else None

    def exchange(self, record: Record, prompt: str, answer: str) -> Formatted:
        """Format the fields `prompt` and `answer`. Plain texts get the conventional layout for those field names."""
        is_text = not any(isinstance(as_turns(record.peek(name)), list | tuple) for name in (prompt, answer))
        if is_text and prompt == "instruction" and not any(map(record.has, TOOL_FIELDS)):
            return self._alpaca(record, answer)
        if is_text and not self._has_chat_fields(record):
            if prompt == "prompt" and answer != "response":
                return self.joined(record.text(prompt, ""), record.text(answer, ""), answer)
            if prompt == "input":
                return self.template.fill(record, label=answer)
        return _as_turns(record, prompt, answer)

    def joined(self, prompt: str, completion: str, name: str) -> list[Piece]:
        """Join a prompt and its completion unchanged, as TRL does."""
        if (named := self._trimmed_names()) and not named & {"auto", *_COMPLETION_FIELDS}:
            raise BadRecordError(f"truncation_field is {self._trimmed!r}, but it has a prompt and a {name}.")
        return [
            Piece(prompt, trimmable=self._is_trimmed("prompt", False), is_input=True),
            Piece(completion, supervised=True, trimmable=self._is_trimmed(name, True), continues=bool(prompt)),
        ]

    def _without_answer(self, record: Record) -> list[Piece]:
        if record.first_of("chosen", "chosen_messages", "chosen_response", "preferred_output"):
            raise BadRecordError("it is a preference pair, but this recipe needs a prompt and one completion.")
        if record.has("segments") and record.first_of("text") is None:
            return _segments(record)
        if record.first_of("text") and not record.first_of("input", "instruction"):
            return [Piece(record.text("text", ""), supervised=True)]
        return self._by_default_template(record)

    def _by_default_template(self, record: Record) -> list[Piece]:
        """Fill the default template. If the record lacks its fields, suggest a template for those that it has."""
        try:
            return self.template.fill(record)
        except BadRecordError as problem:
            names = template_columns(record) if isinstance(problem, MissingFieldError) else []
            if len(names) > 1 or (names and not record.first_of(*_PROMPT_FIELDS, *_ANSWER_FIELDS)):
                template = " ".join(f"{{{name}}}" for name in names)
                example = f"{self.key}='{template}'"
                problem.advice = f'Name your fields in a template that ends with the answer, such as "{example}".'
            raise

    def _alpaca(self, record: Record, answer: str) -> list[Piece]:
        """Format an Alpaca record. A system prompt replaces the opening sentences, and history repeats the headings."""
        template = self.alpaca[next(filter(record.has, ("input", "context")), None)]
        opening, *rest = template.fill(record, label=answer)
        if system := system_of(record):
            opening = Piece(system + INSTRUCTION, is_input=True)
        earlier = []
        for turn in history_of(record):
            has_parts = (
                turn.tool_calls or turn.reasoning or turn.images or (turn.supervised and any(turn.excluded.values()))
            )
            if turn.role not in ("user", "assistant") or has_parts:
                raise BadRecordError("the history of an instruction record can only have plain questions and answers.")
            if turn.role == "user":
                earlier += [Piece(turn.content or "", is_input=True), Piece(_RESPONSE)]
            else:
                reply = Piece(turn.content or "", supervised=turn.supervised).weighted([turn.weight])
                eos = self._eos._replace(supervised=turn.supervised, weights=reply.weights)
                earlier += [reply, eos, Piece(INSTRUCTION)]
        return [opening, *(piece._replace(continues=True) for piece in [*earlier, *rest])]

    def _has_chat_fields(self, record: Record) -> bool:
        """Tell whether the record is a chat. An empty system prompt counts if possible, so all rows get one format."""
        if any(map(record.has, (*SYSTEM_FIELDS, *TOOL_FIELDS, "history", "chat_template_kwargs"))):
            return True
        return self._can_chat and record.first_of(*SYSTEM_FIELDS) is not None

    def _is_trimmed(self, name: str, is_label: bool) -> bool:
        return not is_label if self._trimmed == "auto" else plain_name(name) in self._trimmed_names()

    def _trimmed_names(self) -> set[str]:
        return set(map(plain_name, self._trimmed.split(","))) if self._trimmed else set()


def as_conversation(record: Record) -> Conversation:
    """Return the record's turns, or else its question and answer as two turns."""
    answer = record.first_of(*_ANSWER_FIELDS)
    if answer and not conversation_field(record) and (prompt := prompt_field(record, answer)):
        return _as_turns(record, prompt, answer)
    conversation = read_conversation(record)
    if answer and conversation.turns[-1].role != "assistant":
        return conversation.with_turns([*unsupervised(conversation.turns), *turns_of(record, answer, "assistant")])
    return conversation


def _as_turns(record: Record, prompt: str, answer: str) -> Conversation:
    conversation = in_context(record, unsupervised(question_turns(record, prompt)))
    return conversation.with_turns([*conversation.turns, *turns_of(record, answer, "assistant")])


def prompt_field(record: Record, answer: str) -> str | None:
    names = _PROMPT_FIELDS_BY_ANSWER.get(answer, _PROMPT_FIELDS)
    return record.first_of(*(name for name in names if name != "conversation" or conversation_field(record)))


def question_turns(record: Record, name: str) -> list[Turn]:
    turns = turns_of(record, name, "user")
    if name == "instruction" and record.has("input"):  # As LLaMA-Factory and ms-swift join them.
        turns[-1] = replace(turns[-1], content=f"{turns[-1].content}\n{record.text('input', '')}")
    return turns


def with_last_answer_only(formatted: Formatted) -> Formatted:
    """Supervise only the last answer, since a judgement says nothing about the earlier ones."""
    if isinstance(formatted, Conversation):
        last = formatted.last_answer or 0
        return formatted.with_turns([*unsupervised(formatted.turns[:last]), *formatted.turns[last:]])
    last = max((index for index, piece in enumerate(formatted) if not piece.supervised), default=0)
    if not formatted[-1].supervised:
        return formatted
    return [*(piece._replace(supervised=False) for piece in formatted[:last]), *formatted[last:]]


def _segments(record: Record) -> list[Piece]:
    """Read axolotl's template-free format: texts, each with a label that says whether to train on it."""
    segments = as_list(record.get("segments"), "the field 'segments'")
    if not isinstance(segments, list) or not all(isinstance(each, Mapping) for each in segments):
        raise BadRecordError("the field 'segments' should be a list of objects, each with a text and a label.")
    require_few(len(segments), "segments")
    pieces = []
    for number, segment in enumerate(map(given_keys, segments), start=1):
        what = f"segment {number}"
        if "label" in segment:
            segment["train"] = segment.pop("label")
        weight = take_weight(segment, what)
        if (is_trained := take_switch(segment, what)) is None:
            raise BadRecordError(f"{what} needs a label, true or false.")
        if not is_trained:
            record.notes.add(notes.MARKED_OFF)
        text = as_text(segment.get("text"), f"the text of {what}")
        pieces.append(Piece(text, supervised=is_trained, continues=number > 1).weighted([weight]))
    return pieces
