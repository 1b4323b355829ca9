"""Trains a GPT to give a completion one number, read at its last token."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isotron.configs.architecture import GPTArchitecture, GPTOptions
from isotron.configs.corpus_data import CorpusData
from isotron.configs.data import FineTuningData, Split
from isotron.data import builtin
from isotron.data.context import DataContext
from isotron.data.records.formats import Formatted
from isotron.data.records.prompts import PromptFormatter
from isotron.data.records.record import BadRecordError, Record
from isotron.data.samples import NO_LABEL, Mixture, Sample
from isotron.data.text.chat.conversation import Conversation, unsupervised
from isotron.data.text.chat.template import NoEndMarkerError
from isotron.data.text.piece import Piece
from isotron.errors import IsotronError
from isotron.losses import CrossEntropy, Objective, TokenBatch
from isotron.nn.heads import Head
from isotron.tasks.preference import PairFormatter
from isotron.tasks.sft import FineTuningTask

REWARD = "reward"


class RewardHead(Head):
    name = "reward_head"

    def __init__(self, architecture: GPTArchitecture) -> None:
        super().__init__(architecture)
        self.weight = nn.Parameter(torch.empty(1, architecture.hidden_size))

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden.float(), self.weight.float())[..., 0]


class LastReward(Objective):
    """The reward at each sample's last token, which `model.reward` returns. It is not used as a loss."""

    unit = "sample"

    def __call__(self, batch: TokenBatch) -> Tensor:
        return batch.last_token(batch.scores)


class RewardFormatter(PromptFormatter):
    """Formats a record as one sequence. The reward is read at its last supervised token.

    With `end_of_text`, the tokens and that position are those of transformers: a chat is `apply_chat_template`'s own
    tokens, a prompt and its answer are tokenized as one text, and the last token that is not padding is read.
    """

    weights_each_turn = False

    def __init__(self, config: FineTuningData, split: Split, context: DataContext) -> None:
        super().__init__(config, split, context)
        architecture = context.architecture
        assert isinstance(architecture, GPTArchitecture)
        self._reads_to_end = architecture.reward_position == "end_of_text"
        self._padding = architecture.reward_pad_token_id
        self._demands_bos = bool(config.files(split).add_bos)
        self._settings = (*self._settings, architecture.reward_position, self._padding)

    def chat_pieces(self, conversation: Conversation) -> list[Piece]:
        if not self._reads_to_end:
            return [self.chat.piece(conversation)]
        piece = self._whole_chat(conversation)
        if self._demands_bos and not piece.text.startswith(self.tokenizer.ids_to_text(self._bos)):
            raise BadRecordError(
                "add_bos is true, but a reward model reads a chat just as its template writes it, and that has no BOS."
            )
        tail = [(piece.spans[-1][1], len(piece.text))] if piece.spans else []
        return [piece._replace(spans=[*piece.spans, *tail], weights=(*piece.weights, *piece.weights[-1:]))]

    def sequences_of(self, formatted: Formatted, record: Record) -> list[Sequence[Piece]]:
        (pieces,) = super().sequences_of(formatted, record)
        if isinstance(formatted, Conversation) or not self._reads_to_end:
            return [pieces]
        *texts, eos = pieces
        return [[*self._as_one_text(texts, record), eos]]

    def completion_sample(self, origin: str, ids: np.ndarray, supervised: np.ndarray) -> Sample:
        """Build a sample whose labels are not shifted, since a reward model reads its tokens and predicts none."""
        if not len(ids):  # A sample needs a position.
            ids = np.zeros(1, int)
            supervised = np.zeros(1, bool)
        if self._reads_to_end and supervised.any():
            last = np.flatnonzero(ids != self._padding).max(initial=0)
            positions = np.arange(len(ids))
            supervised = (supervised & (positions < last)) | (positions == last)
        tokens = ids.astype(np.int64)
        return Sample(origin=origin, tokens=tokens, labels={REWARD: np.where(supervised, tokens, NO_LABEL)})

    def sample_fields(self, kept: Mapping[str, Any], targets: int) -> dict[str, float | np.ndarray]:
        """Return the objective's fields, without the values of trailing tokens that were skipped as padding."""
        fields = super().sample_fields(kept, sys.maxsize)
        return {name: value[:targets] if isinstance(value, np.ndarray) else value for name, value in fields.items()}

    def _whole_chat(self, conversation: Conversation) -> Piece:
        """Render a chat even if its template marks no end of an answer, since a reward model never generates."""
        try:
            return self.chat.piece(conversation)
        except NoEndMarkerError:
            text = self.chat.piece(conversation.with_turns(unsupervised(conversation.turns))).text
            answer = [turn for turn in conversation.turns if turn.supervised][-1]
            start = min(max(text.rfind((answer.content or "").strip()), 0), len(text) - 1)
            return Piece(text, spans=[(start, len(text))]).weighted([answer.weight])

    def _as_one_text(self, pieces: list[Piece], record: Record) -> list[Piece]:
        """Join the pieces, unless some are token ids, have weights or must be truncated on their own."""
        if not self.tokenizer.backend.is_fast or any(piece.ids or piece.weights or piece.trimmable for piece in pieces):
            return pieces
        pieces = list(self.special_tokens.guarded_pieces(pieces, record.notes, bool(self._bos)))
        borders = pairwise(accumulate((len(piece.text) for piece in pieces), initial=0))
        spans = [span for piece, span in zip(pieces, borders, strict=True) if piece.supervised and piece.text]
        return [Piece("".join(piece.text for piece in pieces), spans=spans)]

    def _with_one_bos(self, pieces: list[Piece]) -> list[Piece]:
        is_chat = len(pieces) == 1  # Any other record also has a piece for its EOS, which may be empty.
        return pieces if is_chat and self._reads_to_end else super()._with_one_bos(pieces)


class RewardPairFormatter(RewardFormatter, PairFormatter):
    pass


class RewardTask(FineTuningTask):
    options_class = GPTOptions
    options: GPTOptions
    head = RewardHead
    reads_pairs = True

    def applies(self) -> bool:
        return bool(self.options.reward_head or (self.restored and self.restored.reward_head))

    def with_head(self, architecture: GPTArchitecture) -> GPTArchitecture:
        if architecture.reward_head and self.options.reward_head is False:
            raise IsotronError(
                "model.reward_head is false, but the restored model is a reward model, and has no other head."
            )
        position = self.options.reward_position
        if position == "auto":
            position = None if architecture.reward_head else "end_of_text"
        if position not in (None, architecture.reward_position):
            architecture = replace(architecture, reward_position=position, reward_pad_token_id=None)
        return replace(architecture, reward_head=True, share_embeddings_and_output_weights=True)

    def built_in_records(self, split: Split) -> Iterator[Record]:
        return builtin.preferences(split) if self.objective.pairs else builtin.records(split)

    def formatter(self, data: FineTuningData, split: Split, context: DataContext) -> RewardFormatter:
        return RewardFormatter(data, split, context)

    def training_formatter(self, split: Split, context: DataContext) -> RewardFormatter:
        return (RewardPairFormatter if self.objective.pairs else RewardFormatter)(self.data, split, context)

    def load_split(self, split: Split, context: DataContext) -> Mixture:
        # This is not in `problems`, because a reward model that is restored only to score has the default objective.
        reads_log_probs = isinstance(self.objective, CrossEntropy) or self.objective.needs_reference
        if reads_log_probs or isinstance(self.config.data, CorpusData):
            raise IsotronError("A reward model predicts no tokens. Train and validate it with gpt_reward.")
        return super().load_split(split, context)
