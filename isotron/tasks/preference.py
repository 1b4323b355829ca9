"""Trains a GPT on pairs of a chosen and a rejected completion, with DPO or an objective of the user's."""

from collections.abc import Iterable, Sequence

from isotron.configs.data import Split
from isotron.data import builtin
from isotron.data.context import DataContext
from isotron.data.records.pairs import read_pair
from isotron.data.records.prompts import PromptEncoder
from isotron.data.records.record import Record
from isotron.data.samples import Mixture
from isotron.data.text.piece import Piece
from isotron.errors import IsotronError
from isotron.losses import BradleyTerry
from isotron.tasks.sft import FineTuningTask


class PairEncoder(PromptEncoder):
    """A pair is one sample with two sides. The length limit is for each sequence, with its prompt."""

    shares_prompt = True

    def sequences(self, record: Record) -> list[Sequence[Piece]]:
        return [pieces for side in read_pair(record, self.formats) for pieces in self.sequences_of(side, record)]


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
