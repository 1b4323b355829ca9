"""Fine-tuning samples: a prompt, and an answer that carries the loss."""

import numpy as np

from isotron.configs.data import FineTuningData, RecordData, Split
from isotron.data.context import DataContext
from isotron.data.encoding import Draft, Encoded, Encoder, Piece
from isotron.data.records import Record
from isotron.data.samples import Sample, source_target_sample
from isotron.data.template import Template
from isotron.data.tokenizer import adds_bos, special_token


class TemplateEncoder(Encoder):
    """What all encoders of a split's `*_ds` keys start from."""

    def __init__(self, config: RecordData, split: Split, context: DataContext) -> None:
        files, tokenizer, self.key = config.files(split), context.tokenizer, f"model.data.{split}_ds"
        add_bos = adds_bos(tokenizer) if files.add_bos is None else files.add_bos
        limit = context.length_limit(files.max_seq_length, f"{self.key}.max_seq_length")
        super().__init__(tokenizer, limit, files, special_token(add_bos, tokenizer.bos_id, f"{self.key}.add_bos"))
        self.template = Template(files, self.key)
        self.eos = Piece(ids=special_token(files.add_eos, tokenizer.eos_id, f"{self.key}.add_eos"), supervised=True)


class PromptEncoder(TemplateEncoder):
    def __init__(self, config: FineTuningData, split: Split, context: DataContext) -> None:
        super().__init__(config, split, context)
        self._answer_only = config.answer_only_loss

    def draft(self, record: Record) -> Draft:
        prompt, answer = self.template.fill(record)
        pieces = [*prompt, answer, self.eos]
        return Draft([pieces if self._answer_only else [piece._replace(supervised=True) for piece in pieces]])


class SourceTargetEncoder(TemplateEncoder):
    """The prompt goes to the encoder and the answer to the decoder. The length limit is for each."""

    def __init__(self, config: RecordData, split: Split, context: DataContext, decoder_start: int) -> None:
        super().__init__(config, split, context)
        self._decoder_start = decoder_start
        self._closing = [] if self.tokenizer.eos_id is None else [self.tokenizer.eos_id]

    def draft(self, record: Record) -> Draft:
        prompt, answer = self.template.fill(record)
        return Draft([[*prompt, Piece(ids=self._closing)], [answer._replace(text=answer.text.lstrip(" ")), self.eos]])

    def sample(self, row: Encoded) -> Sample:
        source, target = row.ids
        if self._closing:  # Even a source that was cut short ends as the encoder expects.
            source = np.append(source[:-1], self._closing)
        return source_target_sample(row.origin, source, target[row.supervised[1]], self._decoder_start)
