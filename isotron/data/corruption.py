"""Chooses which tokens of a pretraining sample to hide."""

from dataclasses import dataclass

import numpy as np

from isotron.data.tokenizer import Tokenizer
from isotron.seeding import derive_seed


def sample_rng(seed: int, first_document: int, index: int, epoch: int | None) -> np.random.RandomState:
    """A sample's own stream. RandomState, because NumPy promises that it never changes."""
    return np.random.RandomState(derive_seed(seed, "masking", first_document, index, epoch) % 2**32)


@dataclass(frozen=True)
class Vocabulary:
    """For each token id: whether it is special, and whether it goes on with the word before it."""

    is_special: np.ndarray
    continues_word: np.ndarray

    @classmethod
    def of(cls, tokenizer: Tokenizer, size: int, whole_words: bool) -> "Vocabulary":
        backend, size = tokenizer.backend, max(size, tokenizer.vocab_size)
        is_special, continues_word = np.zeros(size, bool), np.zeros(size, bool)
        is_special[[*backend.all_special_ids, *tokenizer.sentinel_ids]] = True
        if whole_words:
            ids = backend.get_vocab()
            # WordPiece marks the rest of a word. SentencePiece and byte-level BPE mark the space before it.
            marks_rest = sum(token.startswith("##") for token in ids) > sum(token[:1] in "▁Ġ" for token in ids)
            for token, number in ids.items():
                has_no_space = token[:1].isalnum() and token[:1] not in "ĠĊ"
                continues_word[number] = token.startswith("##") if marks_rest else has_no_space
        return cls(is_special, continues_word)

    def words(self, tokens: np.ndarray) -> list[tuple[int, int]]:
        """Where each word starts and stops. Special tokens are in none."""
        special = self.is_special[tokens]
        starts = np.flatnonzero(~self.continues_word[tokens] | special | np.append(True, special[:-1]))
        stops = [*starts[1:].tolist(), len(tokens)]
        return [(start, stop) for start, stop in zip(starts.tolist(), stops, strict=True) if not special[start]]


def choose_spans(
    words: list[tuple[int, int]], share: float, span_odds: np.ndarray, rng: np.random.RandomState
) -> list[tuple[int, int]]:
    """Runs of whole words that together have `share` of the tokens, in random order.

    `span_odds[n]` is the probability of trying a run of n + 1 words.
    """
    budget = max(1, round(share * sum(stop - start for start, stop in words)))
    order, lengths = rng.permutation(len(words)), rng.choice(len(span_odds), len(words), p=span_odds) + 1
    taken, spans = set[int](), []
    for first, length in zip(order.tolist(), lengths.tolist(), strict=True):
        start = stop = words[first][0]
        for i in range(first, min(first + length, len(words))):
            if i in taken or words[i][0] != stop or words[i][1] - start > budget:
                break
            taken.add(i)
            stop = words[i][1]
        if stop > start:
            spans.append((start, stop))
            budget -= stop - start
        if not budget:
            break
    if words and not spans:  # Every word is longer than the budget, as in text without spaces.
        start, _ = words[order[0]]
        spans.append((start, start + budget))
    return spans
