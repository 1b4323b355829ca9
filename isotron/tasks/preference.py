"""Trains a GPT on pairs of a chosen and a rejected completion, with DPO or an objective of the user's."""

from collections.abc import Iterable, Sequence

import numpy as np

from isotron.configs.data import Split
from isotron.data import builtin
from isotron.data.context import DataContext
from isotron.data.records.encoding import Encoded
from isotron.data.records.pairs import read_pair
from isotron.data.records.prompts import PromptEncoder
from isotron.data.records.record import Record
from isotron.data.samples import Mixture, Sample, next_token_sample, pair_sample
from isotron.data.text.piece import Piece
from isotron.errors import IsotronError
from isotron.losses import BradleyTerry
from isotron.tasks.sft import FineTuningTask


class PairEncoder(PromptEncoder):
    """A pair is one sample of two sequences. The length limit is for each, with its prompt."""

    shares_prompt = True

    def sequences(self, record: Record) -> list[Sequence[Piece]]:
        return [self.pieces(side, record) for side in read_pair(record, self.formats)]

    def sample(self, row: Encoded) -> Sample:
        chosen = self.completion_sample(row.origin, row.ids[0], row.supervised[0])
        rejected = self.completion_sample(row.origin, row.ids[1], row.supervised[1])
        return pair_sample(chosen, rejected)

    def completion_sample(self, origin: str, ids: np.ndarray, supervised: np.ndarray) -> Sample:
        return next_token_sample(origin, ids, supervised)


class PreferenceTask(FineTuningTask):
    reads_pairs = True
    encoder = PairEncoder

    def applies(self) -> bool:
        return self.objective.pairs

    def load_split(self, split: Split, context: DataContext) -> Mixture:
        if isinstance(self.objective, BradleyTerry):
            raise IsotronError("The BradleyTerry objective needs model.reward_head=true.")
        return super().load_split(split, context)

    def built_in_records(self, split: Split) -> Iterable[Record]:
        return builtin.preferences(split)
