"""Fine-tuning samples: a prompt, and an answer that carries the loss."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, cast

import numpy as np

from isotron.configs.data import FineTuningData, Formatting, RecordData, Split
from isotron.data.chat import Chat
from isotron.data.context import DataContext
from isotron.data.encoding import Draft, Encoded, Encoder, Piece
from isotron.data.record_shapes import RecordShapes, Shape
from isotron.data.records import BadRecordError, Record
from isotron.data.samples import (
    LANGUAGE_MODELLING,
    NO_LABEL,
    Sample,
    next_token_sample,
    pair_sample,
    source_target_sample,
)
from isotron.data.tokenizer import adds_bos, special_token


class TemplateEncoder(Encoder):
    """What all encoders of a split's `*_ds` keys start from."""

    def __init__(self, config: RecordData, split: Split, context: DataContext, *settings: Any) -> None:
        files, tokenizer, key = config.files(split), context.tokenizer, f"model.data.{split}_ds"
        add_bos = adds_bos(tokenizer) if files.add_bos is None else files.add_bos
        limit = context.length_limit(files.max_seq_length, f"{key}.max_seq_length")
        formatting = [getattr(files, each.name) for each in fields(Formatting)]
        super().__init__(
            context, limit, files, special_token(add_bos, tokenizer.bos_id, f"{key}.add_bos"), formatting, *settings
        )
        self.shapes = RecordShapes(files, key, getattr(config, "chat", False))
        self.field_names = [*self.shapes.field_names, *context.fields]
        self.eos = Piece(ids=special_token(files.add_eos, tokenizer.eos_id, f"{key}.add_eos"), supervised=True)


class PromptEncoder(TemplateEncoder):
    def __init__(self, config: FineTuningData, split: Split, context: DataContext, *settings: Any) -> None:
        super().__init__(config, split, context, config.answer_only_loss, config.chat, *settings)
        self._answer_only, self._chat = config.answer_only_loss, Chat(context.tokenizer)

    def draft(self, record: Record) -> Draft:
        return Draft([self._pieces(self.shapes.single(record))])

    def _pieces(self, shape: Shape) -> Sequence[Piece]:
        pieces = self._with_one_eos(shape) if isinstance(shape[0], Piece) else [self._chat.piece(shape)]
        return pieces if self._answer_only else [piece._replace(supervised=True, spans=()) for piece in pieces]

    def _with_one_eos(self, pieces: list[Piece]) -> list[Piece]:
        *prompt, answer = pieces
        written = self.tokenizer.backend.eos_token if self.eos.ids else None
        return [*prompt, answer._replace(text=answer.text.removesuffix(written or "")), self.eos]


class PairEncoder(PromptEncoder):
    """A chosen and a rejected completion. The length limit is for each, with its prompt."""

    shares_prompt = True

    def __init__(self, config: FineTuningData, split: Split, context: DataContext, for_rewards: bool) -> None:
        super().__init__(config, split, context, for_rewards)
        self._sequence = judged_sample if for_rewards else next_token_sample

    def draft(self, record: Record) -> Draft:
        return Draft([self._pieces(shape) for shape in self.shapes.pair(record)])

    def sample(self, row: Encoded) -> Sample:
        return pair_sample(*(self._sequence(row.origin, *each) for each in zip(row.ids, row.supervised, strict=True)))


class RewardEncoder(PromptEncoder):
    """Single completions for a reward model."""

    def sample(self, row: Encoded) -> Sample:
        return judged_sample(row.origin, row.ids[0], row.supervised[0])


def judged_sample(origin: str, ids: np.ndarray, supervised: np.ndarray) -> Sample:
    """A reward model predicts nothing. It reads the supervised tokens themselves, the very last one too."""
    if not len(ids):
        return next_token_sample(origin, ids, supervised)
    tokens = ids.astype(np.int64)
    return Sample(origin=origin, tokens=tokens, labels={LANGUAGE_MODELLING: np.where(supervised, tokens, NO_LABEL)})


class SourceTargetEncoder(TemplateEncoder):
    """The prompt goes to the encoder and the answer to the decoder. The length limit is for each."""

    def __init__(self, config: RecordData, split: Split, context: DataContext, decoder_start: int) -> None:
        super().__init__(config, split, context)
        self._decoder_start = decoder_start
        self._closing = [] if self.tokenizer.eos_id is None else [self.tokenizer.eos_id]

    def draft(self, record: Record) -> Draft:
        *prompt, answer = self.shapes.single(record)
        if not isinstance(answer, Piece):
            raise BadRecordError("it is a conversation, but an encoder-decoder model needs a source and a target.")
        source = [*cast(list[Piece], prompt), Piece(ids=self._closing)]
        return Draft([source, [answer._replace(text=answer.text.lstrip(" "), continues=False), self.eos]])

    def sample(self, row: Encoded) -> Sample:
        source, target = row.ids
        if self._closing:  # Even a source that was cut short ends as the encoder expects.
            source = np.append(source[:-1], self._closing)
        return source_target_sample(row.origin, source, target[row.supervised[1]], self._decoder_start)
