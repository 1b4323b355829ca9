"""Builds prompts from records. Each is formatted as in training, without the record's own answer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from isotron.configs.architecture import EncoderDecoderArchitecture
from isotron.data.context import DataContext
from isotron.data.records.formats import DEFAULT_TEMPLATE, Formatted, as_conversation, prompt_field
from isotron.data.records.messages import (
    CONVERSATION_FIELDS,
    SYSTEM_FIELDS,
    TOOL_FIELDS,
    as_turns,
    conversation_field,
    in_context,
    read_conversation,
    turns_of,
)
from isotron.data.records.pairs import read_pair
from isotron.data.records.prompts import PromptFormatter, TemplateFormatter
from isotron.data.records.record import BadRecordError, Record
from isotron.data.records.unused import refuse_images
from isotron.data.text.chat.conversation import Conversation
from isotron.data.text.piece import Piece
from isotron.data.text.piece_tokenizer import PieceTokenizer
from isotron.data.text.special_tokens import SpecialTokens
from isotron.data.text.template import PromptTemplate
from isotron.data.text.tokenizer import adds_bos, prompt_template_of
from isotron.data.vision.images import as_rgb, image_name
from isotron.errors import IsotronError
from isotron.generation.sampling import Prompt
from isotron.specs.base import ModelSpec
from isotron.specs.inputs import conversation_to_answer, prompt_sample, review_prompt
from isotron.tasks.image_chat import ImageChatFormatter

_ANSWERS = ("output", "completion", "response")
CHOSEN = ("chosen", "chosen_response", "chosen_messages", "preferred_output")
QUESTIONS = ("prompt", "instruction", "query", "question", "input")
BESIDE_A_CHAT = (*SYSTEM_FIELDS, *TOOL_FIELDS, "history", "chat_template_kwargs", "enable_thinking", "image", "images")


class RecordPrompts:
    """Builds the prompts of a GPT or a T5 from the records of a data file."""

    def __init__(self, spec: ModelSpec[Any], prompt_template: str | None, as_chat: bool) -> None:
        """Use the task's own formats. With `as_chat`, a prompt of plain text becomes a user's turn."""
        if not spec.architecture.predicts_tokens:
            raise IsotronError("This model has a head in place of its output layer, and generates no text.")
        self._spec = spec
        self._as_chat = as_chat
        formatter = spec.task.scoring_formatter(prompt_template, spec.data_context.without_fields())
        assert isinstance(formatter, TemplateFormatter)
        self._formatter = formatter
        self._formats = formatter.formats

    def prompt(self, record: Record) -> Prompt:
        formatted = self._formatted(record)
        if isinstance(formatted, list):
            formatted = formatted[:-1] or formatted  # A text alone is all prompt.
            if self._as_chat:
                formatted = self._as_question(record, formatted)
        prompt = self._of_chat(formatted) if isinstance(formatted, Conversation) else self._of_text(formatted)
        if self._formats.goes_by_fields:
            _require_all_read(record, prompt.text)
        return prompt

    def _formatted(self, record: Record) -> Formatted:
        """Format the record as for training. A record without an answer gets an empty one."""
        formats = self._formats
        if formats.is_chat(record):
            return as_conversation(record)
        template = formats.remembered_for(record) if formats.goes_by_fields else formats.template
        if template and template.label:
            return template.fill(_with_empty(record, template.label) if len(template.field_names) > 1 else record)
        if record.first_of(*CHOSEN, "rejected_response"):
            return read_pair(record, formats)[0]
        question = record.first_of(*QUESTIONS)
        if record.first_of(*_ANSWERS) or (question is None and record.first_of("text", "segments")):
            return formats.single(record)
        if question is None:
            fields = ", ".join(("messages", *QUESTIONS))
            raise BadRecordError(f"it has no prompt: none of {fields} or text. Name its fields in --prompt-template.")
        if question in ("query", "question") and self._spec.tokenizer.backend.chat_template is None:
            return [Piece(record.text(question, ""), is_input=True)]
        answer = {"prompt": "completion", "instruction": "output", "input": "output"}.get(question, "response")
        return formats.single(_with_empty(record, answer))

    def _as_question(self, record: Record, pieces: list[Piece]) -> Conversation:
        """Make a user's turn from the record's question, or else from the text that its template gives."""
        has_template = not self._formats.goes_by_fields or self._formats.remembered_for(record)
        if not has_template and prompt_field(record, "response"):
            return as_conversation(_with_empty(record, "response"))
        text = Record(record.origin, {"prompt": "".join(piece.text for piece in pieces)})
        return in_context(record, turns_of(text, "prompt", "user"))

    def _of_chat(self, conversation: Conversation) -> Prompt:
        formatter = self._formatter
        if not isinstance(formatter, PromptFormatter):
            raise BadRecordError("it is a conversation, but an encoder-decoder model needs a source text.")
        refuse_images(conversation)
        conversation = _without_answer(conversation)
        text = formatter.chat.prompt(conversation)
        sample = prompt_sample(formatter.special_tokens.to_ids(text), self._spec.tokenizer, None)
        return Prompt(sample, formatter.special_tokens.plain(text), formatter.chat.end_markers(conversation))

    def _of_text(self, pieces: list[Piece]) -> Prompt:
        ids, text = prompt_tokens(pieces, self._spec.data_context)
        if isinstance(self._spec.architecture, EncoderDecoderArchitecture):
            return source_prompt(ids, text, self._spec, None)
        return Prompt(prompt_sample(ids, self._spec.tokenizer, None), text)


def source_prompt(ids: list[int], text: str, spec: ModelSpec[Any], add_bos: bool | None) -> Prompt:
    """Make an encoder-decoder's prompt: `ids` and EOS for the encoder, and the start token for the decoder."""
    eos = spec.tokenizer.eos_id
    source = prompt_sample(ids if eos is None else [*ids, eos], spec.tokenizer, add_bos)
    start = np.array([spec.architecture.decoder_start_token_id])
    return Prompt(replace(source, tokens=start, source=source.tokens), text)


