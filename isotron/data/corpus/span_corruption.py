"""T5's pretraining samples: a window with sentinels in place of some spans, and those spans as the target."""

import numpy as np

from isotron.configs.data import SpanCorruptionData
from isotron.data.context import DataContext
from isotron.data.corpus.corruption import TokenKinds, choose_spans, sample_rng
from isotron.data.corpus.windows import DocumentRange, TokenStream
from isotron.data.samples import LANGUAGE_MODELLING, CountedDataset, Counts, Sample, source_target_sample
from isotron.errors import IsotronError


class SpanCorruptionDataset(CountedDataset):
    mask_cause = "nothing but special tokens"

    def __init__(
        self, documents: DocumentRange, config: SpanCorruptionData, context: DataContext, decoder_start: int
    ) -> None:
        self.name = documents.corpus.name
        self._documents = documents
        self._config = config
        self._seed = context.seed
        self._decoder_start = decoder_start
        self._sentinels = context.tokenizer.sentinel_ids
        eos = context.tokenizer.eos_id
        if not self._sentinels or eos is None:
            raise IsotronError("Span corruption needs a tokenizer with EOS and sentinels such as <extra_id_0>.")
        self._eos = eos
        context.require_in_vocabulary(0, max(self._sentinels), "The tokenizer")
        context.length_limit(config.seq_length_dec, "model.data.seq_length_dec")
        per_document = config.respect_document_boundaries
        self._stream = TokenStream(documents, context, config.shuffle_documents and not per_document)
        self._token_kinds = TokenKinds.of(context.tokenizer, context.vocab_size, config.whole_word_masking)
        lengths = np.arange(1, config.max_ngram_size + 1)
        probs = 0.8**lengths if config.geometric_dist else 1 / lengths
        self._span_probs = probs / probs.sum()
        self._window = config.seq_length - 1  # The source ends with EOS.
        starts = documents.corpus.document_starts[documents.numbers.start : documents.numbers.stop + 1]
        self._boundaries = starts - starts[0] if per_document else np.array([0, documents.num_tokens])
        self._first_windows = np.append(0, np.cumsum(-(-np.diff(self._boundaries) // self._window)))
        masked = config.masked_lm_prob * self._window
        spans = masked / (self._span_probs @ lengths)  # This is the maximum, for one-token words.
        if spans > len(self._sentinels) or masked + spans + 1 > config.seq_length_dec:
            raise IsotronError(
                f"model.data.masked_lm_prob hides about {masked:.0f} tokens of a window in {spans:.0f} spans, but "
                f"there are {len(self._sentinels)} sentinels, and model.data.seq_length_dec is "
                f"{config.seq_length_dec}. Raise those, or hide less."
            )

    def __len__(self) -> int:
        return int(self._first_windows[-1])

    def sample(self, index: int, epoch: int | None) -> Sample:
        tokens, spans = self._window_and_spans(index, epoch)
        masked = np.zeros(len(tokens), bool)
        for start, stop in spans:
            masked[start:stop] = True
        opens_span = masked & ~np.append(False, masked[:-1])
        sentinels = self._sentinels[: opens_span.sum()]
        source = tokens.copy()
        source[opens_span] = sentinels
        target = np.insert(tokens[masked], np.flatnonzero(opens_span[masked]), sentinels)
        return source_target_sample(
            self.origin(index),
            np.append(source[opens_span | ~masked], self._eos),
            np.append(target, self._eos) if len(target) else target,
            self._decoder_start,
        )

    def counts(self, index: int, epoch: int | None) -> Counts:
        """Count a sample. Its lengths depend on the spans, so this samples the same spans as `sample` does."""
        tokens, spans = self._window_and_spans(index, epoch)
        masked = sum(stop - start for start, stop in spans)
        sentinels = len({start for start, _ in spans} - {stop for _, stop in spans})  # Adjacent spans share one.
        source = len(tokens) - masked + sentinels + 1
        if not spans:
            return Counts(1, {LANGUAGE_MODELLING: 0}, [1], source, mask_runs=[1])
        target = masked + sentinels + 1
        return Counts(target, {LANGUAGE_MODELLING: target}, [target], source, mask_runs=[0, target])

    def origin(self, index: int) -> str:
        return f"{self.name} window {index}"

    def fingerprint(self) -> str:
        config = self._config
        spans = (config.masked_lm_prob, config.max_ngram_size, config.geometric_dist, config.whole_word_masking)
        documents = (config.shuffle_documents, config.respect_document_boundaries)
        return self._documents.fingerprint(config.seq_length, config.seq_length_dec, *documents, *spans)

    def _window_and_spans(self, index: int, epoch: int | None) -> tuple[np.ndarray, list[tuple[int, int]]]:
        run = self._first_windows.searchsorted(index, "right") - 1
        start = int(self._boundaries[run] + (index - self._first_windows[run]) * self._window)
        tokens, _ = self._stream.read(start, min(start + self._window, int(self._boundaries[run + 1])), epoch)
        return tokens, self._spans(tokens, sample_rng(self._seed, self._documents.numbers.start, index, epoch))

    def _spans(self, tokens: np.ndarray, rng: np.random.RandomState) -> list[tuple[int, int]]:
        """Choose the spans to mask, skipping those that would overflow the target or run out of sentinels."""
        spans = choose_spans(self._token_kinds.words(tokens), self._config.masked_lm_prob, self._span_probs, rng)
        masked = []
        room = self._config.seq_length_dec - 1
        for start, stop in spans[: len(self._sentinels)]:
            if stop - start < room:
                masked.append((start, stop))
                room -= stop - start + 1
        return masked
