"""Trains a GPT to give a completion one number, read at its last token."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from isotron.configs.architecture import GPTArchitecture, GPTOptions
from isotron.configs.data import CorpusData, Split
from isotron.data import builtin
from isotron.data.context import DataContext
from isotron.data.records.encoding import Encoded, Encoder
from isotron.data.records.prompts import PromptEncoder
from isotron.data.records.record import Record
from isotron.data.samples import NO_LABEL, Mixture, Sample
from isotron.engine.loss_accumulator import TermTotals
from isotron.engine.nn.heads import Head
from isotron.errors import IsotronError
from isotron.losses import CrossEntropy, Objective, TokenBatch
from isotron.tasks.preference import PairEncoder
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
    """Not a loss, but what `model.reward` returns."""

    unit = "sample"

    def __call__(self, batch: TokenBatch) -> Tensor:
        return batch.last_token(batch.scores)


def reward_sample(origin: str, ids: np.ndarray, supervised: np.ndarray) -> Sample:
    """A reward model predicts nothing. It reads the supervised tokens themselves, the very last one too."""
    if not len(ids):  # A sample needs a position.
        ids = np.zeros(1, int)
        supervised = np.zeros(1, bool)
    tokens = ids.astype(np.int64)
    return Sample(origin=origin, tokens=tokens, labels={REWARD: np.where(supervised, tokens, NO_LABEL)})


class RewardEncoder(PromptEncoder):
    def sample(self, row: Encoded) -> Sample:
        return reward_sample(row.origin, row.ids[0], row.supervised[0])


class RewardPairEncoder(PairEncoder):
    def completion_sample(self, origin: str, ids: np.ndarray, supervised: np.ndarray) -> Sample:
        return reward_sample(origin, ids, supervised)


class RewardTask(FineTuningTask):
    head = RewardHead
    reads_pairs = True

    def applies(self) -> bool:
        return bool(self._configured_head or (self.restored and self.restored.reward_head))

    def with_head(self, architecture: GPTArchitecture) -> GPTArchitecture:
        if architecture.reward_head and self._configured_head is False:
            raise IsotronError(
                "model.reward_head is false, but the restored model is a reward model, and has no other head."
            )
        return replace(architecture, reward_head=True, share_embeddings_and_output_weights=True)

    def built_in_records(self, split: Split) -> Iterable[Record]:
        return builtin.preferences(split) if self.objective.pairs else builtin.records(split)

    def training_encoder(self, split: Split, context: DataContext) -> Encoder:
        encoder = RewardPairEncoder if self.objective.pairs else RewardEncoder
        return encoder(self.data, split, context)

    def load_split(self, split: Split, context: DataContext) -> Mixture:
        # Not among `problems`: a reward model that is restored only to score has the default objective.
        reads_log_probs = isinstance(self.objective, CrossEntropy) or self.objective.needs_reference
        if reads_log_probs or isinstance(self.config.data, CorpusData):
            raise IsotronError("A reward model predicts no tokens. Train and validate it with gpt_reward.")
        return super().load_split(split, context)

    def scoring_encoder(self, prompt_template: str | None, context: DataContext) -> Encoder:
        return RewardEncoder(self.data.for_scoring(prompt_template, context.positions), "validation", context)

    def validation_metrics(self, totals: Mapping[str, TermTotals]) -> dict[str, float]:
        metrics = super().validation_metrics(totals)
        del metrics["token_loss"]
        return metrics

    @property
    def _configured_head(self) -> bool | None:
        options = self.config.options
        return options.reward_head if isinstance(options, GPTOptions) else None
