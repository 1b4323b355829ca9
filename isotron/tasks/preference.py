"""Trains a GPT on preferences: pairs of a chosen and a rejected completion (DPO), or single labelled ones (KTO)."""

from collections.abc import Iterator, Sequence

from isotron.configs.data import Split
from isotron.data import builtin
from isotron.data.context import DataContext
from isotron.data.holdout import Subject
from isotron.data.records.formats import CHAT, COMPLETION, PROMPT, Formatted, with_last_answer_only
from isotron.data.records.pairs import PAIR_NEEDS, read_pair
from isotron.data.records.prompts import PromptFormatter, prompt_subject
from isotron.data.records.record import Record
from isotron.data.samples import Mixture
from isotron.data.text.piece import Piece
from isotron.errors import IsotronError
from isotron.losses import KTO, BradleyTerry
from isotron.tasks.sft import FineTuningTask


class PairFormatter(PromptFormatter):
    """A pair is one sample with two sides. The length limit applies to each side, including its prompt."""

    shares_prompt = True
    needs = PAIR_NEEDS
    weights_each_turn = False

    def sequences(self, record: Record) -> list[Sequence[Piece]]:
        return [pieces for side in read_pair(record, self.formats) for pieces in self.sequences_of(side, record)]

    def subject(self, record: Record) -> Subject:
        return prompt_subject(read_pair(record, self.formats)[0])


class PreferenceTask(FineTuningTask):
    reads_pairs = True
    built_in_records = staticmethod(builtin.preferences)

    def applies(self) -> bool:
        return self.objective.pairs

    def load_split(self, split: Split, context: DataContext) -> Mixture:
        if isinstance(self.objective, BradleyTerry):
            raise IsotronError("The BradleyTerry objective needs model.reward_head=true.")
        return super().load_split(split, context)

    def training_formatter(self, split: Split, context: DataContext) -> PairFormatter:
        return PairFormatter(self.data, split, context)


class JudgedFormatter(PromptFormatter):
    needs = (CHAT, PROMPT, COMPLETION)

    def formatted(self, record: Record) -> Formatted:
        return with_last_answer_only(super().formatted(record))

    def objective_field(self, record: Record, name: str) -> str:
        """Accept `kto_tag`, which is LLaMA-Factory's name for the label."""
        return (record.first_of(name, "kto_tag") or name) if name == "label" else name


class KTOTask(FineTuningTask):
    built_in_records = staticmethod(builtin.judgements)

    def applies(self) -> bool:
        return isinstance(self.objective, KTO) and not self.objective.pairs

    def problems(self) -> Iterator[str]:
        if not self.data.answer_only_loss:
            yield "KTO tells prompts from completions by the mask, so it needs model.data.answer_only_loss."
        yield from super().problems()

    def why_no_answers(self) -> str | None:
        return "some of KTO's completions are bad ones, which no answer should match"

    def training_formatter(self, split: Split, context: DataContext) -> JudgedFormatter:
        return JudgedFormatter(self.data, split, context)
