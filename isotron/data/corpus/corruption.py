"""Chooses which tokens of a pretraining sample to mask."""

import threading
from dataclasses import dataclass

import numpy as np

from isotron.data.text.tokenizer import Tokenizer
from isotron.seeding import derive_seed

_thread_local = threading.local()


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
