"""BERT's samples: neighbouring sentences with some words hidden, in two halves that may have been swapped."""

import numpy as np

from isotron.configs.data import BertData
from isotron.data.context import DataContext
from isotron.data.corruption import Vocabulary, choose_spans, sample_rng
from isotron.data.pretraining import Portion
from isotron.data.samples import LANGUAGE_MODELLING, NO_LABEL, SENTENCE_ORDER, Sample, SampleSet
from isotron.errors import IsotronError
from isotron.seeding import derive_seed

_ONE_WORD = np.ones(1)


class WordMasking:
    """Of the chosen tokens, 80% become the mask, 10% a random token, and 10% stay."""

    def __init__(self, config: BertData, context: DataContext) -> None:
        backend = context.tokenizer.backend
        self._share, self._mask = config.masked_lm_prob, backend.mask_token_id
        if None in (special := (backend.cls_token_id, backend.sep_token_id, self._mask)):
            raise IsotronError("BERT needs a tokenizer with a [CLS], a [SEP] and a [MASK] token.")
        context.require_in_vocabulary(0, max(special), "The tokenizer")
        self._vocabulary = Vocabulary.of(context.tokenizer, context.vocab_size, config.whole_word_masking)
        self._ordinary = np.flatnonzero(
            ~self._vocabulary.is_special[: min(context.tokenizer.vocab_size, context.vocab_size)]
        )

    def __call__(self, tokens: np.ndarray, rng: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        """The input and the labels."""
        chosen = np.zeros(len(tokens), bool)
        for start, stop in choose_spans(self._vocabulary.words(tokens), self._share, _ONE_WORD, rng):
            chosen[start:stop] = True
        luck, random_tokens = rng.random_sample(len(tokens)), rng.choice(self._ordinary, len(tokens))
        replacements = np.where(luck < 0.8, self._mask, random_tokens)
        return np.where(chosen & (luck < 0.9), replacements, tokens), np.where(chosen, tokens, NO_LABEL)


class SentencePairSet(SampleSet):
    """Every token is in one sample of an epoch. A sample of a single sentence has no order to learn."""

    mask_cause = "nothing but special tokens"

    def __init__(self, portion: Portion, config: BertData, context: DataContext, with_order: bool) -> None:
        corpus, backend = portion.corpus, context.tokenizer.backend
        self.name, self._portion, self._config, self._context = corpus.name, portion, config, context
        self._with_order = with_order
        self._opening, self._separator = backend.cls_token_id, backend.sep_token_id
        self._masking = WordMasking(config, context)
        first_sentences = corpus.first_sequences[portion.documents.start : portion.documents.stop + 1]
        if with_order and len(portion.documents) and np.diff(first_sentences).max() < 2:
            raise IsotronError(
                f"No document of {corpus.name} has two sentences, which the sentence-order loss needs, among this "
                f"split's {len(portion.documents)}. "
                "Run isotron preprocess with --split-sentences, or set model.bert_binary_head=false."
            )
        room = config.seq_length - (3 if with_order else 2)
        sentence_starts = corpus.sequence_starts[first_sentences[0] : first_sentences[-1] + 1]
        self._borders = _with_long_ones_cut(np.unique(sentence_starts), room // 2 if with_order else room)
        self._starts = self._group(np.unique(corpus.sequence_starts[first_sentences]), room)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def sample(self, index: int, epoch: int | None) -> Sample:
        rng = sample_rng(self._context.seed, self._portion.documents.start, index, epoch)
        borders = self._borders[self._starts[index] : self._starts[index + 1] + 1]
        text = self._portion.corpus.read(borders[0], borders[-1])
        self._context.require_in_vocabulary(text.min(), text.max(), self.name)
        halves, swapped = [text], NO_LABEL
        if self._with_order and len(borders) > 2:
            swapped = rng.randint(2)
            halves = np.split(text, [rng.choice(borders[1:-1]) - borders[0]])[:: -1 if swapped else 1]
        tokens = np.concatenate([[self._opening], *(np.append(half, self._separator) for half in halves)])
        hidden, labels = self._masking(tokens, rng)
        order = {SENTENCE_ORDER: np.append(swapped, np.full(len(tokens) - 1, NO_LABEL))} if self._with_order else {}
        return Sample(
            origin=f"{self.name} sample {index}",
            tokens=hidden,
            labels={LANGUAGE_MODELLING: labels, **order},
            token_types=(np.arange(len(tokens)) > len(halves[0]) + 1).astype(np.int64),
        )

    def fingerprint(self) -> str:
        config = self._config
        masking = (config.masked_lm_prob, config.short_seq_prob, config.whole_word_masking)
        return self._portion.fingerprint(config.seq_length, *masking)

    def _group(self, document_starts: np.ndarray, room: int) -> np.ndarray:
        """The first sentence of each sample, and the end. All documents advance together, a sample at a time."""
        borders, rng = self._borders, np.random.RandomState(derive_seed(self._context.seed, "lengths") % 2**32)
        limits = np.searchsorted(borders, document_starts)
        current, ends, starts = limits[:-1], limits[1:], [limits[-1:]]
        while len(current):
            starts.append(current)
            is_short = rng.random_sample(len(current)) < self._config.short_seq_prob
            lengths = np.where(is_short, rng.randint(1, room + 1, len(current)), room)
            fitting = np.searchsorted(borders, borders[current] + lengths, "right") - 1
            current = np.maximum(fitting, current + (2 if self._with_order else 1))
            current, ends = current[current < ends], ends[current < ends]
        return np.sort(np.concatenate(starts))


def _with_long_ones_cut(borders: np.ndarray, longest: int) -> np.ndarray:
    """So that nothing ever has to be truncated."""
    too_long = np.flatnonzero(np.diff(borders) > longest)
    return np.sort(np.concatenate([borders, *(np.arange(borders[i], borders[i + 1], longest)[1:] for i in too_long)]))
