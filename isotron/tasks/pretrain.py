"""Pretrains a GPT on windows of tokens from a corpus."""

from isotron.configs.corpus_data import GPTPretrainingData
from isotron.configs.data import FineTuningData, Split
from isotron.data.context import DataContext
from isotron.data.corpus.splits import load_corpora
from isotron.data.corpus.windows import WindowDataset
from isotron.data.records.encoding import Formatter
from isotron.data.records.prompts import PromptFormatter
from isotron.data.samples import Mixture
from isotron.tasks.base import Task


class PretrainingTask(Task):
    kind = "gpt"
    data_class = GPTPretrainingData

    def applies(self) -> bool:
        return isinstance(self.config.data, GPTPretrainingData)

    def load_split(self, split: Split, context: DataContext) -> Mixture:
        return load_corpora(self.data, split, context, lambda documents: WindowDataset(documents, self.data, context))

    def scoring_formatter(self, prompt_template: str | None, context: DataContext) -> Formatter:
        return PromptFormatter(FineTuningData().for_scoring(prompt_template, context.positions), "validation", context)
