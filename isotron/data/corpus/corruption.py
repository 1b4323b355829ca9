"""Pretraining samples with masked words: BERT's sentence pairs, and T5's windows with sentinels in place of spans."""

import threading
from dataclasses import dataclass

import numpy as np

from isotron.configs.corpus_data import BertData, SpanCorruptionData
from isotron.data.context import DataContext
from isotron.data.corpus.windows import DocumentRange, TokenStream
from isotron.data.samples import (
    LANGUAGE_MODELLING,
    NO_LABEL,
    SENTENCE_ORDER,
    CountedDataset,
    Counts,
    Sample,
    source_target_sample,
)
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError, counted
from isotron.seeding import derive_seed

_thread_local = threading.local()
_ONE_WORD = np.ones(1)


def sample_rng(seed: int, first_document: int, index: int, epoch: int | None) -> np.random.RandomState:
    """Return an RNG seeded for one sample, valid until this thread's next call. NumPy keeps RandomState stable."""
    if not hasattr(_thread_local, "rng"):  # Creating an RNG is far slower than seeding one.
        _thread_local.rng = np.random.RandomState()
    _thread_local.rng.seed(derive_seed(seed, "masking", first_document, index, epoch) % 2**32)
    return _thread_local.rng


@dataclass(frozen=True)
class TokenKinds:
    """Flags for each token id: whether it is special, and whether it continues the previous word."""

    is_special: np.ndarray
    continues_word: np.ndarray

    @classmethod
    def of(cls, tokenizer: Tokenizer, size: int, whole_words: bool) -> "TokenKinds":
        backend = tokenizer.backend
        size = max(size, tokenizer.vocab_size)
        is_special = np.zeros(size, bool)
        continues_word = np.zeros(size, bool)
        is_special[[*backend.all_special_ids, *tokenizer.sentinel_ids]] = True
        if whole_words:
            ids = backend.get_vocab()
            # WordPiece marks the rest of a word. SentencePiece and byte-level BPE mark the space before it.
            marks_continuation = sum(token.startswith("##") for token in ids) > sum(token[:1] in "▁Ġ" for token in ids)
            for token, number in ids.items():
                has_no_space = token[:1].isalnum() and token[:1] not in "ĠĊ"
                continues_word[number] = token.startswith("##") if marks_continuation else has_no_space
        return cls(is_special, continues_word)

    def words(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and stop offsets of the words. Special tokens belong to no word."""
        special = self.is_special.take(tokens)
        is_boundary = np.ones(len(tokens) + 1, bool)
        is_boundary[1:-1] = ~self.continues_word.take(tokens[1:]) | special[1:] | special[:-1]
        boundaries = is_boundary.nonzero()[0]
        is_word = ~special[boundaries[:-1]]
        return boundaries[:-1][is_word], boundaries[1:][is_word]


def masking_budget(maskable: int, masked_prob: float) -> int:
    return max(1, round(masked_prob * maskable))


def choose_spans(
    words: tuple[np.ndarray, np.ndarray], masked_prob: float, span_probs: np.ndarray, rng: np.random.RandomState
) -> list[tuple[int, int]]:
    """Choose spans of whole words that together cover `masked_prob` of the tokens, in random order.

    `span_probs[n]` is the probability of trying a run of n + 1 words.
    """
    budget = masking_budget(int((words[1] - words[0]).sum()), masked_prob)
    starts = words[0].tolist()
    stops = words[1].tolist()
    count = len(starts)
    order = rng.permutation(count).tolist()
    # This gives the same values as `rng.choice`, without its slow checks.
    cumulative = span_probs.cumsum()
    lengths = (cumulative / cumulative[-1]).searchsorted(rng.random_sample(count), "right") + 1
    taken: set[int] = set()
    spans = []
    for first, length in zip(order, lengths.tolist(), strict=True):
        start = stop = starts[first]
        for i in range(first, min(first + length, count)):
            if i in taken or starts[i] != stop or stops[i] - start > budget:
                break
            taken.add(i)
            stop = stops[i]
        if stop > start:
            spans.append((start, stop))
            budget -= stop - start
        if not budget:
            break
    if count and not spans:  # Every word is longer than the budget, as in text without spaces.
        start = starts[order[0]]
        spans.append((start, start + budget))
    return spans


class WordMasking:
    """BERT's masking: 80% of the chosen tokens become [MASK], 10% become a random token, and 10% stay."""

    def __init__(self, config: BertData, context: DataContext) -> None:
        backend = context.tokenizer.backend
        self._mask_prob = config.masked_lm_prob
        self._mask = backend.mask_token_id
        if None in (special := (backend.cls_token_id, backend.sep_token_id, self._mask)):
            raise IsotronError("BERT needs a tokenizer with a [CLS], a [SEP] and a [MASK] token.")
        context.require_in_vocabulary(0, max(special), "The tokenizer")
        self._token_kinds = TokenKinds.of(context.tokenizer, context.vocab_size, config.whole_word_masking)
        usable = min(context.tokenizer.vocab_size, context.vocab_size)
        self._ordinary = np.flatnonzero(~self._token_kinds.is_special[:usable])

    def __call__(self, tokens: np.ndarray, rng: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        """Return the masked input and the labels."""
        chosen = np.zeros(len(tokens), bool)
        for start, stop in self.choose(tokens, rng):
            chosen[start:stop] = True
        uniform = rng.random_sample(len(tokens))
        random_tokens = rng.choice(self._ordinary, len(tokens))
        replacements = np.where(uniform < 0.8, self._mask, random_tokens)
        return np.where(chosen & (uniform < 0.9), replacements, tokens), np.where(chosen, tokens, NO_LABEL)

    def choose(self, tokens: np.ndarray, rng: np.random.RandomState) -> list[tuple[int, int]]:
        return choose_spans(self._token_kinds.words(tokens), self._mask_prob, _ONE_WORD, rng)

    def certain_count(self, text: np.ndarray) -> int | None:
        """Return the number of masked tokens, or None if it depends on the RNG or on where a separator goes.

        Every word is tried until the budget is spent, and one-token words always fit, so enough of them spend it all.
        """
        special = self._token_kinds.is_special.take(text)
        budget = masking_budget(len(text) - int(np.count_nonzero(special)), self._mask_prob)
        continues = self._token_kinds.continues_word.take(text)
        cannot_be_alone = (special | continues)[:-1] | continues[1:]
        return budget if len(cannot_be_alone) - np.count_nonzero(cannot_be_alone) >= budget else None


class SentencePairDataset(CountedDataset):
    """Covers every token once in an epoch. A sample with a single sentence has no sentence-order label."""

    mask_cause = "nothing but special tokens"

    def __init__(self, documents: DocumentRange, config: BertData, context: DataContext, with_order: bool) -> None:
        corpus = documents.corpus
        backend = context.tokenizer.backend
        self.name = corpus.name
        self._documents = documents
        self._config = config
        self._context = context
        self._with_order = with_order
        self._cls = backend.cls_token_id
        self._sep = backend.sep_token_id
        self._masking = WordMasking(config, context)
        first_sentences = corpus.first_sequences[documents.numbers.start : documents.numbers.stop + 1]
        if with_order and len(documents.numbers) and np.diff(first_sentences).max() < 2:
            raise IsotronError(
                f"No document of {corpus.name} has two sentences, which the sentence-order loss needs "
                f"(this split has {counted(len(documents.numbers), 'document')}). If isotron preprocess wrote it, "
                "run that with --split-sentences. Otherwise set model.bert_binary_head=false."
            )
        room = config.seq_length - (3 if with_order else 2)
        sentence_starts = corpus.sequence_starts[first_sentences[0] : first_sentences[-1] + 1]
        self._boundaries = _split_long_sentences(np.unique(sentence_starts), room // 2 if with_order else room)
        self._starts = self._group(np.unique(corpus.sequence_starts[first_sentences]), room)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def sample(self, index: int, epoch: int | None) -> Sample:
        rng = self._rng(index, epoch)
        halves, swapped = self._halves(*self._sentences(index), rng)
        tokens = self._joined(halves)
        masked, labels = self._masking(tokens, rng)
        order = {SENTENCE_ORDER: np.append(swapped, np.full(len(tokens) - 1, NO_LABEL))} if self._with_order else {}
        return Sample(
            origin=self.origin(index),
            tokens=masked,
            labels={LANGUAGE_MODELLING: labels, **order},
            token_types=(np.arange(len(tokens)) > len(halves[0]) + 1).astype(np.int64),
        )

    def counts(self, index: int, epoch: int | None) -> Counts:
        text, boundaries = self._sentences(index)
        masked = self._masking.certain_count(text)
        if masked is None:
            rng = self._rng(index, epoch)
            halves, _ = self._halves(text, boundaries, rng)
            masked = sum(stop - start for start, stop in self._masking.choose(self._joined(halves), rng))
        has_halves = self._has_halves(boundaries)
        length = len(text) + (3 if has_halves else 2)
        order = {SENTENCE_ORDER: int(has_halves)} if self._with_order else {}
        return Counts(length, {LANGUAGE_MODELLING: masked, **order}, [length])

    def origin(self, index: int) -> str:
        return f"{self.name} sample {index}"

    def fingerprint(self) -> str:
        config = self._config
        masking = (config.masked_lm_prob, config.short_seq_prob, config.whole_word_masking)
        return self._documents.fingerprint(config.seq_length, *masking)

    def _rng(self, index: int, epoch: int | None) -> np.random.RandomState:
        return sample_rng(self._context.seed, self._documents.numbers.start, index, epoch)

    def _sentences(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens of a sample's sentences, and the sentence boundaries in the corpus."""
        boundaries = self._boundaries[self._starts[index] : self._starts[index + 1] + 1]
        text = self._documents.corpus.read(boundaries[0], boundaries[-1])
        self._context.require_in_vocabulary(text.min(), text.max(), self.name)
        return text, boundaries

    def _has_halves(self, boundaries: np.ndarray) -> bool:
        return self._with_order and len(boundaries) > 2

    def _halves(
        self, text: np.ndarray, boundaries: np.ndarray, rng: np.random.RandomState
    ) -> tuple[list[np.ndarray], int]:
        """Split the text in two, and return the halves with a label that says whether they were swapped."""
        if not self._has_halves(boundaries):
            return [text], NO_LABEL
        swapped = rng.randint(2)
        cut = rng.choice(boundaries[1:-1]) - boundaries[0]
        return [text[cut:], text[:cut]] if swapped else [text[:cut], text[cut:]], swapped

    def _joined(self, halves: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([[self._cls], *(np.append(half, self._sep) for half in halves)])

    def _group(self, document_starts: np.ndarray, room: int) -> np.ndarray:
        """Return each sample's first sentence, then the end. Each iteration takes a sample from every document."""
        boundaries = self._boundaries
        rng = np.random.RandomState(derive_seed(self._context.seed, "lengths") % 2**32)
        limits = np.searchsorted(boundaries, document_starts)
        current = limits[:-1]
        ends = limits[1:]
        starts = [limits[-1:]]
        while len(current):
            starts.append(current)
            is_short = rng.random_sample(len(current)) < self._config.short_seq_prob
            lengths = np.where(is_short, rng.randint(1, room + 1, len(current)), room)
            fitting = np.searchsorted(boundaries, boundaries[current] + lengths, "right") - 1
            current = np.maximum(fitting, current + (2 if self._with_order else 1))
            unfinished = current < ends
            current = current[unfinished]
            ends = ends[unfinished]
        return np.sort(np.concatenate(starts))


def _split_long_sentences(boundaries: np.ndarray, longest: int) -> np.ndarray:
    """Split sentences that are longer than `longest`, so that no sample needs truncation."""
    too_long = np.flatnonzero(np.diff(boundaries) > longest)
    cuts = [np.arange(boundaries[i], boundaries[i + 1], longest)[1:] for i in too_long]
    return np.sort(np.concatenate([boundaries, *cuts]))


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
