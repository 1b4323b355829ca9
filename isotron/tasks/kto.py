"""Trains a GPT on completions that are each labelled good or bad."""

from collections.abc import Iterable, Iterator

from isotron.configs.data import Split
from isotron.data import builtin
from isotron.data.records.formats import Formatted, with_last_answer_only
from isotron.data.records.prompts import PromptEncoder
from isotron.data.records.record import Record
from isotron.losses import KTO
from isotron.tasks.sft import FineTuningTask


class JudgedEncoder(PromptEncoder):
    def formatted(self, record: Record) -> Formatted:
        return with_last_answer_only(super().formatted(record))

    def objective_field(self, record: Record, name: str) -> str:
        """LLaMA-Factory's name for the label is kto_tag."""
        return (record.first_of(name, "kto_tag") or name) if name == "label" else name


class KTOTask(FineTuningTask):
    encoder = JudgedEncoder

    def applies(self) -> bool:
        return isinstance(self.objective, KTO) and not self.objective.pairs

    def problems(self) -> Iterator[str]:
        if not self.data.answer_only_loss:
            yield "KTO tells prompts from completions by the mask, so it needs model.data.answer_only_loss."
        yield from super().problems()

    def why_no_answers(self) -> str | None:
        return "some of KTO's completions are bad ones, which no answer should match"

    def built_in_records(self, split: Split) -> Iterable[Record]:
        return builtin.judgements(split)
