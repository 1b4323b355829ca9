"""Pretrains an encoder-decoder to restore spans that were cut out of a corpus's windows."""

from isotron.configs.data import SpanCorruptionData, Split
from isotron.data.context import DataContext
from isotron.data.corpus.span_corruption import SpanCorruptionDataset
from isotron.data.corpus.windows import load_corpora
from isotron.data.samples import Mixture
from isotron.tasks.seq2seq import Seq2SeqTask, decoder_start


class SpanCorruptionTask(Seq2SeqTask):
    def applies(self) -> bool:
        return isinstance(self.config.data, SpanCorruptionData)

    def load_split(self, split: Split, context: DataContext) -> Mixture:
        data = self.config.data
        assert isinstance(data, SpanCorruptionData)
        start = decoder_start(context)
        return load_corpora(data, split, context, lambda each: SpanCorruptionDataset(each, data, context, start))
