"""Tokenizes records as a prompt and a supervised answer. The fine-tuning tasks build on these classes."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np

from isotron.configs.data import FineTuningData, Formatting, RecordData, Split
from isotron.data.context import DataContext
from isotron.data.holdout import Subject
from isotron.data.records import notes
from isotron.data.records.encoding import Formatter, Tokenized, without_loss
from isotron.data.records.formats import CHAT, INPUT_AND_OUTPUT, Formatted, RecordFormats
from isotron.data.records.reading import Need
from isotron.data.records.record import BadRecordError, ClassNumber, Record
from isotron.data.records.unused import refuse_images
from isotron.data.samples import Sample, joined_sample, next_token_sample
from isotron.data.text.chat.conversation import SYSTEM_ROLES, Conversation
from isotron.data.text.chat.masks import Chat
from isotron.data.text.piece import Piece
from isotron.data.text.tokenizer import adds_bos, prompt_template_of, special_token


class TemplateFormatter(Formatter):
    """Formats records according to a split's `*_ds` keys."""

    needs: Sequence[Need] = INPUT_AND_OUTPUT

    def __init__(self, config: RecordData, split: Split, context: DataContext, *settings: Any) -> None:
        files = config.files(split)
        tokenizer = context.tokenizer
        key = f"model.data.{split}_ds"
        add_bos = adds_bos(tokenizer) if files.add_bos is None else files.add_bos
        limit = context.length_limit(files.max_seq_length, f"{key}.max_seq_length")
        bos = special_token(add_bos, tokenizer.bos_id, f"{key}.add_bos")
        formatting = [getattr(files, each.name) for each in fields(Formatting)]
        super().__init__(context, limit, files, bos, formatting, *settings)
        self.eos = Piece(ids=special_token(files.add_eos, tokenizer.eos_id, f"{key}.add_eos"), supervised=True)
        can_chat = isinstance(config, FineTuningData) and tokenizer.backend.chat_template is not None
        expects_chats = getattr(config, "chat", False)
        self.formats = RecordFormats(files, key, self.eos, expects_chats, can_chat, prompt_template_of(tokenizer))
        self.field_names = [*self.formats.field_names, *context.fields]
        self.needs = [*self.formats.needs(self.needs), *(Need(name, "number") for name in context.fields)]
        self.are_fields_chosen = not self.formats.goes_by_fields

    def formatted(self, record: Record) -> Formatted:
        return self.formats.single(record)

    def subject(self, record: Record) -> Subject:
        return prompt_subject(self.formatted(record))

    def notes_on_tokens(self, row: Tokenized) -> Iterator[notes.Note]:
        yield from super().notes_on_tokens(row)
        unknown = self._unknown_id
        if unknown is not None and any(unknown in ids[mask] for ids, mask in zip(row.ids, row.supervised, strict=True)):
            yield notes.UNKNOWN_IN_ANSWER

    @cached_property
    def _unknown_id(self) -> int | None:
        """The unknown token's id, or None if it has another role too, as in byte-level tokenizers."""
        backend = self.tokenizer.backend
        roles = (backend.eos_token_id, backend.bos_token_id, backend.pad_token_id)
        return None if backend.unk_token_id in roles else backend.unk_token_id

    def _reviewed(self, record: Record, sequences: Sequence[Sequence[Piece]]) -> list[list[Piece]]:
        """Mask a record that uses a missing (negative) `ClassLabel` value, and then run the usual checks."""
        if any(isinstance(value := record.peek(key), ClassNumber) and value < 0 for key in record.used):
            record.notes.add(notes.NO_CLASS)
            sequences = without_loss(sequences)
        return super()._reviewed(record, sequences)


class PromptFormatter(TemplateFormatter):
    """Joins the prompt and the answer into one sequence, for a decoder-only model."""

    needs: Sequence[Need] = (CHAT, *INPUT_AND_OUTPUT)

    def __init__(self, config: FineTuningData, split: Split, context: DataContext) -> None:
        super().__init__(config, split, context, config.answer_only_loss, config.chat, config.chat_template_kwargs)
        self._answer_only = config.answer_only_loss
        name = config.chat_template_name
        self.chat = Chat(context.tokenizer, None, name, config.chat_template_kwargs, self.special_tokens)

    def sequences(self, record: Record) -> list[Sequence[Piece]]:
        return self.sequences_of(self.formatted(record), record)

    def sequences_of(self, formatted: Formatted, record: Record) -> list[Sequence[Piece]]:
        """Format a prompt and its answer, or a chat, which may need several sequences."""
        refuse_images(formatted)
        if isinstance(formatted, Conversation):
            sequences = [[piece] for piece in self.chat_pieces(formatted)]
        else:
            sequences = [self._with_one_eos(formatted, record)]
        *branches, last = sequences
        if self._answer_only:
            return [*branches, last]
        if notes.MARKED_OFF in record.notes:
            raise BadRecordError("it marks what is not to be trained on, which needs model.data.answer_only_loss=true.")
        if any(piece.weights for pieces in sequences for piece in pieces):
            raise BadRecordError("it has a weight on a turn, which needs model.data.answer_only_loss=true.")
        # The last sequence has every prompt, so the others supervise only answers and no prompt counts twice.
        return [*branches, [piece._replace(supervised=True, spans=()) for piece in last]]

    def chat_pieces(self, conversation: Conversation) -> list[Piece]:
        """Return a piece for each of the chat's sequences."""
        return self.chat.pieces(conversation, self.is_too_long, keeps_last_turns=not self._answer_only)

    def sample(self, row: Tokenized) -> Sample:
        sequences = zip(row.ids, row.supervised, strict=True)
        return joined_sample([self.completion_sample(row.origin, ids, mask) for ids, mask in sequences], row.sides)

    def completion_sample(self, origin: str, ids: np.ndarray, supervised: np.ndarray) -> Sample:
        return next_token_sample(origin, ids, supervised)

    def _with_one_eos(self, pieces: list[Piece], record: Record) -> list[Piece]:
        *prompt, answer = pieces
        written = self.tokenizer.backend.eos_token if self.eos.ids else None
        answer = answer._replace(text=answer.text.removesuffix(written or ""))
        if not answer.ids and not answer.text.strip():
            record.notes.add(notes.EMPTY_ANSWER)
        return [*prompt, answer, self.eos._replace(supervised=answer.supervised, weights=answer.weights)]


def prompt_subject(formatted: Formatted) -> Subject:
    """Divide a record's own texts into its first question, the rest of its prompt, and its last answer."""
    if isinstance(formatted, Conversation):
        turns = [turn for turn in formatted.turns if turn.role not in SYSTEM_ROLES]
        first, *rest = [turn.content or "" for turn in turns] or [""]
        return Subject([first, " ".join(rest[:-1]), " ".join(rest[-1:])])
    prompt = " ".join(piece.text + str(piece.ids or "") for piece in formatted if piece.is_input)
    answer = " ".join(piece.text + str(piece.ids or "") for piece in formatted if piece.supervised)
    return Subject([prompt, "", answer] if prompt.strip() else [answer])
