"""Fine-tunes an encoder-decoder on prompts and answers, or pretrains it to restore spans cut out of a corpus."""

from collections.abc import Sequence
from itertools import accumulate
from typing import ClassVar

import numpy as np

from isotron.configs.aligned_files import Targets
from isotron.configs.architecture import EncoderDecoderArchitecture
from isotron.configs.corpus_data import SpanCorruptionData
from isotron.configs.data import RecordData, Split
from isotron.data.context import DataContext
from isotron.data.corpus.corruption import SpanCorruptionDataset
from isotron.data.corpus.splits import load_corpora
from isotron.data.records import notes
from isotron.data.records.encoding import Tokenized
from isotron.data.records.prompts import TemplateFormatter
from isotron.data.records.record import BadRecordError, Record
from isotron.data.samples import Mixture, Sample, source_target_sample
from isotron.data.text.piece import Piece
from isotron.data.text.tokenizer import Tokenizer, set_adds_bos
from isotron.tasks.base import RecordTask


class SourceTargetFormatter(TemplateFormatter):
    """The prompt goes to the encoder and the answer to the decoder. The length limit applies to each."""

    def __init__(self, config: RecordData, split: Split, context: DataContext) -> None:
        files = config.files(split)
        limit = files.max_tgt_seq_length if isinstance(files, Targets) else None
        super().__init__(config, split, context, *([limit] if limit else []))
        self._target_length = min(limit or self.max_length, self.max_length)
        self._decoder_start = decoder_start(context)
        self._closing = [] if self.tokenizer.eos_id is None else [self.tokenizer.eos_id]

    def sequences(self, record: Record) -> list[Sequence[Piece]]:
        formatted = self.formatted(record)
        if not isinstance(formatted, list):
            raise BadRecordError("it is a conversation, but an encoder-decoder model needs a source and a target.")
        *prompt, answer = formatted
        if (not prompt or record.has("segments")) and not self.are_fields_chosen:
            raise BadRecordError("it is one text, but an encoder-decoder model needs a source and a target.")
        # A single space only separates the answer from the prompt. Two or more are its indentation.
        is_indented = answer.text.startswith("  ")
        text = answer.text if is_indented else answer.text.lstrip(" ")
        if not text.strip() and not answer.ids:
            record.notes.add(notes.EMPTY_ANSWER)
        return [[*prompt, Piece(ids=self._closing)], [answer._replace(text=text, continues=False), self.eos]]

    def sample(self, row: Tokenized) -> Sample:
        source, target = row.ids
        if self._closing:  # Even a truncated source must end with the EOS that the encoder expects.
            source = np.append(source[:-1], self._closing)
        return source_target_sample(row.origin, source, target[row.supervised[1]], self._decoder_start)

    def _excess(self, pieces: list[Piece]) -> int:
        limit = self._target_length if any(any(piece.mask) for piece in pieces) else self.max_length
        return max(sum(len(piece.ids) for piece in pieces) - limit, 0)

    def _trimmed(self, sequences: list[list[Piece]]) -> list[list[Piece]]:
        """Mask the answer of a source that is still too long, because the end of its question will be cut off."""
        source, target = super()._trimmed(sequences)
        starts = accumulate((len(piece.ids) for piece in target), initial=0)
        room = [max(self._target_length - start, 0) for start in starts]
        target = [piece.only(slice(length)) for piece, length in zip(target, room, strict=False)]
        if self._excess(source):
            target = [piece._replace(mask=[0] * len(piece.ids)) for piece in target]
        return [source, target]


class Seq2SeqTask(RecordTask):
    kind = "t5"
    data: RecordData
    special_tokens: ClassVar = {"pad_token": "<pad>"}
    sentinels = 100

    def configure_tokenizer(self, tokenizer: Tokenizer) -> None:
        if self.data.train_ds.add_bos is not None:
            set_adds_bos(tokenizer, self.data.train_ds.add_bos)

    def formatter(self, data: RecordData, split: Split, context: DataContext) -> SourceTargetFormatter:
        return SourceTargetFormatter(data, split, context)


def decoder_start(context: DataContext) -> int:
    assert isinstance(context.architecture, EncoderDecoderArchitecture)
    return context.architecture.decoder_start_token_id


class SpanCorruptionTask(Seq2SeqTask):
    def applies(self) -> bool:
        return isinstance(self.config.data, SpanCorruptionData)

    def load_split(self, split: Split, context: DataContext) -> Mixture:
        data = self.config.data
        assert isinstance(data, SpanCorruptionData)
        start = decoder_start(context)
        return load_corpora(data, split, context, lambda each: SpanCorruptionDataset(each, data, context, start))
