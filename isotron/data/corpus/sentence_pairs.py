"""BERT's pretraining samples: consecutive sentences with masked words, in two halves that may be swapped."""

import numpy as np

from isotron.configs.data import BertData
from isotron.data.context import DataContext
from isotron.data.corpus.corruption import TokenKinds, choose_spans, masking_budget, sample_rng
from isotron.data.corpus.windows import DocumentRange
from isotron.data.samples import LANGUAGE_MODELLING, NO_LABEL, SENTENCE_ORDER, CountedDataset, Counts, Sample
from isotron.errors import IsotronError
from isotron.seeding import derive_seed

_ONE_WORD = np.ones(1)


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
                f"(this split has {len(documents.numbers)} documents). "
                "Run isotron preprocess with --split-sentences, or set model.bert_binary_head=false."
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
