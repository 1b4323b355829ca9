"""Converts the arguments of a model's methods to records and samples."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotron.configs.architecture import Architecture
from isotron.data.records.messages import conversation_field, in_context, read_conversation, turns_of
from isotron.data.records.notes import MARKED_QUESTION
from isotron.data.records.record import BadRecordError, Record, errors_at, within_limits
from isotron.data.samples import FILLER, Sample
from isotron.data.text.chat.conversation import Conversation
from isotron.data.text.tokenizer import Tokenizer, adds_bos, special_token
from isotron.errors import IsotronError


def padded_samples(input_ids: Tensor, attention_mask: Tensor | None, architecture: Architecture) -> list[Sample]:
    """Make a sample of each row of token ids. Padding stays in place, hidden from the real tokens."""
    if not isinstance(input_ids, Tensor):
        raise IsotronError(f"Token ids should be a tensor, not a {type(input_ids).__name__}.")
    if input_ids.ndim != 2 or not input_ids.numel() or input_ids.is_floating_point():
        raise IsotronError(f"Token ids should be integers of shape [batch, sequence], not {tuple(input_ids.shape)}.")
    if architecture.position_limit and input_ids.shape[1] > architecture.position_limit:
        raise IsotronError(f"The model has {architecture.position_limit} positions, not {input_ids.shape[1]}.")
    if input_ids.min() < 0 or input_ids.max() >= architecture.vocab_size:
        raise IsotronError(f"Token ids must lie between 0 and {architecture.vocab_size - 1}.")
    is_padding = torch.zeros_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask == 0
    if is_padding.shape != input_ids.shape or is_padding[:, 0].any() or (is_padding[:, :-1] > is_padding[:, 1:]).any():
        raise IsotronError("An attention mask should have the tokens' shape, and be 0 only for padding on the right.")
    return [
        Sample(origin="", tokens=tokens, labels={}, segments=np.where(padding, FILLER, 0))
        for tokens, padding in zip(input_ids.cpu().numpy(), is_padding.cpu().numpy(), strict=True)
    ]


def token_rows(inputs: tuple[Any, ...], vocab_size: int) -> list[list[int]]:
    """Convert NeMo's pair of padded token ids and lengths to lists of ids."""
    ids = inputs[0]
    lengths = torch.as_tensor(inputs[-1])
    if len(inputs) != 2 or ids.ndim != 2 or lengths.shape != ids.shape[:1] or (lengths > ids.shape[1]).any():
        raise IsotronError("Give token ids as a pair: a tensor of shape [batch, sequence], and each row's length.")
    rows = [row[:length] for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]
    if not all(0 <= token < vocab_size for row in rows for token in row):
        raise IsotronError(f"A prompt has a token that is not among the model's {vocab_size}.")
    return rows


def require_list(inputs: Any, what: str) -> list[Any]:
    if isinstance(inputs, str | Mapping) or not isinstance(inputs, Iterable):
        raise IsotronError(f"Give a list of {what}, even if there is only one.")
    return list(inputs)


def as_records(inputs: Any) -> list[Record]:
    records = require_list(inputs, "records")
    if not all(isinstance(record, Mapping) for record in records):
        raise IsotronError("Each record should be a dict of fields, as on a line of a data file.")
    return [given_record(f"records[{i}]", record) for i, record in enumerate(records)]


def given_record(origin: str, fields: Mapping[str, Any]) -> Record:
    """Make a record from a caller's dict, within the same limits as a file's records."""
    with errors_at(origin):
        return Record(origin, within_limits(fields))


def conversation_to_answer(record: Record) -> Conversation:
    """Read a record's `messages`, or else its `prompt`, which is a question or a list of turns."""
    if conversation_field(record):
        return read_conversation(record)
    record.require("prompt", "generate")
    return in_context(record, turns_of(record, "prompt", "user"))


def review_prompt(record: Record) -> None:
    """Check a rendered prompt, and log its warnings. A prompt has no metadata, so an unread key is a mistake."""
    if unknown := [key for key in record.fields if key not in record.used and record.has(key)]:
        raise BadRecordError(f"it has the key {unknown[0]!r}, which generate does not read.")
    for note in sorted(record.notes - {MARKED_QUESTION}):
        if note.is_warning:
            logging.getLogger("isotron").warning(f"{record.origin}: a conversation {note.text}. {note.advice}".strip())


def prompt_sample(ids: Sequence[int], tokenizer: Tokenizer, add_bos: bool | None) -> Sample:
    """Make a sample that starts as training samples do: with exactly one BOS, or with none."""
    bos = special_token(adds_bos(tokenizer) if add_bos is None else add_bos, tokenizer.bos_id, "add_BOS")
    return Sample(origin="", tokens=np.array([*ids] if list(ids[:1]) == bos else [*bos, *ids], np.int64), labels={})
