"""T5's pretraining samples: a window with sentinels in place of some spans, and those spans as the target."""

import numpy as np

from isotron.configs.data import SpanCorruptionData
from isotron.data.context import DataContext
from isotron.data.corruption import Vocabulary, choose_spans, sample_rng
from isotron.data.pretraining import Portion, TokenStream
from isotron.data.samples import Sample, SampleSet, source_target_sample
from isotron.errors import IsotronError


class SpanCorruptionSet(SampleSet):
    mask_cause = "nothing but special tokens"

    def __init__(self, portion: Portion, config: SpanCorruptionData, context: DataContext, decoder_start: int) -> None:
        self.name, self._portion, self._config = portion.corpus.name, portion, config
        self._seed, self._decoder_start = context.seed, decoder_start
        self._sentinels, eos = context.tokenizer.sentinel_ids, context.tokenizer.eos_id
        if not self._sentinels or eos is None:
            raise IsotronError("Span corruption needs a tokenizer with an EOS token and with <extra_id_0> and on.")
        self._eos = eos
        context.require_in_vocabulary(0, max(self._sentinels), "The tokenizer")
        context.length_limit(config.seq_length_dec, "model.data.seq_length_dec")
        self._stream = TokenStream(
            portion, context, config.shuffle_documents and not config.respect_document_boundaries
        )
        self._vocabulary = Vocabulary.of(context.tokenizer, context.vocab_size, config.whole_word_masking)
        lengths = np.arange(1, config.max_ngram_size + 1)
        odds = 0.8**lengths if config.geometric_dist else 1 / lengths
        self._span_odds = odds / odds.sum()
        self._window = config.seq_length - 1  # The source ends with EOS.
        starts = portion.corpus.document_starts[portion.documents.start : portion.documents.stop + 1]
        self._borders = starts - starts[0] if config.respect_document_boundaries else np.array([0, portion.num_tokens])
        self._first_windows = np.append(0, np.cumsum(-(-np.diff(self._borders) // self._window)))
        hidden = config.masked_lm_prob * self._window
        spans = hidden / (self._span_odds @ lengths)  # If every word is one token.
        if spans > len(self._sentinels) or hidden + spans + 1 > config.seq_length_dec:
            raise IsotronError(
                f"model.data.masked_lm_prob hides about {hidden:.0f} tokens of a window in {spans:.0f} spans, but "
                f"there are {len(self._sentinels)} sentinels, and model.data.seq_length_dec is "
                f"{config.seq_length_dec}. Raise those, or hide less."
            )

    def __len__(self) -> int:
        return int(self._first_windows[-1])

    def sample(self, index: int, epoch: int | None) -> Sample:
        run = np.searchsorted(self._first_windows, index, "right") - 1
        start = self._borders[run] + (index - self._first_windows[run]) * self._window
        tokens, _ = self._stream.read(start, min(start + self._window, self._borders[run + 1]), epoch)
        hidden = self._hide(tokens, sample_rng(self._seed, self._portion.documents.start, index, epoch))
        opens_span = hidden & ~np.append(False, hidden[:-1])
        sentinels = self._sentinels[: opens_span.sum()]
        source = tokens.copy()
        source[opens_span] = sentinels
        target = np.insert(tokens[hidden], np.flatnonzero(opens_span[hidden]), sentinels)
        return source_target_sample(
            f"{self.name} window {index}",
            np.append(source[opens_span | ~hidden], self._eos),
            np.append(target, self._eos) if len(target) else target,
            self._decoder_start,
        )

    def fingerprint(self) -> str:
        config = self._config
        spans = (config.masked_lm_prob, config.max_ngram_size, config.geometric_dist, config.whole_word_masking)
        documents = (config.shuffle_documents, config.respect_document_boundaries)
        return self._portion.fingerprint(config.seq_length, config.seq_length_dec, *documents, *spans)

    def _hide(self, tokens: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
        """Spans that would overflow the target or the sentinels stay in the source."""
        spans = choose_spans(self._vocabulary.words(tokens), self._config.masked_lm_prob, self._span_odds, rng)
        hidden, room = np.zeros(len(tokens), bool), self._config.seq_length_dec - 1
        for start, stop in spans[: len(self._sentinels)]:
            if stop - start < room:
                hidden[start:stop] = True
                room -= stop - start + 1
        return hidden