def image_question(record: Record) -> dict[str, Any]:
    """Convert a record for NeVA's `generate`, without its last answer and its metadata."""
    if name := conversation_field(record):
        conversation = read_conversation(record)
        answers = len(conversation.turns) - len(_without_answer(conversation).turns)
        question = {name: as_turns(record.get(name), is_expected=True)[: -answers or None]}
    else:
        question = {"prompt": record.require(record.first_of(*QUESTIONS, "text") or "prompt", "generate")}
    question |= {key: record.get(key) for key in BESIDE_A_CHAT if record.has(key)}
    _require_all_read(record, str(question))
    return question


def image_prompt(record: Record, formatter: ImageChatFormatter, add_bos: bool | None) -> Prompt:
    """Make NeVA's prompt from a question or a conversation, and open its images."""
    conversation, images = formatter.match_images(conversation_to_answer(record), record)
    text = formatter.chat.prompt(conversation)
    review_prompt(record)
    special = formatter.special_tokens
    pieces = formatter.expand(Piece(text), len(images))
    ids = [token for piece in pieces for token in piece.ids or special.to_ids(piece.text)]
    if not all(isinstance(each, Image | str | Path | Mapping | bytes) for each in images):
        raise BadRecordError("an image should be a path or a PIL image.")
    opened = [as_rgb(each) if isinstance(each, Image) else formatter.images.open(image_name(each)) for each in images]
    sample = prompt_sample(ids, formatter.tokenizer, add_bos)
    sample = replace(sample, images=[partial(formatter.pixels, each) for each in opened])
    return Prompt(sample, special.plain(text), formatter.chat.end_markers(conversation))


def with_defaults(record: Record, defaults: Mapping[str, Any]) -> Record:
    """Fill in the fields that the record lacks or leaves empty, such as the tools that an option gives."""
    missing = {name: value for name, value in defaults.items() if not record.has(name)}
    return replace(record, fields={**record.fields, **missing})


def _with_empty(record: Record, answer: str) -> Record:
    return replace(record, fields={**record.without([answer, record.column_for(answer) or answer]).fields, answer: ""})


def _without_answer(conversation: Conversation) -> Conversation:
    turns = list(conversation.turns)
    while turns and turns[-1].role == "assistant":
        turns.pop()
    if not turns:
        raise BadRecordError("it has only answers, and no question.")
    return conversation.with_turns(turns)


def _require_all_read(record: Record, prompt: str) -> None:
    """Refuse a record whose prompt leaves out a field that is part of the question. Other fields are metadata."""
    for name in record.unused_among((*QUESTIONS, "context", *CONVERSATION_FIELDS, *BESIDE_A_CHAT)):
        value = record.peek(name)
        if record.has(name) and not (isinstance(value, str) and value.strip() in prompt):
            raise BadRecordError(
                f"its prompt has no place for the field {name!r}. Remove it, or lay it out with --prompt-template."
            )


def templated_prompt(given: Any, context: DataContext) -> tuple[list[int], str] | None:
    """Fill the model's prompt template, and return tokens and text. Return None if `given` lacks its inputs."""
    if not isinstance(given, Mapping):
        return None
    text = prompt_template_of(context.tokenizer) or (DEFAULT_TEMPLATE if given.keys() == {"input"} else None)
    if text is None:
        return None
    template = PromptTemplate(text, "the model's prompt_template", lambda name, is_label: False)
    inputs = set(template.field_names) - {template.label}
    if template.label is None or not inputs or not inputs <= given.keys():
        return None
    if unknown := sorted(given.keys() - inputs):
        raise BadRecordError(f"it has the key {unknown[0]!r}, which is no input of the model's template, {text!r}.")
    *pieces, _ = template.fill(Record("", {**given, template.label: ""}))
    return prompt_tokens(pieces, context)


def prompt_tokens(pieces: Sequence[Piece], context: DataContext) -> tuple[list[int], str]:
    """Tokenize a prompt's pieces as training does, and return the tokens and the text."""
    special = SpecialTokens(context.tokenizer, context.reading.special_tokens_as_text)
    tokenizer = PieceTokenizer(context.tokenizer, special, context.positions, "right")
    guarded = special.guarded_pieces(pieces, set(), adds_bos(context.tokenizer))
    tokens = [next(tokenizer.tokenize([piece])) if piece.text else piece for piece in guarded]
    return [token for piece in tokens for token in piece.ids], "".join(piece.text for piece in pieces)
